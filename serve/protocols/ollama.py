"""Ollama's API: chat and generate as lines of JSON, and embeddings. `ollama_models` has the lists."""

import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from hybrid.events import Event, Finished, Reasoning, Text, Token, ToolArguments, ToolEnd, ToolStart
from hybrid.reply import fold
from hybrid.request import Effort, Json, Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.embeddings import MAX_INPUTS, Vector, embedded, embedding, usage
from hybrid.serve.protocols.encoder import NDJSON, Encoder, TokenLogprob, dumps, new_id
from hybrid.serve.protocols.protocol import HELLO, Generation, Protocol, load_only
from hybrid.serve.protocols.shared import ChatTool, SamplingFields
from hybrid.serve.schema import (
    Body,
    Integer,
    Items,
    JsonObject,
    ModelName,
    OneOf,
    ReplyBody,
    Stops,
    Strings,
    omitted,
    shown,
)
from hybrid.session import Session
from hybrid.text.embedding import unit_vector
from hybrid.text.prompt import Prompt

Images = Annotated[Any, Field(description="Images in base64, for a model that can see.")]


UNITS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
NUMBER, UNIT = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})", "|".join(UNITS)


def seconds(value: Any) -> float | None:
    """Reads a number of seconds, or a duration as Go writes it, such as 1h30m. A negative one has no end."""
    if value == "":
        return None
    if type(value) in (int, float) or (isinstance(value, str) and re.fullmatch(f"[-+]?{NUMBER}", value)):
        total = float(value)
    elif isinstance(value, str) and re.fullmatch(f"[-+]?(?:{NUMBER}(?:{UNIT})){{1,8}}", value):
        total = sum(float(number) * UNITS[unit] for number, unit in re.findall(f"({NUMBER})({UNIT})", value))
        total *= -1 if value.startswith("-") else 1
    else:
        raise ValueError(f'must be a number of seconds or a duration such as "5m", not {shown(value)}')
    return math.inf if total < 0 else total


KeepAlive = Annotated[
    float | None,
    BeforeValidator(seconds, json_schema_input_type=float | str),
    Field(description='How long the model stays loaded: seconds, or as in "5m". 0 unloads it; -1 keeps it.'),
]


class OllamaOptions(SamplingFields):
    num_predict: Integer | None = Field(default=None, description="-1 or -2: no limit.")
    stop: Stops | None = None


class OllamaRequest(Body):
    model: ModelName = None
    stream: bool = True
    keep_alive: KeepAlive = None
    options: OllamaOptions = Field(default_factory=OllamaOptions)
    format: Annotated[Literal["", "json"] | JsonObject, OneOf()] = ""
    think: Annotated[bool | Effort, OneOf()] | None = None
    logprobs: bool | None = None
    top_logprobs: Integer | None = None


class OllamaInput(Body):
    role: str = Field(examples=["user"])
    content: Any = Field(
        default=None, description="Text, or text parts as in OpenAI's chat.", examples=["Hello"]
    )
    thinking: str | None = None
    tool_calls: Items[JsonObject] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    images: Images = None


class OllamaChatRequest(OllamaRequest):
    messages: Items[OllamaInput] = Field(default_factory=list)
    tools: Items[ChatTool] = Field(default_factory=list)


class OllamaGenerateRequest(OllamaRequest):
    UNSUPPORTED: ClassVar[dict[str, Any]] = {"template": None}

    prompt: str = ""
    system: str | None = None
    suffix: str = Field(default="", description="The text that follows the reply. No template applies.")
    raw: bool = False
    context: Items[Integer] = Field(default_factory=list, description="An earlier reply's, to go on from it.")
    images: Images = None


class OllamaError(ReplyBody):
    error: str


class OllamaFunction(ReplyBody):
    index: int
    name: str
    arguments: JsonObject


class OllamaCall(ReplyBody):
    id: str
    function: OllamaFunction


class OllamaMessage(ReplyBody):
    role: Literal["assistant"] = "assistant"
    content: str = ""
    thinking: str | None = omitted()
    tool_calls: list[OllamaCall] | None = omitted()


class OllamaReply(ReplyBody):
    """A whole reply, or one line of a stream. Only the last line has counts and durations (in ns)."""

    model: str
    created_at: str
    done: bool = False
    done_reason: Literal["stop", "length", "load", "unload"] | None = omitted()
    logprobs: list[TokenLogprob] | None = omitted()
    total_duration: int | None = omitted()
    load_duration: int | None = omitted()
    prompt_eval_count: int | None = omitted()
    prompt_eval_cached_count: int | None = omitted()
    prompt_eval_duration: int | None = omitted()
    eval_count: int | None = omitted()
    eval_duration: int | None = omitted()


class OllamaChatReply(OllamaReply):
    message: OllamaMessage


class OllamaGenerateReply(OllamaReply):
    response: str = ""
    context: list[int] | None = omitted()
    thinking: str | None = omitted()
    tool_calls: list[OllamaCall] | None = omitted()


def error(failure: ApiError) -> OllamaError:
    lead = "the input length exceeds the context length: " if failure.overflow else ""
    return OllamaError(error=lead + failure.message)


