"""The routes of llama.cpp's server: raw completion, fill in the middle, the chat template and embeddings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, ConfigDict, Field

from hybrid.events import Embedded, Event, Finished, Text, Token
from hybrid.kernels.tensor import Floats
from hybrid.reply import fold
from hybrid.request import Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import chat, embeddings, openai, shared
from hybrid.serve.protocols.chat import ChatRequest
from hybrid.serve.protocols.completions import Prompts
from hybrid.serve.protocols.embeddings import Embeddings, EmbeddingsRequest, Vector
from hybrid.serve.protocols.encoder import Encoder, TokenLogprob, sse
from hybrid.serve.protocols.openai import ChoicesRequest, OpenAIError, Timings
from hybrid.serve.protocols.protocol import HELLO, Generation, Protocol
from hybrid.serve.schema import Body, Integer, Items, ReplyBody, ReplyList, Strings, omitted
from hybrid.session import Session
from hybrid.text.infill import InfillRequest

PROTOCOL = Protocol("llama.cpp", openai.error)


class LlamaRequest(ChoicesRequest):
    """The fields that `/completion` and `/infill` share."""

    UNSUPPORTED: ClassVar[dict[str, Any]] = ChoicesRequest.UNSUPPORTED | {
        "n": 1,
        "n_cmpl": 1,
        "post_sampling_probs": False,
        "image_data": None,
    }

    n_probs: Integer = Field(default=0, description="Scores each token, with this many alternatives.")
    return_tokens: bool = False
    n_indent: Integer = Field(default=0, ge=0, description="Ends before a line that is indented less.")
    t_max_predict_ms: float = Field(default=0, description="Ends after this long, once a line is whole.")
    response_fields: Strings = Field(default_factory=list, description="Only these, as in timings/prompt_n.")


class LlamaCompletionRequest(LlamaRequest):
    prompt: Prompts = Field(description="Text or token ids.")


class ExtraFile(Body):
    text: str
    filename: str = "tmp"


class LlamaInfillRequest(LlamaRequest):
    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] = Field(default_factory=list, description="Other files, as context.")
    prompt: str = Field(default="", description="Follows `input_prefix`.")
    samplers: Strings | None = Field(default=None, description="`infill` among them means greedy by default.")


class LlamaCompletion(ReplyBody):
    """A whole reply or one event of a stream. With `response_fields`, a reply has those alone."""

    model_config = ConfigDict(extra="allow")

    content: str | None = omitted()
    tokens: list[int] | None = omitted()
    completion_probabilities: list[TokenLogprob] | None = omitted()
    stop: bool | None = omitted()
    model: str | None = omitted()
    stop_type: Literal["eos", "word", "limit"] | None = omitted()
    stopping_word: str | None = omitted()
    truncated: bool | None = omitted()
    tokens_predicted: int | None = omitted()
    tokens_evaluated: int | None = omitted()
    tokens_cached: int | None = omitted()
    timings: Timings | None = omitted()


class AppliedTemplate(ReplyBody):
    prompt: str


EVENTS = (LlamaCompletion, OpenAIError)


@PROTOCOL.post("/completion", LlamaCompletion, events=EVENTS, example={"prompt": "Hello", "n_predict": 16})
def completion(body: LlamaCompletionRequest, session: Session) -> Generation:
    """Continues a raw prompt."""
    (prompt,) = shared.prompts(body, body.prompt, most=1)
    request, names = generation(body)
    return Generation([replace(request, prompt=prompt)], LlamaEncoder(session, body), names)


@PROTOCOL.post(
    "/infill",
    LlamaCompletion,
    events=EVENTS,
    example={"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 16},
)
def infill(body: LlamaInfillRequest, session: Session) -> Generation:
    """Writes what belongs between a prefix and a suffix."""
    request, names = generation(body)
    layout = shared.infill(session, "input_suffix")
    if "infill" in (body.samplers or ()) and body.temperature is None:  # that sampler is nearly greedy
        request = replace(request, sampling=replace(request.sampling, temperature=0.0))
    files = [(file.filename, file.text) for file in body.input_extra]
    request = layout.apply(request, body.input_prefix + body.prompt, body.input_suffix, files)
    return Generation([request], LlamaEncoder(session, body), names)


def generation(body: LlamaRequest) -> tuple[Request, dict[str, str]]:
    """Returns a request that lacks only its prompt, and the client's names for its fields."""
    names = {"logprobs": "n_probs"}
    request = replace(openai.generation(body, names), logprobs=body.n_probs or None)
    if body.n_indent or body.t_max_predict_ms > 0:
        seconds = body.t_max_predict_ms / 1000 if body.t_max_predict_ms > 0 else None
        request = InfillRequest(**vars(request), min_indent=body.n_indent, max_seconds=seconds)
    return request, names


