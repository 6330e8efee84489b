"""Writes Lark grammars for tool calls and for JSON, from enforceable schemas.

llguidance fixes the order of an object's properties, so a model that writes a later optional one first
could never write the earlier. Such objects get rules of our own, whose argument has a bit for each property
that is written. Everything else is left to llguidance's `%json`.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hybrid.errors import RequestError
from hybrid.request import Json, Request
from hybrid.text.meter import spend
from hybrid.text.parse import TOOL_PARSERS, hermes, qwen3_coder
from hybrid.text.parse.loose_json import quoted
from hybrid.text.schema import MEMBERS, REFERENCE, as_list, own_properties, resolve
from hybrid.text.schema.xml_tool_grammar import (
    ANY_TEXT,
    MAX_PROPERTIES,
    SOME_TEXT,
    TEXT_RULES,
    bare_text,
    options,
)
from hybrid.text.tools import Tools

# One layout: free white space lets a weak model pad for ever, and fixed punctuation can be drafted.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_EXPANDED = 4 << 20  # characters
PART_CHARACTERS = 8  # what looking at one part of a schema counts as
VALUE_END = quoted("\n</parameter>\n")
PYTHON_CONSTANTS = (("boolean", True), ("boolean", False), ("null", None))


def json_grammar(schema: Json) -> str:
    rules = Rules("constraint")
    return f"start: {rules.json(schema, schema)}\n{rules}"


def tool_grammar(request: Request, tools: Tools, tool_format: str) -> str:
    """Writes the grammar for calls that are required, replace a constrained answer, or stand in text."""
    form, rules = TOOL_PARSERS[tool_format], Rules("tools")
    several = request.parallel_tool_calls and request.tool_name is None
    opening, closing = quoted(form.OPENING), quoted(form.CLOSING)
    if tools.required or request.constraint:
        more = f" ({quoted(chr(10) + form.OPENING)} call)*" if several else ""
        start = f"start: {opening} call{more}{'' if tools.required else ' | @answer'}\n"
    else:
        start = "start: (lead call)* TEXT\n" if several else "start: lead call | TEXT\n"
        start += f"lead[lazy]: TEXT {opening}\nTEXT: /(?s:.*)/\n"
    write = json_call if form is hermes else markup_call
    calls = " | ".join(write(rules, name, tools.enforced.get(name)) for name in tools.callable)
    return f"{start}call: ({calls}) {closing}\n{rules}{TEXT_RULES}"


def json_call(rules: "Rules", name: str, schema: Json | None) -> str:
    """Writes a `hermes` call between its OPENING and CLOSING. With no schema, any arguments fit."""
    schema = schema or {"type": "object"}
    return f'{quoted(name + chr(34) + ", " + quoted("arguments") + ": ")} {rules.json(schema, schema)} "}}"'


def markup_call(rules: "Rules", name: str, schema: Json | None) -> str:
    """Writes a `qwen3_coder` call between its OPENING and CLOSING. With no schema, any arguments fit."""
    head = quoted(f"{name}>\n")
    if schema is None:
        parameter = rules.add(rf"/<parameter=[^<>\n]{{1,200}}>\n/ {ANY_TEXT}")
        return f"{head} {rules.add(parameter + '*')}"
    properties = own_properties(schema)
    # Only as one JSON object can these arguments be held to the schema.
    if (
        properties is None
        or len(properties) > MAX_PROPERTIES
        or not all(re.fullmatch(qwen3_coder.NAME[1], key) for key in properties)
    ):
        return f'{head} {rules.json(schema, schema)} "\\n"'
    members = [
        f"{quoted(f'<parameter={key}>' + chr(10))} {markup_value(rules, part, schema)}"
        for key, part in properties.items()
    ]
    if (others := schema["additionalProperties"]) is not False and not members:
        return (
            markup_call(rules, name, None) if others == {} else f'{head} {rules.json(schema, schema)} "\\n"'
        )
    required = [index for index, key in enumerate(properties) if key in schema.get("required", ())]
    return f"{head} {rules.any_order(members, required)}" if members else head


def markup_value(rules: "Rules", schema: Any, root: Json) -> str:
    if (text := bare_text(schema, root)) is not None:
        return text_value(rules, text)
    # The template writes past calls' constants as Python does.
    words = [
        quoted(str(value))
        for kind, value in PYTHON_CONSTANTS
        if any(allows(option, kind, value) for option in options(schema, root))
    ]
    return f"({' | '.join([rules.json(schema, root), *words])}) {VALUE_END}"


def allows(option: Json, kind: str, value: bool | None) -> bool:
    listed = [option["const"]] if "const" in option else option.get("enum")
    return option.get("type") == kind if listed is None else any(each is value for each in listed)


def text_value(rules: "Rules", text: str) -> str:
    """Writes the rule for bare text and its closing tag, which may also end the text's last line."""
    if text in (ANY_TEXT, SOME_TEXT):
        return text
    return rules.add(rf'({text}) {VALUE_END} | (({text}) & /((?s:.*)[^\n])?/) "</parameter>\n"', "VALUE")


