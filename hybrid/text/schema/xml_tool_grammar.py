"""Decides which arguments a grammar lets `qwen3_coder` write as bare text, as its template does."""

import json
import re
from collections.abc import Mapping
from typing import Any

from hybrid.request import Json
from hybrid.text.schema import as_list, own_properties, resolve
from hybrid.text.schema.patterns import STRING_FORMATS, whole_match

SCALARS = {
    "null": '"null" | "None"',
    "boolean": '"true" | "false" | "True" | "False"',
    "integer": "/-?(0|[1-9][0-9]{0,99})/",
    "number": r"/-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?/",
}
MAX_PROPERTIES = 64  # bits in a rule's argument; a call with more parameters is written as one JSON object
ANY_TEXT, SOME_TEXT = "text", "some_text"

# Free text ends at the first </parameter> that ends a line, outside any call that it quotes. Once it has
# shown a tag of its own, the closing tag must start a line too. A slip that could never end is blocked.
# These are lazy lexemes because one regular expression for it all exhausts llguidance's lexer.
TEXT_RULES = r"""
text: untagged_end | first_tag tagged
some_text: filled_end | first_tag tagged
first_tag: first_call quoted | first_empty_call | first_opener
tagged: (quoted_call quoted | quoted_empty_call)* tagged_end
untagged_end[lazy]: UNTAGGED "</parameter>\n"
filled_end[lazy]: (UNTAGGED & ~/\n?/) "</parameter>\n"
first_call[lazy]: UNTAGGED HEAD "<parameter="
first_empty_call[lazy]: UNTAGGED HEAD "</function>"
first_opener[lazy]: UNTAGGED /<parameter[ >]/
quoted_call[lazy]: TAGGED HEAD "<parameter="
quoted_empty_call[lazy]: TAGGED HEAD "</function>"
tagged_end[lazy]: TAGGED "\n</parameter>\n"
quoted[lazy]: /(?s:.*)/ "</function>"
HEAD: /<function=[^<>\n]+>[ \t\r\n>#]{0,32}/
TAGGED: /(?s:.*)/ & ~/(?s:.*)(\n<\/parameter[>\/0-9]|<\/function>\n<\/tool_call>)(?s:.*)/
UNTAGGED: TAGGED & ~/(?s:.*)<\/parameter>([\n<](?s:.*))?/
"""


def without(tag: str) -> str:
    """Writes a pattern for text that lacks a tag. A complement would be too costly beside a length limit."""
    name = tag.removeprefix("<")
    begun = "|".join(name[:size] for size in range(1, len(name)))
    differs = "|".join(f"{name[:size]}[^<{name[size]}]" for size in range(len(name)))
    return f"([^<]|(<({begun})?)*<({differs}))*(<({begun})?)*"


def notations(schema: Json | None) -> dict[str, str]:
    """Says which parameters of an enforced schema are "json", and which "plain" text with no markup."""
    properties = (own_properties(schema) if schema else None) or {}
    if len(properties) > MAX_PROPERTIES:
        return {}
    texts = {name: bare_text(part, schema or {}) for name, part in properties.items()}
    return {
        name: "plain" if text else "json" for name, text in texts.items() if text not in (ANY_TEXT, SOME_TEXT)
    }


def bare_text(schema: Any, root: Json) -> str | None:
    """Names the rule for free text, or writes a terminal. None if the value has to be written as JSON."""
    if schema == {}:
        return ANY_TEXT
    found = options(schema, root)
    texts = [SCALARS[option["type"]] if is_scalar(option) else string_terminal(option) for option in found]
    if all(map(is_scalar, found)) or None in texts:
        return None
    free = [text for text in (ANY_TEXT, SOME_TEXT) if text in texts]
    return free[0] if free else " | ".join(f"({text})" for text in texts)


def is_scalar(option: Json) -> bool:
    return option.keys() == {"type"} and option["type"] in SCALARS


def options(schema: Any, root: Json) -> list[Json]:
    """Lists a schema's alternatives, once each, through references, `anyOf` and lists of types."""
    found: list[Json] = []
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(part := waiting.pop(), Mapping) or id(part) in seen:
            continue
        seen.add(id(part))
        if part.keys() == {"$ref"}:
            waiting.append(resolve(part["$ref"], root))
        elif part.keys() == {"anyOf"}:
            waiting += reversed(part["anyOf"])
        elif isinstance(part.get("type"), list) and not part.keys() & {"enum", "const"}:
            kinds = dict.fromkeys(part["type"])
            found += [{"type": kind} if kind == "null" else {**part, "type": kind} for kind in kinds]
        else:
            found.append(part)
    return found


def string_terminal(schema: Json) -> str | None:
    from llguidance import regex_to_lark

    keys, types = schema.keys() - {"type"}, as_list(schema.get("type"))
    if keys in ({"enum"}, {"const"}):
        values = schema["enum"] if "enum" in keys else [schema["const"]]
        texts = [v for v in values if isinstance(v, str) and not re.search("</?(parameter|function)", v)]
        nulls = [SCALARS["null"] for value in values if value is None and (not types or "null" in types)]
        plain = texts and len(texts) + len(nulls) == len(values) and (not types or "string" in types)
        return (
            " | ".join([*(json.dumps(text, ensure_ascii=False) for text in texts), *nulls]) if plain else None
        )
    if types != ["string"] or not keys <= {"minLength", "maxLength", "pattern", "format", "allOf"}:
        return None
    if keys <= {"minLength"} and schema.get("minLength", 0) <= 1:
        return SOME_TEXT if schema.get("minLength") else ANY_TEXT
    patterns = [whole_match(schema["pattern"])] if "pattern" in keys else []
    for part in schema.get("allOf", ()):  # as zod writes several patterns
        only_pattern = part and part.keys() - {"type"} == {"pattern"}
        patterns.append(whole_match(part["pattern"]) if only_pattern else None)
    if "format" in keys and not (patterns and schema["format"] not in STRING_FORMATS):
        patterns.append(STRING_FORMATS.get(schema["format"]))
    if keys & {"minLength", "maxLength"}:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    if None in patterns:
        return None
    patterns.append(without("</parameter>"))
    return " & ".join(f"/{regex_to_lark(str(each), use_ascii='dw')}/" for each in patterns)