BRIEF = {"stream": False, "options": {"num_predict": 256}}  # for the examples
PROTOCOL = Protocol("Ollama", error, prefixes=("/api/",), stream_type=NDJSON)


@PROTOCOL.post(
    "/api/chat",
    OllamaChatReply,
    events=(OllamaChatReply, OllamaError),
    example={"messages": HELLO, **BRIEF},
)
def chat(body: OllamaChatRequest, session: Session) -> Generation:
    """Answers a conversation."""
    encoder = OllamaEncoder(session, body.stream, chat=True)
    request = replace(generation(body), messages=[message(turn) for turn in body.messages])
    if not request.messages:
        return load_only(session, encoder.loaded(body.keep_alive))
    return Generation([replace(request, tools=shared.chat_tools(body.tools))], encoder, names(body))


@PROTOCOL.post(
    "/api/generate",
    OllamaGenerateReply,
    events=(OllamaGenerateReply, OllamaError),
    example={"prompt": "Hello", **BRIEF},
)
def generate(body: OllamaGenerateRequest, session: Session) -> Generation:
    """Answers one prompt, through the chat template unless `raw` is true."""
    if body.raw or body.suffix:
        body.refuse(images=None)
    request, encoder = generation(body), OllamaEncoder(session, body.stream, chat=False)
    if not (body.prompt or body.images or body.suffix):
        return load_only(session, encoder.loaded(body.keep_alive))
    if body.raw or body.suffix:
        body.refuse(system=None, context=None)
        body.ignore("think")  # there is no template for it to act on
        request = replace(request, prompt=body.prompt, thinking=None, reasoning_effort=None)
        if body.suffix:
            request = shared.infill(session, "suffix").apply(request, body.prompt, body.suffix)
    else:
        system = [{"role": "system", "content": body.system}] if body.system else []
        question = {"role": "user", "content": body.prompt or "", "images": body.images}
        request = replace(request, messages=[*system, question], context=body.context)
    # The question's fields are the body's own.
    renamed = {"messages": "prompt", f"messages[{int(bool(body.system))}]": ""}
    return Generation([request], encoder, names(body) | renamed)


def generation(body: OllamaRequest) -> Request:
    """Returns a request with the fields that chat and generate share."""
    options, shape = body.options, body.format
    constraint = None if shape == "" else shared.json_constraint(shape if isinstance(shape, dict) else None)
    return Request(
        sampling=shared.sampling(options),
        constraint=constraint,
        thinking=None if isinstance(body.think, str) else body.think,
        reasoning_effort=body.think if isinstance(body.think, str) else None,
        max_tokens=shared.NO_LIMIT if options.num_predict in (-1, -2) else options.num_predict,
        stop=options.stop or (),
        ignore_eos=options.ignore_eos,
        logprobs=shared.top_logprobs(body, body.top_logprobs, body.logprobs),
    )


def names(body: OllamaRequest) -> dict[str, str]:
    """Returns the client's names for the fields of `generation`."""
    return {
        **shared.sampling_names(body.options),
        "constraint": "format",
        "max_tokens": "options.num_predict",
        "stop": "options.stop",
        "logprobs": "top_logprobs",
    }


def message(turn: OllamaInput) -> Json:
    extras = {
        "reasoning_content": turn.thinking,
        "tool_calls": turn.tool_calls,
        "tool_call_id": turn.tool_call_id,
        "name": turn.tool_name,
        "images": turn.images,
    }
    found = {"role": turn.role, "content": "" if turn.content is None else turn.content}
    return found | {key: value for key, value in extras.items() if value}


def now(later: float = 0) -> str:
    return (datetime.now(UTC) + timedelta(seconds=later)).isoformat().replace("+00:00", "Z")


