"""Reduces a JSON schema to what llguidance can enforce, and says what had to be left out."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from hybrid.errors import RequestError
from hybrid.request import Json
from hybrid.text.meter import spend
from hybrid.text.schema import MEMBERS, REFERENCE, Document, as_list, resolve
from hybrid.text.schema.check import Check
from hybrid.text.schema.patterns import without_assertions
from hybrid.text.schema.stack import with_stack_for
from hybrid.warn import WarnOnce

log = logging.getLogger("hybrid")
unenforced = WarnOnce()

MAX_SCHEMA_CHARACTERS = 262_144  # of a constraint, or of all constrained tools less their annotations
MAX_REPEATS = 4096
MAX_OPTIONAL = 500  # properties in a row; llguidance's parser gives up on more, once an answer gets there
MAX_MEMBERS = 64  # of a set; the bits in a rule's argument
PAIR_CHARACTERS = 16  # what comparing two patterns counts as
KEPT = ("type", "enum", "const", "required", "minLength", "maxLength", "minItems", "maxItems")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", type(None): "null"}
JSON_TYPES |= {list: "array", dict: "object"}
UNSUPPORTED = (
    *("uniqueItems", "contains", "unevaluatedItems", "unevaluatedProperties", "if", "contentSchema"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)
COMPANIONS = {  # keywords that are left out with another
    "if": ("then", "else"),
    "contains": ("minContains", "maxContains"),
    "patternProperties": ("additionalProperties",),
}


class Budget:
    """Counts the characters of one request's schemas as they are reduced, to refuse too many early."""

    def __init__(self) -> None:
        self._left = MAX_SCHEMA_CHARACTERS

    def use(self, characters: int, path: str) -> None:
        spend()
        self._left -= characters
        if self._left < 0:
            raise RequestError(
                f"the schemas to enforce pass the schema size limit of {MAX_SCHEMA_CHARACTERS} characters",
                path,
            )


def enforceable(schema: Json, what: str, path: str, budget: Budget) -> tuple[Json, Check | None]:
    """Returns the schema without annotations or keywords that cannot be enforced, and a check for the latter.

    Every reference in the result is to its own `$defs`. Raises RequestError, naming `what`, if it is broken.
    """
    try:
        text = json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{what} is not plain JSON: {error}", path) from None
    try:
        reducer = Reducer(Document(json.loads(text)), budget, path)
        result = reducer.reduce_root()
    except LookupError as error:
        raise RequestError(
            f"{what} refers to {error.args[0]!a:.80}, which it does not define", path
        ) from None
    except TypeError as error:
        raise RequestError(f"{what} is not valid: {error}", path) from None
    except RecursionError:
        raise RequestError(f"{what} is nested too deeply: it passes the recursion limit", path) from None
    check_finite(result, what, path)
    if fault := refusal(result):
        raise RequestError(f"{what} is not valid: {' '.join(fault.split())[:300]}", path)
    for keyword in sorted(reducer.skipped):
        if unenforced.due((what, keyword)):
            log.warning("%s has the keyword %s, which cannot be enforced as the model writes", what, keyword)
    keywords = {each for each in reducer.skipped if not each.startswith("format")}  # which only annotates
    keywords |= {other for each in keywords for other in COMPANIONS.get(each, ())}
    # jsonschema would match these patterns itself, with no time limit.
    if "unevaluatedProperties" in keywords and '"patternProperties":' in text:
        raise RequestError(f"{what} cannot have both unevaluatedProperties and patternProperties", path)
    return result, Check(text, frozenset(keywords), what, path) if keywords else None


def refusal(schema: Json) -> str:
    """Returns llguidance's reason for refusing a schema; empty if it takes it."""
    from llguidance import LLMatcher

    source = json.dumps({"grammars": [{"json_schema": schema}]})
    try:
        failed, messages = with_stack_for(source, partial(LLMatcher.validate_grammar_with_warnings, source))
    except ValueError as error:
        return str(error)
    return messages[0] if failed else ""


@lru_cache
def is_known_format(name: str) -> bool:
    return not refusal({"type": "string", "format": name})


def check_repeats(pattern: str, path: str) -> None:
    """Refuses a pattern with very many optional parts, for which llguidance takes quadratic time."""
    operators = re.sub(r"(?s)\\.|\(\?", "", pattern)  # without escapes, and the marks of groups
    if sum(map(operators.count, ("?", "*", "{0"))) > MAX_REPEATS:
        raise RequestError(f"a pattern or grammar passes the limit of {MAX_REPEATS} optional parts", path)


