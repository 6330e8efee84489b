"""Anthropic's Messages API."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

from hybrid.events import Event, Finished, Reasoning, Started, Text, ToolArguments, ToolEnd, ToolStart
from hybrid.request import Json, Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.encoder import Encoder, dumps, new_id, sse
from hybrid.serve.protocols.protocol import Generation, Protocol, Route
from hybrid.serve.schemas import anthropic as schema
from hybrid.serve.schemas.base import Other
from hybrid.session import Session
from hybrid.text.preset import Preset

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

Part = str | Json


def error(failure: ApiError) -> schema.AnthropicError:
    message = failure.message
    if overflow := failure.overflow:  # Claude Code reads these words and figures, and compacts
        counts = f"{overflow.prompt_tokens} tokens > {overflow.context_length - 1} maximum"
        message = f"prompt is too long: {counts} ({message})"
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    return schema.AnthropicError(error=schema.AnthropicErrorDetail(type=kind, message=message))


def create(body: schema.MessagesRequest, session: Session) -> Generation:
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


def count_tokens(body: schema.CountTokensRequest, session: Session) -> schema.TokenCount:
    """Counts a prompt's tokens, past the context length too, so that a client learns how much to cut."""
    request, names = conversation(body, session.preset)
    return schema.TokenCount(input_tokens=len(shared.rendered_tokens(request, names, session)))


def conversation(body: schema.CountTokensRequest, preset: Preset) -> tuple[Request, dict[str, str]]:
    """Returns the request that decides the prompt, and the client's names for its fields."""
    choice, output = body.tool_choice, body.output_format
    if body.output_config.format.given:
        body.ignore("output_format")
        output = body.output_config.format
    if choice.type != "tool":
        choice.ignore("tool_name")
    thinks = body.thinking.type != "disabled" if body.thinking.given else preset.thinks
    if not thinks:
        body.output_config.ignore("effort")
    tools = [function for tool in body.tools for function in functions(tool)]
    system = parts(body.system) if body.system else []
    history: list[tuple[str, Json]] = [("system", {"role": "system", "content": system})] if system else []
    history += [(turn.path, message) for turn in body.messages for message in messages(turn, tools)]
    request = Request(
        messages=[message for _, message in history],
        tools=tools,
        tool_choice=TOOL_CHOICES[choice.type],
        tool_name=choice.need("name", choice.tool_name) if choice.type == "tool" else None,
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        thinking=thinks,
        thinking_budget=thinking_budget(body.thinking),
        reasoning_effort=body.output_config.effort if thinks else None,
        constraint=shared.json_constraint(output.need("schema", output.schema_)) if output.given else None,
    )
    names = shared.message_names(origin for origin, _ in history) | shared.constraint_names(output.path)
    names |= {"thinking_budget": "thinking.budget_tokens", "reasoning_effort": "output_config.effort"}
    return request, names


def thinking_budget(thinking: schema.ThinkingConfig) -> int | None:
    if thinking.type == "enabled":
        return thinking.need("budget_tokens", thinking.budget_tokens)
    thinking.ignore("budget_tokens")
    return None


def functions(tool: schema.AnthropicTool) -> list[Json]:
    """Returns the tool as a function, or nothing if it is one that Anthropic defines."""
    if isinstance(tool, Other):
        shared.drop_tool(tool)
        return []
    return [shared.function_tool(tool.function_name, tool.description, tool.input_schema, tool.strict)]


def tool_change(block: schema.ToolChangeInput, tools: list[Json]) -> str:
    """Describes a change of tools in mid-conversation to the model. A new definition joins `tools`."""
    if block.tool.type == "tool_definition":
        definition = block.tool.need("definition", block.tool.definition)
        name = definition.need("name", definition.given.get("name"))
        tools[:] = [known for known in tools if known["function"]["name"] != name] + functions(definition)
    else:
        name = block.tool.need("name", block.tool.tool_name)
    return f"The tool {name} is {'now' if block.type == 'tool_addition' else 'no longer'} available."


def messages(turn: schema.Turn, tools: list[Json]) -> Iterator[Json]:
    """Yields one turn as messages of OpenAI's chat, where each tool result is a message of its own."""
    if not isinstance(turn.content, list):
        yield {"role": turn.role, "content": turn.content}
        return
    content: list[Part] = [""] * len(turn.content)  # each in its block's place, so that errors can name it
    thoughts, calls, results = [], [], []
    for index, block in enumerate(turn.content):
        match block:
            case schema.ThinkingInput():
                thoughts.append(block.thinking)
            case schema.VendorInput():
                block.drop(block.type)
            case schema.ToolUseInput():
                calls.append(shared.tool_call(block.id, block.tool_name, block.input))
            case schema.ToolResultInput():
                results.append(tool_result(block))
            case schema.ToolChangeInput():
                content[index] = tool_change(block, tools)
            case _:
                content[index] = part(block)
    yield from results
    if any(content) or thoughts or calls or not results:
        extras: dict[str, Any] = {"reasoning_content": thoughts, "tool_calls": calls}
        yield {"role": turn.role, "content": content} | {k: v for k, v in extras.items() if v}


