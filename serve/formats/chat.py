"""OpenAI's chat completions, and its list of models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hybrid.events import Event, Finished, Progress, Reasoning, Text, Token, ToolArguments, ToolStart
from hybrid.reply import Choice, fold
from hybrid.request import Json, Request
from hybrid.serve.failure import Failure
from hybrid.serve.fields import Fields
from hybrid.serve.formats import openai, shared
from hybrid.serve.formats.encoder import Wire, new_id
from hybrid.session import Session


def chat(body: Fields, session: Session) -> "Chat":
    openai.merge_extra_body(body)
    body.raw("model")  # there is one, whatever it is called
    body.refuse(
        functions=None,
        function_call="none",
        audio=None,
        modalities=["text"],
        web_search_options=None,
        moderation=None,
        echo=False,
        chat_template=None,
        documents=None,
    )
    messages = body.need("messages", list)
    # A last message from the assistant is always continued, so these two can only agree with that.
    continued = bool(messages) and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"
    body.refuse(continue_final_message=continued, add_generation_prompt=not continued)
    request = replace(
        openai.generation(body),
        messages=messages,
        logprobs=shared.top_logprobs(body, body.get("logprobs", bool)),
    )
    request = openai.with_tools(openai.with_thinking(request, body), body, shared.chat_tools(body))
    return Chat(session, request, body)


class Chat(openai.ChunkEncoder):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"

    def __init__(self, session: Session, request: Request, body: Fields) -> None:
        self.with_progress = body.get("return_progress", bool)
        super().__init__(session, [request], body)
        self.scored = request.logprobs is not None
        self.tokens: list[Token] = []  # whose scores have not been sent
        self.announced = False

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Token() if self.scored:
                self.tokens.append(event)
            case Text():
                yield self.delta({"content": event.text})
            case Reasoning():
                yield self.delta({"reasoning_content": event.text})
            case ToolStart():
                call = shared.tool_call(new_id("call_"), event.name, "")
                yield self.delta({"tool_calls": [{"index": event.index, **call}]})
            case ToolArguments():
                yield self.delta(
                    {"tool_calls": [{"index": event.index, "function": {"arguments": event.text}}]}
                )
            case Progress() if self.with_progress:
                progress = {"total": event.total, "cache": self.usage.cached, "processed": event.read}
                yield self.delta({}, prompt_progress=progress)
            case Finished():
                yield self.delta({}, event.reason)
                self.index, self.announced = self.index + 1, False

    def delta(self, delta: dict[str, Any], finish_reason: str | None = None, **extra: Any) -> str:
        if not self.announced:
            delta, self.announced = {"role": "assistant"} | delta, True
        entries, self.tokens = self.logprobs(self.tokens), []
        content = {"delta": delta, "logprobs": {"content": entries} if entries else None}
        return self.chunk(content, finish_reason, **extra)

    def fold(self, events: Sequence[Event]) -> Json:
        return self.totals(
            "chat.completion", [self.choice(*each) for each in enumerate(fold(events).choices)]
        )

    def choice(self, index: int, choice: Choice) -> Json:
        message: dict[str, Any] = {"role": "assistant", "content": choice.text}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            calls = [
                shared.tool_call(new_id("call_"), call.name, call.arguments) for call in choice.tool_calls
            ]
            message |= {"content": choice.text or None, "tool_calls": calls}
        return {
            "index": index,
            "message": message,
            "logprobs": {"content": self.logprobs(choice.tokens)} if self.scored else None,
            "finish_reason": choice.finished.reason,
        }


def models(body: Fields, session: Session) -> Json:
    """Anthropic's clients list models at the same path, so both vendors' fields are here."""
    page = {"has_more": False, "first_id": session.name, "last_id": session.name}
    return {"object": "list", "data": [card(session)], **page}


def model(body: Fields, session: Session) -> Json:
    if body.need("model", str) != session.name:
        raise Failure(404, "model_not_found", f"this server's only model is {session.name}", "model")
    return card(session)


def card(session: Session) -> Json:
    modified = shared.modified(session)
    return {
        "id": session.name,
        "object": "model",
        "created": int(modified.timestamp()),
        "owned_by": "hybrid",
        "max_model_len": session.context_length,
        "type": "model",
        "lifecycle": "active",
        "max_input_tokens": session.context_length,
        "display_name": session.name,
        "created_at": modified.isoformat(),
    }


WIRE = Wire(
    routes=(
        ("POST", "/v1/chat/completions", chat),
        ("GET", "/v1/models", models),
        ("GET", "/v1/models/{model:path}", model),
    ),
    prefixes=("/v1/chat/", "/v1/models"),
    error=openai.error,
)
