"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from hybrid.events import Event, Finished, Reasoning, Started, Text, ToolArguments, ToolEnd, ToolStart
from hybrid.request import Json, Request
from hybrid.serve.failure import Failure
from hybrid.serve.fields import Fields
from hybrid.serve.formats import shared
from hybrid.serve.formats.encoder import Encoder, Wire, new_id, sse
from hybrid.session import Session

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
TOOL_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}
SIGNATURE = "unsigned"  # clients drop a thinking block that has no signature


def error(failure: Failure) -> Json:
    message = failure.message
    if overflow := failure.overflow:  # Claude Code reads these words and figures, and compacts
        counts = f"{overflow.prompt_tokens} tokens > {overflow.context_length - 1} maximum"
        message = f"prompt is too long: {counts} ({message})"
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def create(body: Fields, session: Session) -> "Messages":
    request = replace(
        conversation(body),
        sampling=shared.sampling(body),
        max_tokens=body.get("max_tokens", int),
        stop=body.values("stop_sequences", str),
        ignore_eos=bool(body.get("ignore_eos", bool)),
    )
    return Messages(session, request, body.get("stream", bool))


def count_tokens(body: Fields, session: Session) -> Json:
    """Counts past the context length too: a client asks in order to learn how much to cut."""
    limit = max(session.context_length, shared.MAX_COUNTED)
    return {"input_tokens": len(session.prompter.build(conversation(body), limit).tokens)}


def conversation(body: Fields) -> Request:
    body.raw("model")
    body.refuse(mcp_servers=None, container=None, thread=None, resumption=None)
    config, thinking, choice = body.child("output_config"), body.child("thinking"), body.child("tool_choice")
    mode = thinking.option("type", "enabled", "adaptive", "between_tools", "disabled") or "disabled"
    budget = None
    if mode != "disabled":
        budget = (
            thinking.need("budget_tokens", int) if mode == "enabled" else shared.effort(config, "effort")[1]
        )
    output = config.child("format") if config.data.get("format") else body.child("output_format")
    output.option("type", "json_schema")
    kind = choice.option("type", *TOOL_CHOICES) or "auto"
    system = [{"role": "system", "content": system}] if (system := text(body, "system")) else []
    body.need("messages", list)
    tools = [function for tool in body.each("tools") for function in functions(tool)]
    history = [message for turn in body.each("messages") for message in messages(turn, tools)]
    return Request(
        messages=system + history,
        tools=tools,
        tool_choice=TOOL_CHOICES[kind],
        tool_name=choice.need("name", str) if kind == "tool" else None,
        parallel_tool_calls=not choice.get("disable_parallel_tool_use", bool),
        thinking=mode != "disabled",
        thinking_budget=budget,
        constraint=shared.json_constraint(output.need("schema", dict)) if output.data else None,
    )


def functions(tool: Fields) -> list[Json]:
    """The tool as a function, unless it is one that Anthropic defines."""
    if (kind := tool.get("type", str)) in (None, "custom"):
        return [shared.function_tool(tool, "input_schema")]
    tool.drop(f"a tool of type {kind}")
    return []


def tool_change(tool: Fields, added: bool, tools: list[Json]) -> str:
    """A change of tools in mid-conversation, as words for the model. A new definition joins `tools`."""
    if tool.option("type", "tool_reference", "tool_definition") == "tool_definition":
        tool = tool.child("definition")
        others = [known for known in tools if known["function"]["name"] != tool.raw("name")]
        tools[:] = others + functions(tool)
    return f"The tool {tool.need('name', str)} is {'now' if added else 'no longer'} available."


def messages(turn: Fields, tools: list[Json]) -> Iterator[dict[str, Any]]:
    """One turn, as the messages of OpenAI's chat: each tool result is one of its own."""
    role = turn.need("role", str)
    if not isinstance(turn.raw("content"), list):
        yield {"role": role, "content": turn.get("content", str)}
        return
    texts, thoughts, calls, results = [], [], [], []
    for block in turn.each("content"):
        match block.need("type", str):
            case "thinking":
                block.raw("signature")
                thoughts.append(block.need("thinking", str))
            case "redacted_thinking" | "server_tool_use" | "web_search_tool_result" as kind:
                block.drop(kind)
            case "tool_use":
                calls.append(
                    shared.tool_call(block.need("id", str), block.need("name", str), block.raw("input"))
                )
            case "tool_result":
                content = text(block, "content")
                if block.get("is_error", bool) and "error" not in content[:100].lower():
                    content = f"Error: {content}"
                results.append(
                    {"role": "tool", "tool_call_id": block.need("tool_use_id", str), "content": content}
                )
            case "tool_addition" | "tool_removal" as change:
                texts.append(tool_change(block.child("tool"), change == "tool_addition", tools))
            case _:
                texts.append(block_text(block))
    yield from results
    if texts or thoughts or calls or not results:
        extras = {"reasoning_content": "\n\n".join(thoughts), "tool_calls": calls}
        yield {"role": role, "content": "\n\n".join(texts)} | {key: v for key, v in extras.items() if v}


