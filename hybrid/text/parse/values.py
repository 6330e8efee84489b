"""Gives a tool's arguments the types that its schema asks for."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from hybrid.request import Json
from hybrid.text.parse.loose_json import NUMBER, quoted, repair

SPELLINGS = {
    "string": ("string", "str", "text"),
    "integer": ("integer", "int", "long"),
    "number": ("number", "float", "double"),
    "boolean": ("boolean", "bool"),
    "array": ("array", "list", "tuple"),
    "object": ("object", "dict", "map"),
    "null": ("null", "none", "nonetype"),
}
TYPES = {spelling: name for name, spellings in SPELLINGS.items() for spelling in spellings}
IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array", "pattern": "string"}
JOINT_KEYWORDS = {
    *("$ref", "anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "propertyNames", "patternProperties"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
}
CONTAINERS = {"[": "array", "(": "array", "{": "object"}
EXACT_WORDS = {
    "true": "true",
    "True": "true",
    "false": "false",
    "False": "false",
    "null": "null",
    "None": "null",
}
LOOSE_WORDS = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
LOOSE_NUMBER = re.compile(r"[-+]?([0-9]{1,400}(_[0-9]{3}){0,9}\.?[0-9]{0,400}|\.[0-9]+)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True)
class Parameter:
    """The JSON types that a value may have, and the strings that the schema lists for it."""

    types: frozenset[str]
    listed: frozenset[str] = frozenset()

    def takes(self, opener: str) -> bool:
        """Returns whether the value may be the kind of container that starts with this character."""
        return CONTAINERS.get(opener) in self.types

    def json(self, text: str) -> str:
        """Converts bare text to JSON: a string, unless it plainly is of a type that the schema wants."""
        if text in self.listed:
            return quoted(text)
        if "string" in self.types:
            return self._exact(text) or quoted(text)
        word = text.strip()
        if len(word) > 1 and word[0] == word[-1] and word[0] in "\"'":
            word = word[1:-1].replace('\\"', '"').strip()
        return self._exact(word) or self._loose(word.lower()) or quoted(text)

    def _exact(self, text: str) -> str | None:
        if word := EXACT_WORDS.get(text):
            return word if ("null" if word == "null" else "boolean") in self.types else None
        if NUMBER.fullmatch(text):
            fits = "number" in self.types or ("integer" in self.types and text.lstrip("-").isdigit())
            return text if fits and math.isfinite(float(text)) else None
        text = text.strip()
        closed = text[:1] + text[-1:] in ("[]", "()", "{}") and self.takes(text[0])
        if not closed or (text[0] == "{" and ":" not in text and text[1:-1].strip()):
            return None
        value = repair(text)
        # Where a string would do, prose in brackets is not worth mending.
        mended = value is not None and re.sub(r"\s", "", value) != re.sub(r"\s", "", text)
        return None if mended and "string" in self.types and not is_literal(text) else value

    def _loose(self, word: str) -> str | None:
        if self.types & {"integer", "number"} and LOOSE_NUMBER.fullmatch(word) and math.isfinite(float(word)):
            if word.lstrip("+-").isdigit():
                return str(int(word))
            return str(int(number)) if (number := float(word)).is_integer() else repr(number)
        if "boolean" in self.types and word in LOOSE_WORDS:
            return LOOSE_WORDS[word]
        return "null" if word in ("null", "none", "nil") or (not word and "null" in self.types) else None


def is_literal(text: str) -> bool:
    """Returns whether every word in `text` is quoted, a number or a constant."""
    bare = re.sub(r"""(?s)"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?""", "", text)
    return all(word in EXACT_WORDS or NUMBER.fullmatch(word) for word in re.findall(r"[^\s,:{}\[\]]+", bare))


ANYTHING = Parameter(frozenset(SPELLINGS))


class Signature:
    """A function's parameters. Any schema will do: what it does not say is left open."""

    def __init__(self, function: Json) -> None:
        self.schema: Json = function.get("parameters") or {}
        self.properties: dict[str, list[Any]] = {}
        for branch in branches(self.schema, self.schema):
            if isinstance(properties := branch.get("properties"), Mapping):
                for name, schema in properties.items():
                    self.properties.setdefault(name, []).append(schema)

    def parameter(self, name: str) -> Parameter:
        types: set[str] = set()
        listed: set[str] = set()
        nullable: set[str] = set()
        for branch in branches({"anyOf": self.properties.get(name, [])}, self.schema):
            values = [branch["const"]] if "const" in branch else as_list(branch.get("enum"))
            listed |= {value for value in values if isinstance(value, str)}
            names = [type(value).__name__ for value in values] or as_list(branch.get("type"))
            names = names or [kind for keyword, kind in IMPLIED.items() if keyword in branch]
            types |= {TYPES[kind] for each in names if (kind := str(each).lower().split("[")[0]) in TYPES}
            nullable |= {"null"} if branch.get("nullable") is True else set()
            types |= ANYTHING.types if not branch else set()
        return Parameter(frozenset(types | nullable), frozenset(listed)) if types else ANYTHING


def declared_properties(schema: Json) -> Json | None:
    """Returns an object's properties if each can be constrained alone and no others are needed."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if (
        not isinstance(properties, Mapping)
        or not isinstance(required, list)
        or schema.keys() & JOINT_KEYWORDS
    ):
        return None
    return properties if all(isinstance(key, str) and key in properties for key in required) else None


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
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = (
            target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        )
    return target


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
