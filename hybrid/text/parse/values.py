"""Gives a tool's arguments the types that its schema asks for."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from hybrid.request import Json
from hybrid.text.parse.loose_json import CONSTANTS, NUMBER, quoted, read
from hybrid.text.schema import Document, as_list, branches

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
CONTAINERS = {"[": "array", "(": "array", "{": "object"}
LOOSE_WORDS = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}
LOOSE_NUMBER = re.compile(
    r"[-+]?([0-9]{1,400}(_[0-9]{3}){0,9}\.?[0-9]{0,400}|\.[0-9]+)([eE][-+]?[0-9]{1,4})?"
)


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
        if value := self._exact(word) or self._loose(word.lower()):
            return value
        # Encoded twice, with or without the outer quotes.
        encoded = read(word) if word.startswith(('"', "'")) else read(f'"{word}"') if '\\"' in word else None
        inner = json.loads(encoded) if encoded else word
        decoded = self.json(inner) if inner != word else quoted(text)
        return quoted(text) if decoded[0] == '"' else decoded

    def typed(self, value: str) -> str:
        """Converts valid JSON that is a string where none is wanted, or the reverse."""
        if value[0] == '"':
            return value if "string" in self.types else self.json(json.loads(value))
        return quoted(value) if self.types - {"null"} == {"string"} and value != "null" else value

    def _exact(self, text: str) -> str | None:
        if word := CONSTANTS.get(text):
            return word if ("null" if word == "null" else "boolean") in self.types else None
        if NUMBER.fullmatch(text):
            fits = "number" in self.types or ("integer" in self.types and text.lstrip("-").isdigit())
            return text if fits and math.isfinite(float(text)) else None
        opener = text.lstrip()[:1]
        # Where a string would do, words in round brackets are not a tuple.
        return read(text) if self.takes(opener) and not (opener == "(" and "string" in self.types) else None

    def _loose(self, word: str) -> str | None:
        if self.types & {"integer", "number"} and LOOSE_NUMBER.fullmatch(word) and math.isfinite(float(word)):
            number = Decimal(word)
            return str(int(number) if number == number.to_integral_value() else number)
        if "boolean" in self.types and word in LOOSE_WORDS:
            return LOOSE_WORDS[word]
        return "null" if word in ("null", "none", "nil") or (not word and "null" in self.types) else None


ANYTHING = Parameter(frozenset(SPELLINGS))


class Signature:
    """A function's parameters. Any schema will do: what it does not say is left open.

    `notations` says how a grammar has them written, if one does.
    """

    def __init__(self, function: Json, notations: Mapping[str, str]) -> None:
        self.notations = notations
        self.schema = Document(function.get("parameters") or {})
        self.properties: dict[str, list[Any]] = {}
        self.required = as_list(self.schema.get("required"))
        self._others: list[Any] = []  # the schemas of parameters that have no name of their own
        for branch in branches(self.schema, self.schema):
            self._others.append(branch.get("additionalProperties"))
            if isinstance(properties := branch.get("properties"), Mapping):
                for name, schema in properties.items():
                    self.properties.setdefault(name, []).append(schema)

    def parameter(self, name: str) -> Parameter:
        types: set[str] = set()
        listed: set[str] = set()
        nullable: set[str] = set()
        for branch in branches({"anyOf": self.properties.get(name, self._others)}, self.schema):
            values = [branch["const"]] if "const" in branch else as_list(branch.get("enum"))
            listed |= {value for value in values if isinstance(value, str)}
            names = [type(value).__name__ for value in values] or as_list(branch.get("type"))
            names = names or [kind for keyword, kind in IMPLIED.items() if keyword in branch]
            types |= {TYPES[kind] for each in names if (kind := str(each).lower().split("[")[0]) in TYPES}
            nullable |= {"null"} if branch.get("nullable") is True else set()
            types |= ANYTHING.types if not branch else set()
        return Parameter(frozenset(types | nullable), frozenset(listed)) if types else ANYTHING
