"""Checks a request's tools once, and works out which of them the reply may or must call."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from hybrid.errors import RequestError
from hybrid.request import Json, Request
from hybrid.text.schema import own_properties, resolve
from hybrid.text.schema.check import Check
from hybrid.text.schema.reduce import Budget, enforceable

log = logging.getLogger(__name__)

MAX_ENFORCED = 1024  # tools whose calls are held to their schemas
TOOL_NAME = re.compile(r"(?!\s)[^\0-\x1f<>\"'=\\\ud800-\udfff]{1,128}(?<!\s)")


@dataclass(frozen=True)
class Tools:
    """A request's tools, checked and narrowed by its `tool_choice` and `allowed_tools`."""

    shown: tuple[Json, ...] = ()  # what the template gets: every function tool, in OpenAI's shape
    callable: Mapping[str, Json] = field(default_factory=dict)  # the functions that the reply may call
    required: bool = False  # the reply must be a call
    enforced: Mapping[str, Json] = field(default_factory=dict)  # the schemas to which calls are held
    constrained: bool = False  # a grammar binds the answer: to the callable tools, or to a constraint
    checks: Mapping[str, Check] = field(default_factory=dict)  # what a strict tool's grammar leaves open


def resolve_tools(request: Request) -> Tools:
    """Checks the tools and `tool_choice`, raising RequestError for a fault. A raw prompt has no tools."""
    if request.messages is None:
        return Tools(constrained=request.constraint is not None)
    functions: dict[str, Json] = {}
    shown, skipped = [], set()
    for index, tool in enumerate(request.tools):
        if not isinstance(tool, Mapping):
            raise RequestError.at(f"tools[{index}]", "must be an object")
        if (kind := tool.get("type", "function")) != "function":
            skipped.add(str(kind))
            continue
        function = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise RequestError.at(
                f"tools[{index}]", "needs a name of up to 128 characters, with no quote, = or angle bracket"
            )
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise RequestError(f"the parameters of the tool {name!r} must be a JSON schema object", "tools")
        if name in functions:
            raise RequestError(f"two tools are named {name!r}", "tools")
        functions[name] = function
        shown.append(tool if "function" in tool else {"type": "function", "function": function})

    if skipped:  # only their vendor can run them
        log.warning("only function tools can be called; left out the types %.200a", sorted(skipped))
    declared = len(functions)
    if (allowed := request.allowed_tools) is not None:
        if not isinstance(allowed, list | tuple):
            raise RequestError("allowed_tools must be a list of tools' names", "tool_choice")
        for name in allowed:
            if not isinstance(name, str) or name not in functions:
                raise RequestError(f"allowed_tools names {name!a:.80}, which is not in tools", "tool_choice")
        functions = {name: functions[name] for name in allowed}
    if (chosen := request.tool_name) is not None:
        if not isinstance(chosen, str) or chosen not in functions:
            among = "tools" if allowed is None else "allowed_tools"
            raise RequestError(f"tool_choice names {chosen!a:.80}, which is not in {among}", "tool_choice")
        functions = {chosen: functions[chosen]}
    if request.tool_choice == "required" and not functions:
        raise RequestError("tool_choice requires a call, but there is no function in tools", "tool_choice")
    functions = {} if request.tool_choice == "none" else functions
    required = request.tool_choice == "required" or chosen is not None
    held = [name for name, each in functions.items() if required or request.constraint or each.get("strict")]
    if len(held) > MAX_ENFORCED:
        raise RequestError.at("tools", f"has {len(held)} schemas to enforce; the limit is {MAX_ENFORCED}")
    budget = Budget()
    reduced = {name: arguments_schema(name, functions[name], budget) for name in held}
    enforced = {name: schema for name, (schema, _) in reduced.items()}
    # Without `strict`, a client checks a call itself and tells the model, where an error would end its loop.
    checks = {name: check for name, (_, check) in reduced.items() if check and functions[name].get("strict")}
    constrained = request.constraint is not None or bool(enforced) or 0 < len(functions) < declared
    return Tools(tuple(shown), functions, required, enforced, constrained, checks)


def arguments_schema(name: str, function: Json, budget: Budget) -> tuple[Json, Check | None]:
    """Returns the schema to which a grammar holds a function's arguments, and a check for the rest."""
    what = f"the schema of the tool {name!r}"
    schema, check = enforceable(function.get("parameters") or {"properties": {}}, what, "tools", budget)
    if schema.keys() - {"type"} == {"$ref", "$defs"} and (target := resolve(schema["$ref"], schema)):
        schema = {**target, "$defs": schema["$defs"]}  # as pydantic writes a recursive model
    schema = {"type": "object", **schema}
    if schema["type"] != "object":
        raise RequestError(f"the parameters of the tool {name!r} must have the type object", "tools")
    # Unless the schema speaks of other parameters there are none, or a weak model makes some up.
    return (
        {"additionalProperties": False, **schema} if own_properties(schema) is not None else schema
    ), check
