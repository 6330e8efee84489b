"""What OpenAI's three formats have in common: errors, usage, constraints and the choice of tools."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hybrid.errors import RequestError
from hybrid.request import Constraint, Json, Request
from hybrid.serve.body import parse_json
from hybrid.serve.failure import Failure
from hybrid.serve.fields import Fields
from hybrid.serve.formats import shared
from hybrid.serve.formats.encoder import Encoder, Usage, new_id, sse
from hybrid.session import Session

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "server_error"}


def error(failure: Failure) -> dict[str, Any]:
    kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
    body: dict[str, Any] = {
        "message": failure.message,
        "type": kind,
        "param": failure.param,
        "code": failure.code,
    }
    if overflow := failure.overflow:
        # Agents match these phrases to decide to compact their history.
        body["message"] = (
            f"This model's maximum context length is {overflow.context_length} tokens, "
            f"and the input exceeds the context window: {failure.message}"
        )
        body |= {"n_prompt_tokens": overflow.prompt_tokens, "n_ctx": overflow.context_length}
    return {"error": body}


def merge_extra_body(body: Fields) -> None:
    """The Python client lifts `extra_body` to the top level; other callers send it as it is."""
    for key, value in (body.get("extra_body", dict) or {}).items():
        if body.data.get(key) is None:
            body.data[key] = value
        elif value is not None and body.data[key] != value:
            raise body.error(key[:60], "is given twice, with another value under extra_body")


def generation(body: Fields) -> Request:
    """The fields that chat and completions share."""
    body.refuse(prompt_logprobs=None, structured_outputs=None, structural_tag=None, skip_special_tokens=True)
    max_tokens = body.get("max_completion_tokens", int, "max_tokens", "n_predict")
    n = body.get("n", int)
    body.refuse(best_of=n or 1)
    return Request(
        sampling=shared.sampling(body),
        constraint=constraint(body, output_format(body.child("response_format"), nested=True)),
        max_tokens=None if max_tokens == -1 else max_tokens,  # llama.cpp's "no limit"
        stop=body.values("stop", str) if body.raw("stop") != "" else (),
        ignore_eos=bool(body.get("ignore_eos", bool)),
        n=1 if n is None else n,
    )


def output_format(spec: Fields, nested: bool) -> Constraint | None:
    """Chat's `response_format` has its schema one level down; the Responses API's `text.format` does not."""
    kind = spec.option("type", "text", "json_object", "json_schema")
    if kind is None and spec.data:
        raise spec.error("type", "is required")
    if kind == "json_schema":
        holder = spec.child("json_schema") if nested and "schema" not in spec.data else spec
        holder.read.update(("name", "strict"))  # a label; and every schema is held to strictly
        return shared.json_constraint(holder.need("schema", dict))
    return shared.json_constraint(spec.get("schema", dict)) if kind == "json_object" else None


def constraint(body: Fields, formatted: Constraint | None) -> Constraint | None:
    """vLLM's `guided_*` fields, and llama.cpp's `json_schema` and `grammar`."""
    found = [formatted] if formatted else []
    if isinstance(text := body.raw("guided_json"), str):
        try:
            body.data["guided_json"] = parse_json(text.encode())
        except RequestError as error:
            raise body.error("guided_json", f"must be a JSON schema ({error})") from None
    if (schema := body.get("guided_json", dict, "json_schema")) is not None:
        found.append(Constraint("json", schema))
    if (regex := body.get("guided_regex", str)) is not None:
        found.append(Constraint("regex", regex))
    if body.raw("guided_choice") is not None:
        found.append(Constraint("choice", body.values("guided_choice", str)))
    if grammar := body.get("guided_grammar", str, "grammar"):
        found.append(Constraint("grammar", grammar))
    if len(found) > 1:
        raise RequestError("give only one of response_format and the guided_* fields", "response_format")
    return found[0] if found else None


def with_thinking(request: Request, body: Fields) -> Request:
    """An explicit switch or budget overrides what the effort implies."""
    reasoning, thinking = body.child("reasoning"), body.child("thinking")  # OpenRouter's and DeepSeek's
    flat = body.raw("reasoning_effort") is not None
    implied, budget = shared.effort(body, "reasoning_effort") if flat else shared.effort(reasoning, "effort")
    mode = thinking.option("type", "enabled", "adaptive", "disabled")
    kwargs = dict(body.get("chat_template_kwargs", dict) or {})
    inner = Fields({"enable_thinking": kwargs.pop("enable_thinking", None)}, "chat_template_kwargs")
    switches = (
        inner.get("enable_thinking", bool),
        body.get("enable_thinking", bool, "think"),
        reasoning.get("enabled", bool),
        mode != "disabled" if mode else implied,
    )
    budgets = (
        body.get("thinking_budget", int, "thinking_token_budget", "reasoning_budget"),
        reasoning.get("max_tokens", int),
        thinking.get("budget_tokens", int),
        budget,
    )
    budget = next((each for each in budgets if each is not None), None)
    return replace(
        request,
        thinking=next((switch for switch in switches if switch is not None), None),
        thinking_budget=None if budget == -1 else budget,
        template_kwargs=kwargs,
    )


def with_tools(request: Request, body: Fields, tools: Sequence[Json]) -> Request:
    """Chat nests each part of `tool_choice` under its type's name; the Responses API does not."""

    def inner(spec: Fields, key: str) -> Fields:
        return spec.child(key) if key in spec.data else spec

    mode, name = None, None
    if not isinstance(body.raw("tool_choice"), dict):
        mode = body.option("tool_choice", "auto", "none", "required")
    elif (choice := body.child("tool_choice")).option("type", "function", "allowed_tools") != "allowed_tools":
        mode, name = "required", inner(choice, "function").need("name", str)
    else:
        allowed = inner(choice, "allowed_tools")
        mode = allowed.option("mode", "auto", "required")
        names = {
            inner(tool, "function").get("name", str) for tool in allowed.each("tools") if tool.raw("type")
        }
        tools = [tool for tool in tools if tool["function"]["name"] in names]
    return replace(
        request,
        tools=tools,
        tool_choice="required" if mode == "required" else "none" if mode == "none" else "auto",
        tool_name=name,
        parallel_tool_calls=body.get("parallel_tool_calls", bool) is not False,
    )


