"""Models of OpenAI's Responses API."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from hybrid.serve.schemas.base import Body, Integer, Items, JsonObject, OneOf, Other, Reply, aliased, omitted
from hybrid.serve.schemas.openai import ConversationRequest, OpenAIErrorDetail, OutputFormat
from hybrid.serve.schemas.shared import FlatTool, TokenLogprob

STATELESS = "needs a kind of stored state that this server does not keep; send the history as input"


def refuse_state(value: Any) -> Any:
    if value:
        raise ValueError(STATELESS)
    return value


Stateful = Annotated[Any, AfterValidator(refuse_state), Field(description="Not supported; leave it out.")]


class InputPart(Body):
    type: str = Field(
        description="Text is `refusal`, or a type that ends in `text`.", examples=["input_text"]
    )
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None
    logprobs: Any = None


InputText = Annotated[str | Items[InputPart], OneOf()]


class ResponsesFunction(FlatTool):
    type: Literal["function"]
    parameters: JsonObject | None = None


class TextFormat(Body):
    type: Any = None
    syntax: str = ""
    definition: str | None = None


class FreeTextTool(Body):
    """A tool that takes text. The model calls it as a function with one parameter."""

    type: Literal["custom"]
    function_name: str = Field(alias="name")
    description: str | None = None
    format: TextFormat = Field(default_factory=TextFormat)


class ToolSearch(Body):
    """A tool that finds more tools. It is offered to the model if the client runs it."""

    type: Literal["tool_search"]
    execution: str = "server"
    description: str | None = None
    parameters: JsonObject | None = None


class Namespace(Body):
    type: Literal["namespace"]
    namespace: str = Field(alias="name")
    tools: Items[Annotated[ResponsesFunction | FreeTextTool | Other, OneOf()]] = Field(default_factory=list)


ResponsesTool = Annotated[ResponsesFunction | FreeTextTool | ToolSearch | Namespace | Other, OneOf()]


class InputItem(Body):
    id: Any = None
    status: Any = None


class InputMessage(InputItem):
    type: Literal["message", ""] = "message"
    role: str
    content: InputText = ""


class InputReasoning(InputItem):
    type: Literal["reasoning"]
    content: InputText = ""
    summary: InputText = ""


class InputCall(InputItem):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    function_name: str = Field(alias="name")
    namespace: str | None = None
    arguments: Any = None
    input: Any = None


class InputCallOutput(InputItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Any = Field(default=None, description="Text, or a list of parts.")


class InputTools(InputItem):
    """Tools that join the request's own."""

    type: Literal["tool_search_output", "additional_tools"]
    call_id: str | None = None
    tools: Items[ResponsesTool] = Field(default_factory=list)


class ItemReference(Body):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


class OtherItem(InputItem):
    """Any other item. A call to one of OpenAI's own tools, and its output, are shown as a function's."""

    type: str
    call_id: Any = None
    arguments: Any = None
    action: Any = None
    operation: Any = None
    output: Any = None


Input = Annotated[
    InputMessage | InputReasoning | InputCall | InputCallOutput | InputTools | ItemReference | OtherItem,
    OneOf(),
]


class ItemList(Body):
    input: Items[Input]


class TextOptions(Body):
    format: OutputFormat = Field(default_factory=OutputFormat)


class ResponsesRequest(ConversationRequest):
    UNSUPPORTED: ClassVar[dict[str, Any]] = ConversationRequest.UNSUPPORTED | {
        "truncation": "disabled",
        "moderation": None,
    }

    previous_response_id: str | None = None
    store: bool = Field(default=True, description="Whether to keep the reply in memory, for later requests.")
    conversation: Stateful = None
    prompt: Stateful = None
    background: Stateful = None
    input: Annotated[str | Items[Input], OneOf()] | None = None
    instructions: str | None = None
    max_tokens: Integer | None = aliased("max_output_tokens", "max_tokens")
    tools: Items[ResponsesTool] = Field(default_factory=list)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Any = Field(
        default=None, description="A list; only `message.output_text.logprobs` has an effect."
    )

    @classmethod
    def flatten(cls, data: dict[str, Any]) -> None:
        """Also gives a reference its type, which clients may leave out."""
        super().flatten(data)
        for item in data["input"] if isinstance(data.get("input"), list) else ():
            if isinstance(item, dict) and "id" in item and not item.get("type") and "role" not in item:
                item["type"] = "item_reference"


class ReasoningText(Reply):
    type: Literal["reasoning_text"] = "reasoning_text"
    text: str


class OutputText(Reply):
    type: Literal["output_text"] = "output_text"
    text: str
    annotations: list[Any] = Field(default_factory=list)
    logprobs: list[TokenLogprob]


class OutputItem(Reply):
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


class InputTokensDetails(Reply):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Reply):
    reasoning_tokens: int


class ResponseUsage(Reply):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseFailure(Reply):
    code: Literal["server_error", "context_length_exceeded"] = "server_error"
    message: str


class IncompleteDetails(Reply):
    reason: Literal["max_output_tokens"] = "max_output_tokens"


class Response(Reply):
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


class StreamEvent(Reply):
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
