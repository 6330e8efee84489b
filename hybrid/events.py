"""Defines the events of a request: the one stream behind every wire format and the command line.

    Started  Progress*  PromptScored?  ( (Token | Reasoning | Text | Tool...)*  Finished ) for each choice

Choices come one after another. A `Token` precedes the text that it releases. No text is empty.
"""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Score:
    """A token's log-probability before any penalty, and the likeliest tokens in its place."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True)
class Started:
    """Opens the stream, with the prompt's length and how much of it came from the cache."""

    prompt_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class Progress:
    """Reports the prefill: `read` of the prompt's `total` tokens are done, cached ones included.

    While the vision encoder runs, `read` stands still, and `picture` is the share of that image that is done.
    """

    read: int
    total: int
    picture: float | None = None


@dataclass(frozen=True)
class PromptScored:
    """A score for every prompt token but the first."""

    scores: tuple[Score, ...]


@dataclass(frozen=True)
class Embedded:
    """An embedding model's pooled hidden state, as float32. It comes in place of any token."""

    values: bytes


@dataclass(frozen=True)
class Token:
    """A sampled token, an end token included. `part` is the part of the reply that it fell in."""

    id: int
    score: Score | None = None
    part: Literal["reasoning", "answer", "end"] = "answer"


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the reasoning."""

    text: str


@dataclass(frozen=True)
class Text:
    """The next piece of the answer."""

    text: str


@dataclass(frozen=True)
class ToolStart:
    """Opens a tool call. `index` counts the choice's calls from 0."""

    index: int
    name: str


@dataclass(frozen=True)
class ToolArguments:
    """The next piece of the call's arguments; the pieces join into a JSON object."""

    index: int
    text: str


@dataclass(frozen=True)
class ToolEnd:
    """Closes a tool call. A call that was cut off has none."""

    index: int


@dataclass(frozen=True)
class Finished:
    """Ends one choice. Only the first choice has `prefill_seconds`."""

    reason: FinishReason
    stop: str | None = None  # the stop string that matched
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_draft_tokens: int = 0
    rejected_draft_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0


Piece = Reasoning | Text | ToolStart | ToolArguments | ToolEnd
Event = Started | Progress | PromptScored | Embedded | Token | Piece | Finished
