"""Runs one verb of the `hybrid` command, and turns any failure into one line and an exit code."""

import gc
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from hybrid import host
from hybrid.cli import terminal
from hybrid.cli.parser import parse
from hybrid.errors import HybridError, memory_errors

INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


@host.portable_console(INTERRUPTED)
def main(argv: Sequence[str] | None = None) -> int:
    terminal.set_up()
    log, handler = logging.getLogger("hybrid"), terminal.LogHandler()
    log.addHandler(handler)
    try:
        verb, args = parse(sys.argv[1:] if argv is None else argv)
        module, function = verb.split(".")
        gc.disable()  # while importing, which saves a sixth of the time
        run = getattr(import_module(f"hybrid.cli.{module}"), function)
        gc.enable()
        with memory_errors():
            return run(args) or 0
    except KeyboardInterrupt:
        terminal.note("hybrid: interrupted")
        return INTERRUPTED
    except Exception as error:
        if host.is_broken_pipe(error):
            return PIPE_CLOSED
        if os.environ.get("HYBRID_DEBUG"):
            raise
        terminal.complain(explain(error))
        return error.exit_code if isinstance(error, HybridError) else 1
    finally:
        gc.enable()
        log.removeHandler(handler)
        terminal.drop_unwritten()


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, HybridError | OSError):
        return str(error)
    return f"unexpected {type(error).__name__}: {error} (HYBRID_DEBUG=1 shows where)"
