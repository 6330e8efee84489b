"""Models of OpenAI's text completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from hybrid.serve.schemas.base import Integer, Items, OneOf, Reply
from hybrid.serve.schemas.openai import ChoicesRequest, Envelope


def prompt_form(value: Any) -> int:
    """Picks the member of `Prompts` by a list's first item."""
    if not isinstance(value, list):
        return 0
    first = value[0] if value else None
    return 2 if isinstance(first, str) else 3 if isinstance(first, list) else 1


Prompts = Annotated[str | Items[Integer] | Items[str] | Items[Items[Integer]], OneOf(prompt_form)]


class CompletionRequest(ChoicesRequest):
    prompt: Prompts = Field(description="Text, token ids, or a list of either.")
    suffix: str = Field(default="", description="The text that follows the reply.")
    echo: bool = False
    logprobs: Annotated[Integer | bool, OneOf()] | None = None


class CompletionLogprobs(Reply):
    """A table with one entry in each column for each token. A prompt's first token has no score."""

    tokens: list[str] = Field(default_factory=list)
    token_ids: list[int] = Field(default_factory=list)
    bytes: list[list[int]] = Field(default_factory=list)
    token_logprobs: list[float | None] = Field(default_factory=list)
    top_logprobs: list[dict[str, float] | None] = Field(default_factory=list)
    text_offset: list[int] = Field(default_factory=list)


class CompletionChoice(Reply):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class Completion(Envelope):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]
