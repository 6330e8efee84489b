"""Runs one verb of the `hybrid` command, and turns any failure into one line and an exit code."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from hybrid import host
from hybrid.cli import terminal
from hybrid.cli.parser import parse
from hybrid.errors import HybridError, InferenceError

INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    with host.console(INTERRUPTED):
        return run_verb(argv)


def run_verb(argv: Sequence[str] | None) -> int:
    terminal.set_up()
    log, handler = logging.getLogger("hybrid"), terminal.LogHandler()
    log.addHandler(handler)
    try:
        verb, args = parse(sys.argv[1:] if argv is None else argv)
        module, function = verb.split(".")
        code: int | None = getattr(load(module), function)(args)
        return code or 0
    except KeyboardInterrupt:
        terminal.note("hybrid: interrupted")
        return INTERRUPTED
    except Exception as error:
        if host.is_broken_pipe(error):
            return PIPE_CLOSED
        if os.environ.get("HYBRID_DEBUG"):
            raise
        failure = explain(error)
        terminal.complain(str(failure))
        return failure.exit_code
    finally:
        log.removeHandler(handler)
        terminal.drop_unwritten()


def load(module: str) -> ModuleType:
    """Imports a verb's module with the garbage collector off, which saves a sixth of the time."""
    gc.disable()
    try:
        return import_module(f"hybrid.cli.{module}")
    finally:
        gc.enable()


def explain(error: Exception) -> HybridError:
    match error:
        case HybridError():
            return error
        case MemoryError():
            return InferenceError("out of memory; `hybrid serve plan MODEL` shows what a model needs")
        case OSError():
            return HybridError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return HybridError(f"unexpected {type(error).__name__}: {error} (HYBRID_DEBUG=1 shows where)")
