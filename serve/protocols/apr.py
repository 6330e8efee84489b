"""apr's plain routes for raw text and token ids, and `/props`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hybrid.events import Event, Text, Token
from hybrid.reply import Choice, fold
from hybrid.request import Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.limits import TOKEN_BYTES
from hybrid.serve.models import ServedModels
from hybrid.serve.protocols import chat, shared
from hybrid.serve.protocols.chat import ModelList
from hybrid.serve.protocols.encoder import Encoder, WholeEncoder, sse
from hybrid.serve.protocols.protocol import Generation, Protocol
from hybrid.serve.protocols.shared import SamplingFields
from hybrid.serve.schema import (
    Body,
    Empty,
    Integer,
    Items,
    JsonObject,
    OneOf,
    ReplyBody,
    Stops,
    aliased,
    omitted,
)
from hybrid.session import Session
from hybrid.text.meter import spend
from hybrid.text.preset import Preset
from hybrid.validate import check_ids

MAX_TEXTS = 10_000
DEFAULT_TOKENS = 50
PIECE_BYTES = 600  # that a token with its text takes while the reply is built


class AprRequest(Body):
    model_id: str | None = aliased("model_id", "model")


class GenerateFields(SamplingFields, AprRequest):
    UNSUPPORTED: ClassVar[dict[str, Any]] = SamplingFields.UNSUPPORTED | {"n": 1}

    max_tokens: Integer | None = Field(
        default=None, description=f"By default {DEFAULT_TOKENS}, or --max-tokens."
    )
    stop: Stops | None = None
    strategy: Literal["greedy", "top_k", "top_p"] | None = None
    stream: Any = Field(default=None, description="The route decides; this can only agree with it.")


class GenerateRequest(GenerateFields):
    prompt: Annotated[str | Items[Integer], OneOf()]


class BatchGenerateRequest(GenerateFields):
    prompts: Items[str]


class TokenizeRequest(AprRequest):
    text: str | None = aliased("text", "content")
    add_special: bool = Field(default=False, description="Starts with the BOS token, if the model uses one.")
    parse_special: bool = Field(default=True, description="Reads a control token's text as that token.")
    with_pieces: bool = Field(default=False, description="Gives `tokens` as ids with their texts.")


class BatchTokenizeRequest(AprRequest):
    texts: Items[str]


class DetokenizeRequest(AprRequest):
    token_ids: Items[Integer] | None = aliased("token_ids", "tokens")


class AprError(ReplyBody):
    error: str
    code: str


class Generated(ReplyBody):
    token_ids: list[int]
    text: str
    num_generated: int


class TokenEvent(ReplyBody):
    token_id: int
    text: str


class DoneEvent(ReplyBody):
    num_generated: int


class BatchGenerated(ReplyBody):
    results: list[Generated]


class TokenPiece(ReplyBody):
    id: int
    piece: str | list[int] = Field(description="Bytes, where the token holds part of a character.")


class Tokenized(ReplyBody):
    token_ids: list[int]
    num_tokens: int
    tokens: list[int] | list[TokenPiece] | None = omitted()  # for llama.cpp's clients, which send `content`


class BatchTokenized(ReplyBody):
    results: list[Tokenized]


class AprModel(ReplyBody):
    id: str
    name: str
    description: str
    format: Literal["gguf"] = "gguf"
    loaded: bool


class AprModels(ModelList):
    """OpenAI's list, with apr's beside it."""

    models: list[AprModel]


class Detokenized(ReplyBody):
    text: str


class Modalities(ReplyBody):
    vision: bool = Field(description="Whether the model takes images.")
    audio: bool = False


class Placement(ReplyBody):
    layers: int
    gpu_layers: int = Field(description="The last so many layers run on the GPU.")
    cpu_experts: int = Field(description="The first so many layers' routed experts run on the CPU.")
    gpu_tower: bool = Field(description="Whether a vision encoder would run on the GPU.")
    gpu_context: int = Field(description="The tokens that the GPU has room for before more must leave it.")
    gpu_bytes: int = Field(description="The GPU memory planned for all that.")


class GenerationSettings(ReplyBody):
    """The context length and the defaults, where llama.cpp's clients look for them."""

    n_ctx: int
    params: JsonObject


