"""Models that OpenAI's chat, completions and Responses share."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from hybrid.errors import RequestError
from hybrid.request import Effort
from hybrid.serve.body import parse_json
from hybrid.serve.schemas.base import (
    Body,
    Integer,
    Items,
    JsonObject,
    ModelName,
    OneOf,
    Reply,
    Stops,
    Strings,
    aliased,
    omitted,
)
from hybrid.serve.schemas.shared import SamplingFields, SchemaHolder


def parse_schema(value: Any) -> Any:
    try:
        return parse_json(value.encode()) if isinstance(value, str) else value
    except RequestError as error:
        raise ValueError(f"must be a JSON schema ({error})") from None


SchemaOrText = Annotated[JsonObject, BeforeValidator(parse_schema, json_schema_input_type=JsonObject | str)]


class NamedSchema(SchemaHolder):
    label: Any = Field(default=None, alias="name")
    strict: Any = Field(default=None, description="Every schema is enforced strictly.")


class OutputFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] | None = None


class ResponseFormat(OutputFormat):
    json_schema: NamedSchema = Field(default_factory=NamedSchema)


class OpenAIRequest(SamplingFields):
    model: ModelName = None
    stream: bool = False
    stop: Stops | None = None
    guided_json: SchemaOrText | None = aliased("guided_json", "json_schema")
    guided_regex: str | None = None
    guided_choice: Strings | None = None
    guided_grammar: str | None = aliased("guided_grammar", "grammar")
    extra_body: JsonObject | None = Field(default=None, description="Its fields count as the request's own.")

    @classmethod
    def flatten(cls, data: dict[str, Any]) -> None:
        """Lifts `extra_body` to the top level, as the Python client does before it sends a request."""
        extra = data.get("extra_body")
        for key, value in extra.items() if isinstance(extra, dict) else ():
            if data.get(key) is None:
                data[key] = value
            elif value is not None and data[key] != value:
                raise RequestError(
                    f"{key[:60]} is given twice, with another value under extra_body", key[:60]
                )


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesRequest(OpenAIRequest):
    """The fields that chat and completions share."""

    UNSUPPORTED: ClassVar[dict[str, Any]] = SamplingFields.UNSUPPORTED | {
        "prompt_logprobs": None,
        "structured_outputs": None,
        "structural_tag": None,
        "skip_special_tokens": True,
    }

    max_tokens: Integer | None = aliased("max_completion_tokens", "max_tokens", "n_predict")
    n: Integer = 1
    best_of: Any = Field(default=None, description="Only the value of `n` is supported.")
    response_format: ResponseFormat = Field(default_factory=ResponseFormat)
    stream_options: StreamOptions = Field(default_factory=StreamOptions)


class ReasoningOptions(Body):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Integer | None = None


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Integer | None = None


class TemplateArguments(Body):
    """Variables for the chat template."""

    HANDED_ON = True

    enable_thinking: bool | None = None


class FunctionName(Body):
    function_name: str | None = Field(default=None, alias="name")


class ToolReference(FunctionName):
    """Names a function: under `function` in chat, and directly in Responses."""

    type: Any = None
    namespace: str | None = None
    function: FunctionName | None = None


class AllowedTools(Body):
    mode: Literal["auto", "required"] | None = None
    tools: Items[ToolReference] = Field(default_factory=list)


class ToolChoice(ToolReference, AllowedTools):
    type: Literal["function", "custom", "namespace", "tool_search", "allowed_tools"] | None = None
    allowed_tools: AllowedTools | None = None


class ConversationRequest(OpenAIRequest):
    """The fields that chat and Responses share."""

    tool_choice: Annotated[Literal["auto", "none", "required"] | ToolChoice, OneOf()] = "auto"
    parallel_tool_calls: bool = True
    top_logprobs: Integer | None = None
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    thinking: ThinkingOptions = Field(default_factory=ThinkingOptions)  # DeepSeek's
    enable_thinking: bool | None = aliased("enable_thinking", "think")
    thinking_budget: Integer | None = aliased(
        "thinking_budget",
        "thinking_token_budget",
        "reasoning_budget",
        "reasoning_budget_tokens",
        "thinking_budget_tokens",
    )
    chat_template_kwargs: TemplateArguments = Field(default_factory=TemplateArguments)


class OpenAIErrorDetail(Reply):
    message: str
    type: str
    param: str | None
    code: str
    n_prompt_tokens: int | None = omitted()
    n_ctx: int | None = omitted()


class OpenAIError(Reply):
    error: OpenAIErrorDetail


class PromptTokensDetails(Reply):
    cached_tokens: int


class CompletionTokensDetails(Reply):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class CompletionUsage(Reply):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Timings(Reply):
    """Counts and speeds, under the names that llama.cpp's server uses."""

    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_second: float
    draft_n: int
    draft_n_accepted: int


class Envelope(Reply):
    """What surrounds the choices of a reply or a chunk."""

    id: str
    created: int
    model: str
    usage: CompletionUsage | None = None
    timings: Timings | None = omitted()