class Rules:
    """Gathers a grammar's rules, giving equal ones one name."""

    def __init__(self, path: str) -> None:
        self._path, self._left = path, MAX_EXPANDED
        self._names: dict[object, str] = {}
        self._lines: list[str] = []
        self._waiting: list[tuple[str, Any, Json]] = []  # referenced schemas that have a name but no rule

    def __str__(self) -> str:
        while self._waiting:
            name, schema, root = self._waiting.pop()
            self._lines.append(f"{name}: {self.json(schema, root)}\n")
        return "".join(self._lines)

    def add(self, body: str, stem: str = "rule") -> str:
        """Returns the name of a rule with this body, in which NUL stands for that name."""
        self._use(len(body))
        if body not in self._names:
            name = self._names[body] = f"{stem}{len(self._names)}"
            parametric = body.startswith('"" %if')
            self._lines.append(
                f"{name}::_ : {body.replace(chr(0), name)}\n" if parametric else f"{name}: {body}\n"
            )
        return self._names[body]

    def any_order(self, members: Sequence[str], required: Sequence[int]) -> str:
        """Writes members that come at most once each, in any order."""
        steps = [
            f"{self.add(member)} \0::set_bit({index}) %if bit_clear({index})"
            for index, member in enumerate(members)
        ]
        return self.add("\n  | ".join([f'"" %if {all_set(required)}', *steps])) + "::0x0"

    def json(self, schema: Any, root: Json) -> str:
        """Writes the rule for a value that is held to a part of `root`."""
        if not any(map(has_free_order, self._parts(schema, root))):
            return self._leaf(schema, root)
        keys = schema.keys() - {"$defs"}
        if keys == {"$ref"}:
            if (key := (id(root), schema["$ref"])) not in self._names:
                self._names[key] = f"rule{len(self._names)}"
                self._waiting.append((self._names[key], resolve(schema["$ref"], root), root))
            return self._names[key]
        if keys - {"type"} == {"anyOf"} and schema.get("type", "object") == "object":
            branches = [self.json(branch, root) for branch in schema["anyOf"] if branch is not False]
            only_objects = all(
                option.get("type") == "object" for option in options({"anyOf": schema["anyOf"]}, root)
            )
            if "type" not in keys or only_objects:
                return self.add(" | ".join(branches))
        if isinstance(types := schema.get("type"), list):
            return self.add(" | ".join(self.json({**schema, "type": kind}, root) for kind in types))
        if types == "array" and keys <= {"type", "items", "prefixItems", "minItems", "maxItems", MEMBERS}:
            return self._array(schema, root)
        properties = own_properties({"properties": {}, **schema})
        if properties is not None and len(properties) <= MAX_PROPERTIES:
            return self._object(schema, properties, root)
        return self._leaf(schema, root)

    def _use(self, characters: int) -> None:
        """Bounds the work. A definition is written out for each value that refers to it, however many do."""
        spend()
        self._left -= characters
        if self._left < 0:
            raise RequestError(
                f"with its references written out, the schema passes the limit of {MAX_EXPANDED} characters",
                self._path,
            )

    def _parts(self, schema: Any, root: Json) -> Iterator[Json]:
        for part in parts(schema, root):
            self._use(PART_CHARACTERS)
            yield part

    def _leaf(self, schema: Any, root: Json) -> str:
        names = [part["$ref"].removeprefix(REFERENCE) for part in self._parts(schema, root) if "$ref" in part]
        whole = {**schema, "$defs": {name: root["$defs"][name] for name in names}, "x-guidance": LAYOUT}
        return self.add(f"%json {json.dumps(whole)}")

    def _array(self, schema: Json, root: Json) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if MEMBERS in schema and "prefixItems" not in schema and least <= len(schema[MEMBERS]) and most != 0:
            return self._set(schema[MEMBERS], least, min(most or MAX_PROPERTIES, len(schema[MEMBERS])))
        if (prefix := schema.get("prefixItems")) and least == most == len(prefix):
            return self.add('"[" ' + ' ", " '.join(self.json(part, root) for part in prefix) + ' "]"')
        if prefix or not isinstance(schema.get("items"), Mapping) or most in (0, 1) or (most or least) > 1000:
            return self._leaf(schema, root)
        item = self.json(schema["items"], root)
        items = f'{item} (", " {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return self.add(f'"[" ({items}){"" if least else "?"} "]"')

    def _set(self, names: Sequence[str], least: int, most: int) -> str:
        """Writes an array that holds each of these strings at most once."""
        members = [quoted(quoted(name)) for name in names]
        not_full = f"bit_count_lt(_, {most})" if most < len(names) else "true"
        more = [
            f'", " {member} \0::set_bit({index}) %if and(bit_clear({index}), {not_full})'
            for index, member in enumerate(members)
        ]
        rest = self.add("\n  | ".join([f'"" %if bit_count_ge(_, {least})', *more]))
        firsts = [f"{member} {rest}::{hex(1 << index)}" for index, member in enumerate(members)]
        return self.add(f'"[" ({" | ".join(firsts)}){"" if least else "?"} "]"')

    def _object(self, schema: Json, properties: Json, root: Json) -> str:
        """Writes an object whose required properties keep their order, with the others anywhere between."""
        required = [index for index, key in enumerate(properties) if key in schema.get("required", ())]
        after = dict(zip(required[1:], required, strict=False))
        steps = []
        for index, (key, part) in enumerate(properties.items()):
            member = self.add(f'{quoted(quoted(key))} ": " {self.json(part, root)}')
            allowed = f"bit_clear({index})"
            allowed = f"and({allowed}, bit_set({after[index]}))" if index in after else allowed
            steps.append((member, f"set_bit({index})", allowed, index not in after))
        if (others := schema.get("additionalProperties", {})) is not False:
            names = " | ".join(quoted(quoted(key)) for key in schema.get("properties", ()))
            name = self.add(r'/"([^"\\\x00-\x1f]|\\["\\nrt])*"/' + (f" & ~({names})" if names else ""), "KEY")
            steps.append(
                (self.add(f'{name} ": " {self.json(others, root)}'), "_", all_set(required), not required)
            )
        more = [f'", " {member} \0::{change} %if {allowed}' for member, change, allowed, _ in steps]
        rest = self.add("\n  | ".join([f'"" %if {all_set(required)}', *more]))
        firsts = [
            f"{member} {rest}::{hex(1 << index if index < len(properties) else 0)}"
            for index, (member, _, _, may_start) in enumerate(steps)
            if may_start
        ]
        return self.add(f'"{{" ({" | ".join(firsts)}){"" if required else "?"} "}}"')


def has_free_order(schema: Json) -> bool:
    """Returns whether an object has an optional property and another beside it, or an array is a set."""
    if MEMBERS in schema:
        return True
    properties = schema.get("properties", {})
    return len(properties) > 1 and not properties.keys() <= {*map(str, as_list(schema.get("required")))}


def parts(schema: Any, root: Json) -> Iterator[Json]:
    """Yields an enforceable schema and every schema that it holds or refers to, once each."""
    found: set[int] = set()
    waiting = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), Mapping) and id(part) not in found:
            found.add(id(part))
            yield part
            waiting.append(resolve(part.get("$ref"), root))
            for key in ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf"):
                waiting += as_list(part.get(key))
            for key in ("properties", "patternProperties"):
                waiting += part.get(key, {}).values()


def all_set(bits: Sequence[int]) -> str:
    """Writes the condition that all these bits of a rule's argument are set."""
    if len(bits) < 2:
        return f"bit_set({bits[0]})" if bits else "true"
    return f"and({all_set(bits[::2])}, {all_set(bits[1::2])})"
