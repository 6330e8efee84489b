"""Walks JSON schemas. The modules beside this one work out how a grammar can enforce them."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from hybrid.request import Json

REFERENCE = "#/$defs/"
MEMBERS = "examples"  # in an enforceable schema, the strings that an array may hold once each


class Document(dict[str, Any]):
    """A whole schema, whose parts can be referred to by name as well as by their place."""

    @cached_property
    def named(self) -> dict[tuple[int, str], Json]:
        """Each part, by the id() of a document that holds it and its `$id`, or "#" and its `$anchor`."""
        found: dict[tuple[int, str], Json] = {}
        waiting: list[tuple[Any, int]] = [(self, id(self))]
        while waiting:
            part, holder = waiting.pop()
            if isinstance(part, Mapping):
                if isinstance(part.get("$id"), str):
                    found[id(self), part["$id"]], holder = part, id(part)
                if isinstance(part.get("$anchor"), str):
                    found[holder, f"#{part['$anchor']}"] = part
                    found.setdefault((id(self), f"#{part['$anchor']}"), part)
            inner = part.values() if isinstance(part, Mapping) else part if isinstance(part, list) else ()
            waiting += ((each, holder) for each in inner)
        return found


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
    by_anchor = pointer and not pointer.startswith("/")
    named = root.named if (base or by_anchor) and isinstance(root, Document) else {}
    target: Any = named.get((id(root), base)) if base else root
    if by_anchor:
        return named.get((id(target), f"#{pointer}"))
    for step in unquote(pointer).split("/")[1:]:
        if isinstance(target, Mapping):
            target = target.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            listed = (
                isinstance(target, list) and step.isdecimal() and len(step) < 10 and int(step) < len(target)
            )
            target = target[int(step)] if listed else None
    return target


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
