"""Runs `hybrid serve`."""

import gc
from argparse import Namespace

from hybrid.cli import flags
from hybrid.serve.options import ServeOptions


def serve(args: Namespace) -> None:
    settings, options = flags.settings_of(args), ServeOptions(**flags.given(args, ServeOptions))
    gc.disable()  # imports make little garbage, and looking for it slows the start; `run` turns it on again
    try:
        from hybrid.serve.server import run
        from hybrid.session import Session

        run(lambda: Session.open(args.model, settings), options)
    finally:
        gc.enable()
