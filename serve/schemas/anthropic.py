"""Models of Anthropic's Messages API."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from hybrid.serve.schemas.base import (
    Body,
    Integer,
    Items,
    JsonObject,
    ModelName,
    OneOf,
    Other,
    Reply,
    Scalar,
    Stops,
)
from hybrid.serve.schemas.shared import FlatTool, SamplingFields, SchemaHolder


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
    type: Any = Field(default=None, description="Only `text` and `content` are read.")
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


class Turn(Body):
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
    messages: Items[Turn]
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


class TokenCount(Reply):
    input_tokens: int


class TextBlock(Reply):
    type: Literal["text"] = "text"
    text: str = ""


class ThinkingBlock(Reply):
    type: Literal["thinking"] = "thinking"
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Reply):
    type: Literal["tool_use"] = "tool_use"
    id: str
    name: str
    input: JsonObject = Field(default_factory=dict)


Block = TextBlock | ThinkingBlock | ToolUseBlock


class MessageUsage(Reply):
    """Token counts. The three input counts add up to the prompt."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int


class Ending(Reply):
    stop_reason: str | None = None
    stop_sequence: str | None = None


class Message(Ending):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[Block]
    usage: MessageUsage


class MessageStart(Reply):
    type: Literal["message_start"] = "message_start"
    message: Message


class BlockStart(Reply):
    type: Literal["content_block_start"] = "content_block_start"
    index: int
    content_block: Block


class TextDelta(Reply):
    type: Literal["text_delta"] = "text_delta"
    text: str


class ThinkingDelta(Reply):
    type: Literal["thinking_delta"] = "thinking_delta"
    thinking: str


class SignatureDelta(Reply):
    type: Literal["signature_delta"] = "signature_delta"
    signature: str


class JsonDelta(Reply):
    type: Literal["input_json_delta"] = "input_json_delta"
    partial_json: str


Delta = TextDelta | ThinkingDelta | SignatureDelta | JsonDelta


class BlockDelta(Reply):
    type: Literal["content_block_delta"] = "content_block_delta"
    index: int
    delta: Delta


class BlockStop(Reply):
    type: Literal["content_block_stop"] = "content_block_stop"
    index: int


class MessageDelta(Reply):
    type: Literal["message_delta"] = "message_delta"
    delta: Ending
    usage: MessageUsage


class Signal(Reply):
    type: Literal["ping", "message_stop"]


class AnthropicErrorDetail(Reply):
    type: str
    message: str


class AnthropicError(Reply):
    type: Literal["error"] = "error"
    error: AnthropicErrorDetail


MessageEvent = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | Signal | AnthropicError
