"""What OpenAI's three protocols share: errors, usage, constraints, reasoning and the choice of tools.

A function that takes `names` adds to it the client's names for the fields that it reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from hybrid.errors import RequestError
from hybrid.request import Constraint, Effort, Json, Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.body import parse_json
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.encoder import Encoder, Usage, new_id, sse
from hybrid.serve.protocols.shared import SamplingFields, SchemaHolder
from hybrid.serve.schema import (
    Body,
    Integer,
    Items,
    JsonObject,
    ModelName,
    OneOf,
    ReplyBody,
    Stops,
    Strings,
    aliased,
    omitted,
)
from hybrid.session import Session

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "server_error"}
CALLABLE_TYPES = ("function", "custom", "namespace", "tool_search")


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


class OpenAIErrorDetail(ReplyBody):
    message: str
    type: str
    param: str | None
    code: str
    n_prompt_tokens: int | None = omitted()
    n_ctx: int | None = omitted()


class OpenAIError(ReplyBody):
    error: OpenAIErrorDetail


class PromptTokensDetails(ReplyBody):
    cached_tokens: int


class CompletionTokensDetails(ReplyBody):
    reasoning_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class CompletionUsage(ReplyBody):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


class Timings(ReplyBody):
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


class Envelope(ReplyBody):
    """What surrounds the choices of a reply or a chunk."""

    id: str
    created: int
    model: str
    usage: CompletionUsage | None = None
    timings: Timings | None = omitted()


def error(failure: ApiError) -> OpenAIError:
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    body = OpenAIErrorDetail(message=failure.message, type=kind, param=failure.param, code=failure.code)
    if overflow := failure.overflow:
        # Agents match these phrases to decide to compact their history.
        body.message = (
            f"This model's maximum context length is {overflow.context_length} tokens, "
            f"and the input exceeds the context window: {failure.message}"
        )
        body.n_prompt_tokens, body.n_ctx = overflow.prompt_tokens, overflow.context_length
    return OpenAIError(error=body)


def generation(body: ChoicesRequest, names: dict[str, str]) -> Request:
    """Returns a request with the fields that chat and completions share."""
    body.refuse(best_of=body.n or 1)
    names |= shared.sampling_names(body)
    return Request(
        sampling=shared.sampling(body),
        constraint=constraint(body, body.response_format, names),
        max_tokens=shared.NO_LIMIT if body.max_tokens == -1 else body.max_tokens,  # llama.cpp's "no limit"
        stop=body.stop or (),
        ignore_eos=body.ignore_eos,
        n=body.n,
    )


def output_format(spec: OutputFormat) -> Constraint | None:
    """Reads `response_format`, which may have its schema one level down, or Responses' `text.format`."""
    if spec.type is None and spec.given:
        raise spec.error("type", "is required")
    if spec.type == "json_schema" and isinstance(spec, ResponseFormat) and spec.schema_ is None:
        return shared.json_constraint(spec.json_schema.need("schema", spec.json_schema.schema_))
    spec.ignore("json_schema")
    if spec.type == "json_schema":
        return shared.json_constraint(spec.need("schema", spec.schema_))
    if spec.type == "json_object":
        return shared.json_constraint(spec.schema_)
    spec.ignore("schema_")
    return None


def constraint(body: OpenAIRequest, spec: OutputFormat, names: dict[str, str]) -> Constraint | None:
    """Returns the one constraint among the output format and vLLM's and llama.cpp's fields."""
    found = {spec.path: formatted} if (formatted := output_format(spec)) else {}
    if body.guided_json is not None:
        found[body.name("guided_json")] = Constraint("json", body.guided_json)
    if body.guided_regex is not None:
        found["guided_regex"] = Constraint("regex", body.guided_regex)
    if body.guided_choice is not None:
        found["guided_choice"] = Constraint("choice", body.guided_choice)
    if body.guided_grammar:
        found[body.name("guided_grammar")] = Constraint("grammar", body.guided_grammar)
    if not found:
        return None
    name, *others = found
    if others:
        raise RequestError(f"give only one of {' and '.join(found)}", name)
    names["constraint"] = name
    return found[name]


def with_thinking(request: Request, body: ConversationRequest, names: dict[str, str]) -> Request:
    """Adds the reasoning fields. An explicit switch or budget overrides what the effort implies."""
    reasoning, thinking, arguments = body.reasoning, body.thinking, body.chat_template_kwargs
    if body.reasoning_effort:
        reasoning.ignore("effort")
    effort = body.reasoning_effort or reasoning.effort
    switches = (
        arguments.enable_thinking,
        body.enable_thinking,
        reasoning.enabled,
        thinking.type != "disabled" if thinking.type else None,
    )
    budgets = {
        body.name("thinking_budget"): body.thinking_budget,
        reasoning.name("max_tokens"): reasoning.max_tokens,
        thinking.name("budget_tokens"): thinking.budget_tokens,
    }
    source = next((name for name, value in budgets.items() if value is not None), "thinking_budget")
    names |= {"thinking_budget": source, "template_kwargs": "chat_template_kwargs"}
    if (budget := budgets.get(source)) == -1:  # no limit, which also lifts an effort's and the server's
        budget = shared.NO_LIMIT
    return replace(
        request,
        thinking=next((switch for switch in switches if switch is not None), None),
        thinking_budget=budget,
        reasoning_effort=effort,
        template_kwargs={key: value for key, value in arguments.given.items() if key != "enable_thinking"},
    )


