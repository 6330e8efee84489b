"""The base classes and field types of the request and reply models."""

import json
from collections.abc import Callable, Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    PrivateAttr,
    RootModel,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from hybrid.errors import RequestError

T = TypeVar("T")


class Schema(BaseModel):
    """A model whose validator is built on first use, so that the server's start does not wait for it."""

    model_config = ConfigDict(defer_build=True, protected_namespaces=())


class ReplyBody(Schema):
    """A JSON object that the server writes."""

    model_config = ConfigDict(extra="forbid")


class ReplyList(RootModel[list[T]]):
    """A JSON list that the server writes."""

    model_config = ConfigDict(defer_build=True)


def omitted() -> Any:
    """Declares a reply's field that is left out, not sent as null, while it has no value."""
    return Field(default=None, exclude_if=lambda value: value is None)


def complete_schema(schema: dict[str, Any], model: type["Body"]) -> None:
    """Adds the other spellings and the unsupported fields to a request's JSON schema."""
    properties = schema["properties"]
    for field in model.model_fields.values():
        if isinstance(field.validation_alias, AliasChoices):
            first, *others = field.validation_alias.choices
            properties.update(dict.fromkeys(others, properties[first]))
            if field.is_required():  # under any of its spellings
                schema["required"].remove(first)
                schema["anyOf"] = [{"required": [key]} for key in (first, *others)]
    for key, neutral in model.UNSUPPORTED.items():
        properties[key] = {"description": f"Not supported; {remedy(neutral)}."}


class Body(Schema):
    """A JSON object that a client sends. A null counts as absent, and unknown fields are accepted."""

    model_config = ConfigDict(strict=True, json_schema_extra=complete_schema)

    # Fields that are refused unless they hold the value given here, at which they change nothing.
    UNSUPPORTED: ClassVar[dict[str, Any]] = {}
    # Whether the object is handed on as it came, so that undeclared fields have an effect too.
    HANDED_ON: ClassVar[bool] = False

    _given: dict[str, Any] = PrivateAttr()
    _path: str = PrivateAttr()
    _ignored: tuple[str, ...] = ()
    _dropped: str = ""
    _handed_on: bool = False

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        if type(data) is dict and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data

    @classmethod
    def flatten(cls, data: dict[str, Any]) -> None:
        """Rearranges a whole request in place before it is validated."""

    def bind(self, given: dict[str, Any], path: str) -> None:
        """Tells this object and those in it their JSON and their paths, and refuses unsupported fields."""
        self._given, self._path = given, path
        if self.UNSUPPORTED:
            self.refuse(**self.UNSUPPORTED)
        for field, value in self.__dict__.items():
            if type(value) is list and value and isinstance(value[0], Body | str):
                name, items = self.name(field), given[self.key(field)]
                for index, item in enumerate(value):
                    if type(item) is not str and isinstance(item, Body):
                        item.bind(items[index], f"{name}[{index}]")
            elif value is not None and isinstance(value, Body):
                value.bind(given.get(self.key(field)) or {}, self.name(field))

    @property
    def given(self) -> dict[str, Any]:
        """The object as the client sent it."""
        return self._given

    @property
    def path(self) -> str:
        return self._path

    def key(self, field: str) -> str:
        """Returns the spelling of a field that the client used."""
        info = self.__pydantic_fields__.get(field)
        alias = info.validation_alias if info else None
        if isinstance(alias, AliasChoices):
            keys = [str(choice) for choice in alias.choices]
            return next((key for key in keys if self._given.get(key) is not None), keys[0])
        return alias if isinstance(alias, str) else field

    def name(self, field: str) -> str:
        """Returns a field's whole path, as the client spelt it."""
        return f"{self._path}.{self.key(field)}" if self._path else self.key(field)

    def error(self, field: str, complaint: str) -> RequestError:
        return RequestError.at(self.name(field), complaint)

    def need(self, field: str, value: T | None) -> T:
        """Returns the value of a field that other fields have made necessary."""
        if value is None:
            raise self.error(field, "is required")
        return value

    def refuse(self, **neutral: Any) -> None:
        """Refuses each of these fields unless it is empty or holds the value given here."""
        for key, harmless in neutral.items():
            if self._given.get(key) not in (None, harmless, "", [], {}):
                raise self.error(key, f"is not supported; {remedy(harmless)}")

    def ignore(self, *fields: str) -> None:
        """Notes that declared fields have no effect in this request."""
        self._ignored += fields

    def drop(self, what: str) -> None:
        """Notes that the whole object has no effect."""
        self._dropped = what

    def hand_on(self) -> dict[str, Any]:
        """Returns the object as it came, for `hybrid.text` to read."""
        self._handed_on = True
        return self._given

    def unused(self) -> Iterator[str]:
        """Yields the path of everything in the object that had no effect."""
        if self._dropped:
            yield f"{self._path} ({self._dropped})"
        if self._dropped or self.HANDED_ON or self._handed_on:
            return
        ignored, prefix = self._ignored, f"{self._path}." if self._path else ""
        used = {field: value for field, value in self.__dict__.items() if field not in ignored}
        known = {self.key(field) for field in used} | self.UNSUPPORTED.keys()
        yield from (prefix + k for k, value in self._given.items() if k not in known and value is not None)
        for value in used.values():
            for item in value if type(value) is list else [value]:
                if not isinstance(item, Body):
                    break
                yield from item.unused()


