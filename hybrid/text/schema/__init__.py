"""Walks JSON schemas. The modules beside this one work out how a grammar can enforce them."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from hybrid.request import Json

REFERENCE = "#/$defs/"


def own_properties(schema: Json) -> Json | None:
    """Returns an enforceable object's properties, if each can be constrained apart from the others."""
    properties = schema.get("properties")
    simple = schema.keys() <= {"type", "properties", "required", "additionalProperties", "$defs"}
    if not simple or schema.get("type") != "object" or not isinstance(properties, Mapping):
        return None
    if not all(properties.get(str(key), False) is not False for key in as_list(schema.get("required"))):
        return None
    return {key: part for key, part in properties.items() if part is not False}


def branches(schema: Any, root: Json) -> Iterator[Json]:
    """Yields a schema and all that it reaches through `$ref`, `anyOf`, `oneOf` and `allOf`, once each."""
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(branch := waiting.pop(), Mapping) and id(branch) not in seen:
            seen.add(id(branch))
            yield branch
            waiting.append(resolve(branch.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += as_list(branch.get(keyword))


def resolve(reference: Any, root: Json) -> Any:
    """Returns what a reference within the document points to, or None."""
    if not isinstance(reference, str):
        return None
    base, _, pointer = reference.partition("#")
    target: Any = named(root, "$id", base) if base else root
    if pointer and not pointer.startswith("/"):
        return named(target, "$anchor", pointer)
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = (
            target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        )
    return target


def named(root: Any, keyword: str, name: str) -> Any:
    """Returns the part of a document that has this `$id` or `$anchor`, or None."""
    waiting = [root]
    while waiting:
        if isinstance(part := waiting.pop(), Mapping) and part.get(keyword) == name:
            return part
        waiting += part.values() if isinstance(part, Mapping) else part if isinstance(part, list) else []
    return None


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
