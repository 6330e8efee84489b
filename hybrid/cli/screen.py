"""Shows a reply as it is written: the answer on standard output, all else on standard error."""

import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, TextIO

from hybrid.cli import terminal
from hybrid.cli.client import events_of
from hybrid.errors import RequestError
from hybrid.events import Event, Progress, Reasoning, Started, Text
from hybrid.reply import Reply, fold
from hybrid.request import Request
from hybrid.session import Session

if TYPE_CHECKING:
    from hybrid.cli.render import LiveMarkdown

LONG_PROMPT = 2048  # tokens to prefill; a shorter prompt shows progress only if it proves slow
LOGGED_EVERY = 5.0  # seconds between lines of progress that cannot replace each other


def ask(session: Session, request: Request, quiet: bool = False, plain: bool = False) -> Reply:
    """Runs a request and shows its reply; with `quiet`, only progress. Ctrl-C ends it as `cancelled`."""
    screen = Screen(quiet, plain)
    with interruptible() as cancel, closing(screen), closing(events_of(session, request, cancel)) as events:
        return fold(screen.show(events))


@contextmanager
def interruptible() -> Iterator[threading.Event]:
    """Yields an event that the first Ctrl-C sets, so that work done is kept. A second one interrupts."""
    cancel, before = threading.Event(), signal.getsignal(signal.SIGINT)

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, before)
        cancel.set()

    if before is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield cancel
    finally:
        signal.signal(signal.SIGINT, before)


class PlainText:
    """Shows a text exactly, piece by piece. Closing it ends the last line."""

    def __init__(self, stream: TextIO, dim: bool) -> None:
        self.stream, self.dim, self.ended = stream, dim, True

    def write(self, text: str) -> None:
        terminal.write(self.stream, text, self.dim)
        self.ended = text.endswith("\n")

    def close(self) -> None:
        if not self.ended:
            terminal.write(self.stream, "\n")


def open_view(stream: TextIO, plain: bool, dim: bool = False) -> "PlainText | LiveMarkdown":
    # Redrawing would erase what the other end of a pipe prints to the same terminal.
    if plain or not (terminal.capable(stream) and sys.stdout.isatty()):
        return PlainText(stream, dim)
    from hybrid.cli.render import LiveMarkdown

    return LiveMarkdown(stream, dim)


def replay(text: str, plain: bool) -> None:
    """Shows an earlier answer on standard error."""
    with closing(open_view(sys.stderr, plain)) as view:
        view.write(text)


class Screen:
    def __init__(self, quiet: bool, plain: bool) -> None:
        self.quiet, self.plain = quiet, plain
        self.view: PlainText | LiveMarkdown | None = None
        self.progress_shown = False
        self.cached, self.began, self.progress_due = 0, 0.0, 0.0

    def show(self, events: Iterable[Event]) -> Iterator[Event]:
        for event in events:
            match event:
                case Started(total, cached):
                    self.cached, self.began = cached, time.monotonic()
                    self.progress_due = self.began + (0 if total - cached >= LONG_PROMPT else 1)
                case Progress(picture=float(share)):
                    self.report(f"looking at an image: {share:.0%}")
                case Progress(read, total) if self.cached < read < total:
                    self.progress(read, total)
                case Reasoning(text) if not self.quiet:
                    self.write(sys.stderr, text)
                case Text(text) if not self.quiet:
                    self.write(sys.stdout, text)
            yield event

    def progress(self, read: int, total: int) -> None:
        left = (time.monotonic() - self.began) * (total - read) / (read - self.cached)
        self.report(f"reading the prompt: {read} of {total} tokens, {left:.0f} s left")

    def report(self, status: str) -> None:
        if (now := time.monotonic()) >= self.progress_due:
            terminal.status(status)
            self.progress_shown = True
            self.progress_due = now + (0.1 if terminal.capable(sys.stderr) else LOGGED_EVERY)

    def write(self, stream: TextIO, text: str) -> None:
        if not self.view or self.view.stream is not stream:
            reasoned = self.view is not None
            self.close()
            if reasoned and stream is sys.stdout and stream.isatty():
                terminal.note("")
            self.view = open_view(stream, self.plain, dim=stream is sys.stderr)
        self.view.write(text)

    def close(self) -> None:
        """Leaves the cursor at the start of an empty line."""
        if self.progress_shown:
            terminal.status("")
        if self.view:
            self.view.close()
        self.view, self.progress_shown = None, False


def rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds > 0 else 0.0


def filled_context(session: Session, reply: Reply) -> bool:
    done = reply.choices[0].finished
    return done.reason == "length" and reply.prompt_tokens + done.completion_tokens >= session.context_length


def limit_reached(session: Session, reply: Reply) -> str:
    return "--context-length" if filled_context(session, reply) else "--max-tokens"


def check_complete(session: Session, request: Request, reply: Reply) -> None:
    """Refuses a constrained answer that a limit or a stop string has cut off."""
    if request.constraint and (reply.finish_reason == "length" or reply.choices[0].finished.stop):
        limit = limit_reached(session, reply) if reply.finish_reason == "length" else "--stop"
        raise RequestError(f"{limit} cut the answer off, so it may not fit the schema")


def timing(session: Session, reply: Reply) -> str:
    done, read = reply.choices[0].finished, reply.prompt_tokens - reply.cached_tokens
    written = done.completion_tokens
    parts = [
        f"prompt {reply.prompt_tokens} tokens ({reply.cached_tokens} cached), "
        f"{rate(read, done.prefill_seconds):.0f} tok/s",
        f"reply {written} tokens, {rate(written, done.decode_seconds):.1f} tok/s",
        session.backend,
    ]
    if done.reason == "cancelled":
        parts.append("stopped")
    elif done.reason == "length":
        parts.append(f"cut off by {limit_reached(session, reply)}")
    return " | ".join(parts)
