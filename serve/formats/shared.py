"""Request fields that several wire formats spell alike."""

import re
from datetime import UTC, datetime
from typing import Any, NoReturn

from hybrid.errors import RequestError
from hybrid.request import Constraint, Json, Sampling
from hybrid.serve.fields import Fields, checked, shown
from hybrid.session import Session

# Tokens of reasoning at each effort. None: as many as the model takes.
EFFORTS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096, "high": None, "xhigh": None, "max": None}

MAX_BIASES = 100_000
MAX_COUNTED = 1 << 20  # tokens that a route which only counts will go to

# Other servers' samplers, and the values that switch them off.
OTHER_SAMPLERS: dict[str, Any] = {
    "typical_p": 1,
    "tfs_z": 1,
    "top_a": 0,
    "top_n_sigma": -1,
    "mirostat": 0,
    "dynatemp_range": 0,
    "xtc_probability": 0,
    "dry_multiplier": 0,
    "samplers": None,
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


def sampling(body: Fields) -> Sampling:
    body.refuse(**OTHER_SAMPLERS)
    top_k = body.get("top_k", int)
    return Sampling(
        temperature=body.get("temperature", float),
        top_k=0 if top_k == -1 else top_k,  # vLLM's "no limit"
        top_p=body.get("top_p", float),
        min_p=body.get("min_p", float),
        presence_penalty=body.get("presence_penalty", float),
        frequency_penalty=body.get("frequency_penalty", float),
        repeat_penalty=body.get("repetition_penalty", float, "repeat_penalty"),
        repeat_last_n=body.get("repeat_last_n", int, "repetition_penalty_range", "repetition_range"),
        repeat_slope=body.get("repeat_slope", float, "repetition_penalty_slope", "repetition_slope"),
        logit_bias=logit_bias(body),
        seed=body.get("seed", int),
    )


def logit_bias(body: Fields) -> dict[int, float]:
    name, given, biases = body.name("logit_bias"), body.get("logit_bias", dict) or {}, {}
    if len(given) > MAX_BIASES:
        raise body.error("logit_bias", f"has {len(given)} entries, over the limit of {MAX_BIASES}")
    for token, bias in given.items():
        if not re.fullmatch(r"-?[0-9]{1,18}", token):
            raise body.error("logit_bias", f"must have token ids as its keys, not {shown(token)}")
        biases[int(token)] = checked(bias, float, name, "map each id to ")
    return biases


def effort(body: Fields, key: str) -> tuple[bool | None, int | None]:
    """Whether to think, and the budget."""
    if (level := body.option(key, *EFFORTS)) is None:
        return None, None
    return level != "none", EFFORTS[level] or None


def top_logprobs(body: Fields, wanted: bool | None) -> int | None:
    top = body.get("top_logprobs", int)
    if top and wanted is False:
        raise body.error("top_logprobs", "needs logprobs to be true")
    return top or (0 if wanted else None)


def json_constraint(schema: Json | None = None) -> Constraint:
    return Constraint("json", {"type": "object"} if schema is None else schema)


def function_tool(tool: Fields, schema_key: str, prefix: str = "") -> Json:
    """A flat tool definition, in the shape of OpenAI's chat."""
    strict = tool.get("strict", bool)
    function = {
        "name": prefix + tool.need("name", str),
        "description": tool.get("description", str),
        "parameters": tool.get(schema_key, dict),
        "strict": strict or None,
    }
    return {"type": "function", "function": {k: value for k, value in function.items() if value is not None}}


def tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def refuse_media(name: str, kind: str) -> NoReturn:
    raise RequestError(f"{name} is {kind}, but this server takes text only: no images, audio or files", name)


def chat_tools(body: Fields) -> list[Json]:
    """The functions among tools in the shape of OpenAI's chat."""
    tools: list[Json] = []
    for tool in body.each("tools"):
        if (kind := tool.get("type", str)) in (None, "function"):
            Fields(function := tool.need("function", dict), tool.name("function")).need("name", str)
            tools.append({"type": "function", "function": function})
        else:
            tool.drop(f"a tool of type {kind}")
    return tools


def modified(session: Session) -> datetime:
    """When the model's file was written. It may have been removed since it was mapped."""
    try:
        return datetime.fromtimestamp(session.weights.file.paths[0].stat().st_mtime, UTC)
    except OSError:
        return datetime.fromtimestamp(0, UTC)
