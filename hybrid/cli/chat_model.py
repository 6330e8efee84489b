"""Holds the session and the options of a chat, which `/model` and `/set` change."""

import os
from argparse import Namespace
from typing import Any

from hybrid.cli import flags
from hybrid.cli.client import open_session
from hybrid.cli.config import read_value
from hybrid.cli.parser import OTHER_NAMES, VerbParser
from hybrid.errors import UsageError


class ChatModel:
    def __init__(self, args: Namespace) -> None:
        self.args, filled = args, flags.with_model_defaults(args, args.model, system=False)
        self.settings, self.request = flags.settings_of(filled), flags.request_of(filled)
        self.session = open_session(args.model, self.settings, args.local)
        self.source = source_of(args.model)

    def change(self, **values: Any) -> None:
        """Changes flags, and loads anew if they call for that. After a failure, all is as it was."""
        args = Namespace(**vars(self.args) | values)
        filled = flags.with_model_defaults(args, args.model, system=False)
        settings, request = flags.settings_of(filled), flags.request_of(filled)
        if (source_of(args.model), settings) != (self.source, self.settings):
            session = open_session(args.model, settings, args.local, load=False)
            if session.config.pooling:
                raise UsageError(f"{args.model} writes no text, so it cannot chat")
            self.session.unload()  # two large models do not fit together
            try:
                session.load()
            except BaseException:
                self.session.load()
                raise
            self.session.close()
            self.session, self.source = session, source_of(args.model)
        self.args, self.settings, self.request = args, settings, request

    def set(self, name: str, text: str) -> None:
        """Sets the flag of this name, in our spelling or Ollama's. The value `default` unsets it."""
        flag = "--" + name.lstrip("-").replace("_", "-")
        key, parser = OTHER_NAMES.get(flag, flag)[2:].replace("-", "_"), settable()
        if key not in (known := vars(parser.parse_args([]))):
            raise UsageError(f"there is no option {name}; there are {', '.join(known).replace('_', '-')}")
        self.change(**{key: None if text == "default" else read_value(key, text, parser)[1]})

    def options(self) -> dict[str, Any]:
        """Returns the options that have been set, by their flags' names."""
        values = {key: getattr(self.args, key) for key in vars(settable().parse_args([]))}
        return {key.replace("_", "-"): value for key, value in values.items() if value is not None}


def settable() -> VerbParser:
    parser = VerbParser("hybrid chat", None, "")
    flags.reply(parser)
    flags.json_format(parser)
    parser.add_argument("--context-length", type=flags.tokens)
    return parser


def source_of(model: str) -> str:
    """Returns a form of MODEL that means the same from any folder."""
    return os.path.abspath(model) if os.path.exists(model) else model