class OllamaEncoder(Encoder):
    """Writes lines of JSON. Arguments are an object, so a call is sent whole, or not at all if cut off."""

    media_type = NDJSON

    def __init__(self, session: Session, streamed: bool, chat: bool) -> None:
        super().__init__(session, streamed)
        self.arrived = time.monotonic()
        self.chat = chat
        self.tokens: list[Token] = []  # whose scores have not been sent
        self.name = ""
        self.arguments: list[str] = []
        self.reason = "stop"
        self.written: list[int] = []  # the reply's tokens

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Token():
                self.tokens += [event] if event.score else []
                self.written += [event.id] if event.part != "end" else []
            case Text():
                yield line(self.part(text=event.text))
            case Reasoning():
                yield line(self.part(thinking=event.text))
            case ToolStart():
                self.name, self.arguments = event.name, []
            case ToolArguments():
                self.arguments.append(event.text)
            case ToolEnd():
                yield line(self.part(calls=[call(event.index, self.name, "".join(self.arguments))]))
            case Finished():
                self.reason = event.reason

    def part(self, text: str = "", thinking: str = "", calls: Sequence[OllamaCall] = ()) -> OllamaReply:
        scores, self.tokens = self.logprobs(self.tokens) or None, []
        head: Json = {"model": self.model, "created_at": now(), "logprobs": scores}
        extras: Json = {"thinking": thinking or None, "tool_calls": list(calls) or None}
        if self.chat:
            return OllamaChatReply(**head, message=OllamaMessage(content=text, **extras))
        return OllamaGenerateReply(**head, response=text, **extras)

    def loaded(self, keep_alive: float | None) -> OllamaReply:
        """Returns the reply to an empty request, which is how a client has Ollama load or unload a model."""
        part = self.part()
        part.done, part.done_reason = True, "unload" if keep_alive == 0 else "load"
        return part

    def last(self, part: OllamaReply) -> OllamaReply:
        """Marks a part as the last, and adds the totals."""
        part.done, part.done_reason = True, "length" if self.reason == "length" else "stop"
        part.total_duration, part.load_duration = int((time.monotonic() - self.arrived) * 1e9), 0
        part.prompt_eval_count, part.prompt_eval_cached_count = self.usage.prompt, self.usage.cached
        part.prompt_eval_duration = int(self.usage.prefill_seconds * 1e9)
        part.eval_count, part.eval_duration = self.usage.completion, int(self.usage.decode_seconds * 1e9)
        if isinstance(part, OllamaGenerateReply) and self.prompts[0].request.messages:
            part.context = self.without_images(self.prompts[0].prompt) + self.written
        return part

    def without_images(self, prompt: Prompt) -> list[int]:
        """Returns a prompt's tokens with a note for each image, since ids cannot carry its pixels."""
        tokens = list(prompt.tokens)
        for placed in reversed(prompt.images):
            tokens[placed.start : placed.stop] = self.tokenizer.encode("[Image left out.]\n")
        return tokens

    def keep_alive(self) -> str:
        """Returns an empty part: JSON has no comments, and the `ollama` client fails on a blank line."""
        return line(self.part())

    def end(self) -> str:
        return line(self.last(self.part()))

    def fail(self, failure: ApiError) -> str:
        return line(error(failure))

    def fold(self, events: Sequence[Event]) -> ReplyBody:
        choice = fold(events).choices[0]
        self.tokens, self.reason = list(choice.tokens), choice.finished.reason
        self.written = [token.id for token in choice.tokens if token.part != "end"]
        calls = [call(i, c.name, c.arguments) for i, c in enumerate(choice.tool_calls) if c.complete]
        return self.last(self.part(choice.text, choice.reasoning, calls))


def line(value: ReplyBody) -> str:
    return dumps(value.model_dump()) + "\n"


def call(index: int, name: str, arguments: str) -> OllamaCall:
    function = OllamaFunction(index=index, name=name, arguments=json.loads(arguments))
    return OllamaCall(id=new_id("call_"), function=function)


class OllamaEmbedRequest(Body):
    model: ModelName = None
    keep_alive: KeepAlive = None
    input: Strings = Field(default_factory=list)
    dimensions: Integer | None = Field(default=None, description="Keeps only the first values; 0 keeps all.")
    truncate: bool = Field(default=True, description="Cuts a text that is too long, or if false refuses it.")


class OllamaEmbedReply(ReplyBody):
    model: str
    embeddings: list[Vector] = Field(description="Unit vectors.")
    total_duration: int
    load_duration: int = 0
    prompt_eval_count: int


class OllamaEmbeddingRequest(Body):
    model: ModelName = None
    keep_alive: KeepAlive = None
    prompt: str = ""


class OllamaEmbeddingReply(ReplyBody):
    embedding: list[float] = Field(description="Not normalised, as in Ollama.")


@PROTOCOL.post("/api/embed", OllamaEmbedReply, example={"input": "Hello"}, kind="embedding")
def embed(body: OllamaEmbedRequest, session: Session) -> Generation:
    """Embeds one or more texts."""
    arrived, dimensions = time.monotonic(), body.dimensions or None

    def reply(events: Sequence[Event]) -> ReplyBody:
        return OllamaEmbedReply(
            model=session.name,
            embeddings=[unit_vector(each, dimensions) for each in embedded(events)],
            total_duration=int((time.monotonic() - arrived) * 1e9),
            prompt_eval_count=usage(events).prompt_tokens,
        )

    if not body.given.get("input"):  # how a client asks Ollama to load a model
        return load_only(session, reply([]))
    texts = shared.prompts(body, body.input, "input", MAX_INPUTS * 8)  # clients send a whole folder at once
    return embedding(session, "input", texts, reply, dimensions=dimensions, truncate=body.truncate)


@PROTOCOL.post("/api/embeddings", OllamaEmbeddingReply, example={"prompt": "Hello"}, kind="embedding")
def embed_one(body: OllamaEmbeddingRequest, session: Session) -> Generation:
    """Embeds one text. This is Ollama's older route."""

    def reply(events: Sequence[Event]) -> ReplyBody:
        values = b"".join(each.values for each in embedded(events))
        return OllamaEmbeddingReply(embedding=np.frombuffer(values, np.float32).tolist())

    if not body.prompt:
        return load_only(session, reply([]))
    return embedding(session, "prompt", [body.prompt], reply)
