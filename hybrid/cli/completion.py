"""Implements `hybrid completion`, which prints a shell's script for completing verbs, flags and aliases."""

from argparse import ArgumentParser, Namespace
from typing import Any

import shtab

from hybrid.cli import terminal
from hybrid.cli.parser import VERBS
from hybrid.hub.aliases import ALIASES

NAMES = " ".join(["demo", *ALIASES])
MODEL = {
    "bash": "_hybrid_models",
    "zsh": "_hybrid_models",
    "fish": f"{NAMES} (__fish_complete_path (commandline -ct))",
    "preamble": {
        "bash": f'_hybrid_models() {{ compgen -W "{NAMES}" -- "$1"; compgen -f -- "$1"; }}',
        "zsh": f"_hybrid_models() {{ compadd -- {NAMES}; _files; }}",
    },
}


def completion(args: Namespace) -> None:
    terminal.say(shtab.complete(whole_parser(), args.shell))


def whole_parser() -> ArgumentParser:
    """Builds one parser with every verb's flags, which is the form that shtab reads."""
    root = ArgumentParser("hybrid")
    root.add_argument("--version", action="store_true", help="print the version")
    verbs, groups = root.add_subparsers(), dict[str, Any]()
    for name, verb in VERBS.items():
        first, _, second = name.partition(" ")
        if second and first in VERBS:
            continue  # argparse cannot have both a MODEL and a verb after `serve`, whose flags cover `plan`'s
        if second and first not in groups:
            groups[first] = verbs.add_parser(first, help=f"the {first} commands").add_subparsers()
        parser = (groups[first] if second else verbs).add_parser(second or first, help=verb.summary)
        for declare in verb.flags:
            declare(parser)
        for action in parser._actions:
            if action.metavar in ("FILE", "SRC", "OUT", "MODEL"):
                vars(action)["complete"] = MODEL if action.metavar == "MODEL" else shtab.FILE
    return root
