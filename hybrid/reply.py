"""Folds the events of one request into a whole reply."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar

from hybrid.events import (
    Event,
    Finished,
    FinishReason,
    PromptScored,
    Reasoning,
    Score,
    Started,
    Text,
    Token,
    ToolArguments,
    ToolEnd,
    ToolStart,
)
from hybrid.request import Json

T = TypeVar("T")


@dataclass(frozen=True)
class ToolCall:
    """A call to a tool. `arguments` is a JSON object as text, or only its start if not `complete`."""

    name: str
    arguments: str
    complete: bool = True


@dataclass(frozen=True)
class Choice:
    """One of the `n` answers to a request."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[Token, ...]
    finished: Finished

    def message(self) -> dict[str, Any]:
        """Returns the assistant's message, to append to a conversation. A cut-off call is left out."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        calls = [
            {"id": f"call_{i}", "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for i, c in enumerate(self.tool_calls)
            if c.complete
        ]
        return message | {"tool_calls": calls} if calls else message


@dataclass(frozen=True)
class Reply:
    """A request's whole result. `text` and the other properties are those of the first choice."""

    prompt_tokens: int
    cached_tokens: int
    prompt_scores: tuple[Score, ...] | None
    choices: tuple[Choice, ...]
    messages: list[Json] = field(default_factory=list, repr=False, compare=False)  # a chat's, with this reply

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.choices[0].tokens]

    @property
    def finish_reason(self) -> FinishReason:
        return self.choices[0].finished.reason

    def message(self) -> dict[str, Any]:
        return self.choices[0].message()

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True)
class ParsedReply(Reply, Generic[T]):
    """The reply to a chat that has a `response_format`."""

    parse: Callable[[Reply], T] = field(repr=False, compare=False)

    @cached_property
    def parsed(self) -> T:
        """The answer, as that type. Raises ReplyError if it was cut off, or fails the type's own checks."""
        return self.parse(self)


def fold(events: Iterable[Event]) -> Reply:
    """Gathers events into a reply. Those after the last `Finished` belong to no choice, and are dropped."""
    started, scores = Started(0, 0), None
    choices: list[Choice] = []
    held: list[Event] = []
    for event in events:
        match event:
            case Started():
                started = event
            case PromptScored():
                scores = event.scores
            case Finished():
                choices.append(fold_choice(held, event))
                held = []
            case _:
                held.append(event)
    return Reply(started.prompt_tokens, started.cached_tokens, scores, tuple(choices))


def fold_choice(events: list[Event], finished: Finished) -> Choice:
    names = {event.index: event.name for event in events if isinstance(event, ToolStart)}
    arguments = [event for event in events if isinstance(event, ToolArguments)]
    ended = {event.index for event in events if isinstance(event, ToolEnd)}
    return Choice(
        text="".join(event.text for event in events if isinstance(event, Text)),
        reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
        tool_calls=tuple(
            ToolCall(name, "".join(piece.text for piece in arguments if piece.index == index), index in ended)
            for index, name in names.items()
        ),
        tokens=tuple(event for event in events if isinstance(event, Token)),
        finished=finished,
    )
