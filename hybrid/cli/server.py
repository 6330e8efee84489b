"""`hybrid serve`."""

from argparse import Namespace

from hybrid.cli import flags
from hybrid.serve.options import ServeOptions
from hybrid.serve.server import run
from hybrid.session import Session


def serve(args: Namespace) -> None:
    settings, options = flags.settings_of(args), ServeOptions(**flags.given(args, ServeOptions))
    run(lambda: Session.open(args.model, settings), options)
