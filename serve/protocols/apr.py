"""apr's plain routes for raw text and token ids, and `/props`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from hybrid.errors import RequestError
from hybrid.events import Event, Text, Token
from hybrid.reply import Choice, fold
from hybrid.request import Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.models import Models
from hybrid.serve.protocols import chat, shared
from hybrid.serve.protocols.encoder import Encoder, WholeEncoder, sse
from hybrid.serve.protocols.protocol import Generation, Protocol, Route
from hybrid.serve.schemas import apr as schema
from hybrid.serve.schemas.base import Empty
from hybrid.serve.schemas.health import Placement
from hybrid.session import Session
from hybrid.validate import check_ids

MAX_TEXTS = 10_000


def error(failure: ApiError) -> schema.AprError:
    return schema.AprError(error=failure.message, code=failure.code)


def stream_generate(body: schema.GenerateRequest, session: Session) -> Generation:
    """Continues a raw prompt, as a stream of tokens."""
    return generate(body, session, streamed=True)


def generate(body: schema.GenerateRequest, session: Session, streamed: bool = False) -> Generation:
    """Continues a raw prompt, greedily unless a strategy or a temperature is given."""
    request = replace(generation(body, streamed), prompt=body.prompt)
    return Generation([request], GenerateEncoder(session, streamed), shared.sampling_names(body))


def batch_generate(body: schema.BatchGenerateRequest, session: Session) -> Generation:
    """Continues raw prompts, one after another."""

    def reply(events: Sequence[Event]) -> schema.BatchGenerated:
        return schema.BatchGenerated(results=[generated(choice) for choice in fold(events).choices])

    request, names = generation(body, streamed=False), shared.sampling_names(body) | {"prompt": "prompts"}
    requests = [replace(request, prompt=prompt) for prompt in shared.prompts(body, body.prompts, "prompts")]
    return Generation(requests, WholeEncoder(session, reply), names)


def generation(body: schema.GenerateFields, streamed: bool) -> Request:
    """Returns a request that lacks only its prompt."""
    body.refuse(stream=streamed)
    sampling, strategy = shared.sampling(body), body.strategy
    if strategy == "greedy" or (strategy is None and sampling.temperature is None):
        sampling = replace(sampling, temperature=0.0)
    elif sampling.temperature is None:
        sampling = replace(sampling, temperature=1.0)
    return Request(
        sampling=sampling,
        max_tokens=body.max_tokens,
        stop=body.stop or (),
        ignore_eos=body.ignore_eos,
    )


def generated(choice: Choice) -> schema.Generated:
    ids = [token.id for token in choice.tokens if token.part != "end"]
    return schema.Generated(token_ids=ids, text=choice.text, num_generated=len(ids))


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
        frame = sse(schema.TokenEvent(token_id=self.token, text=self.text), "token")
        self.token, self.text = None, ""
        return frame

    def end(self) -> str:
        return self.flush() + sse(schema.DoneEvent(num_generated=self.count), "done")

    def fail(self, failure: ApiError) -> str:
        return self.flush() + sse(error(failure), "error")

    def fold(self, events: Sequence[Event]) -> schema.Generated:
        return generated(fold(events).choices[0])


def tokenize(body: schema.TokenizeRequest, session: Session) -> schema.Tokenized:
    """Turns text into token ids."""
    tokenizer, text = session.tokenizer, body.need("text", body.text)
    check_size(body, "text", len(text))
    first = list(tokenizer.start_tokens) if body.add_special else []
    reply = tokenized(first + tokenizer.encode(text, body.parse_special))
    if body.with_pieces:
        reply.tokens = [token_piece(token, tokenizer.piece(token)) for token in reply.token_ids]
    elif body.key("text") == "content":
        reply.tokens = reply.token_ids
    return reply


def batch_tokenize(body: schema.BatchTokenizeRequest, session: Session) -> schema.BatchTokenized:
    """Turns texts into token ids."""
    shared.prompts(body, body.texts, "texts", MAX_TEXTS)
    check_size(body, "texts", sum(map(len, body.texts)))
    return schema.BatchTokenized(results=[tokenized(session.tokenizer.encode(text)) for text in body.texts])


def check_size(body: schema.AprRequest, field: str, characters: int) -> None:
    if characters > shared.MAX_COUNTED:
        raise body.error(field, f"has {characters} characters, over the limit of {shared.MAX_COUNTED}")


def tokenized(ids: list[int]) -> schema.Tokenized:
    return schema.Tokenized(token_ids=ids, num_tokens=len(ids))


def token_piece(token: int, piece: bytes) -> schema.TokenPiece:
    try:
        return schema.TokenPiece(id=token, piece=piece.decode())
    except UnicodeDecodeError:
        return schema.TokenPiece(id=token, piece=list(piece))


def models(body: Empty, served: Models) -> schema.AprModels:
    """Lists the server's models, in OpenAI's shape and in apr's."""
    own = [
        schema.AprModel(
            id=each.name, name=each.name, description=each.facts().architecture, loaded=bool(each.session)
        )
        for each in served.listed()
    ]
    return schema.AprModels(**dict(chat.models(body, served)), models=own)


def detokenize(body: schema.DetokenizeRequest, session: Session) -> schema.Detokenized:
    """Turns token ids into text."""
    if body.token_ids is None:
        raise RequestError("token_ids is required", "token_ids")
    check_ids(body.token_ids, session.tokenizer.size, body.name("token_ids"))
    return schema.Detokenized(text=session.tokenizer.decode(body.token_ids))


def props(body: Empty, session: Session) -> schema.Props:
    """Describes the model and the settings in force."""
    return schema.Props(
        model=session.name,
        chat_template=session.prompt_builder.template,
        tool_format=session.prompt_builder.tool_format,
        context_length=session.context_length,
        total_slots=session.settings.parallel,
        defaults=asdict(session.defaults),
        backend=session.backend,
        backend_detail=session.backend_detail,
        placement=Placement(**session.placement),
        kv_type=session.settings.kv_type,
        drafting=session.drafting,
        modalities=schema.Modalities(vision=session.prompt_builder.vision.refusal is None),
    )


EVENTS = (schema.TokenEvent, schema.DoneEvent, schema.AprError)
PROTOCOL = Protocol(
    name="apr",
    routes=(
        Route("POST", "/generate", generate, schema.GenerateRequest, schema.Generated),
        Route("POST", "/stream/generate", stream_generate, schema.GenerateRequest, None, EVENTS),
        Route("POST", "/tokenize", tokenize, schema.TokenizeRequest, schema.Tokenized),
        Route("POST", "/batch/generate", batch_generate, schema.BatchGenerateRequest, schema.BatchGenerated),
        Route("POST", "/batch/tokenize", batch_tokenize, schema.BatchTokenizeRequest, schema.BatchTokenized),
        Route("GET", "/models", models, Empty, schema.AprModels, about_server=True),
        Route("POST", "/detokenize", detokenize, schema.DetokenizeRequest, schema.Detokenized),
        Route("GET", "/props", props, Empty, schema.Props),
    ),
    prefixes=("/generate", "/stream/", "/batch/", "/tokenize", "/detokenize", "/props"),
    error=error,
    error_model=schema.AprError,
)
