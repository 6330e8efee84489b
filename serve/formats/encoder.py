"""What a wire format is made of: its routes, and an encoder that turns one request's events into text."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hybrid.events import Event, Finished, Score, Started, Token
from hybrid.request import Json, Request
from hybrid.serve.failure import Failure
from hybrid.serve.fields import Fields
from hybrid.session import Session

# ASCII only: some clients also split lines at U+0085 and U+2028.
dumps = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class Usage:
    """The counts so far, summed over prompts and choices."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0
    reasoning: int = 0
    accepted: int = 0
    rejected: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    def count(self, event: Event) -> None:
        match event:
            case Token():
                self.completion += 1
            case Started():
                self.prompt += event.prompt_tokens
                self.cached += event.cached_tokens
            case Finished():
                self.reasoning += event.reasoning_tokens
                self.accepted += event.accepted_draft_tokens
                self.rejected += event.rejected_draft_tokens
                self.prefill_seconds += event.prefill_seconds
                self.decode_seconds += event.decode_seconds


class Encoder(ABC):
    """A stream is `start`, `feed` for each event, then `end` or `fail`. Otherwise there is only `whole`."""

    media_type = "text/event-stream; charset=utf-8"

    def __init__(self, session: Session, requests: Sequence[Request], streamed: bool | None) -> None:
        """Prepares the requests, and so raises every refusal."""
        self.prompts = [session.prepare(request) for request in requests]
        self.streamed = bool(streamed)
        self.model = session.name
        self.tokenizer = session.tokenizer
        self.created = int(time.time())
        self.usage = Usage()

    def encode(self, events: Iterable[Event]) -> str:
        frames: list[str] = []
        for event in events:
            self.usage.count(event)
            frames += self.feed(event)
        return "".join(frames)

    def whole(self, events: Sequence[Event]) -> Json:
        for event in events:
            self.usage.count(event)
        return self.fold(events)

    def start(self) -> str:
        return ""

    @abstractmethod
    def feed(self, event: Event) -> Iterable[str]: ...

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    @abstractmethod
    def end(self) -> str: ...

    @abstractmethod
    def fail(self, failure: Failure) -> str: ...

    @abstractmethod
    def fold(self, events: Sequence[Event]) -> Json:
        """The reply that is not streamed."""

    def logprob(self, score: Score) -> dict[str, Any]:
        """One token's entry, as OpenAI's chat and Ollama both give it, with the id added."""

        def entry(token: int, logprob: float) -> dict[str, Any]:
            piece = self.tokenizer.piece(token)
            return {"id": token, "token": spelling(piece), "bytes": list(piece), "logprob": logprob}

        return entry(score.token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}

    def logprobs(self, tokens: Iterable[Token]) -> list[dict[str, Any]]:
        """The entries of a reply's tokens. The end token is not part of the reply."""
        return [self.logprob(token.score) for token in tokens if token.score and token.part != "end"]


Handler = Callable[[Fields, Session], Encoder | Json]


@dataclass(frozen=True)
class Wire:
    routes: tuple[tuple[str, str, Handler], ...]  # method, path, handler
    prefixes: tuple[str, ...]  # paths that take this format's errors
    error: Callable[[Failure], Json]


def sse(data: Json, event: str | None = None) -> str:
    return f"event: {event}\ndata: {dumps(data)}\n\n" if event else f"data: {dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def spelling(piece: bytes) -> str:
    """A token that holds part of a character has no text, and is spelt as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
