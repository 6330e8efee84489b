"""Reads a request of Anthropic's Messages API, and turns it into the messages and tools of OpenAI's chat."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from hybrid.request import Json, Request
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.encoder import dumps
from hybrid.serve.protocols.shared import FlatTool, SamplingFields, SchemaHolder
from hybrid.serve.schema import Body, Integer, Items, JsonObject, ModelName, OneOf, Other, Scalar, Stops
from hybrid.text.preset import Preset

TOOL_CHOICES: dict[str, Literal["auto", "none", "required"]] = {
    "auto": "auto",
    "none": "none",
    "any": "required",
    "tool": "required",
}


Part = str | Json


class CustomTool(FlatTool):
    type: Literal["custom"] = "custom"
    input_schema: JsonObject | None = None


AnthropicTool = Annotated[CustomTool | Other, OneOf()]


class TextInput(Body):
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        """Reads a null text as empty. The other field is the type, which picked this model."""
        return data | {"text": ""} if type(data) is dict and data.get("text", "") is None else data


class ToolReferenceInput(Body):
    """A tool that the client's own tool search found."""

    type: Literal["tool_reference"]
    tool_name: str


class DocumentSource(Body):
    type: Any = Field(default=None, description="`text`, `content` or `base64`.")
    data: str | None = None
    content: Annotated[str | Items[Annotated[TextInput | Other, OneOf()]], OneOf()] | None = None


class DocumentInput(Body):
    type: Literal["document"]
    source: DocumentSource = Field(default_factory=DocumentSource)
    title: str | None = None
    context: str | None = None


class SearchResultInput(Body):
    type: Literal["search_result"]
    title: str | None = None
    source: str | None = None
    content: Items[TextInput] = Field(default_factory=list)


TextLike = TextInput | ToolReferenceInput | DocumentInput | SearchResultInput | SkipJsonSchema[Other]
TextContent = Annotated[str | Items[Annotated[TextLike, OneOf()]], OneOf()]


class ThinkingInput(Body):
    type: Literal["thinking"]
    thinking: str
    signature: Any = Field(default=None, description="Not checked.")


class ToolUseInput(Body):
    type: Literal["tool_use"]
    id: str
    tool_name: str = Field(alias="name")
    input: Any = None


