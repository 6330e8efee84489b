"""Reads a request's JSON within stated limits, so that no body can stall the server or crash a handler."""

import asyncio
import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from starlette.requests import Request

from hybrid.errors import RequestError
from hybrid.serve.api_error import ApiError
from hybrid.validate import MAX_NESTING

MAX_VALUES = 1_000_000
# Strings, objects and lists cost far more to check than token ids do.
MAX_STRINGS = 200_000
MAX_CONTAINERS = 50_000
MAX_DIGITS = 40
BLOCK = 128 << 10  # bytes that one call works on, while it holds the GIL
PAIR_BYTES = 12  # of an escaped surrogate pair
DISCARD_SECONDS = 0.5

LONE_SURROGATE = re.compile(
    rb"\\u(?i:d(?:[89ab][0-9a-f]{2}(?!\\ud[c-f])|[c-f](?<!\\ud[89ab]..\\ud.)[0-9a-f]{2}))"
)
BRACKETS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as int8: one level in, one level out
NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


async def read_body(request: Request, limit: int, charge: Callable[[int], None]) -> bytearray:
    """Reads a body of at most `limit` bytes. `charge` is told of each chunk, and may refuse it."""
    if (encoding := request.headers.get("content-encoding", "identity")).lower() != "identity":
        message = f"Content-Encoding {encoding!r} is not supported; send the body uncompressed"
        raise ApiError(415, "unsupported_encoding", message)
    body, chunks = bytearray(), request.stream()
    too_large = f"the body is over the limit of {limit} bytes (--max-body)"
    try:
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(413, "request_too_large", too_large)
        async for chunk in chunks:
            if len(body) + len(chunk) > limit:
                raise ApiError(413, "request_too_large", too_large)
            charge(len(chunk))
            body += chunk
    except ApiError:
        started, body = bool(body), bytearray()
        if started or "expect" not in request.headers:
            # A client that is cut off while it is still sending never reads the refusal.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(DISCARD_SECONDS):
                    async for _ in chunks:
                        pass
        raise
    return body


def parse_json(body: bytes | bytearray) -> Any:
    """Parses a body. Every string in the result is valid Unicode, and every number fits a float."""
    plain, body = b"".join(plain_blocks(body)), bytearray(body)
    check_shape(plain)
    for start in range(0, len(plain), BLOCK):
        # A client that cut text inside an emoji sends that half with every turn.
        for lone in LONE_SURROGATE.finditer(plain, start, start + BLOCK + PAIR_BYTES):
            if lone.start() < start + BLOCK:
                body[lone.start() : lone.end()] = rb"\ufffd"
    try:
        # The hooks run Python code, so other threads get the GIL. pydantic's parser would hold it to the end.
        return json.loads(
            body.decode("utf-8-sig"),
            parse_int=whole,
            parse_float=finite,
            parse_constant=finite,
            object_pairs_hook=members,
        )
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None


def plain_blocks(body: bytes | bytearray) -> Iterator[bytes]:
    """Yields the body in blocks, with its escaped backslashes and quotes blanked out."""
    carried = b""  # a backslash whose escape ends in the next block
    for start in range(0, len(body), BLOCK):
        block = (carried + body[start : start + BLOCK]).replace(b"\\\\", b"..").replace(b'\\"', b"..")
        carried = b"\\" * block.endswith(b"\\")
        yield block.removesuffix(carried)


def check_shape(plain: bytes) -> None:
    """Checks the limits on the text, before the parser spends time on it."""
    structure, quotes = bytearray(), 0  # the text outside strings
    for start in range(0, len(plain), BLOCK):
        parts = plain[start : start + BLOCK].split(b'"')
        structure += b"".join(parts[quotes % 2 :: 2])
        if (quotes := quotes + len(parts) - 1) > 2 * MAX_STRINGS:
            raise RequestError(f"the body holds more than the limit of {MAX_STRINGS} JSON strings and keys")
    steps = np.frombuffer(structure.translate(BRACKETS, NOT_BRACKETS), np.int8)[: 2 * MAX_CONTAINERS + 1]
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_NESTING:
        raise RequestError(f"the body's JSON is nested deeper than the limit of {MAX_NESTING} levels")
    if len(steps) > 2 * MAX_CONTAINERS:
        raise RequestError(f"the body holds more than the limit of {MAX_CONTAINERS} JSON objects and lists")
    if structure.count(b",") + structure.count(b":") > MAX_VALUES:  # a key is a value too
        raise RequestError(f"the body holds more than the limit of {MAX_VALUES} JSON values")


def whole(text: str) -> int:
    if len(text.removeprefix("-")) > MAX_DIGITS:
        raise RequestError(f"the body holds an integer longer than the limit of {MAX_DIGITS} digits")
    return int(text)


def finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise RequestError(f"the body holds {text[:MAX_DIGITS]}, which is not a finite number")
    return value


def members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    return dict(pair for pair in pairs)
