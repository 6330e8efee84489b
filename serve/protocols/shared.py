"""Turns the request fields that several protocols share into the session's terms."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from hybrid.request import Constraint, Json, Request, Sampling
from hybrid.serve.schemas.base import Body, Other
from hybrid.serve.schemas.shared import ChatTool, SamplingFields
from hybrid.serve.validation import client_names
from hybrid.session import Session
from hybrid.text.infill import Infill

MAX_PROMPTS = 256
MAX_COUNTED = 1 << 20  # tokens that a route which only counts will go to
NO_LIMIT = 2**31 - 1  # tokens; more than any context holds, and unlike None it overrides a server's default

# The names under which the session blames a constraint, whichever field it came from.
CONSTRAINT_PARAMS = ("constraint", "response_format", "guided_choice", "guided_regex", "guided_grammar")


def sampling(body: SamplingFields) -> Sampling:
    return Sampling(
        temperature=body.temperature,
        top_k=0 if body.top_k == -1 else body.top_k,  # vLLM's "no limit"
        top_p=body.top_p,
        min_p=body.min_p,
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repeat_penalty=body.repeat_penalty,
        repeat_last_n=body.repeat_last_n,
        repeat_slope=body.repeat_slope,
        logit_bias={int(token): bias for token, bias in (body.logit_bias or {}).items()},
        seed=body.seed,
    )


def sampling_names(body: SamplingFields) -> dict[str, str]:
    """Returns the client's names for the sampling fields and the token limit."""
    return {name: body.name(name) for name in ("max_tokens", *(field.name for field in fields(Sampling)))}


def constraint_names(name: str) -> dict[str, str]:
    return dict.fromkeys(CONSTRAINT_PARAMS, name)


def message_names(origins: Iterable[str]) -> dict[str, str]:
    """Maps each message's place in the session's request to the place that it came from."""
    return {f"messages[{index}]": origin for index, origin in enumerate(origins)}


def prompts(
    body: Body, given: Any, field: str = "prompt", most: int = MAX_PROMPTS
) -> Sequence[str | list[int]]:
    """Lists the prompts in a field that holds text, token ids, or a list of either."""
    if given == []:
        raise body.error(field, "is required")
    if isinstance(given, str) or isinstance(given[0], int):
        return [given]
    if len(given) > most:
        raise body.error(field, f"lists {len(given)} prompts, over the limit of {most}")
    return list(given)


def rendered_tokens(request: Request, names: Mapping[str, str], session: Session) -> list[int]:
    """Renders and tokenises a request that will not run, even past the context length."""
    limit = max(session.context_length, MAX_COUNTED)
    with client_names(names):
        return session.preset.apply(
            request, lambda filled: session.prompt_builder.build(filled, limit)
        ).tokens


def top_logprobs(body: Body, top: int | None, wanted: bool | None) -> int | None:
    """Returns the number of alternatives to score for each token, or None for no scores."""
    if top and wanted is False:
        raise body.error("top_logprobs", "needs logprobs to be true")
    return top or (0 if wanted else None)


def infill(session: Session, field: str) -> Infill:
    return Infill(session.weights.file.metadata, session.tokenizer, session.context_length, field)


def json_constraint(schema: Json | None = None) -> Constraint:
    return Constraint("json", {"type": "object"} if schema is None else schema)


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool) -> Json:
    """Returns a tool in the shape of OpenAI's chat."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {k: value for k, value in function.items() if value is not None}}


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def drop_tool(tool: Body) -> None:
    tool.drop(f"a tool of type {tool.given['type']}")


def chat_tools(given: Sequence[ChatTool]) -> list[Json]:
    """Returns the functions among tools in the shape of OpenAI's chat."""
    tools: list[Json] = []
    for tool in given:
        if isinstance(tool, Other):
            drop_tool(tool)
        else:
            tools.append({"type": "function", "function": tool.function.given})
    return tools
