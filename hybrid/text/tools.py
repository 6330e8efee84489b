"""Checks a request's tools once, and works out which of them the reply may or must call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from hybrid.errors import RequestError
from hybrid.request import Json, Request

TOOL_NAME = re.compile(r"(?!\s)[^\0-\x1f<>\"'=\\\ud800-\udfff]{1,128}(?<!\s)")


@dataclass(frozen=True)
class Tools:
    """A request's tools, checked and narrowed by its `tool_choice`."""

    shown: tuple[Json, ...] = ()  # what the template gets: every function tool, in OpenAI's shape
    callable: Mapping[str, Json] = field(default_factory=dict)  # the functions that the reply may call
    required: bool = False  # the reply must be a call
    skipped_types: tuple[str, ...] = ()  # of the tools that are not functions, which only a vendor can run

    @property
    def constrained(self) -> bool:
        """Whether a grammar holds the calls to their schemas."""
        return any(self.required or function.get("strict") for function in self.callable.values())


def resolve_tools(request: Request) -> Tools:
    """Checks the tools and `tool_choice`, raising RequestError for a fault. A raw prompt has no tools."""
    if request.messages is None:
        return Tools()
    functions: dict[str, Json] = {}
    shown, skipped = [], set()
    for index, tool in enumerate(request.tools):
        if not isinstance(tool, Mapping):
            raise RequestError(f"tools[{index}] must be an object", "tools")
        if (kind := tool.get("type", "function")) != "function":
            skipped.add(str(kind))
            continue
        function = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise RequestError(
                f"tools[{index}] needs a name of up to 128 characters, with no quote, = or angle bracket",
                "tools",
            )
        if not isinstance(function.get("parameters") or {}, Mapping):
            raise RequestError(f"the parameters of the tool {name!r} must be a JSON schema object", "tools")
        if name in functions:
            raise RequestError(f"two tools are named {name!r}", "tools")
        functions[name] = function
        shown.append(tool if "function" in tool else {"type": "function", "function": function})

    if (chosen := request.tool_name) is not None:
        if not isinstance(chosen, str) or chosen not in functions:
            raise RequestError(f"tool_choice names {chosen!a:.80}, which is not in tools", "tool_choice")
        functions = {chosen: functions[chosen]}
    if request.tool_choice == "required" and not functions:
        raise RequestError("tool_choice requires a call, but there is no function in tools", "tool_choice")
    return Tools(
        shown=tuple(shown),
        callable={} if request.tool_choice == "none" else functions,
        required=request.tool_choice == "required" or chosen is not None,
        skipped_types=tuple(sorted(skipped)),
    )


def is_constrained(request: Request, tools: Tools) -> bool:
    """Returns whether a grammar binds the answer."""
    return request.constraint is not None or tools.constrained
