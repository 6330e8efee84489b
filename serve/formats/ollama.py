"""Ollama's API: chat and generate as lines of JSON, and the routes that describe the model."""

import hashlib
import json
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

from hybrid.events import Event, Finished, Reasoning, Text, Token, ToolArguments, ToolEnd, ToolStart
from hybrid.reply import fold
from hybrid.request import Json, Request
from hybrid.serve.failure import Failure
from hybrid.serve.fields import Fields
from hybrid.serve.formats import shared
from hybrid.serve.formats.encoder import Encoder, Wire, dumps, new_id
from hybrid.session import Session
from hybrid.version import __version__

API_VERSION = "0.12.11"  # clients compare it with Ollama's releases to learn which fields they may send
NEVER = "2999-01-01T00:00:00Z"


def error(failure: Failure) -> Json:
    lead = "the input length exceeds the context length: " if failure.overflow else ""
    return {"error": lead + failure.message}


def chat(body: Fields, session: Session) -> "Ollama | Json":
    request = replace(generation(body), messages=[message(m) for m in body.each("messages")])
    if not request.messages:
        return loaded(session, {"message": {"role": "assistant", "content": ""}})
    return Ollama(session, replace(request, tools=shared.chat_tools(body)), body, chat=True)


def generate(body: Fields, session: Session) -> "Ollama | Json":
    body.refuse(suffix=None, template=None, context=None)
    refuse_images(body)
    request, prompt = generation(body), body.get("prompt", str)
    if not prompt:
        return loaded(session, {"response": ""})
    if body.get("raw", bool):
        body.refuse(system=None)
        body.read.discard("think")  # there is no template for it to act on
        return Ollama(session, replace(request, prompt=prompt, thinking=None), body, chat=False)
    turns = (("system", body.get("system", str)), ("user", prompt))
    messages = [{"role": role, "content": content} for role, content in turns if content]
    return Ollama(session, replace(request, messages=messages), body, chat=False)


def loaded(session: Session, content: Json) -> Json:
    """A request with nothing to answer asks Ollama to load the model."""
    return {"model": session.name, "created_at": now(), **content, "done": True, "done_reason": "load"}


def generation(body: Fields) -> Request:
    body.raw("model")
    options, shape = body.child("options"), body.raw("format")
    if not isinstance(shape, dict):
        body.option("format", "", "json")
    thinking, budget = (
        shared.effort(body, "think")
        if isinstance(body.raw("think"), str)
        else (body.get("think", bool), None)
    )
    limit = options.get("num_predict", int)
    return Request(
        sampling=shared.sampling(options),
        constraint=None
        if shape in (None, "")
        else shared.json_constraint(None if shape == "json" else shape),
        thinking=thinking,
        thinking_budget=budget,
        max_tokens=None if limit in (-1, -2) else limit,
        stop=options.values("stop", str),
        ignore_eos=bool(options.get("ignore_eos", bool)),
        logprobs=shared.top_logprobs(body, body.get("logprobs", bool)),
    )


def message(given: Fields) -> Json:
    refuse_images(given)
    extras = {
        "reasoning_content": given.get("thinking", str),
        "tool_calls": given.get("tool_calls", list),
        "tool_call_id": given.get("tool_call_id", str),
        "name": given.get("tool_name", str),
    }
    found = {"role": given.need("role", str), "content": given.raw("content") or ""}
    return found | {key: value for key, value in extras.items() if value}


def refuse_images(holder: Fields) -> None:
    if holder.raw("images"):
        shared.refuse_media(holder.name("images"), "an image")


def now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