class Reducer:
    """Rewrites one schema. `skipped` gathers the keywords that the result does not fully enforce.

    A keyword with a value of the wrong kind is passed on, for llguidance to refuse.
    """

    def __init__(self, root: Json, budget: Budget, path: str) -> None:
        self.skipped: set[str] = set()
        self._root, self._budget, self._path = root, budget, path
        self._targets: list[Any] = []
        self._comparable = MAX_SCHEMA_CHARACTERS  # options and constants that `_exclusive` may still look at
        self._numbers: dict[int, int] = {}

    def reduce_root(self) -> Json:
        result = self.reduce(self._root)
        result = dict(result) if isinstance(result, Mapping) else {"enum": []}
        # The list grows as it is walked.
        definitions = {str(number): self.reduce(target) for number, target in enumerate(self._targets)}
        return result | {"$defs": definitions} if definitions else result

    def reduce(self, schema: Any) -> Any:
        if not isinstance(schema, Mapping):
            return {} if schema is True else schema
        if schema.get("not") in ({}, True):  # zod's `never`
            return False
        self.skipped |= {key for key in (*UNSUPPORTED, "not") if schema.get(key)}
        self.skipped |= {
            key for key in ("unevaluatedItems", "unevaluatedProperties") if schema.get(key) is False
        }
        result = {key: schema[key] for key in KEPT if key in schema}
        names = [*properties] if isinstance(properties := schema.get("properties"), Mapping) else None
        rules = {key: schema[key] for key in (*BOUNDS, "pattern", "format") if key in schema}
        self._budget.use(len(json.dumps(names or result | rules, ensure_ascii=False)), self._path)
        for key in ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf"):
            if key in schema:
                part = schema[key]
                result[key] = [*map(self.reduce, part)] if isinstance(part, list) else self.reduce(part)
        for key in ("properties", "patternProperties"):
            if isinstance(parts := schema.get(key), Mapping):
                result[key] = {name: self.reduce(part) for name, part in parts.items()}
            elif parts is not None:
                raise TypeError(f"{key} must be an object")
        self._check_optional(names or [], {*map(str, as_list(schema.get("required")))})
        if "$ref" in schema:
            result["$ref"] = self._reference(schema["$ref"])
        if "oneOf" in schema:
            options = as_list(schema["oneOf"])
            if not self._exclusive(options):
                self.skipped.add("oneOf")
            result["allOf"] = [*as_list(result.get("allOf")), {"anyOf": [*map(self.reduce, options)]}]
        if schema.get("uniqueItems") is True:
            self._add_set(schema, result)
        self._add_limits(schema, result)
        self._add_text_rules(schema, result)
        self._add_key_rules(schema, result)
        if len(parts := as_list(result.get("allOf"))) == 1 and isinstance(parts[0], Mapping):
            rest = {key: value for key, value in result.items() if key != "allOf"}
            result = {**rest, **parts[0]} if rest.keys() <= {"type"} - parts[0].keys() else result
        return {"anyOf": [result, {"type": "null"}]} if schema.get("nullable") is True else result

    def _exclusive(self, options: list[Any], nested: bool = False) -> bool:
        """Returns whether no value fits two of the schemas, by their types, constants or a discriminator."""
        by_type = defaultdict[str, list[Json]](list)
        targets = [
            resolve(each.get("$ref"), self._root) or each if isinstance(each, Mapping) else {}
            for each in options
        ]
        if len({id(each) for each in targets}) < len(targets) or not all(
            isinstance(each, Mapping) for each in targets
        ):
            return False
        for option in targets:
            self._comparable -= 1 + len(constants(option))
            if self._comparable < 0:
                return False
            implied = ["object"] if "properties" in option else []
            kinds = (
                [JSON_TYPES[type(value)] for value in constants(option)]
                or as_list(option.get("type"))
                or implied
            )
            if not kinds:
                return len(targets) == 1
            for kind in {str(kind).replace("integer", "number") for kind in kinds}:
                by_type[kind].append(option)

        def told_apart(group: list[Json]) -> bool:
            values = [json.dumps(value) for option in group for value in constants(option)]
            if len(group) == 1 or (all(map(constants, group)) and len(set(values)) == len(values)):
                return True
            members: list[Any] = [option.get("properties") for option in group]
            if nested or not all(isinstance(each, Mapping) for each in members):
                return False
            self._comparable -= sum(map(len, members))
            shared = set.intersection(*map(set, members))
            return any(self._exclusive([each[key] for each in members], True) for key in shared)

        return all(map(told_apart, by_type.values()))

    def _check_optional(self, names: list[str], required: set[str]) -> None:
        runs = (len([*run]) for is_required, run in groupby(names, required.__contains__) if not is_required)
        if (longest := max(runs, default=0)) > MAX_OPTIONAL:
            raise RequestError(
                f"{longest} optional properties in a row cannot be enforced; the limit is {MAX_OPTIONAL}",
                self._path,
            )

    def _reference(self, reference: Any) -> str:
        if (target := resolve(reference, self._root)) is None:
            raise LookupError(reference)
        if id(target) not in self._numbers:
            self._numbers[id(target)] = len(self._targets)
            self._targets.append(target)
        return f"{REFERENCE}{self._numbers[id(target)]}"

    def _add_set(self, schema: Json, result: dict[str, Any]) -> None:
        """Lists a small set's members for `lark.Rules`, under a key that llguidance ignores."""
        items = schema.get("items")
        items = resolve(items.get("$ref"), self._root) or items if isinstance(items, Mapping) else None
        names = items.get("enum") if isinstance(items, Mapping) else None
        if isinstance(items, Mapping) and isinstance(names, list) and 0 < len(names) <= MAX_MEMBERS:
            plain = items.keys() <= {"type", "enum", "title", "description"}
            if plain and items.get("type", "string") == "string" and all(type(each) is str for each in names):
                self._budget.use(len(json.dumps(names)), self._path)
                result[MEMBERS] = [*dict.fromkeys(names)]

    def _add_limits(self, schema: Json, result: dict[str, Any]) -> None:
        for key in (key for key in BOUNDS if key in schema):
            value = schema[key]
            too_fine = type(value) in (int, float) and refusal({"type": "number", key: value})
            if too_fine or (type(value) in (int, float) and abs(value) >= 1e18):
                self.skipped.add(key)
            else:
                result[key] = value

    def _add_text_rules(self, schema: Json, result: dict[str, Any]) -> None:
        if "string" not in as_list(schema.get("type", "string")):
            return
        if isinstance(name := schema.get("format"), str):
            known = re.sub(r"^uuid\d$", "uuid", name)
            if is_known_format(known[:40]):
                result["format"] = known
            # zod spells its own formats out as patterns.
            if result.get("format") != name and not schema.keys() & {"pattern", "allOf"}:
                self.skipped.add(f"format ({name!a:.40})")
        if (pattern := schema.get("pattern")) is None:
            return
        check_repeats(str(pattern), self._path)
        if not isinstance(pattern, str) or not refusal({"type": "string", "pattern": pattern}):
            result["pattern"] = pattern
            return
        self.skipped.add("pattern")
        weaker = without_assertions(pattern)
        fault = refusal({"type": "string", "pattern": weaker})
        if not fault or re.search("(unclosed|unopened) group", fault):  # broken in every dialect
            result["pattern"] = weaker

    def _add_key_rules(self, schema: Json, result: dict[str, Any]) -> None:
        names = self.reduce(schema.get("propertyNames", True))
        if isinstance(names, Mapping) and names.keys() == {"$ref"}:
            names = self.reduce(resolve(schema["propertyNames"].get("$ref"), self._root) or names)
        if names not in ({}, {"type": "string"}):
            keys = set(names) - {"type"} if isinstance(names, Mapping) else set()
            values = result.get("additionalProperties", {})
            if result.keys() & {"properties", "patternProperties"} or keys not in ({"enum"}, {"pattern"}):
                self.skipped.add("propertyNames")
            elif "enum" in keys:
                self._budget.use(len(as_list(names["enum"])) * len(json.dumps(values)), self._path)
                result["properties"] = {str(name): values for name in as_list(names["enum"])}
                result["additionalProperties"] = False
            else:
                result["patternProperties"] = {str(names["pattern"]): values}
                result["additionalProperties"] = False
        patterns = result.get("patternProperties")
        if isinstance(patterns, Mapping):  # llguidance compares each pair, and each with every named property
            self._budget.use(
                PAIR_CHARACTERS * len(patterns) * (len(patterns) + len(result.get("properties", ()))),
                self._path,
            )
        if isinstance(patterns, Mapping) and refusal({"patternProperties": dict.fromkeys(patterns, True)}):
            self.skipped.add("patternProperties")
            del result["patternProperties"]
            result.pop("additionalProperties", None)
        for key in (key for key in ("minProperties", "maxProperties") if key in schema):
            outline = {"type": "object", key: schema[key], "required": as_list(result.get("required"))}
            if isinstance(result.get("properties"), Mapping):
                outline["properties"] = dict.fromkeys(result["properties"], True)
            if "only supported" in refusal(outline):
                self.skipped.add(key)
            else:
                result[key] = schema[key]


