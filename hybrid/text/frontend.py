"""Turns a request into what the engine runs, without the model's weights."""

from dataclasses import dataclass

from hybrid.request import Request, Sampling
from hybrid.text.grammar import Grammar
from hybrid.text.prompt import Prompt


@dataclass(frozen=True)
class Prepared:
    """A request that will not be refused. `max_tokens` is clamped, and `sampling` has its defaults."""

    request: Request
    prompt: Prompt
    max_tokens: int
    sampling: Sampling
    grammar: Grammar | None