class Ollama(Encoder):
    """Arguments are an object here, so a tool call is sent whole, and not at all if it was cut off."""

    media_type = "application/x-ndjson"

    def __init__(self, session: Session, request: Request, body: Fields, chat: bool) -> None:
        self.arrived = time.monotonic()
        super().__init__(session, [request], body.get("stream", bool) is not False)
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

    def part(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> dict[str, Any]:
        extras = {key: value for key, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        content = (
            {"message": {"role": "assistant", "content": text, **extras}}
            if self.chat
            else {"response": text, **extras}
        )
        scores, self.tokens = self.logprobs(self.tokens), []
        part = {"model": self.model, "created_at": now(), **content, "done": False}
        return part | {"logprobs": scores} if scores else part

    def totals(self) -> dict[str, Any]:
        return {
            "done": True,
            "done_reason": "length" if self.reason == "length" else "stop",
            "total_duration": int((time.monotonic() - self.arrived) * 1e9),
            "load_duration": 0,
            "prompt_eval_count": self.usage.prompt,
            "prompt_eval_cached_count": self.usage.cached,
            "prompt_eval_duration": int(self.usage.prefill_seconds * 1e9),
            "eval_count": self.usage.completion,
            "eval_duration": int(self.usage.decode_seconds * 1e9),
        }

    def keep_alive(self) -> str:
        """Lines of JSON have no comments, and the `ollama` client fails on a blank one."""
        return line(self.part())

    def end(self) -> str:
        return line(self.part() | self.totals())

    def fail(self, failure: Failure) -> str:
        return line(error(failure))

    def fold(self, events: Sequence[Event]) -> Json:
        choice = fold(events).choices[0]
        self.tokens, self.reason = list(choice.tokens), choice.finished.reason
        calls = [call(i, c.name, c.arguments) for i, c in enumerate(choice.tool_calls) if c.complete]
        return self.part(choice.text, choice.reasoning, calls) | self.totals()


def line(value: Json) -> str:
    return dumps(value) + "\n"


def call(index: int, name: str, arguments: str) -> Json:
    return {
        "id": new_id("call_"),
        "function": {"index": index, "name": name, "arguments": json.loads(arguments)},
    }


def card(session: Session) -> dict[str, Any]:
    tensors, modified = session.weights.file.tensors.values(), shared.modified(session).isoformat()
    size, count = sum(t.data.nbytes for t in tensors), sum(math.prod(t.shape) for t in tensors)
    types: Counter[str] = Counter()
    for tensor in tensors:
        types[tensor.type.name] += math.prod(tensor.shape)
    details = {
        "parent_model": "",
        "format": "gguf",
        "family": session.config.architecture,
        "families": [session.config.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.1f}M",
        "quantization_level": types.most_common(1)[0][0],
    }
    # Clients use the digest only to tell models apart, which is not worth reading gigabytes for.
    digest = hashlib.sha256(f"{session.name} {size} {modified}".encode(errors="replace")).hexdigest()
    names = {"name": session.name, "model": session.name}
    return names | {"modified_at": modified, "size": size, "digest": digest, "details": details}


def tags(body: Fields, session: Session) -> Json:
    return {"models": [card(session)]}


def ps(body: Fields, session: Session) -> Json:
    model = card(session)
    resident = {"size_vram": model["size"] if session.on_gpu else 0, "context_length": session.context_length}
    return {"models": [model | resident | {"expires_at": NEVER}]}


def show(body: Fields, session: Session) -> Json:
    body.get("model", str, "name")
    model, template = card(session), session.prompter.template or ""
    info = {
        key: value
        for key, value in session.weights.file.metadata.items()
        if isinstance(value, str | int | float) and value == value and value not in (math.inf, -math.inf)
    }
    info.pop("tokenizer.chat_template", None)
    info[f"{session.config.architecture}.context_length"] = session.context_length  # what clients budget by
    defaults = {
        key: value for key, value in asdict(session.defaults).items() if isinstance(value, int | float)
    }
    marks = {"completion": "", "tools": "tools", "thinking": "think"}
    return {
        "modelfile": "",
        "parameters": "\n".join(
            f"{k} {v}" for k, v in (defaults | {"num_ctx": session.context_length}).items()
        ),
        "template": template,
        "details": model["details"],
        "model_info": info,
        "capabilities": [name for name, mark in marks.items() if mark in template],
        "modified_at": model["modified_at"],
    }


def version(body: Fields, session: Session) -> Json:
    return {"version": API_VERSION, "hybrid": __version__}


WIRE = Wire(
    routes=(
        ("POST", "/api/chat", chat),
        ("POST", "/api/generate", generate),
        ("POST", "/api/show", show),
        ("GET", "/api/tags", tags),
        ("GET", "/api/ps", ps),
        ("GET", "/api/version", version),
    ),
    prefixes=("/api/",),
    error=error,
)
