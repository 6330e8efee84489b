"""Ollama's API: chat and generate as lines of JSON, and the routes that describe the models."""

import hashlib
import json
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta

from hybrid.errors import HybridError
from hybrid.events import Event, Finished, Reasoning, Text, Token, ToolArguments, ToolEnd, ToolStart
from hybrid.reply import fold
from hybrid.request import Json, Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.models import Facts, Model, Models
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.encoder import Encoder, dumps, new_id
from hybrid.serve.protocols.protocol import Generation, Loading, Protocol, Route
from hybrid.serve.schemas import ollama as schema
from hybrid.serve.schemas.base import Empty, Reply
from hybrid.session import Session
from hybrid.version import __version__

API_VERSION = "0.13.4"  # clients compare it with Ollama's releases to learn which fields they may send
NEVER = "2999-01-01T00:00:00Z"
CENTURY = 100 * 365 * 86_400  # seconds


def error(failure: ApiError) -> schema.OllamaError:
    lead = "the input length exceeds the context length: " if failure.overflow else ""
    return schema.OllamaError(error=lead + failure.message)


def chat(body: schema.OllamaChatRequest, session: Session) -> Generation | Loading:
    """Answers a conversation."""
    encoder = OllamaEncoder(session, body.stream, chat=True)
    request = replace(generation(body), messages=[message(turn) for turn in body.messages])
    if not request.messages:
        return encoder.loaded(body.keep_alive)
    return Generation([replace(request, tools=shared.chat_tools(body.tools))], encoder, names(body))


def generate(body: schema.OllamaGenerateRequest, session: Session) -> Generation | Loading:
    """Answers one prompt, through the chat template unless `raw` is true."""
    if body.raw or body.suffix:
        body.refuse(images=None)
    request, encoder = generation(body), OllamaEncoder(session, body.stream, chat=False)
    if not (body.prompt or body.images or body.suffix):
        return encoder.loaded(body.keep_alive)
    if body.raw or body.suffix:
        body.refuse(system=None)
        body.ignore("think")  # there is no template for it to act on
        request = replace(request, prompt=body.prompt, thinking=None, reasoning_effort=None)
        if body.suffix:
            request = shared.infill(session, "suffix").apply(request, body.prompt, body.suffix)
    else:
        system = [{"role": "system", "content": body.system}] if body.system else []
        question = {"role": "user", "content": body.prompt or "", "images": body.images}
        request = replace(request, messages=[*system, question])
    # The question's fields are the body's own.
    renamed = {"messages": "prompt", f"messages[{int(bool(body.system))}]": ""}
    return Generation([request], encoder, names(body) | renamed)


def generation(body: schema.OllamaRequest) -> Request:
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


def names(body: schema.OllamaRequest) -> dict[str, str]:
    """Returns the client's names for the fields of `generation`."""
    return {
        **shared.sampling_names(body.options),
        **shared.constraint_names("format"),
        "max_tokens": "options.num_predict",
        "stop": "options.stop",
        "logprobs": "top_logprobs",
    }


def message(turn: schema.OllamaTurn) -> Json:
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

    media_type = "application/x-ndjson"

    def __init__(self, session: Session, streamed: bool, chat: bool) -> None:
        super().__init__(session, streamed)
        self.arrived = time.monotonic()
        self.chat = chat
        self.tokens: list[Token] = []  # whose scores have not been sent
        self.name = ""
        self.arguments: list[str] = []
        self.reason = "stop"

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Token(score=score) if score:
                self.tokens.append(event)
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

    def part(
        self, text: str = "", thinking: str = "", calls: Sequence[schema.OllamaCall] = ()
    ) -> schema.OllamaReply:
        scores, self.tokens = self.logprobs(self.tokens) or None, []
        head: Json = {"model": self.model, "created_at": now(), "logprobs": scores}
        extras: Json = {"thinking": thinking or None, "tool_calls": list(calls) or None}
        if self.chat:
            return schema.OllamaChatReply(**head, message=schema.OllamaMessage(content=text, **extras))
        return schema.OllamaGenerateReply(**head, response=text, **extras)

    def loaded(self, keep_alive: float | None) -> Loading:
        """Returns the reply to an empty request, which is how a client has Ollama load or unload a model."""
        part = self.part()
        part.done, part.done_reason = True, "unload" if keep_alive == 0 else "load"
        return Loading(part)

    def last(self, part: schema.OllamaReply) -> schema.OllamaReply:
        """Marks a part as the last, and adds the totals."""
        part.done, part.done_reason = True, "length" if self.reason == "length" else "stop"
        part.total_duration, part.load_duration = int((time.monotonic() - self.arrived) * 1e9), 0
        part.prompt_eval_count, part.prompt_eval_cached_count = self.usage.prompt, self.usage.cached
        part.prompt_eval_duration = int(self.usage.prefill_seconds * 1e9)
        part.eval_count, part.eval_duration = self.usage.completion, int(self.usage.decode_seconds * 1e9)
        return part

    def keep_alive(self) -> str:
        """Returns an empty part: JSON has no comments, and the `ollama` client fails on a blank line."""
        return line(self.part())

    def end(self) -> str:
        return line(self.last(self.part()))

    def fail(self, failure: ApiError) -> str:
        return line(error(failure))

    def fold(self, events: Sequence[Event]) -> Reply:
        choice = fold(events).choices[0]
        self.tokens, self.reason = list(choice.tokens), choice.finished.reason
        calls = [call(i, c.name, c.arguments) for i, c in enumerate(choice.tool_calls) if c.complete]
        return self.last(self.part(choice.text, choice.reasoning, calls))


