"""Fills in what a request leaves unset, from a server's flags or an Ollama model's parameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from hybrid.request import Json, Request, Sampling
from hybrid.text.defaults import overlay
from hybrid.validate import check_request

REQUEST_FLAGS = ("thinking", "thinking_budget", "reasoning_effort", "max_tokens", "stop")
SAMPLING_FLAGS = tuple(field.name for field in fields(Sampling))
FLAGS = ("system", *REQUEST_FLAGS, *SAMPLING_FLAGS)
UNSET = Request()


@dataclass(frozen=True)
class Preset:
    """Defaults that rank below a request's own fields, and above the model's recommended sampling."""

    system: str = ""
    request: Request = UNSET
    examples: Sequence[Json] = ()

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Takes those of the values that are named in FLAGS, and `examples`, and checks their ranges."""
        sampling = Sampling(**{name: values[name] for name in SAMPLING_FLAGS if name in values})
        request = Request(
            sampling=sampling, **{name: values[name] for name in REQUEST_FLAGS if name in values}
        )
        check_request(replace(request, messages=()), vocab=0)
        return cls(values.get("system", ""), request, values.get("examples", ()))

    @property
    def thinks(self) -> bool:
        """Whether the defaults turn thinking on."""
        own = self.request
        return own.reasoning_effort not in (None, "none") if own.thinking is None else own.thinking

    def fill(self, request: Request) -> Request:
        """Returns the request, with these defaults in the fields that it leaves unset."""
        request = replace(
            request,
            default_system=request.default_system or self.system,
            examples=request.examples or self.examples,
        )
        if (own := self.request) == UNSET:
            return request
        request = replace(
            request,
            sampling=overlay(own.sampling, request.sampling),
            max_tokens=own.max_tokens if request.max_tokens is None else request.max_tokens,
            stop=request.stop or own.stop,
        )
        arguments = request.template_kwargs
        if request.messages is None or request.reasoning_effort or "reasoning_effort" in arguments:
            return request  # an effort decides both the switch and the budget
        if request.thinking is None and "enable_thinking" not in arguments:
            request = replace(request, thinking=own.thinking)
        if request.thinking_budget is None:
            request = replace(request, thinking_budget=own.thinking_budget)
        return replace(request, reasoning_effort=own.reasoning_effort)
