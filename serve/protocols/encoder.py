"""The base class of the encoders, which turn one request's events into a reply or a stream."""

import json
import secrets
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from hybrid.events import Event, Finished, Score, Started, Token
from hybrid.serve.api_error import ApiError
from hybrid.serve.json_pieces import json_pieces
from hybrid.serve.schema import ReplyBody
from hybrid.session import Session
from hybrid.text.frontend import Prepared

NDJSON = "application/x-ndjson"

# ASCII only: some clients also split lines at U+0085 and U+2028.
dumps = json.JSONEncoder(separators=(",", ":")).encode


class Logprob(ReplyBody):
    id: int
    token: str
    bytes: list[int]
    logprob: float


class TokenLogprob(Logprob):
    top_logprobs: list[Logprob]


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


class Encoder:
    """Encodes events. After `begin`, a stream calls `start`, `feed` for each event, then `end` or `fail`.

    A reply that is not streamed calls only `whole`.
    """

    media_type = "text/event-stream; charset=utf-8"

    def __init__(self, session: Session, streamed: bool) -> None:
        self.streamed = streamed
        self.model = session.name
        self.tokenizer = session.tokenizer
        self.created = int(time.time())
        self.usage = Usage()

    def begin(self, prompts: Sequence[Prepared]) -> None:
        """Takes note of the prepared requests whose events will follow."""
        self.prompts = prompts

    def refusal(self, failure: ApiError, headers: Mapping[str, str]) -> str | None:
        """Returns a whole stream to send in place of an error status, to a client that needs one."""
        return None

    def encode(self, events: Iterable[Event]) -> str:
        frames: list[str] = []
        for event in events:
            self.usage.count(event)
            frames += self.feed(event)
        return "".join(frames)

    def whole(self, events: Sequence[Event]) -> BaseModel:
        for event in events:
            self.usage.count(event)
        return self.fold(events)

    def start(self) -> str:
        return ""

    def feed(self, event: Event) -> Iterable[str]:
        return ()

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def end(self) -> str:
        return ""

    def fail(self, failure: ApiError) -> str:
        raise NotImplementedError

    def fold(self, events: Sequence[Event]) -> BaseModel:
        """Builds the reply that is not streamed, on a route that has one."""
        raise NotImplementedError

    def logprob(self, score: Score) -> TokenLogprob:
        """Returns one token's entry, as OpenAI's chat and Ollama both give it, with the id added."""

        def entry(token: int, logprob: float) -> Logprob:
            piece = self.tokenizer.piece(token)
            return Logprob(id=token, token=token_text(piece), bytes=list(piece), logprob=logprob)

        own, top = entry(score.token, score.logprob), [entry(*other) for other in score.top]
        return TokenLogprob(**dict(own), top_logprobs=top)

    def logprobs(self, tokens: Iterable[Token]) -> list[TokenLogprob]:
        """Returns the entries of a reply's tokens. The end token is not part of the reply."""
        return [self.logprob(token.score) for token in tokens if token.score and token.part != "end"]


class WholeEncoder(Encoder):
    """The encoder of a route that never streams. `reply` builds its answer from all the events."""

    def __init__(self, session: Session, reply: Callable[[Sequence[Event]], BaseModel]) -> None:
        super().__init__(session, streamed=False)
        self.reply = reply

    def fold(self, events: Sequence[Event]) -> BaseModel:
        return self.reply(events)


def sse(data: ReplyBody, event: str | None = None, exclude: set[str] | None = None) -> str:
    """Formats one server-sent event."""
    line = f"data: {''.join(json_pieces(data, dumps, exclude))}\n\n"
    return f"event: {event}\n{line}" if event else line


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def token_text(piece: bytes) -> str:
    """Returns a token's text, or its bytes in OpenAI's notation if it holds part of a character."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