class Empty(Body):
    """The request of a route that takes nothing."""


class Other(Body):
    """An object of any other type."""

    type: str


class OneOf:
    """Marks a union whose member is picked by the value's JSON type, and among objects by their `type`.

    A plain union tries every member and collects every error, which takes seconds on a large, wrong body.
    """

    def __init__(self, pick: Callable[[Any], int] | None = None) -> None:
        self.pick = pick  # from a value to the index of its member, where types are not enough

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = get_args(source)
        pick = self.pick or picker(members)
        choices = {f"<{index}>": handler.generate_schema(member) for index, member in enumerate(members)}
        return core_schema.tagged_union_schema(choices, lambda value: f"<{pick(value)}>")


def picker(members: tuple[Any, ...]) -> Callable[[Any], int]:
    """Returns `OneOf`'s default rule. An object of no listed type goes to the last model."""
    by_class: dict[Any, int] = {}
    by_tag: dict[str | None, int] = {}
    for index, member in enumerate(members):
        while get_origin(member) is Annotated:
            member = get_args(member)[0]
        kind = get_origin(member) or member
        if isinstance(kind, type) and issubclass(kind, Body):
            if tag := kind.model_fields.get("type"):
                by_tag |= dict.fromkeys(get_args(tag.annotation), index)
                if not tag.is_required():
                    by_tag[None] = index
            kind = dict
        by_class[str if kind is Literal else kind] = index

    def pick(value: Any) -> int:
        if type(value) is dict and isinstance(tag := value.get("type"), str | None) and tag in by_tag:
            return by_tag[tag]
        return by_class.get(type(value), 0)

    return pick


def aliased(*keys: str) -> Any:
    """Declares an optional field with several spellings, of which the first that is given counts."""
    return Field(
        default=None, validation_alias=AliasChoices(*keys), description=f"One of: {', '.join(keys)}."
    )


def whole_number(value: Any) -> Any:
    return int(value) if type(value) is float and value.is_integer() else value


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def without_nulls(value: Any) -> list[Any]:
    return [item for item in listed(value) if item is not None]


JsonObject = dict[str, Any]
Integer = Annotated[int, BeforeValidator(whole_number)]  # 3.0 is one too
Items = Annotated[list[T], Field(fail_fast=True)]
Strings = Annotated[Items[str], BeforeValidator(listed, json_schema_input_type=str | list[str])]
Stops = Annotated[Items[str], BeforeValidator(without_nulls, json_schema_input_type=str | list[str | None])]
Scalar = int | float | bool  # as a tool may give for its result
ModelName = Annotated[Any, Field(description="One of the server's models, or none for the default.")]


def remedy(neutral: Any) -> str:
    return "leave it out" + ("" if neutral is None else f" or send {shown(neutral)}")


def shown(value: Any) -> str:
    """Formats a value for an error message, however large it is."""
    if isinstance(value, list | dict) and len(value) > 1:
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value[:60] if isinstance(value, str) else value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:57] + "..."
