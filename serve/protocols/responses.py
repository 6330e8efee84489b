"""OpenAI's Responses API: its route, replies and events. `responses_input` reads the requests."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from hybrid.events import Event, Finished, Reasoning, Text, Token, ToolArguments, ToolEnd, ToolStart
from hybrid.request import Json, Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import openai, responses_input, shared
from hybrid.serve.protocols.encoder import Encoder, TokenLogprob, new_id, sse
from hybrid.serve.protocols.openai import OpenAIErrorDetail
from hybrid.serve.protocols.protocol import Generation, Protocol
from hybrid.serve.protocols.response_store import ResponseStore
from hybrid.serve.protocols.responses_input import Input, ResponsesRequest, Tool, Toolbox
from hybrid.serve.schema import JsonObject, ReplyBody, omitted
from hybrid.session import Session
from hybrid.text.frontend import Prepared

PROTOCOL = Protocol("OpenAI", openai.error)


ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "text", "top_logprobs")

STORE = ResponseStore()  # one for the process; its ids cannot be guessed


class ReasoningText(ReplyBody):
    type: Literal["reasoning_text"] = "reasoning_text"
    text: str


class OutputText(ReplyBody):
    type: Literal["output_text"] = "output_text"
    text: str
    annotations: list[Any] = Field(default_factory=list)
    logprobs: list[TokenLogprob]


class OutputItem(ReplyBody):
    id: str
    status: str = "in_progress"


class OutputReasoning(OutputItem):
    type: Literal["reasoning"] = "reasoning"
    summary: list[Any] = Field(default_factory=list)
    content: list[ReasoningText] = Field(default_factory=list)


class OutputMessage(OutputItem):
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    content: list[OutputText] = Field(default_factory=list)


class OutputCall(OutputItem):
    type: Literal["function_call"] = "function_call"
    call_id: str
    arguments: str = ""
    name: str
    namespace: str | None = omitted()


class OutputCustomCall(OutputItem):
    type: Literal["custom_tool_call"] = "custom_tool_call"
    call_id: str
    input: str = ""
    name: str
    namespace: str | None = omitted()


class OutputToolSearch(OutputItem):
    type: Literal["tool_search_call"] = "tool_search_call"
    call_id: str
    execution: Literal["client"] = "client"
    arguments: JsonObject


Output = OutputReasoning | OutputMessage | OutputCall | OutputCustomCall | OutputToolSearch


class InputTokensDetails(ReplyBody):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(ReplyBody):
    reasoning_tokens: int


class ResponseUsage(ReplyBody):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(ReplyBody):
    code: Literal["server_error", "context_length_exceeded"] = "server_error"
    message: str


class IncompleteDetails(ReplyBody):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class Response(ReplyBody):
    """A reply. The fields from `tools` on repeat the request."""

    id: str
    object: Literal["response"] = "response"
    created_at: int
    status: str = "in_progress"
    model: str
    output: list[Output] = Field(default_factory=list)
    error: ResponseFailure | None = None
    incomplete_details: IncompleteDetails | None = None
    usage: ResponseUsage | None = None
    store: bool
    previous_response_id: str | None
    temperature: float | None = None
    top_p: float | None = None
    tools: list[JsonObject]
    tool_choice: str | JsonObject
    parallel_tool_calls: bool
    instructions: str | None
    max_output_tokens: int | None
    metadata: Any
    reasoning: JsonObject | None
    text: JsonObject | None
    top_logprobs: int | None


class StreamEvent(ReplyBody):
    type: str
    sequence_number: int


class ResponseEvent(StreamEvent):
    """Reports the response's status: created, in_progress, completed, incomplete or failed."""

    response: Response


class OutputItemEvent(StreamEvent):
    """Opens or closes an output item."""

    output_index: int
    item: Output


class ContentEvent(StreamEvent):
    """Adds to the open item, or repeats its text or arguments whole."""

    item_id: str
    output_index: int
    content_index: int | None = omitted()
    part: ReasoningText | OutputText | None = omitted()
    delta: str | None = omitted()
    text: str | None = omitted()
    logprobs: list[TokenLogprob] | None = omitted()
    name: str | None = omitted()
    arguments: str | None = omitted()
    input: str | None = omitted()


class ErrorEvent(StreamEvent):
    code: str
    message: str
    param: None = None
    error: OpenAIErrorDetail


