"""Checks a finished value against the keywords of its schema that no grammar can enforce."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from hybrid.errors import RequestError
from hybrid.request import Json

if TYPE_CHECKING:
    from jsonschema import ValidationError

MAX_SECONDS = 1.0  # of CPU time; a schema's references or patterns can make a check take for ever

Errors = Iterator["ValidationError"]


@dataclass(frozen=True)
class Check:
    schema: str  # whole, as JSON
    keywords: frozenset[str]  # the grammar has seen to the others
    what: str  # names the schema in an error
    path: str

    def __call__(self, text: str) -> None:
        """Raises RequestError if the JSON text breaks one of the keywords, or if that cannot be told."""
        try:
            errors = Validation().errors(
                json.loads(self.schema, object_hook=in_one_dialect), json.loads(text)
            )
            fault = next((each for error in errors for each in causes(error) if self._blames(each)), None)
        except MemoryError:
            raise
        except Exception as error:  # a broken keyword raises any kind
            message = f"the model's reply could not be checked against {self.what}: {error!s:.200}"
            raise RequestError(message, self.path) from None
        if fault:
            keyword = next(key for key in fault.absolute_schema_path if key in self.keywords)
            raise RequestError(
                f"the model's reply breaks `{keyword}` in {self.what}, at {fault.json_path:.200}: "
                f"{fault.message:.200}. That can only be checked afterwards, so state the rule in the prompt "
                "and ask again, or leave it out of the schema",
                self.path,
            )

    def _blames(self, error: "ValidationError") -> bool:
        return not self.keywords.isdisjoint(error.absolute_schema_path)


def causes(error: "ValidationError") -> Errors:
    """Yields an error, and those of the alternatives that were tried."""
    yield error
    for inner in error.context:
        yield from causes(inner)


def in_one_dialect(part: dict[str, Any]) -> Json:
    """Respells a part of a schema in JSON Schema 2020-12, from older drafts and OpenAPI's."""
    if isinstance(part.get("$schema"), str):
        del part["$schema"]
    if isinstance(part.get("items"), list) and ("type" in part or "additionalItems" in part):
        part["prefixItems"], part["items"] = part["items"], part.pop("additionalItems", True)
    if part.get("nullable") is True and isinstance(part.get("type"), str):
        part["type"] = [part["type"], "null"]
    return part


class Validation:
    """Runs jsonschema within a time limit. Its own `re` has none, so the patterns go to `regex`."""

    def __init__(self) -> None:
        self._deadline = 0.0

    def errors(self, schema: Json, value: Any) -> Errors:
        from jsonschema import Draft7Validator, Draft202012Validator, validators
        from referencing import Registry

        rules: dict[str, Any] = {
            **Draft202012Validator.VALIDATORS,
            "dependencies": Draft7Validator.VALIDATORS["dependencies"],
            "pattern": self._pattern,
            "patternProperties": self._pattern_properties,
            "additionalProperties": self._other_properties,
        }
        timed = {keyword: partial(self._timed, rule) for keyword, rule in rules.items()}
        self._deadline = time.thread_time() + MAX_SECONDS
        # With a registry of its own, it fetches no reference.
        validator = validators.extend(Draft202012Validator, timed)(schema, registry=Registry())  # type: ignore[no-untyped-call]
        yield from validator.iter_errors(value)

    def _time_left(self) -> float:
        if (left := self._deadline - time.thread_time()) <= 0:
            raise TimeoutError(f"it passes the limit of {MAX_SECONDS:g} s")
        return left

    def _timed(self, rule: Callable[..., Any], *arguments: Any) -> Any:
        self._time_left()
        return rule(*arguments)

    def _matches(self, pattern: str, text: str) -> bool:
        import regex

        return bool(regex.search(pattern, text, timeout=self._time_left()))

    def _pattern(self, validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
        from jsonschema import ValidationError

        if isinstance(value, str) and not self._matches(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def _pattern_properties(self, validator: Any, patterns: Json, value: Any, schema: Json) -> Errors:
        for key in value if isinstance(value, dict) else ():
            for pattern in (each for each in patterns if self._matches(each, key)):
                yield from validator.descend(value[key], patterns[pattern], key, pattern)

    def _other_properties(self, validator: Any, others: Any, value: Any, schema: Json) -> Errors:
        named, patterns = schema.get("properties", ()), schema.get("patternProperties", ())
        for key in value if isinstance(value, dict) else ():
            if key not in named and not any(self._matches(each, key) for each in patterns):
                yield from validator.descend(value[key], others, key)
