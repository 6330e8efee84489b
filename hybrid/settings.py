"""Declares a session's settings: the arguments of `hybrid.load`, and the flags that the verbs share."""

from dataclasses import dataclass
from os import PathLike
from typing import Literal

HOST_BACKENDS = ("cpu", "numpy")
BACKENDS = ("auto", "cuda", *HOST_BACKENDS)
KV_TYPES = ("auto", "f16", "q8_0")
TOOL_FORMATS = ("qwen3_coder", "hermes")  # each names a module of `text/parse`
POOLINGS = ("last", "mean")
IMAGE_TOKENS, MAX_IMAGE_TOKENS = 1024, 16_384  # for one image: the default cap, and Qwen's own
MAX_PARALLEL = 32  # requests in one step
MAX_DRAFT = 31  # tokens in one draft
DRAFT_MODES = ("auto", "off", "ngram", "mtp")  # any other `draft` names a model


@dataclass(frozen=True)
class Settings:
    backend: str = "auto"  # auto, cuda, cpu or numpy
    gpu: bool | None = None  # True insists on a GPU; False never touches one
    device: int = 0
    threads: int | None = None  # None: the physical cores that this process may use
    context_length: int | None = None  # None: the file's
    kv_type: str = "auto"  # auto (int16 on `cpu`, float16 on `cuda`), f16 or q8_0
    offline: bool = False
    chat_template: str | None = None  # Jinja source that replaces the file's
    tool_format: str = "auto"  # auto, qwen3_coder or hermes
    cache_ram: int | None = None  # bytes; None: a share of the machine's memory
    cache_disk: int | None = None  # bytes; None: the default budget; 0: no disk cache
    draft: str = "auto"  # auto, off, ngram, mtp or a model
    draft_max: int | None = None
    draft_backend: str | None = None
    draft_device: int | None = None
    mmproj: str | PathLike[str] | None = None  # the vision encoder's file; None: the model's own
    images: bool = True  # False neither downloads nor loads a vision encoder, and refuses images
    image_tokens: int = IMAGE_TOKENS  # the most for one image
    gpu_layers: int | None = None  # the last so many go on the GPU; None: as many as fit
    cpu_experts: int | Literal["all"] | None = None  # layers whose routed experts stay on the CPU
    gpu_memory: int | None = None  # bytes of the GPU that the model may take
    parallel: int = 1  # the requests that may advance together
    pooling: str | None = None  # last or mean makes it an embedding model; None: as the file says
    base: str | None = None  # the model that a LoRA adapter goes into; None: the one that its config names
