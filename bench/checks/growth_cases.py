"""Makes the requests of `bench.checks.growth`, each at any multiple of its usual size."""

import base64
import copy
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

from PIL import Image

from hybrid.serve.page import markup_route
from hybrid.serve.protocols import all_routes
from hybrid.serve.protocols.responses import STORE

CHARACTERS, ITEMS = 10_000, 200  # the usual size of a string, and of a list or an object
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
WORDS = ("river", "café", "🦙", "7", "the", "\n", "<|im_end|>", "<think>", "</tool_call>", "{", '"', "*")
DISTINCT = ("name", "id", "call_id", "tool_call_id", "tool_use_id", "const")  # in the copies of an object

SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "enum": ["x"]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
TEXT, HELLO = {"type": "text", "text": "Hi"}, [{"role": "user", "content": "Hello"}]
CALL = {"id": "c", "function": {"name": "f", "arguments": {"a": ["b"]}}}
HISTORY = {
    "messages": [
        {"role": "system", "content": "s"},
        {"role": "user", "content": [TEXT]},
        {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "r"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
}
# What is added to a route's example, so that its nested fields are there to be grown.
NESTED: dict[str, dict[str, Any]] = {
    CHAT: HISTORY | {"chat_template_kwargs": {"a": "b"}, "tool_choice": "required"},
    "/api/chat": HISTORY,
    "/v1/completions": {"prompt": ["a"], "response_format": {"type": "json_schema", "schema": SCHEMA}},
    "/infill": {"input_extra": [{"filename": "a", "text": "b"}]},
    "/api/generate": {"context": [40]},
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "t"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "r"},
            {"type": "additional_tools", "tools": [{"type": "custom", "name": "g"}]},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
    },
    MESSAGES: {
        "system": [TEXT],
        "messages": [
            {"role": "user", "content": [{"type": "document", "title": "t", "source": {"content": [TEXT]}}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": "b"}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [TEXT]}]},
        ],
        "tools": [{"name": "f", "description": "d", "input_schema": SCHEMA}],
    },
}


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    body: Callable[[int, Random], Any]  # from the multiple of the usual size


def cases() -> Iterator[Case]:
    """Yields a case for each field of each route, and then the shapes that one field's growth misses."""
    routes = {route.handler: route for route in reversed([*all_routes(), *markup_route.PROTOCOL.routes])}
    declared: set[tuple[str, str]] = set()
    for route in reversed(routes.values()):
        if route.example is None:
            continue
        body = {**route.example, **NESTED.get(route.path, {})}
        for steps in paths(body):
            yield Case(f"{route.path} {'.'.join(map(str, steps))}", route.path, partial(grown, body, steps))
        for name, field in route.request.model_fields.items():
            key, kind = (name, repr(field.annotation)), repr(field.annotation)
            samples = {"str": "a", "list": ["a"], "dict": {"a": "b"}}
            for word, sample in samples.items() if name not in body and key not in declared else ():
                if word in kind or "Any" in kind:
                    larger = partial(grown, {**route.example, name: sample}, (name,))
                    yield Case(f"{route.path} {name} ({word})", route.path, larger)
            declared.add(key)
    for name, make in SCHEMAS.items():
        yield Case(f"schema: {name}", CHAT, partial(with_schema, make, False))
        yield Case(f"tool's schema: {name}", CHAT, partial(with_schema, make, True))
    for name, (path, make) in SHAPES.items():
        yield Case(name, path, make)


def paths(value: Any) -> Iterator[tuple[str | int, ...]]:
    """Yields the steps to each string, list and object inside a value."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str | list | dict) and key not in ("type", "role"):
            yield (key,)
        if isinstance(item, list | dict):
            yield from ((key, *steps) for steps in paths(item))


def grown(body: Any, steps: tuple[str | int, ...], scale: int, rng: Random) -> Any:
    holder = body = copy.deepcopy(body)
    for step in steps[:-1]:
        holder = holder[step]
    match holder[steps[-1]]:
        case str():
            holder[steps[-1]] = prose(CHARACTERS * scale, rng)
        case list(items):
            marks = names(ITEMS * scale // len(items), rng)
            items += [distinct(item, mark) for mark in marks for item in items]
        case dict(fields):
            fields |= dict.fromkeys(names(ITEMS * scale, rng), next(iter(fields.values())))
    return body


def distinct(value: Any, mark: str) -> Any:
    if isinstance(value, dict):
        return {
            key: distinct(item, mark) if key in DISTINCT or not isinstance(item, str) else item
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [distinct(item, mark) for item in value]
    return value + mark if isinstance(value, str) else value


def prose(characters: int, rng: Random) -> str:
    return " ".join(rng.choices(WORDS, k=characters // 4))[:characters]


def names(count: int, rng: Random) -> list[str]:
    return [f"k{number}" for number in rng.sample(range(10**6), count)]


def with_schema(make: Callable[[list[str]], Any], as_tool: bool, scale: int, rng: Random) -> Any:
    schema = make(names(2 * ITEMS * scale, rng))
    if not as_tool:
        return {"messages": HELLO, "guided_json": schema}
    parameters = {"type": "object", "properties": {"a": schema}, "$defs": schema.pop("$defs", {})}
    return {"messages": HELLO, "tools": [{"function": FUNCTION | {"parameters": parameters}}]}


def attached(*parts: Any) -> Any:
    return {"messages": [{"role": "user", "content": list(parts)}]}


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image(pixels: int, rng: Random, noisy: bool = False) -> Any:
    size, file = (int(pixels**0.5),) * 2, io.BytesIO()
    plain = Image.new("L", size, rng.randrange(256))
    (Image.frombytes("L", size, rng.randbytes(size[0] ** 2)) if noisy else plain).save(file, "PNG")
    return {"type": "image_url", "image_url": data_url("image/png", file.getvalue())}


def pdf(pages: int, rng: Random) -> Any:
    """Makes a PDF whose pages all show one stream, so that it holds far more text than bytes."""
    from pypdf import PdfWriter
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    writer, stream, file = PdfWriter(), DecodedStreamObject(), io.BytesIO()
    stream.set_data(f"BT /F1 9 Tf ({' '.join(names(40, rng))}) Tj ET".encode())
    for _ in range(pages):
        page = writer.add_blank_page(600, 800)
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): DictionaryObject()})
        page.replace_contents(stream)
    writer.write(file)
    return {
        "type": "file",
        "file": {"filename": "a.pdf", "file_data": data_url("application/pdf", file.getvalue())},
    }


def follow_up(scale: int, rng: Random) -> Any:
    photos = [image(10**6, rng, noisy=True) | {"type": "input_image"} for _ in range(scale)]
    STORE.put(key := f"resp_{rng.random()}", [{"role": "user", "content": photos}])
    return {"previous_response_id": key, "input": "And?"}


def allowed_namespaces(scale: int, rng: Random) -> Any:
    tools = [{"type": "function", "name": name} for name in names(ITEMS * scale, rng)]
    choice = {"type": "allowed_tools", "tools": tools + [{"type": "namespace", "name": "n"}] * len(tools)}
    return {
        "input": "Hi",
        "tools": [{"type": "namespace", "name": "n", "tools": tools}],
        "tool_choice": choice,
    }


def added_tools(scale: int, rng: Random) -> Any:
    tools = ({"type": "tool_definition", "definition": {"name": name}} for name in names(ITEMS * scale, rng))
    return attached(*({"type": "tool_addition", "tool": tool} for tool in tools))


def table(scale: int, rng: Random) -> Any:
    return {"text": ("|a" * 120 + "\n" + "|-" * 120 + "\n" + f"{rng.choice('xyz')}\n" * 500 + "\n") * scale}


SCHEMAS: dict[str, Callable[[list[str]], Any]] = {
    "enum": lambda keys: {"enum": keys},
    "anyOf": lambda keys: {"anyOf": [{"const": key} for key in keys]},
    "oneOf": lambda keys: {"oneOf": [{"const": key} for key in keys]},
    "oneOf of objects": lambda keys: {
        "oneOf": [{"properties": {"k": {"const": key}}, "required": ["k"]} for key in keys[::2]]
    },
    "allOf": lambda keys: {"allOf": [{"properties": {key: {"type": "string"}}} for key in keys]},
    "optional properties": lambda keys: {"properties": {key: {"type": "integer"} for key in keys}},
    "required properties": lambda keys: {"properties": dict.fromkeys(keys, True), "required": keys},
    "prefixItems": lambda keys: {"prefixItems": [{"const": key} for key in keys]},
    "pattern": lambda keys: {"type": "string", "pattern": "|".join(keys)},
    "references": lambda keys: {
        "anyOf": [{"$ref": f"#/$defs/{key}"} for key in keys],
        "$defs": {key: {"const": key} for key in keys},
    },
    "one reference, often": lambda keys: {
        "properties": {key: {"$ref": "#/$defs/a"} for key in keys},
        "$defs": {"a": {"enum": keys}},
    },
}
SHAPES: dict[str, tuple[str, Callable[[int, Random], Any]]] = {
    "an image's pixels": (CHAT, lambda scale, rng: attached(image(12_000_000 * scale, rng))),
    "images": (CHAT, lambda scale, rng: attached(*(image(4096, rng, True) for _ in range(25 * scale)))),
    "a PDF's pages": (CHAT, lambda scale, rng: attached(pdf(30 * scale, rng))),
    "a follow-up to stored photos": (RESPONSES, follow_up),
    "allowed namespaces": (RESPONSES, allowed_namespaces),
    "added tools": (MESSAGES, added_tools),
    "sparse tables": ("/markdown", table),
    "tokens with pieces": (
        "/tokenize",
        lambda scale, rng: {"text": prose(CHARACTERS * scale, rng), "with_pieces": True},
    ),
    "a batch under one constraint": (
        "/v1/completions",
        lambda scale, rng: {"prompt": names(25 * scale, rng), "guided_choice": names(ITEMS * scale, rng)},
    ),
    "a batch under one logit_bias": (
        "/v1/completions",
        lambda scale, rng: {
            "prompt": names(25 * scale, rng),
            "logit_bias": dict.fromkeys(range(50 * scale), 1),
        },
    ),
}
