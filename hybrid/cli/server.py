"""Runs `hybrid serve`."""

import gc
import os
from argparse import Namespace

from hybrid.cli import flags
from hybrid.serve.options import ServeOptions


def serve(args: Namespace) -> None:
    settings, options = flags.settings_of(args), ServeOptions(**flags.given(args, ServeOptions))
    # Pydantic would search every installed package for plugins, which would then see each request.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.disable()  # imports make little garbage, and looking for it slows the start; `run` turns it on again
    try:
        from hybrid.serve.server import run
        from hybrid.session import Session

        run(lambda: Session.open(args.model, settings), options)
    finally:
        gc.enable()