def text(holder: Fields, key: str) -> str:
    if isinstance(holder.raw(key), list):
        return "\n\n".join(map(block_text, holder.each(key)))
    return holder.get(key, str) or ""


def block_text(block: Fields) -> str:
    match kind := block.need("type", str):
        case "text":
            return block.need("text", str)
        case "tool_reference":  # what a client's own tool search returns
            return block.need("tool_name", str)
        case "document" if (source := block.child("source")).raw("type") == "text":
            labels = [block.get(key, str) for key in ("title", "context")]
            return "\n\n".join([*filter(None, labels), source.need("data", str)])
        case "image" | "document":
            shared.refuse_media(block.path, kind)
    raise block.error("type", f"is {kind[:60]}, which is not supported")


class Messages(Encoder):
    """The stream opens each content block, fills it and closes it; the whole message is those blocks."""

    def __init__(self, session: Session, request: Request, streamed: bool | None) -> None:
        super().__init__(session, [request], streamed)
        self.content: list[dict[str, Any]] = []
        self.block: dict[str, Any] | None = None  # the open one
        self.pieces: list[str] = []
        self.head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        self.ending: Json = {"stop_reason": None, "stop_sequence": None}

    def event(self, kind: str, **fields: Any) -> str:
        return sse({"type": kind, **fields}, kind)

    def keep_alive(self) -> str:
        return self.event("ping")

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Started():
                yield self.event("message_start", message=self.message())
            case Reasoning():
                yield from self.open(type="thinking", thinking="", signature="")
                yield self.delta("thinking_delta", "thinking", event.text)
            case Text():
                yield from self.open(type="text", text="")
                yield self.delta("text_delta", "text", event.text)
            case ToolStart():
                yield from self.open(type="tool_use", id=new_id("toolu_"), name=event.name, input={})
            case ToolArguments():
                yield self.delta("input_json_delta", "partial_json", event.text)
            case ToolEnd() if self.block:
                self.block["input"] = json.loads("".join(self.pieces))
                yield from self.close()
            case Finished():
                yield from self.close()
                reason = STOP_REASONS.get(event.reason, "stop_sequence" if event.stop else "end_turn")
                matched = event.stop if reason == "stop_sequence" else None
                self.ending = {"stop_reason": reason, "stop_sequence": matched}

    def open(self, **block: Any) -> Iterator[str]:
        if not self.block or self.block["type"] != block["type"]:
            yield from self.close()
            self.block = block
            yield self.event("content_block_start", index=len(self.content), content_block=block)

    def delta(self, kind: str, key: str, text: str) -> str:
        self.pieces.append(text)
        return self.event("content_block_delta", index=len(self.content), delta={"type": kind, key: text})

    def close(self) -> Iterator[str]:
        if (block := self.block) is None:
            return
        if block["type"] != "tool_use":
            block[block["type"]] = "".join(self.pieces)
        if block["type"] == "thinking":
            block["signature"] = SIGNATURE
            yield self.delta("signature_delta", "signature", SIGNATURE)
        yield self.event("content_block_stop", index=len(self.content))
        self.content.append(block)
        self.block, self.pieces = None, []

    def counts(self) -> Json:
        """The three input counts add up to the prompt."""
        return {
            "input_tokens": self.usage.prompt - self.usage.cached,
            "cache_read_input_tokens": self.usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion,
        }

    def message(self) -> Json:
        return {**self.head, "content": self.content, **self.ending, "usage": self.counts()}

    def end(self) -> str:
        delta = self.event("message_delta", delta=self.ending, usage=self.counts())
        return delta + self.event("message_stop")

    def fail(self, failure: Failure) -> str:
        return sse(error(failure), "error")

    def fold(self, events: Sequence[Event]) -> Json:
        for event in events:
            list(self.feed(event))
        return self.message()


WIRE = Wire(
    routes=(("POST", "/v1/messages", create), ("POST", "/v1/messages/count_tokens", count_tokens)),
    prefixes=("/v1/messages",),
    error=error,
)
