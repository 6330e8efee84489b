"""OpenAI's Responses API, without stored state: each request carries its whole history."""

from collections.abc import Iterator, Sequence
from typing import Any

from hybrid.events import Event, Finished, Reasoning, Text, Token, ToolArguments, ToolEnd, ToolStart
from hybrid.request import Json, Request
from hybrid.serve.failure import Failure
from hybrid.serve.fields import Fields
from hybrid.serve.formats import openai, shared
from hybrid.serve.formats.encoder import Encoder, Wire, new_id, sse
from hybrid.session import Session

STATELESS = "needs stored state, which this server does not keep; send the whole history as input"
ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "text", "top_logprobs")


def respond(body: Fields, session: Session) -> "Responses":
    openai.merge_extra_body(body)
    body.raw("model")
    for key in ("previous_response_id", "conversation", "prompt", "background"):
        if body.raw(key):
            raise body.error(key, STATELESS)
    body.refuse(truncation="disabled", moderation=None)
    include = body.data.get("include")
    scored = (isinstance(include, list) and "message.output_text.logprobs" in include) or None
    if scored:
        body.raw("include")
    request = Request(
        messages=messages(body),
        sampling=shared.sampling(body),
        constraint=openai.constraint(
            body, openai.output_format(body.child("text").child("format"), nested=False)
        ),
        max_tokens=body.get("max_output_tokens", int, "max_tokens"),
        stop=body.values("stop", str),
        ignore_eos=bool(body.get("ignore_eos", bool)),
        logprobs=shared.top_logprobs(body, scored),
    )
    request = openai.with_thinking(request, body)
    names: dict[str, Json] = {}
    return Responses(session, openai.with_tools(request, body, list(tools(body, names))), body, names)


def tools(holder: Fields, names: dict[str, Json], namespace: str | None = None) -> Iterator[Json]:
    """Flattens namespaces. `names` learns how to address each function that lies in one."""
    for tool in holder.each("tools"):
        kind = tool.need("type", str)
        if kind == "function":
            function = shared.function_tool(tool, "parameters", prefix(namespace))
            if namespace:
                names[function["function"]["name"]] = {"name": tool.data["name"], "namespace": namespace}
            yield function
        elif kind == "namespace" and namespace is None:
            yield from tools(tool, names, tool.need("name", str))
        else:
            tool.drop(f"a tool of type {kind}")


def prefix(namespace: str | None) -> str:
    return namespace.rstrip("_") + "__" if namespace else ""