def named_function(reference: ToolReference) -> list[str]:
    if reference.type not in (None, "function"):
        return []
    function = reference.function or reference
    return [function.need("name", function.function_name)]


def with_tools(
    request: Request,
    body: ConversationRequest,
    tools: Sequence[Json],
    resolve: Callable[[ToolReference], list[str]] = named_function,
) -> Request:
    """Adds the tools. `resolve` gives the names of the functions that an entry of `tool_choice` means.

    Chat nests each part of `tool_choice` under its type's name; Responses does not.
    """
    request = replace(request, tools=tools, parallel_tool_calls=body.parallel_tool_calls)
    if isinstance(choice := body.tool_choice, str):
        return replace(request, tool_choice=choice)
    if choice.type != "allowed_tools":
        choice.ignore("mode", "tools", "allowed_tools")
        if not (names := resolve(choice)):
            raise choice.error("type", f"is {choice.type}, but no such tool can be called here")
        if len(names) == 1:
            return replace(request, tool_choice="required", tool_name=names[0])
        return replace(request, tool_choice="required", allowed_tools=names)
    allowed = choice.allowed_tools or choice
    # Each once, or a namespace that is listed again and again would multiply its functions.
    distinct = {repr(tool): tool for tool in allowed.tools if tool.type in (None, *CALLABLE_TYPES)}
    names = [name for tool in distinct.values() for name in resolve(tool)]
    return replace(request, tool_choice=allowed.mode or "auto", allowed_tools=names)


class ChunkEncoder(Encoder):
    """Wraps the choices of chat and completions in their envelope."""

    id_prefix: str
    chunk_model: type[Envelope]

    def __init__(self, session: Session, body: ChoicesRequest) -> None:
        super().__init__(session, body.stream)
        self.include_usage = body.stream_options.include_usage
        self.running_usage = body.stream_options.continuous_usage_stats
        self.head: dict[str, Any] = {
            "id": new_id(self.id_prefix),
            "created": self.created,
            "model": self.model,
        }
        self.n = body.n
        self.index = 0  # of the choice being written

    def chunk(self, chunk: Envelope, finished: bool) -> str:
        """Formats a chunk, with the usage if it was asked for, and the timings if it ends the last choice."""
        if self.running_usage:
            chunk.usage = usage(self.usage)
        if finished and self.index == self.n * len(self.prompts) - 1:
            chunk.timings = timings(self.usage)
        return sse(chunk, exclude=None if self.include_usage or self.running_usage else {"usage"})

    def totals(self) -> dict[str, Any]:
        return self.head | {"usage": usage(self.usage), "timings": timings(self.usage)}

    def end(self) -> str:
        last = self.chunk_model.model_validate(self.totals() | {"choices": []})
        return (sse(last) if self.include_usage else "") + "data: [DONE]\n\n"

    def fail(self, failure: ApiError) -> str:
        return sse(error(failure))


def usage(counts: Usage) -> CompletionUsage:
    return CompletionUsage(
        prompt_tokens=counts.prompt,
        completion_tokens=counts.completion,
        total_tokens=counts.prompt + counts.completion,
        prompt_tokens_details=PromptTokensDetails(cached_tokens=counts.cached),
        completion_tokens_details=CompletionTokensDetails(
            reasoning_tokens=counts.reasoning,
            accepted_prediction_tokens=counts.accepted,
            rejected_prediction_tokens=counts.rejected,
        ),
    )


def timings(counts: Usage) -> Timings:
    def rate(tokens: int, seconds: float) -> float:
        return round(tokens / seconds, 2) if seconds else 0.0

    prefilled = counts.prompt - counts.cached
    return Timings(
        cache_n=counts.cached,
        prompt_n=prefilled,
        prompt_ms=round(counts.prefill_seconds * 1000, 3),
        prompt_per_second=rate(prefilled, counts.prefill_seconds),
        predicted_n=counts.completion,
        predicted_ms=round(counts.decode_seconds * 1000, 3),
        predicted_per_second=rate(counts.completion, counts.decode_seconds),
        draft_n=counts.accepted + counts.rejected,
        draft_n_accepted=counts.accepted,
    )
