"""Models of OpenAI's Responses API."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field
from pydantic.json_schema import SkipJsonSchema

from hybrid.serve.schemas.base import Body, Integer, Items, JsonObject, OneOf, Other, Reply, omitted, spelt
from hybrid.serve.schemas.openai import ConversationRequest, OpenAIErrorDetail, OutputFormat
from hybrid.serve.schemas.shared import FlatTool, TokenLogprob

STATELESS = "needs stored state, which this server does not keep; send the whole history as input"


def refuse_state(value: Any) -> Any:
    if value:
        raise ValueError(STATELESS)
    return value


Stateful = Annotated[Any, AfterValidator(refuse_state), Field(description="Not supported; leave it out.")]


class InputPart(Body):
    type: str = Field(description="`refusal`, or a type that ends in `text`.", examples=["input_text"])
    text: str | None = None
    refusal: str | None = None
    annotations: Any = None
    logprobs: Any = None


InputText = Annotated[str | Items[InputPart], OneOf()]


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
    call_id: str
    output: InputText = ""


class InputWebSearch(Body):
    type: Literal["web_search_call"]


Input = Annotated[
    InputMessage | InputReasoning | InputCall | InputCallOutput | InputWebSearch | SkipJsonSchema[Other],
    OneOf(),
]


class ResponsesFunction(FlatTool):
    type: Literal["function"]
    parameters: JsonObject | None = None


class Namespace(Body):
    type: Literal["namespace"]
    namespace: str = Field(alias="name")
    tools: Items[Annotated[ResponsesFunction | Other, OneOf()]] = Field(default_factory=list)


class TextOptions(Body):
    format: OutputFormat = Field(default_factory=OutputFormat)


class ResponsesRequest(ConversationRequest):
    UNSUPPORTED: ClassVar[dict[str, Any]] = ConversationRequest.UNSUPPORTED | {
        "truncation": "disabled",
        "moderation": None,
    }

    previous_response_id: Stateful = None
    conversation: Stateful = None
    prompt: Stateful = None
    background: Stateful = None
    input: Annotated[str | Items[Input], OneOf()]
    instructions: str | None = None
    max_tokens: Integer | None = spelt("max_output_tokens", "max_tokens")
    tools: Items[Annotated[ResponsesFunction | Namespace | Other, OneOf()]] = Field(default_factory=list)
    text: TextOptions = Field(default_factory=TextOptions)
    include: Any = Field(
        default=None, description="A list; only `message.output_text.logprobs` has an effect."
    )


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


Output = OutputReasoning | OutputMessage | OutputCall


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
    code: Literal["server_error"] = "server_error"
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
    store: bool = False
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


class ErrorEvent(StreamEvent):
    code: str
    message: str
    param: None = None
    error: OpenAIErrorDetail
