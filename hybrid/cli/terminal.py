"""Writes all of the command's output, so that no text can act as a terminal's control sequence."""

import io
import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import TextIO

DIM, PLAIN, ERASE_LINE = "\x1b[2m", "\x1b[0m", "\r\x1b[K"

# Control characters become their symbols, such as ␛. The 8-bit ones have none.
VISIBLE = {code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"}
VISIBLE |= {ord("\r"): "", 0x7F: "␡"} | dict.fromkeys(range(0x80, 0xA0), "�")


def set_up() -> None:
    """Replaces closed standard streams, and writes UTF-8 to a file or a pipe whatever the locale."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")


def drop_unwritten() -> None:
    """Discards output that cannot be written, which Python would try again at exit and complain of."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def capable(stream: TextIO) -> bool:
    """Says whether the stream is a terminal that understands control sequences."""
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def write(stream: TextIO, text: str, dim: bool = False) -> None:
    """Writes text: exactly to a file or a pipe, and with control characters made visible to a terminal."""
    if stream.isatty():
        text = text.translate(VISIBLE)
    if dim and capable(stream) and not os.environ.get("NO_COLOR"):
        text = DIM + text + PLAIN
    stream.write(text)
    stream.flush()


def say(text: str) -> None:
    write(sys.stdout, text + "\n")


def report(as_json: bool, value: object, text: str) -> None:
    """Prints a verb's result: the value as JSON, or else the text that describes it."""
    say(json.dumps(value, indent=2) if as_json else text)


def table(*rows: Sequence[str]) -> str:
    """Lays rows out in columns, each as wide as its longest cell."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def note(text: str, dim: bool = True) -> None:
    write(sys.stderr, text + "\n", dim)


def complain(text: str, level: str = "error") -> None:
    note(f"hybrid: {level}: {' '.join(text.splitlines())}", dim=False)


def question(text: str) -> str:
    """Asks on standard error, and returns the line that is typed. Ctrl-D gives an empty one."""
    write(sys.stderr, text + " ")
    return sys.stdin.readline().strip()


def confirm(text: str) -> bool:
    return question(f"{text} [y/N]").lower() in ("y", "yes")


def status(text: str) -> None:
    """Shows a line that the next one replaces, where the terminal can do that. Empty text only erases."""
    if capable(sys.stderr):
        sys.stderr.write(ERASE_LINE)
        write(sys.stderr, text[: (os.get_terminal_size(sys.stderr.fileno()).columns or 80) - 1], dim=True)
    elif text:
        note(text)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            complain(record.getMessage(), record.levelname.lower())
        except OSError:
            self.handleError(record)