def tool_result(block: schema.ToolResultInput) -> Json:
    content = parts(block.content if isinstance(block.content, str | list) else dumps(block.content))
    start = " ".join(each for each in content if isinstance(each, str))[:100]
    if block.is_error and "error" not in start.lower():
        content.insert(0, "Error: ")
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def parts(content: schema.TextContent) -> list[Part]:
    return [content] if isinstance(content, str) else [part(block) for block in content]


def part(block: schema.TextLike) -> Part:
    """Returns a block's text. A block that has none is handed on, for `hybrid.text.content` to judge."""
    match block:
        case schema.TextInput():
            return block.text
        case schema.ToolReferenceInput():
            return block.tool_name
        case schema.SearchResultInput():
            return paragraphs(block.title, block.source, *(each.text for each in block.content)) + "\n\n"
        case schema.DocumentInput(source=source) if source.type == "text":
            return paragraphs(block.title, block.context, source.need("data", source.data))
        case schema.DocumentInput(source=schema.DocumentSource(content=str(text))):
            return paragraphs(block.title, block.context, text)
        case schema.DocumentInput(source=schema.DocumentSource(content=list(blocks))):
            texts = [each.text for each in blocks if isinstance(each, schema.TextInput)]
            if len(texts) == len(blocks):
                return paragraphs(block.title, block.context, *texts)
    return block.given


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def frame(event: schema.MessageEvent) -> str:
    return sse(event, event.type)


class MessagesEncoder(Encoder):
    """Opens each content block, fills it and closes it. The whole message is those blocks."""

    def __init__(self, session: Session, streamed: bool) -> None:
        super().__init__(session, streamed)
        self.id = new_id("msg_")
        self.content: list[schema.Block] = []
        self.block: schema.Block | None = None  # the open one
        self.pieces: list[str] = []
        self.ending = schema.Ending()

    def keep_alive(self) -> str:
        return frame(schema.Signal(type="ping"))

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Started():
                yield frame(schema.MessageStart(message=self.message()))
            case Reasoning():
                yield from self.open(schema.ThinkingBlock())
                yield self.delta(schema.ThinkingDelta(thinking=event.text), event.text)
            case Text():
                yield from self.open(schema.TextBlock())
                yield self.delta(schema.TextDelta(text=event.text), event.text)
            case ToolStart():
                yield from self.open(schema.ToolUseBlock(id=new_id("toolu_"), name=event.name))
            case ToolArguments():
                yield self.delta(schema.JsonDelta(partial_json=event.text), event.text)
            case ToolEnd() if isinstance(self.block, schema.ToolUseBlock):
                self.block.input = json.loads("".join(self.pieces))
                yield from self.close()
            case Finished():
                yield from self.close()
                reason = STOP_REASONS.get(event.reason, "stop_sequence" if event.stop else "end_turn")
                matched = event.stop if reason == "stop_sequence" else None
                self.ending = schema.Ending(stop_reason=reason, stop_sequence=matched)

    def open(self, block: schema.Block) -> Iterator[str]:
        if not self.block or self.block.type != block.type:
            yield from self.close()
            self.block = block
            yield frame(schema.BlockStart(index=len(self.content), content_block=block))

    def delta(self, delta: schema.Delta, text: str = "") -> str:
        self.pieces.append(text)
        return frame(schema.BlockDelta(index=len(self.content), delta=delta))

    def close(self) -> Iterator[str]:
        if (block := self.block) is None:
            return
        if isinstance(block, schema.TextBlock):
            block.text = "".join(self.pieces)
        elif isinstance(block, schema.ThinkingBlock):
            block.thinking, block.signature = "".join(self.pieces), SIGNATURE
            yield self.delta(schema.SignatureDelta(signature=SIGNATURE))
        yield frame(schema.BlockStop(index=len(self.content)))
        self.content.append(block)
        self.block, self.pieces = None, []

    def counts(self) -> schema.MessageUsage:
        return schema.MessageUsage(
            input_tokens=self.usage.prompt - self.usage.cached,
            cache_read_input_tokens=self.usage.cached,
            output_tokens=self.usage.completion,
        )

    def message(self) -> schema.Message:
        return schema.Message(
            id=self.id, model=self.model, content=self.content, usage=self.counts(), **dict(self.ending)
        )

    def end(self) -> str:
        delta = schema.MessageDelta(delta=self.ending, usage=self.counts())
        return frame(delta) + frame(schema.Signal(type="message_stop"))

    def fail(self, failure: ApiError) -> str:
        return frame(error(failure))

    def fold(self, events: Sequence[Event]) -> schema.Message:
        for event in events:
            list(self.feed(event))
        return self.message()


PROTOCOL = Protocol(
    name="Anthropic",
    routes=(
        Route(
            "POST",
            "/v1/messages",
            create,
            schema.MessagesRequest,
            schema.Message,
            get_args(schema.MessageEvent),
        ),
        Route(
            "POST", "/v1/messages/count_tokens", count_tokens, schema.CountTokensRequest, schema.TokenCount
        ),
    ),
    prefixes=("/v1/messages",),
    error=error,
    error_model=schema.AnthropicError,
)
