"""Anthropic's Messages API: its routes, replies and events. `anthropic_input` reads the requests."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, get_args

from pydantic import Field

from hybrid.events import Event, Finished, Reasoning, Started, Text, ToolArguments, ToolEnd, ToolStart
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.anthropic_input import CountTokensRequest, MessagesRequest, conversation
from hybrid.serve.protocols.encoder import Encoder, new_id, sse
from hybrid.serve.protocols.protocol import HELLO, Generation, Protocol
from hybrid.serve.schema import JsonObject, ReplyBody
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
SIGNATURE = "unsigned"  # clients drop a thinking block that has no signature


class TokenCount(ReplyBody):
    input_tokens: int


class TextBlock(ReplyBody):
    type: Literal["text"] = "text"
    text: str = ""


class ThinkingBlock(ReplyBody):
    type: Literal["thinking"] = "thinking"
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(ReplyBody):
    type: Literal["tool_use"] = "tool_use"
    id: str
    name: str
    input: JsonObject = Field(default_factory=dict)


Block = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(ReplyBody):
    """Token counts. The three input counts add up to the prompt."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int


class Ending(ReplyBody):
    stop_reason: str | None = None
    stop_sequence: str | None = None


class Message(Ending):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Block]
    usage: MessageUsage


class MessageStart(ReplyBody):
    type: Literal["message_start"] = "message_start"
    message: Message


class BlockStart(ReplyBody):
    type: Literal["content_block_start"] = "content_block_start"
    index: int
    content_block: Block


class TextDelta(ReplyBody):
    type: Literal["text_delta"] = "text_delta"
    text: str


class ThinkingDelta(ReplyBody):
    type: Literal["thinking_delta"] = "thinking_delta"
    thinking: str


class SignatureDelta(ReplyBody):
    type: Literal["signature_delta"] = "signature_delta"
    signature: str


class JsonDelta(ReplyBody):
    type: Literal["input_json_delta"] = "input_json_delta"
    partial_json: str


Delta = TextDelta | ThinkingDelta | SignatureDelta | JsonDelta


class BlockDelta(ReplyBody):
    type: Literal["content_block_delta"] = "content_block_delta"
    index: int
    delta: Delta


class BlockStop(ReplyBody):
    type: Literal["content_block_stop"] = "content_block_stop"
    index: int


class MessageDelta(ReplyBody):
    type: Literal["message_delta"] = "message_delta"
    delta: Ending
    usage: MessageUsage


class Signal(ReplyBody):
    type: Literal["ping", "message_stop"]


class AnthropicErrorDetail(ReplyBody):
    type: str
    message: str


class AnthropicError(ReplyBody):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail


MessageEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | Signal | AnthropicError


def error(failure: ApiError) -> AnthropicError:
    message = failure.message
    if overflow := failure.overflow:  # Claude Code reads these words and figures, and compacts
        counts = f"{overflow.prompt_tokens} tokens > {overflow.context_length - 1} maximum"
        message = f"prompt is too long: {counts} ({message})"
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    return AnthropicError(error=AnthropicErrorDetail(type=kind, message=message))


PROTOCOL = Protocol("Anthropic", error, prefixes=("/v1/messages",))


@PROTOCOL.post(
    "/v1/messages", Message, events=get_args(MessageEvent), example={"messages": HELLO, "max_tokens": 256}
)
def create(body: MessagesRequest, session: Session) -> Generation:
    """Answers a conversation."""
    request, names = conversation(body, session.preset)
    request = replace(
        request,
        sampling=shared.sampling(body),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences or (),
        ignore_eos=body.ignore_eos,
    )
    names |= shared.sampling_names(body) | {"stop": "stop_sequences"}
    return Generation([request], MessagesEncoder(session, body.stream), names)


@PROTOCOL.post("/v1/messages/count_tokens", TokenCount, example={"messages": HELLO})
def count_tokens(body: CountTokensRequest, session: Session) -> TokenCount:
    """Counts a prompt's tokens, past the context length too, so that a client learns how much to cut."""
    request, names = conversation(body, session.preset)
    return TokenCount(input_tokens=len(shared.rendered_tokens(request, names, session)))


def frame(event: MessageEvent) -> str:
    return sse(event, event.type)


class MessagesEncoder(Encoder):
    """Opens each content block, fills it and closes it. The whole message is those blocks."""

    def __init__(self, session: Session, streamed: bool) -> None:
        super().__init__(session, streamed)
        self.id = new_id("msg_")
        self.content: list[Block] = []
        self.block: Block | None = None  # the open one
        self.pieces: list[str] = []
        self.ending = Ending()

    def keep_alive(self) -> str:
        return frame(Signal(type="ping"))

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Started():
                yield frame(MessageStart(message=self.message()))
            case Reasoning():
                yield from self.open(ThinkingBlock())
                yield self.delta(ThinkingDelta(thinking=event.text), event.text)
            case Text():
                yield from self.open(TextBlock())
                yield self.delta(TextDelta(text=event.text), event.text)
            case ToolStart():
                yield from self.open(ToolUseBlock(id=new_id("toolu_"), name=event.name))
            case ToolArguments():
                yield self.delta(JsonDelta(partial_json=event.text), event.text)
            case ToolEnd() if isinstance(self.block, ToolUseBlock):
                self.block.input = json.loads("".join(self.pieces))
                yield from self.close()
            case Finished():
                yield from self.close()
                reason = STOP_REASONS.get(event.reason, "stop_sequence" if event.stop else "end_turn")
                matched = event.stop if reason == "stop_sequence" else None
                self.ending = Ending(stop_reason=reason, stop_sequence=matched)

    def open(self, block: Block) -> Iterator[str]:
        if not self.block or self.block.type != block.type:
            yield from self.close()
            self.block = block
            yield frame(BlockStart(index=len(self.content), content_block=block))

    def delta(self, delta: Delta, text: str = "") -> str:
        self.pieces.append(text)
        return frame(BlockDelta(index=len(self.content), delta=delta))

    def close(self) -> Iterator[str]:
        if (block := self.block) is None:
            return
        if isinstance(block, TextBlock):
            block.text = "".join(self.pieces)
        elif isinstance(block, ThinkingBlock):
            block.thinking, block.signature = "".join(self.pieces), SIGNATURE
            yield self.delta(SignatureDelta(signature=SIGNATURE))
        yield frame(BlockStop(index=len(self.content)))
        self.content.append(block)
        self.block, self.pieces = None, []

    def counts(self) -> MessageUsage:
        return MessageUsage(
            input_tokens=self.usage.prompt - self.usage.cached,
            cache_read_input_tokens=self.usage.cached,
            output_tokens=self.usage.completion,
        )

    def message(self) -> Message:
        return Message(
            id=self.id, model=self.model, content=self.content, usage=self.counts(), **dict(self.ending)
        )

    def end(self) -> str:
        delta = MessageDelta(delta=self.ending, usage=self.counts())
        return frame(delta) + frame(Signal(type="message_stop"))

    def fail(self, failure: ApiError) -> str:
        return frame(error(failure))

    def fold(self, events: Sequence[Event]) -> Message:
        for event in events:
            list(self.feed(event))
        return self.message()
