"""Implements `hybrid cache info` and `hybrid cache clear`."""

from argparse import Namespace

from hybrid.cache import disk_clear, disk_info
from hybrid.cli import terminal
from hybrid.display import format_bytes


def info(args: Namespace) -> None:
    facts = disk_info()
    rows = (("size", format_bytes(v)) if name == "bytes" else (name, str(v)) for name, v in facts.items())
    terminal.report(args.json, facts, terminal.table(*rows))


def clear(args: Namespace) -> None:
    terminal.say(f"Cleared the disk cache, which frees {format_bytes(disk_clear())}.")