@PROTOCOL.post("/apply-template", AppliedTemplate, example={"messages": HELLO})
def apply_template(body: ChatRequest, session: Session) -> AppliedTemplate:
    """Gives the prompt that a chat request would have, without running the model."""
    asked = chat.chat(body, session)
    tokens = shared.rendered_tokens(asked.requests[0], asked.names, session)
    return AppliedTemplate(prompt=session.tokenizer.decode(tokens))


class LlamaEncoder(Encoder):
    """Sends each piece of text with the tokens since the last, then the totals."""

    def __init__(self, session: Session, body: LlamaRequest) -> None:
        super().__init__(session, body.stream)
        self.with_ids, self.wanted = body.return_tokens or body.stream, body.response_fields
        self.tokens: list[Token] = []  # not yet sent

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Token():
                self.tokens.append(event)
            case Text():
                yield sse(LlamaCompletion(**self.part(event.text), stop=False))
            case Finished():
                yield sse(self.last("", event))

    def part(self, text: str) -> dict[str, Any]:
        tokens, self.tokens = self.tokens, []
        ids = [token.id for token in tokens] if self.with_ids else []
        return {"content": text, "tokens": ids, "completion_probabilities": self.logprobs(tokens) or None}

    def last(self, text: str, finished: Finished) -> LlamaCompletion:
        word = finished.stop or ""
        whole = LlamaCompletion(
            **self.part(text),
            stop=True,
            model=self.model,
            stop_type="limit" if finished.reason == "length" else "word" if word else "eos",
            stopping_word=word,
            truncated=False,
            tokens_predicted=self.usage.completion,
            tokens_evaluated=self.usage.prompt,
            tokens_cached=self.usage.cached,
            timings=openai.timings(self.usage),
        )
        if not self.wanted:
            return whole
        flat = whole.model_dump()
        flat |= {f"timings/{name}": value for name, value in flat["timings"].items()}
        return LlamaCompletion(**{name: flat[name] for name in self.wanted if name in flat})

    def fail(self, failure: ApiError) -> str:
        return sse(openai.error(failure))

    def fold(self, events: Sequence[Event]) -> LlamaCompletion:
        choice = fold(events).choices[0]
        self.tokens = list(choice.tokens)
        return self.last(choice.text, choice.finished)


class LlamaEmbeddingRequest(EmbeddingsRequest):
    input: Prompts = Field(
        validation_alias=AliasChoices("input", "content"),
        description="Text, this model's token ids, or a list of either.",
    )
    embd_normalize: Integer = Field(
        default=2, ge=-1, le=16, description="-1: none. 0: to 16 bits. Else the norm's order."
    )


class LlamaEmbedding(ReplyBody):
    index: int
    embedding: list[Vector] = Field(description="One row: the pooled vector.")


class LlamaEmbeddings(ReplyList[LlamaEmbedding]):
    pass


@PROTOCOL.post("/embedding", LlamaEmbeddings, example={"content": "Hello"}, kind="embedding")
def embedding(body: LlamaEmbeddingRequest, session: Session) -> Generation:
    """Embeds one or more inputs."""
    body.refuse(encoding_format="float")
    field = body.key("input")

    def reply(events: Sequence[Event]) -> LlamaEmbeddings:
        rows = (
            normalised(each, body.dimensions, body.embd_normalize) for each in embeddings.embedded(events)
        )
        return LlamaEmbeddings([LlamaEmbedding(index=at, embedding=[row]) for at, row in enumerate(rows)])

    inputs = shared.prompts(body, body.input, field, embeddings.MAX_INPUTS)
    return embeddings.embedding(session, field, inputs, reply, dimensions=body.dimensions)


@PROTOCOL.post("/embeddings", LlamaEmbeddings | Embeddings, example={"content": "Hello"}, kind="embedding")
def either_embedding(body: LlamaEmbeddingRequest, session: Session) -> Generation:
    """Embeds `content` as /embedding does, or `input` as /v1/embeddings does."""
    if body.key("input") == "content":
        return embedding(body, session)
    body.refuse(embd_normalize=2)
    return embeddings.embeddings(body, session)


def normalised(embedded: Embedded, dimensions: int | None, order: int) -> Floats:
    vector = np.frombuffer(embedded.values, np.float32)[:dimensions].astype(np.float64)
    norm = 1 if order < 0 else np.linalg.norm(vector, order) if order else np.abs(vector).max() / 32760
    return np.asarray(vector / (norm or 1), np.float32)