def constants(schema: Json) -> list[Any]:
    return [schema["const"]] if "const" in schema else as_list(schema.get("enum"))


def check_finite(root: Json, what: str, path: str) -> None:
    """Refuses a schema whose every value must contain itself, which llguidance would follow for ever."""
    finite: set[int] = set()

    def ends(schema: Any, tried: set[int]) -> bool:
        if not isinstance(schema, Mapping) or id(schema) in finite:
            return True
        if id(schema) in tried:
            return False
        tried.add(id(schema))
        inside = {"object": [], "array": [schema.get("items")] if schema.get("minItems") else []}
        if isinstance(properties := schema.get("properties"), Mapping):
            inside["object"] = [properties.get(str(key)) for key in as_list(schema.get("required"))]
        choices = [  # of each choice, one way must end in all its parts
            [[resolve(schema.get("$ref"), root), *as_list(schema.get("allOf"))]],
            [inside.get(str(kind), []) for kind in as_list(schema.get("type"))],
            *([[part] for part in as_list(schema.get(key))] for key in ("anyOf", "oneOf")),
        ]
        if all(any(all(ends(part, tried) for part in way) for way in ways) for ways in choices if ways):
            finite.add(id(schema))
        return id(schema) in finite

    try:
        known = -1
        while known < (known := len(finite)):  # what failed inside a cycle may succeed with what was learnt
            spend()
            if ends(root, set()):
                return
    except RecursionError:
        raise RequestError(f"the references in {what} are nested too deeply", path) from None
    raise RequestError(f"no value fits {what}: through $ref, it requires itself without end", path)
