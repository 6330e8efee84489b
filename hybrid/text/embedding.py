"""Prepares the inputs of an embedding model, and shapes its vectors."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from hybrid.errors import ContextLengthError, RequestError
from hybrid.events import Embedded
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.header import ModelFile
from hybrid.models.config import Config
from hybrid.request import Request
from hybrid.text.tokenizer import Tokenizer, check_text


@dataclass(frozen=True)
class EmbeddingRequest(Request):
    """A request for the embedding of `prompt`. Its events are Started, Progress, Embedded and Finished."""

    max_tokens: int | None = 0
    dimensions: int | None = None  # only checked here; `unit_vector` applies it
    truncate: bool = False  # whether a text that is too long loses its end, or is refused


class EmbeddingInputs:
    """Tokenises what an embedding model is given, and refuses requests meant for the other kind of model."""

    def __init__(self, file: ModelFile, config: Config, tokenizer: Tokenizer, context_length: int) -> None:
        self._config, self._tokenizer, self._context_length = config, tokenizer, context_length
        ends = file.metadata.get("tokenizer.ggml.add_eos_token") is True
        self._first = list(tokenizer.start_tokens)
        self._last = [tokenizer.eos] if ends and tokenizer.eos is not None else []

    def resolve(self, request: Request) -> Request:
        """Returns the request, with an embedding's text as token ids."""
        if not isinstance(request, EmbeddingRequest):
            if self._config.pooling:
                raise RequestError(
                    "this is an embedding model, which writes no text; name a chat model, "
                    "or ask this one through /v1/embeddings, /api/embed or Session.embed",
                    "model",
                )
            return request
        if not self._config.pooling:
            raise RequestError(
                "this model gives no embeddings, as its file declares no pooling; use an embedding model "
                "such as qwen3-embedding:0.6b, which `hybrid serve` can hold beside this one",
                "model",
            )
        self._check_dimensions(request.dimensions)
        if not isinstance(request.prompt, str):
            return request
        return replace(request, prompt=self._tokens(request.prompt, request.truncate))

    def _check_dimensions(self, count: Any) -> None:
        most = self._config.hidden
        if count is not None and (
            type(count) is bool or not isinstance(count, Integral) or not 0 < int(count) <= most
        ):
            raise RequestError(f"dimensions is {count!a:.40}; it must be from 1 to {most}", "dimensions")

    def _tokens(self, text: str, truncate: bool) -> list[int]:
        check_text(text, "prompt")
        room = max(self._context_length - 1 - len(self._first) - len(self._last), 0)
        while True:
            try:
                tokens = self._tokenizer.encode_prompt(text, self._context_length)
                break
            except ContextLengthError:  # far too long to tokenise whole
                if not truncate:
                    raise
                text = text[: len(text) * 3 // 4]
        return [*self._first, *(tokens[:room] if truncate else tokens), *self._last]


def unit_vector(embedded: Embedded, dimensions: int | None = None) -> Floats:
    """Returns the first `dimensions` values of an embedding, scaled to a length of 1."""
    vector = np.frombuffer(embedded.values, np.float32)[:dimensions]
    return np.asarray(vector / max(float(np.linalg.norm(vector.astype(np.float64))), 1e-12), np.float32)
