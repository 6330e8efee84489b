"""What OpenAI's three protocols share: errors, usage, constraints, reasoning and the choice of tools.

A function that takes `names` adds to it the client's names for the fields that it reads.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from hybrid.errors import RequestError
from hybrid.request import Constraint, Json, Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import shared
from hybrid.serve.protocols.encoder import Encoder, Usage, new_id, sse
from hybrid.serve.schemas import openai as schema
from hybrid.session import Session

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "server_error"}
CALLABLE_TYPES = ("function", "custom", "namespace", "tool_search")


def error(failure: ApiError) -> schema.OpenAIError:
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    body = schema.OpenAIErrorDetail(
        message=failure.message, type=kind, param=failure.param, code=failure.code
    )
    if overflow := failure.overflow:
        # Agents match these phrases to decide to compact their history.
        body.message = (
            f"This model's maximum context length is {overflow.context_length} tokens, "
            f"and the input exceeds the context window: {failure.message}"
        )
        body.n_prompt_tokens, body.n_ctx = overflow.prompt_tokens, overflow.context_length
    return schema.OpenAIError(error=body)


def generation(body: schema.ChoicesRequest, names: dict[str, str]) -> Request:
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


def output_format(spec: schema.OutputFormat) -> Constraint | None:
    """Reads `response_format`, which may have its schema one level down, or Responses' `text.format`."""
    if spec.type is None and spec.given:
        raise spec.error("type", "is required")
    if spec.type == "json_schema" and isinstance(spec, schema.ResponseFormat) and spec.schema_ is None:
        return shared.json_constraint(spec.json_schema.need("schema", spec.json_schema.schema_))
    spec.ignore("json_schema")
    if spec.type == "json_schema":
        return shared.json_constraint(spec.need("schema", spec.schema_))
    if spec.type == "json_object":
        return shared.json_constraint(spec.schema_)
    spec.ignore("schema_")
    return None


def constraint(
    body: schema.OpenAIRequest, spec: schema.OutputFormat, names: dict[str, str]
) -> Constraint | None:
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
    names |= shared.constraint_names(name)
    return found[name]


def with_thinking(request: Request, body: schema.ConversationRequest, names: dict[str, str]) -> Request:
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
    names["thinking_budget"] = source
    if (budget := budgets.get(source)) == -1:  # no limit, which also lifts an effort's and the server's
        budget = shared.NO_LIMIT
    return replace(
        request,
        thinking=next((switch for switch in switches if switch is not None), None),
        thinking_budget=budget,
        reasoning_effort=effort,
        template_kwargs={key: value for key, value in arguments.given.items() if key != "enable_thinking"},
    )


def named_function(reference: schema.ToolReference) -> list[str]:
    if reference.type not in (None, "function"):
        return []
    function = reference.function or reference
    return [function.need("name", function.function_name)]


def with_tools(
    request: Request,
    body: schema.ConversationRequest,
    tools: Sequence[Json],
    resolve: Callable[[schema.ToolReference], list[str]] = named_function,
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
    names = [name for tool in allowed.tools if tool.type in (None, *CALLABLE_TYPES) for name in resolve(tool)]
    return replace(request, tool_choice=allowed.mode or "auto", allowed_tools=names)


class ChunkEncoder(Encoder):
    """Wraps the choices of chat and completions in their envelope."""

    id_prefix: str
    chunk_model: type[schema.Envelope]

    def __init__(self, session: Session, body: schema.ChoicesRequest) -> None:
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

    def chunk(self, chunk: schema.Envelope, finished: bool) -> str:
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


def usage(counts: Usage) -> schema.CompletionUsage:
    return schema.CompletionUsage(
        prompt_tokens=counts.prompt,
        completion_tokens=counts.completion,
        total_tokens=counts.prompt + counts.completion,
        prompt_tokens_details=schema.PromptTokensDetails(cached_tokens=counts.cached),
        completion_tokens_details=schema.CompletionTokensDetails(
            reasoning_tokens=counts.reasoning,
            accepted_prediction_tokens=counts.accepted,
            rejected_prediction_tokens=counts.rejected,
        ),
    )


def timings(counts: Usage) -> schema.Timings:
    def rate(tokens: int, seconds: float) -> float:
        return round(tokens / seconds, 2) if seconds else 0.0

    prefilled = counts.prompt - counts.cached
    return schema.Timings(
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
