"""Defines what a caller asks of a session, whichever verb or wire format it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

Json = Mapping[str, Any]

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[str, ...] = get_args(Effort)


@dataclass(frozen=True)
class Sampling:
    """How to pick each token. None takes the model's default."""

    temperature: float | None = None
    top_k: int | None = None  # 0: no limit
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None  # the penalties' range; -1: the whole context
    repeat_slope: float | None = None  # how much less the range's older tokens weigh
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class Constraint:
    """A shape that the answer must take: a JSON schema, a regex, a list of strings or a grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Json | str | Sequence[str]


@dataclass(frozen=True)
class Request:
    """A request to continue either `prompt` as it is, or `messages` as the chat template renders them.

    Messages and tools have the shapes of OpenAI's chat completions.
    """

    prompt: str | Sequence[int] | None = None
    messages: Sequence[Json] | None = None
    tools: Sequence[Json] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # with "required": the one tool to call
    parallel_tool_calls: bool = True
    thinking: bool | None = None  # None: the template's default
    thinking_budget: int | None = None  # tokens of reasoning before it is closed
    template_kwargs: Json = field(default_factory=dict)
    constraint: Constraint | None = None
    sampling: Sampling = Sampling()
    max_tokens: int | None = None  # None: whatever room is left; 0: only prefill
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    n: int = 1
    logprobs: int | None = None  # score each token, with this many alternatives
    prompt_logprobs: bool = False  # score the prompt's tokens too
    allowed_tools: Sequence[str] | None = None  # the only tools to call; the model is still shown them all
    reasoning_effort: str | None = None  # one of EFFORTS; for the template, or else it sets a budget
    open_paths: bool = False  # whether a string may name a file to attach; never for a stranger's request
    default_system: str = ""  # the system message of a conversation that starts with none
    examples: Sequence[Json] = ()  # messages that go after the leading system message
    context: Sequence[int] = ()  # an earlier prompt and its reply, without the end token, to go on from
