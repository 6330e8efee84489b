"""Joins Python's functions and types to a model's JSON: tools from functions, and answers as objects."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from hybrid.errors import ReplyError, RequestError
from hybrid.reply import Reply
from hybrid.request import Json


class ClosedSchema(GenerateJsonSchema):
    """Allows an object no keys but its fields, and leaves out the fields' titles, which only cost tokens."""

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return closed(super().typed_dict_schema(schema))

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@dataclass(frozen=True)
class Typed:
    """A type or a function, with the JSON schema of its values or of its arguments."""

    adapter: TypeAdapter[Any]
    schema: dict[str, Any]

    @classmethod
    def of(cls, kind: Any, path: str) -> "Typed":
        try:
            adapter = TypeAdapter[Any](kind)
            return cls(adapter, adapter.json_schema(schema_generator=ClosedSchema))
        except (PydanticUserError, NameError, KeyError, TypeError) as error:
            raise RequestError.at(path, f"has no JSON schema: {str(error).splitlines()[0]}") from None

    def parse(self, reply: Reply) -> Any:
        if (reason := reply.finish_reason) != "stop":
            raise ReplyError(f"there is no whole answer to parse, since the reply ended with {reason!r}")
        try:
            return self.adapter.validate_json(reply.text)
        except ValidationError as error:
            raise ReplyError(f"the answer does not fit response_format: {complaints(error)}") from error


class Toolbox:
    """Describes plain functions to a model, and runs its calls. A tool given as JSON stays as it is."""

    def __init__(self, tools: Sequence[Json | Callable[..., Any]]) -> None:
        self._functions: dict[str, Typed] = {}
        self.tools = [
            self._add(tool, f"tools[{at}]") if callable(tool) else tool for at, tool in enumerate(tools)
        ]

    def answer(self, call: Json) -> Json:
        """Runs one of a message's calls, and returns the tool's message."""
        content = self._run(call["function"]["name"], call["function"]["arguments"])
        return {"role": "tool", "tool_call_id": call["id"], "content": content}

    def _run(self, name: str, arguments: str) -> str:
        """Returns the result as text. A failure is a result too, so that the model can mend its call."""
        if not (function := self._functions.get(name)):
            return f"Error: there is no tool {name}; there are {', '.join(self._functions)}"
        try:
            result = function.adapter.validate_json(arguments)  # for a function, that calls it
            return result if isinstance(result, str) else to_json(result, fallback=plain).decode()
        except Exception as error:
            reason = complaints(error) if isinstance(error, ValidationError) else error
            return f"Error: {type(error).__name__}: {reason}"

    def _add(self, function: Callable[..., Any], path: str) -> Json:
        if not (name := getattr(function, "__name__", "")).isidentifier():
            raise RequestError.at(path, "has no name; define it with def")
        if inspect.iscoroutinefunction(inspect.unwrap(function)):
            raise RequestError.at(path, f"is async; give a plain function that runs {name} to its end")
        self._functions[name] = typed = Typed.of(as_function(function), path)
        if typed.schema.get("type") != "object":
            raise RequestError.at(path, f"must take every argument by name, and {name} does not")
        doc = docstring_parser.parse(inspect.getdoc(function) or "")
        for each in doc.params:
            if each.description and (field := typed.schema["properties"].get(each.arg_name)) is not None:
                field.setdefault("description", each.description)
        described = {"description": doc.description.strip()} if doc.description else {}
        return {"type": "function", "function": {"name": name, **described, "parameters": typed.schema}}


def as_function(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a decorator's object, such as `lru_cache`'s, since pydantic reads only functions' signatures."""
    if inspect.isfunction(call) or inspect.ismethod(call):
        return call
    return functools.wraps(call)(lambda *arguments, **named: call(*arguments, **named))


def plain(value: Any) -> Any:
    """Stands in for a value that JSON lacks: a list for an array, and otherwise its text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    return {"additionalProperties": False} | schema if "properties" in schema else schema


def complaints(error: ValidationError) -> str:
    return "; ".join(
        f"{'.'.join(map(str, each['loc']))}: {each['msg']}".lstrip(": ") for each in error.errors()
    )
