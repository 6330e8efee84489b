"""Checks the ranges and limits of settings and requests. `text/` checks prompts, tools and schemas."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from os import PathLike

from hybrid.errors import RequestError, UsageError
from hybrid.request import EFFORTS, Request, Sampling
from hybrid.settings import (
    BACKENDS,
    DRAFT_MODES,
    HOST_BACKENDS,
    KV_TYPES,
    MAX_DRAFT,
    MAX_IMAGE_TOKENS,
    MAX_PARALLEL,
    POOLINGS,
    TOOL_FORMATS,
    Settings,
)

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 100
MAX_THREADS = 1024
MAX_NESTING = 100  # levels of JSON

CONSTRAINTS = ("json", "regex", "choice", "grammar")
SETTING_CHOICES = {
    "backend": BACKENDS,
    "gpu": (None, True, False),
    "images": (True, False),
    "kv_type": KV_TYPES,
    "tool_format": ("auto", *TOOL_FORMATS),
    "draft_backend": (None, *BACKENDS),
    "pooling": (None, *POOLINGS),
}

# The kind of number, the least and the most. Bounds on reals keep float32 logits finite.
Range = tuple[type, float, float]
COUNT: Range = (Integral, 0, math.inf)
BIAS: Range = (Real, -10_000, 10_000)
SETTING_RANGES: dict[str, Range] = {
    "device": COUNT,
    "gpu_layers": COUNT,
    "gpu_memory": (Integral, 1, math.inf),
    "threads": (Integral, 1, MAX_THREADS),
    "context_length": (Integral, 2, 2**31 - 1),
    "cache_ram": COUNT,
    "cache_disk": COUNT,
    "draft_max": (Integral, 0, MAX_DRAFT),
    "draft_device": COUNT,
    "parallel": (Integral, 1, MAX_PARALLEL),
    "image_tokens": (Integral, 1, MAX_IMAGE_TOKENS),
}
REQUEST_RANGES: dict[str, Range] = {
    "max_tokens": COUNT,
    "thinking_budget": COUNT,
    "n": (Integral, 1, MAX_CHOICES),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
}
SAMPLING_RANGES: dict[str, Range] = {
    "temperature": (Real, 0, 100),
    "top_k": COUNT,
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -100, 100),
    "frequency_penalty": (Real, -100, 100),
    "repeat_penalty": (Real, 0.01, 100),
    "repeat_last_n": (Integral, -1, 2**31 - 1),
    "repeat_slope": (Real, 0, 100),
    "seed": (Integral, -(2**63), 2**64 - 1),
}


def fault(value: object, allowed: Range) -> str | None:
    """Says what is wrong with a number, as the end of a sentence; None if nothing is. NaN is in no range."""
    kind, least, most = allowed
    if isinstance(value, kind) and not isinstance(value, bool) and least <= value <= most:  # type: ignore[operator]
        return None
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to the limit of {most}"
    return f"is {value!a:.40}; it must be a {'whole ' if kind is Integral else ''}number {bounds}"


def check_settings(settings: Settings) -> None:
    for name, choices in SETTING_CHOICES.items():
        if (value := getattr(settings, name)) not in choices:
            listed = ", ".join(str(choice) for choice in choices if choice is not None)
            raise UsageError(f"{flag(name)} is {value!a:.40}; it must be one of {listed}")
    for name, allowed in SETTING_RANGES.items():
        value, optional = getattr(settings, name), getattr(Settings, name) is None
        if not (optional and value is None) and (wrong := fault(value, allowed)):
            raise UsageError(f"{flag(name)} {wrong}")
    if not isinstance(settings.chat_template, str | None):
        raise UsageError("chat_template must be the template's source, as a string")
    if not isinstance(settings.draft, str) or not settings.draft:
        raise UsageError(f"--draft is {settings.draft!a:.40}; it must be {', '.join(DRAFT_MODES)} or a model")
    if not isinstance(settings.mmproj, str | PathLike | None):
        raise UsageError(f"--mmproj is {settings.mmproj!a:.40}; it must be a file's path")
    if settings.mmproj is not None and not settings.images:
        raise UsageError("--no-images contradicts --mmproj")
    if settings.gpu and settings.backend in HOST_BACKENDS:
        raise UsageError(f"--gpu contradicts --backend {settings.backend}")
    if settings.cpu_experts not in (None, "all") and (wrong := fault(settings.cpu_experts, COUNT)):
        raise UsageError(f"--cpu-experts {wrong}, or all")
    if settings.gpu_layers == 0 and (settings.gpu or settings.backend == "cuda"):
        raise UsageError(f"--gpu-layers 0 contradicts {'--gpu' if settings.gpu else '--backend cuda'}")
    for name in ("backend", "draft_backend"):
        if settings.gpu is False and getattr(settings, name) == "cuda":
            raise UsageError(f"--no-gpu contradicts {flag(name)} cuda")
    for name in ("draft_backend", "draft_device"):
        if settings.draft in DRAFT_MODES and getattr(settings, name) is not None:
            raise UsageError(f"{flag(name)} is for a draft model, but --draft is {settings.draft}")
    on_host = settings.gpu is False or (settings.draft_backend or settings.backend) in HOST_BACKENDS
    if on_host and settings.draft_device is not None:
        raise UsageError("--draft-device picks a GPU, but the draft model is to run on the CPU")


def flag(name: str) -> str:
    """Returns the command line's flag for a field."""
    return "--" + name.replace("_", "-")


