"""Declares the request fields that several protocols share, and turns them into the session's terms."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from hybrid.request import Constraint, Json, Request, Sampling
from hybrid.serve.schema import Body, Integer, JsonObject, OneOf, Other, Strings, aliased, shown
from hybrid.serve.validation import client_names
from hybrid.session import Session
from hybrid.text.infill import Infill

MAX_PROMPTS = 256
MAX_COUNTED = 1 << 20  # tokens that a route which only counts will go to
NO_LIMIT = 2**31 - 1  # tokens; more than any context holds, and unlike None it overrides a server's default

MAX_BIASES = 100_000
# llama.cpp's samplers that are implemented, in its default order, by their one-letter names.
SAMPLERS = {"e": "penalties", "k": "top_k", "p": "top_p", "m": "min_p", "t": "temperature"}


def check_biases(given: Any) -> Any:
    """Stops at the first wrong entry, where pydantic would list them all."""
    if not isinstance(given, dict):
        return {} if given == [] else given
    if len(given) > MAX_BIASES:
        raise ValueError(f"has {len(given)} entries, over the limit of {MAX_BIASES}")
    for token, bias in given.items():
        if not re.fullmatch(r"-?[0-9]{1,18}", token):
            raise ValueError(f"must have token ids as its keys, not {shown(token)}")
        if type(bias) not in (int, float):
            raise ValueError(f"must map each id to a number, not {shown(bias)}")
    return given


def check_samplers(given: list[str]) -> list[str]:
    """Accepts llama.cpp's default order of any release. The samplers that we lack are off unless set."""
    names = re.split("[;,]", given[0]) if len(given) == 1 else given
    if len(names) == 1 and names[0] not in SAMPLERS.values():
        names = [SAMPLERS.get(letter, "") for letter in names[0][:100]]
    known, default = [name for name in names if name in SAMPLERS.values()], list(SAMPLERS.values())
    if any(given) and known not in (default, default[1:]):
        raise ValueError("is not supported in any order but llama.cpp's default; leave it out")
    return given


class SamplingFields(Body):
    """How to pick each token. A field that is left out takes the model's default."""

    UNSUPPORTED: ClassVar[dict[str, Any]] = {  # other servers' samplers
        "typical_p": 1,
        "tfs_z": 1,
        "top_a": 0,
        "top_n_sigma": -1,
        "mirostat": 0,
        "dynatemp_range": 0,
        "xtc_probability": 0,
        "dry_multiplier": 0,
        "min_tokens": 0,
        "length_penalty": 1,
        "use_beam_search": False,
        "no_repeat_ngram_size": 0,
        "bad_words": None,
        "allowed_token_ids": None,
        "stop_token_ids": None,
        "include_stop_str_in_output": False,
        "truncate_prompt_tokens": None,
        "lora": None,
    }

    temperature: float | None = None
    top_k: Integer | None = Field(default=None, description="0 or -1: no limit.")
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = aliased("repetition_penalty", "repeat_penalty")
    repeat_last_n: Integer | None = aliased("repeat_last_n", "repetition_penalty_range", "repetition_range")
    repeat_slope: float | None = aliased("repeat_slope", "repetition_penalty_slope", "repetition_slope")
    logit_bias: Annotated[dict[str, float], BeforeValidator(check_biases)] | None = None
    seed: Integer | None = None
    ignore_eos: bool = False
    samplers: Annotated[Strings, AfterValidator(check_samplers)] | None = Field(
        default=None, description="Only llama.cpp's default order is accepted, and it has no effect."
    )

    def bind(self, given: dict[str, Any], path: str) -> None:
        super().bind(given, path)
        self.ignore("samplers")


class Function(Body):
    """A function that the model may call. The chat template gets it as it is."""

    HANDED_ON = True

    function_name: str = Field(alias="name")
    description: Any = None
    parameters: Any = Field(default=None, description="The JSON schema of the arguments.")
    strict: Any = Field(default=None, description="If true, a grammar holds the arguments to the schema.")


class ChatFunctionTool(Body):
    type: Literal["function"] = "function"
    function: Function


ChatTool = Annotated[ChatFunctionTool | Other, OneOf()]


class FlatTool(Body):
    """A function tool whose fields are not nested under `function`."""

    function_name: str = Field(alias="name")
    description: str | None = None
    strict: bool = False


class SchemaHolder(Body):
    schema_: JsonObject | None = Field(default=None, alias="schema")


def sampling(body: SamplingFields) -> Sampling:
    given = {field.name: getattr(body, field.name) for field in fields(Sampling)}
    given["top_k"] = 0 if body.top_k == -1 else body.top_k  # vLLM's "no limit"
    given["logit_bias"] = {int(token): bias for token, bias in (body.logit_bias or {}).items()}
    return Sampling(**given)


def sampling_names(body: SamplingFields) -> dict[str, str]:
    """Returns the client's names for the sampling fields and the token limit."""
    return {name: body.name(name) for name in ("max_tokens", *(field.name for field in fields(Sampling)))}


def message_names(origins: Iterable[str]) -> dict[str, str]:
    """Maps each message's path in the session's request to the path that it came from."""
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
        return session.front_end.render(session.preset.fill(request), limit).tokens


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