EVENTS = (ResponseEvent, OutputItemEvent, ContentEvent, ErrorEvent)


@PROTOCOL.post("/v1/responses", Response, events=EVENTS, example={"input": "Hello", "max_output_tokens": 256})
def respond(body: ResponsesRequest, session: Session) -> Generation:
    """Answers a conversation, which may refer to recent replies by their ids."""
    scored = (isinstance(body.include, list) and "message.output_text.logprobs" in body.include) or None
    if not scored:
        body.ignore("include")
    items, tools = responses_input.history(body, STORE), Toolbox(body.tools)
    history = responses_input.messages(items, tools)
    if body.instructions:
        history.insert(0, ("instructions", {"role": "system", "content": body.instructions}))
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
    request = openai.with_tools(
        openai.with_thinking(request, body, names), body, tools.functions, tools.resolve
    )
    return Generation([request], ResponsesEncoder(session, body, tools, items), names)


def free_text(arguments: str) -> str:
    """Returns a custom tool's input: the only value, or else all of them, for the client to refuse."""
    values = list(json.loads(arguments).values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


class ResponsesEncoder(Encoder):
    """Announces each output item, fills it and closes it. The stream's last event repeats them all."""

    def __init__(
        self, session: Session, body: ResponsesRequest, tools: Toolbox, items: Sequence[Input]
    ) -> None:
        super().__init__(session, body.stream)
        self.tools = tools.by_name
        self.input = [item.given for item in items] if body.store else []
        self.held: Tool | None = None  # the tool of a call that is sent only once it is whole
        self.sequence = -1
        self.item: Output | None = None  # the open one
        self.pieces: list[str] = []
        self.tokens: list[Token] = []  # whose scores have not been sent
        self.scores: list[TokenLogprob] = []
        echoed: Json = {key: body.given.get(key) for key in ECHOED}
        self.response = Response(
            id=new_id("resp_"),
            created_at=self.created,
            model=self.model,
            tools=body.given.get("tools") or [],
            tool_choice=body.given.get("tool_choice") or "auto",
            parallel_tool_calls=body.parallel_tool_calls,
            store=body.store,
            previous_response_id=body.previous_response_id,
            **echoed,
        )

    def begin(self, prompts: Sequence[Prepared]) -> None:
        super().begin(prompts)
        sampling = prompts[0].sampling
        self.response.temperature, self.response.top_p = sampling.temperature, sampling.top_p

    def event(self, model: type[StreamEvent], kind: str, **fields: Any) -> str:
        self.sequence += 1
        return sse(model(type=kind, sequence_number=self.sequence, **fields), kind)

    def status_event(self, status: str) -> str:
        return self.event(ResponseEvent, f"response.{status}", response=self.response)

    def item_event(self, kind: str) -> str:
        index = len(self.response.output)
        return self.event(OutputItemEvent, f"response.output_item.{kind}", output_index=index, item=self.item)

    def content_event(self, kind: str, **fields: Any) -> str:
        assert self.item is not None
        return self.event(
            ContentEvent,
            f"response.{kind}",
            item_id=self.item.id,
            output_index=len(self.response.output),
            content_index=0 if isinstance(self.item, OutputReasoning | OutputMessage) else None,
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
                if not isinstance(self.item, OutputReasoning):
                    yield from self.open(OutputReasoning(id=new_id("rs_")))
                    yield self.content_event("content_part.added", part=ReasoningText(text=""))
                self.pieces.append(event.text)
                yield self.content_event("reasoning_text.delta", delta=event.text)
            case Text():
                if not isinstance(self.item, OutputMessage):
                    yield from self.open(OutputMessage(id=new_id("msg_")))
                    yield self.content_event("content_part.added", part=OutputText(text="", logprobs=[]))
                scores, self.tokens = self.logprobs(self.tokens), []
                self.scores += scores
                self.pieces.append(event.text)
                yield self.content_event("output_text.delta", delta=event.text, logprobs=scores)
            case ToolStart():
                yield from self.close("completed")
                tool, self.pieces = self.tools.get(event.name), []
                self.held = tool if tool and tool.type != "function" else None
                if not self.held:
                    name, namespace = (tool.name, tool.namespace) if tool else (event.name, None)
                    yield from self.open(
                        OutputCall(id=new_id("fc_"), call_id=new_id("call_"), name=name, namespace=namespace)
                    )
            case ToolArguments():
                self.pieces.append(event.text)
                if not self.held:
                    yield self.content_event("function_call_arguments.delta", delta=event.text)
            case ToolEnd():
                self.tokens = []
                if self.held:
                    yield from self.open_held(self.held, "".join(self.pieces))
                yield from self.close("completed")
            case Finished():
                status = "incomplete" if event.reason == "length" else "completed"
                yield from self.close(status)
                self.response.status, self.response.usage = status, self.counts()
                if event.reason == "length":
                    self.response.incomplete_details = IncompleteDetails()
                if self.response.store:
                    self.store()

    def open_held(self, tool: Tool, arguments: str) -> Iterator[str]:
        """Opens a custom call or a tool search. Cut off, a client could not tell it from a whole one."""
        call_id = new_id("call_")
        if tool.type == "custom":
            yield from self.open(
                OutputCustomCall(id=new_id("ctc_"), call_id=call_id, name=tool.name, namespace=tool.namespace)
            )
            self.pieces = [free_text(arguments)]
            yield self.content_event("custom_tool_call_input.delta", delta=self.pieces[0])
        else:
            yield from self.open(
                OutputToolSearch(id=new_id("tsc_"), call_id=call_id, arguments=json.loads(arguments))
            )

    def store(self) -> None:
        output = [
            item.model_dump(exclude={"content": {"__all__": {"logprobs"}}}) for item in self.response.output
        ]
        for item in output:
            STORE.put(item["id"], [item])
        self.response.store = STORE.put(
            self.response.id, [*self.input, *output], self.response.previous_response_id
        )

    def open(self, item: Output) -> Iterator[str]:
        yield from self.close("completed")
        self.item, self.pieces = item, []
        yield self.item_event("added")

    def close(self, status: str) -> Iterator[str]:
        if (item := self.item) is None:
            return
        whole = "".join(self.pieces)
        if isinstance(item, OutputCall):
            item.arguments = whole
            yield self.content_event("function_call_arguments.done", name=item.name, arguments=whole)
        elif isinstance(item, OutputCustomCall):
            item.input = whole
            yield self.content_event("custom_tool_call_input.done", input=whole)
        elif not isinstance(item, OutputToolSearch):
            if isinstance(item, OutputReasoning):
                item.content = [ReasoningText(text=whole)]
                yield self.content_event("reasoning_text.done", text=whole)
            else:
                item.content = [OutputText(text=whole, logprobs=self.scores)]
                yield self.content_event("output_text.done", text=whole, logprobs=self.scores)
            yield self.content_event("content_part.done", part=item.content[0])
        item.status = status
        yield self.item_event("done")
        self.response.output.append(item)
        self.item, self.pieces, self.scores = None, [], []

    def counts(self) -> ResponseUsage:
        return ResponseUsage(
            input_tokens=self.usage.prompt,
            input_tokens_details=InputTokensDetails(cached_tokens=self.usage.cached),
            output_tokens=self.usage.completion,
            output_tokens_details=OutputTokensDetails(reasoning_tokens=self.usage.reasoning),
            total_tokens=self.usage.prompt + self.usage.completion,
        )

    def end(self) -> str:
        return self.status_event(self.response.status)

    def fail(self, failure: ApiError) -> str:
        """Sends two events: the `openai` client raises on the first, and Codex reads the second."""
        self.response.status, self.response.error = "failed", ResponseFailure(message=failure.message)
        error = openai.error(failure).error
        first = self.event(ErrorEvent, "error", code=failure.code, message=failure.message, error=error)
        return first + self.end()

    def refusal(self, failure: ApiError, headers: Mapping[str, str]) -> str | None:
        """Tells Codex of an over-long prompt in a stream, since it does not compact after a 400."""
        client = f"{headers.get('originator', '')} {headers.get('user-agent', '')}".lower()
        if not (self.streamed and failure.overflow and "codex" in client):
            return None
        start, message = self.start(), openai.error(failure).error.message
        self.response.status, self.response.store = "failed", False
        self.response.error = ResponseFailure(code="context_length_exceeded", message=message)
        return start + self.end()

    def fold(self, events: Sequence[Event]) -> Response:
        for event in events:
            list(self.feed(event))
        return self.response