def check_request(request: Request, vocab: int) -> None:
    for name, allowed in REQUEST_RANGES.items():
        value = getattr(request, name)
        if (value is not None or name == "n") and (wrong := fault(value, allowed)):
            raise RequestError.at(name, wrong)
    for name in ("thinking", "parallel_tool_calls", "ignore_eos", "prompt_logprobs"):
        if (value := getattr(request, name)) not in (None, True, False):
            raise RequestError.at(name, f"is {value!a:.40}; it must be true or false")
    if request.tool_choice not in ("auto", "none", "required"):
        raise RequestError.at(
            "tool_choice", f"is {request.tool_choice!a:.40}; it must be auto, none or required"
        )
    if not isinstance(request.default_system, str):
        raise RequestError.at("default_system", "must be a string")
    if not isinstance(request.tools, Sequence):
        raise RequestError.at("tools", "must be a list")
    if not isinstance(request.template_kwargs, Mapping):
        raise RequestError.at("template_kwargs", "must map names to values")
    if request.constraint is not None and getattr(request.constraint, "kind", None) not in CONSTRAINTS:
        raise RequestError.at("constraint", f"must be a Constraint of one kind: {', '.join(CONSTRAINTS)}")
    if (effort := request.reasoning_effort) not in (None, *EFFORTS):
        raise RequestError.at("reasoning_effort", f"must be one of {', '.join(EFFORTS)}, not {effort!a:.40}")
    for name in ("thinking_budget", "reasoning_effort", "tool_name"):
        if request.messages is None and getattr(request, name) is not None:
            raise RequestError.at(name, "needs messages: a raw prompt's reply is not parsed")
    check_ids(request.context, vocab, "context")
    check_stops(request.stop)
    check_sampling(request.sampling, vocab)


def check_ids(ids: object, vocab: int, name: str) -> None:
    if not isinstance(ids, Iterable) or isinstance(ids, bytes | Mapping):
        raise RequestError.at(name, "must be a list of token ids")
    for token in ids:
        if not (type(token) is int and 0 <= token < vocab) and fault(token, (Integral, 0, vocab - 1)):
            raise RequestError.at(name, f"holds {token!a:.40}, but the vocabulary is 0 to {vocab - 1}")


def check_stops(stops: Sequence[str]) -> None:
    if isinstance(stops, str) or not isinstance(stops, Sequence):
        raise RequestError.at("stop", "must be a list of strings")
    if len(stops) > MAX_STOPS:
        raise RequestError(f"there are {len(stops)} stop strings; the limit is {MAX_STOPS}", "stop")
    for stop in stops:
        if not isinstance(stop, str) or not stop:
            raise RequestError(f"a stop string is {stop!a:.40}; it must be text, and not empty", "stop")
        if len(stop) > MAX_STOP_LENGTH:
            raise RequestError(
                f"a stop string has {len(stop)} characters; the limit is {MAX_STOP_LENGTH}", "stop"
            )


def check_sampling(sampling: Sampling, vocab: int) -> None:
    for name, allowed in SAMPLING_RANGES.items():
        if (value := getattr(sampling, name)) is not None and (wrong := fault(value, allowed)):
            raise RequestError.at(name, wrong)
    if not isinstance(sampling.logit_bias, Mapping):
        raise RequestError.at("logit_bias", "must map token ids to numbers")
    check_ids(list(sampling.logit_bias), vocab, "logit_bias")
    for token, bias in sampling.logit_bias.items():
        if wrong := fault(bias, BIAS):
            raise RequestError(f"the logit_bias of token {token} {wrong}", "logit_bias")
