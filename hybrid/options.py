"""Types the keywords of the Python API, so that an editor completes them and `mypy` catches a misspelt one.

They are the fields of `Settings`, `Sampling` and `Request`. A request's option that is None counts as unset.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypedDict

from hybrid.request import Constraint, Effort, Json


class LoadOptions(TypedDict, total=False):
    backend: Literal["auto", "cuda", "cpu", "numpy"]
    gpu: bool | None
    device: int
    threads: int | None
    context_length: int | None
    kv_type: Literal["auto", "f16", "q8_0"]
    offline: bool
    chat_template: str | None
    tool_format: Literal["auto", "qwen3_coder", "hermes"]
    cache_ram: int | None
    cache_disk: int | None
    draft: str
    draft_max: int | None
    draft_backend: str | None
    draft_device: int | None
    mmproj: str | PathLike[str] | None
    images: bool
    image_tokens: int
    gpu_layers: int | None
    cpu_experts: int | Literal["all"] | None
    gpu_memory: int | None
    parallel: int
    pooling: Literal["last", "mean"] | None
    base: str | None


class GenerateOptions(TypedDict, total=False):
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    repeat_slope: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    max_tokens: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    n: int | None
    logprobs: int | None
    prompt_logprobs: bool | None
    constraint: Constraint | None
    cancel: threading.Event | None


class ChatOptions(GenerateOptions, total=False):
    system: str | None
    images: Any  # paths, bytes or Pillow images
    open_paths: bool | None
    tools: Sequence[Json | Callable[..., Any]] | None
    tool_choice: Literal["auto", "none", "required"] | None
    tool_name: str | None
    allowed_tools: Sequence[str] | None
    parallel_tool_calls: bool | None
    thinking: bool | None
    thinking_budget: int | None
    reasoning_effort: Effort | None
    template_kwargs: Json | None