class Props(ReplyBody):
    model: str
    chat_template: str | None
    tool_format: str | None
    context_length: int
    n_ctx: int
    default_generation_settings: GenerationSettings
    total_slots: int = Field(description="The requests that may advance together: --parallel.")
    defaults: JsonObject = Field(description="The sampling of a chat request that sets none.")
    backend: str
    backend_detail: str
    placement: Placement
    kv_type: str
    modalities: Modalities
    drafting: JsonObject = Field(description="How speculative decoding is set up.")


def error(failure: ApiError) -> AprError:
    return AprError(error=failure.message, code=failure.code)


PROTOCOL = Protocol(
    "apr", error, prefixes=("/generate", "/stream/", "/batch/", "/tokenize", "/detokenize", "/props")
)


@PROTOCOL.post(
    "/stream/generate", None, events=(TokenEvent, DoneEvent, AprError), example={"prompt": "Hello"}
)
def stream_generate(body: GenerateRequest, session: Session) -> Generation:
    """Continues a raw prompt, as a stream of tokens."""
    return one_prompt(body, session, streamed=True)


@PROTOCOL.post("/generate", Generated, example={"prompt": "Hello"})
def generate(body: GenerateRequest, session: Session) -> Generation:
    """Continues a raw prompt, greedily unless a strategy or a temperature is given."""
    return one_prompt(body, session, streamed=False)


def one_prompt(body: GenerateRequest, session: Session, streamed: bool) -> Generation:
    request = replace(generation(body, session.preset, streamed), prompt=body.prompt)
    return Generation([request], GenerateEncoder(session, streamed), shared.sampling_names(body))


@PROTOCOL.post("/batch/generate", BatchGenerated, example={"prompts": ["Hello", "One, two,"]})
def batch_generate(body: BatchGenerateRequest, session: Session) -> Generation:
    """Continues raw prompts, one after another."""

    def reply(events: Sequence[Event]) -> BatchGenerated:
        return BatchGenerated(results=[generated(choice) for choice in fold(events).choices])

    request = generation(body, session.preset, streamed=False)
    names = shared.sampling_names(body) | {"prompt": "prompts"}
    requests = [replace(request, prompt=prompt) for prompt in shared.prompts(body, body.prompts, "prompts")]
    return Generation(requests, WholeEncoder(session, reply), names)


def generation(body: GenerateFields, preset: Preset, streamed: bool) -> Request:
    """Returns a request that lacks only its prompt. apr's own defaults rank below the server's."""
    body.refuse(stream=streamed)
    request = Request(
        sampling=shared.sampling(body),
        max_tokens=body.max_tokens,
        stop=body.stop or (),
        ignore_eos=body.ignore_eos,
    )
    request = preset.fill(request)
    temperature = 0.0 if body.strategy == "greedy" else request.sampling.temperature
    if temperature is None:
        temperature = 1.0 if body.strategy else 0.0
    return replace(
        request,
        sampling=replace(request.sampling, temperature=temperature),
        max_tokens=DEFAULT_TOKENS if request.max_tokens is None else request.max_tokens,
    )


def generated(choice: Choice) -> Generated:
    ids = [token.id for token in choice.tokens if token.part != "end"]
    return Generated(token_ids=ids, text=choice.text, num_generated=len(ids))