def line(value: Reply) -> str:
    return dumps(value.model_dump()) + "\n"


def call(index: int, name: str, arguments: str) -> schema.OllamaCall:
    function = schema.OllamaFunction(index=index, name=name, arguments=json.loads(arguments))
    return schema.OllamaCall(id=new_id("call_"), function=function)


def details(facts: Facts) -> schema.ModelDetails:
    count = facts.parameters
    return schema.ModelDetails(
        family=facts.architecture,
        families=[facts.architecture],
        parameter_size=f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M",
        quantization_level=facts.quantisation,
    )


def gpu(model: Model) -> schema.OllamaModel:
    name, facts = model.name, model.facts()
    size, modified = facts.size, facts.modified.isoformat()
    # Clients use the digest only to tell models apart, which is not worth reading gigabytes for.
    digest = hashlib.sha256(f"{name} {size} {modified}".encode(errors="replace")).hexdigest()
    return schema.OllamaModel(
        name=name, model=name, modified_at=modified, size=size, digest=digest, details=details(facts)
    )


def tags(body: Empty, served: Models) -> schema.Tags:
    """Lists the server's models, loaded or not."""
    return schema.Tags(models=[gpu(model) for model in served.listed()])


def ps(body: Empty, served: Models) -> schema.RunningModels:
    """Lists the loaded models."""
    return schema.RunningModels(models=[running(model) for model in served if model.session])


def running(model: Model) -> schema.RunningModel:
    listed, session, left = gpu(model), model.session, max(0, model.expires - time.monotonic())
    return schema.RunningModel(
        **dict(listed),
        size_vram=min(listed.size, session.placement["gpu_bytes"]) if session and session.on_gpu else 0,
        context_length=model.known.context_length,
        expires_at=NEVER if left > CENTURY else now(later=left),
    )


def show(body: schema.ShowRequest, session: Session) -> schema.ShowReply:
    """Describes the model, with its template and metadata."""
    facts, template = Facts.of(session.weights, session.settings), session.prompt_builder.template or ""
    info = {
        key: value
        for key, value in session.weights.file.metadata.items()
        if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    }
    info.pop("tokenizer.chat_template", None)
    info[f"{session.config.architecture}.context_length"] = session.context_length  # what clients budget by
    defaults = {
        key: value for key, value in asdict(session.defaults).items() if isinstance(value, int | float)
    }
    return schema.ShowReply(
        parameters="\n".join(f"{k} {v}" for k, v in (defaults | {"num_ctx": session.context_length}).items()),
        template=template,
        details=details(facts),
        model_info=info,
        capabilities=capabilities(session),
        modified_at=facts.modified.isoformat(),
        system=session.preset.system or None,
    )


def capabilities(session: Session) -> list[str]:
    """Lists what the model can do, in Ollama's words."""
    if session.config.pooling:
        return ["embedding"]
    template = session.prompt_builder.template
    able = {
        "completion": True,
        "tools": "tools" in template,
        "thinking": "think" in template,
        "vision": session.prompt_builder.vision.refusal is None,
        "insert": can_infill(session),
    }
    return [name for name in able if able[name]]


def can_infill(session: Session) -> bool:
    try:
        shared.infill(session, "suffix")
    except HybridError:
        return False
    return True


def version(body: Empty, served: Models) -> schema.Version:
    """Gives the Ollama release whose fields are understood, and this server's own version."""
    return schema.Version(version=API_VERSION, hybrid=__version__)


CHAT_LINES = (schema.OllamaChatReply, schema.OllamaError)
GENERATE_LINES = (schema.OllamaGenerateReply, schema.OllamaError)
PROTOCOL = Protocol(
    name="Ollama",
    routes=(
        Route("POST", "/api/chat", chat, schema.OllamaChatRequest, schema.OllamaChatReply, CHAT_LINES),
        Route(
            "POST",
            "/api/generate",
            generate,
            schema.OllamaGenerateRequest,
            schema.OllamaGenerateReply,
            GENERATE_LINES,
        ),
        Route("POST", "/api/show", show, schema.ShowRequest, schema.ShowReply),
        Route("GET", "/api/tags", tags, Empty, schema.Tags, about_server=True),
        Route("GET", "/api/ps", ps, Empty, schema.RunningModels, about_server=True),
        Route("GET", "/api/version", version, Empty, schema.Version, about_server=True),
    ),
    prefixes=("/api/",),
    error=error,
    error_model=schema.OllamaError,
    stream_type=OllamaEncoder.media_type,
)
