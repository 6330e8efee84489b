"""Implements `hybrid cache info` and `hybrid cache clear`."""

from argparse import Namespace

from hybrid.cache import disk_clear, disk_info
from hybrid.cli import terminal
from hybrid.display import format_bytes


def info(args: Namespace) -> None:
    facts = disk_info()
    if args.json:
        terminal.say_json(facts)
        return
    for name, value in facts.items():
        terminal.say(f"{'size':<13}{format_bytes(value)}" if name == "bytes" else f"{name:<13}{value}")


def clear(args: Namespace) -> None:
    terminal.say(f"Cleared the disk cache, which frees {format_bytes(disk_clear())}.")