def messages(body: Fields) -> list[Json]:
    found: list[dict[str, Any]] = []
    if instructions := body.get("instructions", str):
        found.append({"role": "system", "content": instructions})
    if not isinstance(body.raw("input"), list):
        return [*found, {"role": "user", "content": body.need("input", str)}]

    def turn(*absent: str) -> dict[str, Any]:
        """A turn's reasoning, text and calls are separate items, in that order, but one message."""
        if not found or found[-1]["role"] != "assistant" or any(found[-1].get(key) for key in absent):
            found.append({"role": "assistant", "content": ""})
        return found[-1]

    for item in body.each("input"):
        item.read.update(("id", "status", "summary"))
        match item.get("type", str) or "message":
            case "message" if item.need("role", str) == "assistant":
                turn("content")["content"] = text(item, "content")
            case "message":
                found.append({"role": item.need("role", str), "content": text(item, "content")})
            case "reasoning":
                if thought := text(item, "content") or text(item, "summary"):
                    turn("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
            case "function_call" | "custom_tool_call" as kind:
                name = prefix(item.get("namespace", str)) + item.need("name", str)
                arguments = item.raw("arguments") if kind == "function_call" else {"input": item.raw("input")}
                call = shared.tool_call(item.need("call_id", str), name, arguments)
                turn().setdefault("tool_calls", []).append(call)
            case "function_call_output" | "custom_tool_call_output":
                result = {"tool_call_id": item.need("call_id", str), "content": text(item, "output")}
                found.append({"role": "tool", **result})
            case "web_search_call":
                item.drop("a web search")
            case "item_reference":
                raise item.error("type", f"is item_reference, which {STATELESS}")
            case other:
                raise item.error("type", f"is {other[:60]}, which is not supported")
    return list(found)


def text(item: Fields, key: str) -> str:
    if not isinstance(item.raw(key), list):
        return item.get(key, str) or ""
    parts = []
    for part in item.each(key):
        part.read.update(("annotations", "logprobs"))
        kind = part.need("type", str)
        if not kind.endswith(("text", "refusal")):
            shared.refuse_media(part.path, kind[:60])
        parts.append(part.need("refusal" if kind == "refusal" else "text", str))
    return "\n".join(parts)


class Responses(Encoder):
    """The stream announces each output item, fills it, and closes it. The last event repeats them all."""

    def __init__(self, session: Session, request: Request, body: Fields, names: dict[str, Json]) -> None:
        super().__init__(session, [request], body.get("stream", bool))
        self.names = names
        self.sequence = -1
        self.output: list[dict[str, Any]] = []
        self.item: dict[str, Any] | None = None  # the open one
        self.pieces: list[str] = []
        self.tokens: list[Token] = []  # whose scores have not been sent
        self.scores: list[Json] = []
        self.response: dict[str, Any] = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "status": "in_progress",
            "model": self.model,
            "output": self.output,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "tools": body.data.get("tools") or [],
            "tool_choice": body.data.get("tool_choice") or "auto",
            "parallel_tool_calls": request.parallel_tool_calls,
            "temperature": self.prompts[0].sampling.temperature,
            "top_p": self.prompts[0].sampling.top_p,
            **{key: body.data.get(key) for key in ECHOED},
        }

    def event(self, kind: str, **fields: Any) -> str:
        self.sequence += 1
        return sse({"type": kind, "sequence_number": self.sequence, **fields}, kind)

    def item_event(self, kind: str, **fields: Any) -> str:
        assert self.item is not None
        if self.item["type"] != "function_call":
            fields["content_index"] = 0
        return self.event(
            f"response.{kind}", item_id=self.item["id"], output_index=len(self.output), **fields
        )

    def start(self) -> str:
        return "".join(
            self.event(f"response.{kind}", response=self.response) for kind in ("created", "in_progress")
        )

    def keep_alive(self) -> str:
        """Codex counts only events as signs of life, not comments."""
        return super().keep_alive() + self.event("response.in_progress", response=self.response)

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Token(score=score, part="answer") if score:
                self.tokens.append(event)
            case Reasoning():
                yield from self.open("reasoning", "rs_", summary=[], content=[])
                self.pieces.append(event.text)
                yield self.item_event("reasoning_text.delta", delta=event.text)
            case Text():
                yield from self.open("message", "msg_", role="assistant", content=[])
                scores, self.tokens = self.logprobs(self.tokens), []
                self.scores += scores
                self.pieces.append(event.text)
                yield self.item_event("output_text.delta", delta=event.text, logprobs=scores)
            case ToolStart():
                address = self.names.get(event.name, {"name": event.name})
                yield from self.open("function_call", "fc_", call_id=new_id("call_"), arguments="", **address)
            case ToolArguments():
                self.pieces.append(event.text)
                yield self.item_event("function_call_arguments.delta", delta=event.text)
            case ToolEnd():
                self.tokens = []
                yield from self.close("completed")
            case Finished():
                status = "incomplete" if event.reason == "length" else "completed"
                yield from self.close(status)
                details = {"reason": "max_output_tokens"} if event.reason == "length" else None
                self.response |= {"status": status, "incomplete_details": details, "usage": self.counts()}

    @property
    def calling(self) -> bool:
        return self.item is not None and self.item["type"] == "function_call"

    def open(self, kind: str, id_prefix: str, **fields: Any) -> Iterator[str]:
        if self.item and self.item["type"] == kind:
            return
        yield from self.close("completed")
        self.item = {"id": new_id(id_prefix), "type": kind, "status": "in_progress", **fields}
        yield self.event("response.output_item.added", output_index=len(self.output), item=self.item)
        if not self.calling:
            yield self.item_event("content_part.added", part=self.part(kind, ""))

    def part(self, kind: str, text: str) -> Json:
        if kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.scores}

    def close(self, status: str) -> Iterator[str]:
        if (item := self.item) is None:
            return
        whole = "".join(self.pieces)
        if self.calling:
            item["arguments"] = whole
            yield self.item_event("function_call_arguments.done", name=item["name"], arguments=whole)
        else:
            item["content"] = [part := self.part(item["type"], whole)]
            scores = {"logprobs": self.scores} if "logprobs" in part else {}
            yield self.item_event(f"{part['type']}.done", text=whole, **scores)
            yield self.item_event("content_part.done", part=part)
        item["status"] = status
        yield self.event("response.output_item.done", output_index=len(self.output), item=item)
        self.output.append(item)
        self.item, self.pieces, self.scores = None, [], []

    def counts(self) -> Json:
        return {
            "input_tokens": self.usage.prompt,
            "input_tokens_details": {"cached_tokens": self.usage.cached, "cache_write_tokens": 0},
            "output_tokens": self.usage.completion,
            "output_tokens_details": {"reasoning_tokens": self.usage.reasoning},
            "total_tokens": self.usage.prompt + self.usage.completion,
        }

    def end(self) -> str:
        return self.event(f"response.{self.response['status']}", response=self.response)

    def fail(self, failure: Failure) -> str:
        """The `openai` client raises on the first event; Codex reads the second."""
        error = openai.error(failure)["error"]
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": failure.message}}
        return (
            self.event("error", code=failure.code, message=failure.message, param=None, error=error)
            + self.end()
        )

    def fold(self, events: Sequence[Event]) -> Json:
        for event in events:
            list(self.feed(event))
        return self.response


WIRE = Wire(routes=(("POST", "/v1/responses", respond),), prefixes=("/v1/responses",), error=openai.error)
