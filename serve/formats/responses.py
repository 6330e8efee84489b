"""OpenAI's Responses API, without stored state: each request carries its whole history."""

from collections.abc import Iterator, Sequence
from typing import Any

from hybrid.events import Event, Finished, Reasoning, Text, Token, ToolArguments, ToolEnd, ToolStart
from hybrid.request import Json, Request
from hybrid.serve.failure import Failure
from hybrid.serve.formats import openai, shared
from hybrid.serve.formats.encoder import Encoder, new_id, sse
from hybrid.serve.formats.wire import Generation, Route, Wire
from hybrid.serve.schemas import responses as schema
from hybrid.serve.schemas.base import Other
from hybrid.serve.schemas.openai import OpenAIError
from hybrid.serve.schemas.shared import TokenLogprob
from hybrid.session import Session
from hybrid.text.frontend import Prepared

ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "text", "top_logprobs")

Addresses = dict[str, tuple[str, str]]  # a flattened function's name: its own name, and its namespace


def respond(body: schema.ResponsesRequest, session: Session) -> Generation:
    """Answers a conversation. Nothing is stored, so `input` holds the whole history."""
    scored = (isinstance(body.include, list) and "message.output_text.logprobs" in body.include) or None
    if not scored:
        body.ignore("include")
    history = messages(body)
    names = shared.sampling_names(body) | shared.message_names(origin for origin, _ in history)
    names |= {"messages": "input", "logprobs": "top_logprobs"}
    request = Request(
        messages=[message for _, message in history],
        sampling=shared.sampling(body),
        constraint=openai.constraint(body, body.text.format, names),
        max_tokens=body.max_tokens,
        stop=body.stop or (),
        ignore_eos=body.ignore_eos,
        logprobs=shared.top_logprobs(body, body.top_logprobs, scored),
    )
    addresses: Addresses = {}
    request = openai.with_tools(
        openai.with_thinking(request, body, names), body, list(tools(body, addresses))
    )
    return Generation([request], Responses(session, body, addresses), names)


def tools(holder: schema.ResponsesRequest | schema.Namespace, addresses: Addresses) -> Iterator[Json]:
    """Yields the functions with their namespaces flattened, and records in `addresses` how to undo that."""
    namespace = holder.namespace if isinstance(holder, schema.Namespace) else None
    for tool in holder.tools:
        if isinstance(tool, schema.ResponsesFunction):
            if namespace:
                addresses[prefix(namespace) + tool.function_name] = tool.function_name, namespace
            yield shared.function_tool(tool, tool.parameters, prefix(namespace))
        elif isinstance(tool, schema.Namespace):
            yield from tools(tool, addresses)
        else:
            shared.drop_tool(tool)


def prefix(namespace: str | None) -> str:
    return namespace.rstrip("_") + "__" if namespace else ""


def messages(body: schema.ResponsesRequest) -> list[tuple[str, dict[str, Any]]]:
    """Returns the history as messages of OpenAI's chat, each after the path of the item that began it."""
    found: list[tuple[str, dict[str, Any]]] = []
    if body.instructions:
        found.append(("instructions", {"role": "system", "content": body.instructions}))
    if isinstance(body.input, str):
        return [*found, ("input", {"role": "user", "content": body.input})]

    def turn(path: str, *absent: str) -> dict[str, Any]:
        """Returns the assistant message to add to: its reasoning, text and calls come as separate items."""
        last = found[-1][1] if found else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in absent):
            found.append((path, {"role": "assistant", "content": ""}))
        return found[-1][1]

    for item in body.input:
        match item:
            case schema.InputMessage(role="assistant"):
                turn(item.path, "content")["content"] = text(item.content)
            case schema.InputMessage():
                found.append((item.path, {"role": item.role, "content": text(item.content)}))
            case schema.InputReasoning():
                if thought := text(item.content) or text(item.summary):
                    turn(item.path, "reasoning_content", "content", "tool_calls")["reasoning_content"] = (
                        thought
                    )
            case schema.InputCall():
                arguments = item.arguments if item.type == "function_call" else {"input": item.input}
                call = shared.tool_call(item.call_id, prefix(item.namespace) + item.function_name, arguments)
                turn(item.path).setdefault("tool_calls", []).append(call)
            case schema.InputCallOutput():
                result = {"role": "tool", "tool_call_id": item.call_id, "content": text(item.output)}
                found.append((item.path, result))
            case schema.InputWebSearch():
                item.drop("a web search")
            case Other(type="item_reference"):
                raise item.error("type", f"is item_reference, which {schema.STATELESS}")
            case _:
                raise item.error("type", f"is {item.type[:60]}, which is not supported")
    return found


def text(content: schema.InputText) -> str | list[Json]:
    return content if isinstance(content, str) else shared.text_parts([part_text(part) for part in content])


def part_text(part: schema.InputPart) -> str:
    if not part.type.endswith(("text", "refusal")):
        shared.refuse_media(part.path, part.type[:60])
    return part.need("refusal", part.refusal) if part.type == "refusal" else part.need("text", part.text)