class GenerateEncoder(Encoder):
    """Sends an event for each token but the end token, once the next token shows that its text is whole."""

    token: int | None = None
    text = ""
    count = 0

    def feed(self, event: Event) -> Iterator[str]:
        if isinstance(event, Text):
            self.text += event.text
        elif isinstance(event, Token) and event.part != "end":
            yield self.flush()
            self.token, self.count = event.id, self.count + 1

    def flush(self) -> str:
        if self.token is None:
            return ""
        frame = sse(TokenEvent(token_id=self.token, text=self.text), "token")
        self.token, self.text = None, ""
        return frame

    def end(self) -> str:
        return self.flush() + sse(DoneEvent(num_generated=self.count), "done")

    def fail(self, failure: ApiError) -> str:
        return self.flush() + sse(error(failure), "error")

    def fold(self, events: Sequence[Event]) -> Generated:
        return generated(fold(events).choices[0])


@PROTOCOL.post("/tokenize", Tokenized, example={"text": "Hello"})
def tokenize(body: TokenizeRequest, session: Session) -> Tokenized:
    """Turns text into token ids."""
    tokenizer, text = session.tokenizer, body.need("text", body.text)
    check_size(body, "text", len(text))
    first = list(tokenizer.start_tokens) if body.add_special else []
    reply = tokenized(first + tokenizer.encode(text, body.parse_special))
    if body.with_pieces:
        spend(PIECE_BYTES * reply.num_tokens)
        reply.tokens = [token_piece(token, tokenizer.piece(token)) for token in reply.token_ids]
    elif body.key("text") == "content":
        reply.tokens = reply.token_ids
    return reply


@PROTOCOL.post("/batch/tokenize", BatchTokenized, example={"texts": ["Hello", "Goodbye"]})
def batch_tokenize(body: BatchTokenizeRequest, session: Session) -> BatchTokenized:
    """Turns texts into token ids."""
    shared.prompts(body, body.texts, "texts", MAX_TEXTS)
    check_size(body, "texts", sum(map(len, body.texts)))
    return BatchTokenized(results=[tokenized(session.tokenizer.encode(text)) for text in body.texts])


def check_size(body: AprRequest, field: str, characters: int) -> None:
    if characters > shared.MAX_COUNTED:
        raise body.error(field, f"has {characters} characters, over the limit of {shared.MAX_COUNTED}")


def tokenized(ids: list[int]) -> Tokenized:
    spend(TOKEN_BYTES * len(ids))
    return Tokenized(token_ids=ids, num_tokens=len(ids))


def token_piece(token: int, piece: bytes) -> TokenPiece:
    try:
        return TokenPiece(id=token, piece=piece.decode())
    except UnicodeDecodeError:
        return TokenPiece(id=token, piece=list(piece))


@PROTOCOL.get("/models", AprModels)
def models(body: Empty, served: ServedModels) -> AprModels:
    """Lists the server's models, in OpenAI's shape and in apr's."""
    own = [
        AprModel(
            id=each.name, name=each.name, description=each.facts().architecture, loaded=bool(each.session)
        )
        for each in served.listed()
    ]
    return AprModels(**dict(chat.models(body, served)), models=own)


@PROTOCOL.post("/detokenize", Detokenized, example={"token_ids": [40, 41]})
def detokenize(body: DetokenizeRequest, session: Session) -> Detokenized:
    """Turns token ids into text."""
    ids = body.need("token_ids", body.token_ids)
    check_ids(ids, session.tokenizer.size, body.name("token_ids"))
    return Detokenized(text=session.tokenizer.decode(ids))


@PROTOCOL.get("/props", Props)
def props(body: Empty, session: Session) -> Props:
    """Describes the model and the settings in force."""
    length, defaults = session.context_length, asdict(session.defaults)
    return Props(
        model=session.name,
        chat_template=session.prompt_builder.template,
        tool_format=session.prompt_builder.tool_format,
        context_length=length,
        n_ctx=length,
        default_generation_settings=GenerationSettings(n_ctx=length, params=defaults),
        total_slots=session.settings.parallel,
        defaults=defaults,
        backend=session.backend,
        backend_detail=session.backend_detail,
        placement=Placement(**session.placement),
        kv_type=session.settings.kv_type,
        drafting=session.drafting,
        modalities=Modalities(vision=session.prompt_builder.vision.refusal is None),
    )
