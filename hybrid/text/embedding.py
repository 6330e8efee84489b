"""Prepares the inputs of embedding models and rerankers, and shapes their results."""

import logging
import re
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from hybrid.errors import RequestError
from hybrid.events import Embedded
from hybrid.kernels.tensor import Floats
from hybrid.modelfile.header import ModelFile
from hybrid.models.config import Config
from hybrid.request import Request
from hybrid.text.defaults import model_names
from hybrid.text.tokenizer import MAX_BYTES_PER_TOKEN, Tokenizer, check_text

log = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
# The prompt that Qwen3-Reranker was trained on. Its score is the probability of "yes" against "no".
RERANK_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the "
    'Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
RERANK_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
RERANK_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True)
class EmbeddingRequest(Request):
    """A request for the embedding of `prompt`. Its events are Started, Progress, Embedded and Finished."""

    max_tokens: int | None = 0
    dimensions: int | None = None  # only checked here; `unit_vector` applies it
    truncate: bool = False  # whether a text that is too long loses its end, or is refused


@dataclass(frozen=True)
class RerankRequest(Request):
    """A request for a document's relevance to a query. Its `Embedded` holds the logits of yes and no."""

    max_tokens: int | None = 0
    query: str = ""
    document: str = ""
    instruction: str | None = None  # what makes a document relevant; None: that it answers a web search
    shared: int = 0  # filled in with `prompt`: the number of tokens that come before the document


class EmbeddingInputs:
    """Tokenises what an embedding model or a reranker is given, and refuses requests of the wrong kind."""

    def __init__(self, file: ModelFile, config: Config, tokenizer: Tokenizer, context_length: int) -> None:
        self._config, self._tokenizer, self._context_length = config, tokenizer, context_length
        self._first, self._last = list(tokenizer.start_tokens), closing_tokens(file, config, tokenizer)

    def resolve(self, request: Request) -> Request:
        """Returns the request, with the text to embed or to judge as token ids."""
        pooling = self._config.pooling
        if isinstance(request, RerankRequest) and pooling in (None, "rank"):
            return self._rerank(request)
        if pooling == "rank":
            raise RequestError("this is a reranker; ask it through /v1/rerank or Session.rerank", "model")
        if not isinstance(request, EmbeddingRequest):
            if pooling:
                raise RequestError(
                    "this is an embedding model, which neither writes nor reranks; name another model, "
                    "or ask this one through /v1/embeddings, /api/embed or Session.embed",
                    "model",
                )
            return request
        if not pooling:
            raise RequestError(
                "this model gives no embeddings, as its file declares no pooling; use an embedding model "
                "such as qwen3-embedding:0.6b, or if this is one, say how it pools with --pooling",
                "model",
            )
        self._check_dimensions(request.dimensions)
        if not isinstance(request.prompt, str):
            return request
        tokens = (
            self._truncated(request.prompt) if request.truncate else self._encode(request.prompt, "prompt")
        )
        return replace(request, prompt=[*self._first, *tokens, *self._last])

    def labels(self) -> tuple[int, ...]:
        """Returns the rows of the head that give a reranker's logits of yes and no."""
        if self._config.pooling == "rank":
            return 0, 1
        return self._tokenizer.encode("yes")[0], self._tokenizer.encode("no")[0]

    def _rerank(self, request: RerankRequest) -> RerankRequest:
        instruction = RERANK_INSTRUCTION if request.instruction is None else request.instruction
        for name, text in {
            "query": request.query,
            "document": request.document,
            "instruction": instruction,
        }.items():
            if not isinstance(text, str):
                raise RequestError.at(name, "must be a string")
        head = self._first + self._tokenizer.encode(RERANK_OPENING)
        head += self._encode(f"<Instruct>: {instruction}\n<Query>: {request.query}\n<Document>:", "query")
        tail = self._encode(f" {request.document}", "document") + self._tokenizer.encode(RERANK_CLOSING)
        return replace(request, prompt=head + tail, shared=len(head))

    def _check_dimensions(self, count: Any) -> None:
        most = self._config.hidden
        if count is not None and (
            type(count) is bool or not isinstance(count, Integral) or not 0 < int(count) <= most
        ):
            raise RequestError.at("dimensions", f"is {count!a:.40}; it must be from 1 to {most}")

    def _encode(self, text: str, path: str) -> list[int]:
        check_text(text, path)
        return self._tokenizer.encode_prompt(text, self._context_length, special=False)

    def _truncated(self, text: str) -> list[int]:
        check_text(text, "prompt")
        most = max(self._context_length - 1 - len(self._first) - len(self._last), 0)
        start = text[: (most + 1) * MAX_BYTES_PER_TOKEN]  # no more can fit, so no more is worth encoding
        tokens = self._tokenizer.encode_prompt(start, special=False)
        if len(tokens) > most or len(start) < len(text):
            log.warning(
                "only the first %d tokens of a text were embedded; see --context-length",
                min(most, len(tokens)),
            )
        return tokens[:most]


def closing_tokens(file: ModelFile, config: Config, tokenizer: Tokenizer) -> list[int]:
    """Returns the end token that follows each text to embed, if the model was trained with one.

    Last-token pooling reads that token's state, so it is assumed unless the file says otherwise.
    Qwen3-Embedding's is <|endoftext|>, though some of its files name another or say that there is none.
    """
    ends = file.metadata.get("tokenizer.ggml.add_eos_token")
    is_qwens = any(
        re.search("(?i)qwen3.embedding", name) for name in model_names(file.metadata, file.paths[0].name)
    )
    if config.pooling == "last" and (is_qwens or ends is None):
        token = tokenizer.control.get(END_OF_TEXT, tokenizer.eos)
    else:
        token = tokenizer.eos if ends is True else None
    return [] if token is None else [token]


def relevance(embedded: Embedded) -> float:
    """Returns a reranker's score, from 0 to 1."""
    yes, no = np.frombuffer(embedded.values, np.float32).tolist()
    return float(np.exp(yes - np.logaddexp(yes, no)))


def unit_vector(embedded: Embedded, dimensions: int | None = None) -> Floats:
    """Returns the first `dimensions` values of an embedding, scaled to a length of 1."""
    vector = np.frombuffer(embedded.values, np.float32)[:dimensions]
    return np.asarray(vector / max(float(np.linalg.norm(vector.astype(np.float64))), 1e-12), np.float32)