class ToolResultInput(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[str | Items[Annotated[TextLike, OneOf()]] | Scalar, OneOf()] = ""
    is_error: bool = False


class ChangedTool(Body):
    type: Literal["tool_reference", "tool_definition"] | None = None
    tool_name: str | None = Field(default=None, alias="name")
    definition: AnthropicTool | None = None


class ToolChangeInput(Body):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool = Field(default_factory=ChangedTool)


class VendorInput(Body):
    """A block that only Anthropic can read. It is left out of the prompt."""

    type: Literal["redacted_thinking", "server_tool_use", "web_search_tool_result"]


InputBlock = Annotated[
    ThinkingInput | ToolUseInput | ToolResultInput | ToolChangeInput | VendorInput | TextLike, OneOf()
]


class MessageInput(Body):
    role: str = Field(examples=["user"])
    content: Annotated[str | Items[InputBlock], OneOf()] | None = None


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: Integer | None = None


class JsonFormat(SchemaHolder):
    type: Literal["json_schema"] | None = None


class OutputConfig(Body):
    effort: str | None = Field(default=None, description="The reasoning effort, when thinking is on.")
    format: JsonFormat = Field(default_factory=JsonFormat)


class AnthropicToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    tool_name: str | None = Field(default=None, alias="name")
    disable_parallel_tool_use: bool = False


class CountTokensRequest(Body):
    UNSUPPORTED: ClassVar[dict[str, Any]] = dict.fromkeys(
        ("mcp_servers", "container", "thread", "resumption")
    )

    model: ModelName = None
    messages: Items[MessageInput]
    system: TextContent = ""
    tools: Items[AnthropicTool] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = Field(default_factory=AnthropicToolChoice)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: JsonFormat = Field(default_factory=JsonFormat)


class MessagesRequest(CountTokensRequest, SamplingFields):
    UNSUPPORTED: ClassVar[dict[str, Any]] = CountTokensRequest.UNSUPPORTED | SamplingFields.UNSUPPORTED

    max_tokens: Integer | None = None
    stop_sequences: Stops | None = None
    stream: bool = False


def conversation(body: CountTokensRequest, preset: Preset) -> tuple[Request, dict[str, str]]:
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
    added: dict[str, list[Json]] = {}  # by name: the tools that the history defines
    history += [message for turn in body.messages for message in messages(turn, added)]
    tools = [tool for tool in tools if tool["function"]["name"] not in added]
    tools += [tool for found in added.values() for tool in found]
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
    names = shared.message_names(origin for origin, _ in history) | {"constraint": output.path}
    names |= {"thinking_budget": "thinking.budget_tokens", "reasoning_effort": "output_config.effort"}
    return request, names


def thinking_budget(thinking: ThinkingConfig) -> int | None:
    if thinking.type == "enabled":
        return thinking.budget_tokens
    thinking.ignore("budget_tokens")
    return None


def functions(tool: AnthropicTool) -> list[Json]:
    """Returns the tool as a function, or nothing if it is one that Anthropic defines."""
    if isinstance(tool, Other):
        shared.drop_tool(tool)
        return []
    return [shared.function_tool(tool.function_name, tool.description, tool.input_schema, tool.strict)]


def tool_change(block: ToolChangeInput, added: dict[str, list[Json]]) -> str:
    """Describes a change of tools in mid-conversation to the model. A new definition joins `added`."""
    if block.tool.type == "tool_definition":
        definition = block.tool.need("definition", block.tool.definition)
        name = definition.need("name", definition.given.get("name"))
        added[str(name)] = functions(definition)
    else:
        name = block.tool.need("name", block.tool.tool_name)
    return f"The tool {name} is {'now' if block.type == 'tool_addition' else 'no longer'} available."


def messages(turn: MessageInput, added: dict[str, list[Json]]) -> Iterator[tuple[str, Json]]:
    """Yields one turn as messages of OpenAI's chat, each after its path. Each tool result is one."""
    if not isinstance(turn.content, list):
        yield turn.path, {"role": turn.role, "content": turn.content}
        return
    content: list[Part] = []
    results: list[tuple[str, dict[str, Any]]] = []
    thoughts, calls = [], []
    for index, block in enumerate(turn.content):
        content += [""] * (index - len(content))  # each keeps its block's index, so that errors can name it
        match block:
            case ThinkingInput():
                thoughts.append(block.thinking)
            case VendorInput():
                block.drop(block.type)
            case ToolUseInput():
                calls.append(shared.tool_call(block.id, block.tool_name, block.input))
            case ToolResultInput():
                results.append((block.path, tool_result(block)))
            case ToolChangeInput():
                content.append(tool_change(block, added))
            case DocumentInput() if results:  # where Claude Code puts a PDF that its tool has read
                results[-1][1]["content"] += parts_of(block)
            case _:
                content += parts_of(block)
    yield from results
    if any(content) or thoughts or calls or not results:
        extras: dict[str, Any] = {"reasoning_content": thoughts, "tool_calls": calls}
        yield turn.path, {"role": turn.role, "content": content} | {k: v for k, v in extras.items() if v}


def tool_result(block: ToolResultInput) -> dict[str, Any]:
    content = parts(block.content if isinstance(block.content, str | list) else dumps(block.content))
    start = " ".join(each for each in content if isinstance(each, str))[:100]
    if block.is_error and "error" not in start.lower():
        content.insert(0, "Error: ")
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def parts(content: str | Sequence[TextLike]) -> list[Part]:
    return [content] if isinstance(content, str) else [part for block in content for part in parts_of(block)]


def parts_of(block: TextLike) -> list[Part]:
    """Returns a block's texts. An image or a file is handed on as it came."""
    match block:
        case TextInput():
            return [block.text]
        case ToolReferenceInput():
            return [block.tool_name]
        case SearchResultInput():
            return [paragraphs(block.title, block.source, *(each.text for each in block.content)) + "\n\n"]
        case DocumentInput(source=source) if source.type == "text":
            return [paragraphs(block.title, block.context, source.need("data", source.data))]
        case DocumentInput(source=source) if source.content is not None:
            inner = parts(source.content)
            if len(texts := [each for each in inner if isinstance(each, str)]) == len(inner):
                return [paragraphs(block.title, block.context, *texts)]
            return [paragraphs(block.title, block.context), *inner]
    return [block.hand_on()]


def paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