class ChunkEncoder(Encoder):
    """The envelope of chat and completions."""

    id_prefix: str
    chunk_object: str

    def __init__(self, session: Session, requests: Sequence[Request], body: Fields) -> None:
        options = body.child("stream_options")
        self.include_usage = options.get("include_usage", bool)
        self.running_usage = options.get("continuous_usage_stats", bool)
        super().__init__(session, requests, body.get("stream", bool))
        self.head = {"id": new_id(self.id_prefix), "created": self.created, "model": self.model}
        self.choices = sum(request.n for request in requests)
        self.index = 0  # of the choice being written

    def chunk(self, content: Json, finish_reason: str | None = None, **extra: Any) -> str:
        choice = {"index": self.index, **content, "finish_reason": finish_reason}
        if self.include_usage or self.running_usage:
            extra["usage"] = usage(self.usage) if self.running_usage else None
        if finish_reason and self.index == self.choices - 1:
            extra["timings"] = timings(self.usage)
        return sse({**self.head, "object": self.chunk_object, "choices": [choice], **extra})

    def totals(self, kind: str, choices: Sequence[Json]) -> Json:
        counts = {"usage": usage(self.usage), "timings": timings(self.usage)}
        return {**self.head, "object": kind, "choices": choices, **counts}

    def end(self) -> str:
        return (sse(self.totals(self.chunk_object, [])) if self.include_usage else "") + "data: [DONE]\n\n"

    def fail(self, failure: Failure) -> str:
        return sse(error(failure))


def usage(counts: Usage) -> Json:
    return {
        "prompt_tokens": counts.prompt,
        "completion_tokens": counts.completion,
        "total_tokens": counts.prompt + counts.completion,
        "prompt_tokens_details": {"cached_tokens": counts.cached},
        "completion_tokens_details": {
            "reasoning_tokens": counts.reasoning,
            "accepted_prediction_tokens": counts.accepted,
            "rejected_prediction_tokens": counts.rejected,
        },
    }


def timings(counts: Usage) -> Json:
    """As llama.cpp's server reports them."""
    report: dict[str, float] = {"cache_n": counts.cached}
    for name, tokens, seconds in (
        ("prompt", counts.prompt - counts.cached, counts.prefill_seconds),
        ("predicted", counts.completion, counts.decode_seconds),
    ):
        report[f"{name}_n"] = tokens
        report[f"{name}_ms"] = round(seconds * 1000, 3)
        report[f"{name}_per_second"] = round(tokens / seconds, 2) if seconds else 0.0
    return report | {"draft_n": counts.accepted + counts.rejected, "draft_n_accepted": counts.accepted}