class Responses(Encoder):
    """Announces each output item, fills it and closes it. The stream's last event repeats them all."""

    def __init__(self, session: Session, body: schema.ResponsesRequest, addresses: Addresses) -> None:
        super().__init__(session, body.stream)
        self.addresses = addresses
        self.sequence = -1
        self.item: schema.Output | None = None  # the open one
        self.pieces: list[str] = []
        self.tokens: list[Token] = []  # whose scores have not been sent
        self.scores: list[TokenLogprob] = []
        echoed: Json = {key: body.given.get(key) for key in ECHOED}
        self.response = schema.Response(
            id=new_id("resp_"),
            created_at=self.created,
            model=self.model,
            tools=body.given.get("tools") or [],
            tool_choice=body.given.get("tool_choice") or "auto",
            parallel_tool_calls=body.parallel_tool_calls,
            **echoed,
        )

    def begin(self, prompts: Sequence[Prepared]) -> None:
        super().begin(prompts)
        sampling = prompts[0].sampling
        self.response.temperature, self.response.top_p = sampling.temperature, sampling.top_p

    def event(self, model: type[schema.StreamEvent], kind: str, **fields: Any) -> str:
        self.sequence += 1
        return sse(model(type=kind, sequence_number=self.sequence, **fields), kind)

    def status_event(self, status: str) -> str:
        return self.event(schema.ResponseEvent, f"response.{status}", response=self.response)

    def item_event(self, kind: str) -> str:
        index = len(self.response.output)
        return self.event(
            schema.OutputItemEvent, f"response.output_item.{kind}", output_index=index, item=self.item
        )

    def content_event(self, kind: str, **fields: Any) -> str:
        assert self.item is not None
        return self.event(
            schema.ContentEvent,
            f"response.{kind}",
            item_id=self.item.id,
            output_index=len(self.response.output),
            content_index=None if isinstance(self.item, schema.OutputCall) else 0,
            **fields,
        )

    def start(self) -> str:
        return self.status_event("created") + self.status_event("in_progress")

    def keep_alive(self) -> str:
        """Adds an event to the usual comment, because Codex counts only events as signs of life."""
        return super().keep_alive() + self.status_event("in_progress")

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Token(score=score, part="answer") if score:
                self.tokens.append(event)
            case Reasoning():
                if not isinstance(self.item, schema.OutputReasoning):
                    yield from self.open(schema.OutputReasoning(id=new_id("rs_")))
                    yield self.content_event("content_part.added", part=schema.ReasoningText(text=""))
                self.pieces.append(event.text)
                yield self.content_event("reasoning_text.delta", delta=event.text)
            case Text():
                if not isinstance(self.item, schema.OutputMessage):
                    yield from self.open(schema.OutputMessage(id=new_id("msg_")))
                    yield self.content_event(
                        "content_part.added", part=schema.OutputText(text="", logprobs=[])
                    )
                scores, self.tokens = self.logprobs(self.tokens), []
                self.scores += scores
                self.pieces.append(event.text)
                yield self.content_event("output_text.delta", delta=event.text, logprobs=scores)
            case ToolStart():
                name, namespace = self.addresses.get(event.name, (event.name, None))
                yield from self.open(
                    schema.OutputCall(
                        id=new_id("fc_"), call_id=new_id("call_"), name=name, namespace=namespace
                    )
                )
            case ToolArguments():
                self.pieces.append(event.text)
                yield self.content_event("function_call_arguments.delta", delta=event.text)
            case ToolEnd():
                self.tokens = []
                yield from self.close("completed")
            case Finished():
                status = "incomplete" if event.reason == "length" else "completed"
                yield from self.close(status)
                self.response.status, self.response.usage = status, self.counts()
                if event.reason == "length":
                    self.response.incomplete_details = schema.IncompleteDetails()

    def open(self, item: schema.Output) -> Iterator[str]:
        yield from self.close("completed")
        self.item = item
        yield self.item_event("added")

    def close(self, status: str) -> Iterator[str]:
        if (item := self.item) is None:
            return
        whole = "".join(self.pieces)
        if isinstance(item, schema.OutputCall):
            item.arguments = whole
            yield self.content_event("function_call_arguments.done", name=item.name, arguments=whole)
        else:
            if isinstance(item, schema.OutputReasoning):
                item.content = [schema.ReasoningText(text=whole)]
                yield self.content_event("reasoning_text.done", text=whole)
            else:
                item.content = [schema.OutputText(text=whole, logprobs=self.scores)]
                yield self.content_event("output_text.done", text=whole, logprobs=self.scores)
            yield self.content_event("content_part.done", part=item.content[0])
        item.status = status
        yield self.item_event("done")
        self.response.output.append(item)
        self.item, self.pieces, self.scores = None, [], []

    def counts(self) -> schema.ResponseUsage:
        return schema.ResponseUsage(
            input_tokens=self.usage.prompt,
            input_tokens_details=schema.InputTokensDetails(cached_tokens=self.usage.cached),
            output_tokens=self.usage.completion,
            output_tokens_details=schema.OutputTokensDetails(reasoning_tokens=self.usage.reasoning),
            total_tokens=self.usage.prompt + self.usage.completion,
        )

    def end(self) -> str:
        return self.status_event(self.response.status)

    def fail(self, failure: Failure) -> str:
        """Sends two events: the `openai` client raises on the first, and Codex reads the second."""
        self.response.status, self.response.error = "failed", schema.ResponseFailure(message=failure.message)
        error = openai.error(failure).error
        first = self.event(
            schema.ErrorEvent, "error", code=failure.code, message=failure.message, error=error
        )
        return first + self.end()

    def fold(self, events: Sequence[Event]) -> schema.Response:
        for event in events:
            list(self.feed(event))
        return self.response


EVENTS = (schema.ResponseEvent, schema.OutputItemEvent, schema.ContentEvent, schema.ErrorEvent)
WIRE = Wire(
    name="OpenAI",
    routes=(Route("POST", "/v1/responses", respond, schema.ResponsesRequest, schema.Response, EVENTS),),
    prefixes=("/v1/responses",),
    error=openai.error,
    error_model=OpenAIError,
)
