"""Reads the pictures in a request's messages, and places them in its prompt.

A chat template sees a picture as a short mark in its message's text, so any template can show pictures.
"""

import base64
import os
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hybrid.errors import ContextLengthError, ModelError, RequestError
from hybrid.settings import IMAGE_TOKENS, Settings
from hybrid.text.tokenizer import Tokenizer
from hybrid.vision.picture import (
    END,
    LOW_DETAIL_TOKENS,
    MAX_PICTURES,
    PAD,
    START,
    Picture,
    Placed,
    format_of,
    open_picture,
)

# The keys under which OpenAI, Anthropic, Ollama, MCP and transformers put a picture, or what holds it.
SOURCES = ("image_url", "image", "source", "url", "data", "base64", "path")
DETAILS = (None, "auto", "low", "high", "original")
DATA_URL = re.compile(r"data:([^,;]{0,100})[^,]{0,200};base64,", re.IGNORECASE)
URL = re.compile(r"[a-z][a-z\d+.-]{1,20}://", re.IGNORECASE)


class PictureCountError(RequestError):
    """A request has more pictures than the limit."""


@dataclass(frozen=True)
class VisionSupport:
    """Says how a model takes pictures, or why it takes none."""

    refusal: str | None = "it has no vision tower"
    max_tokens: int = IMAGE_TOKENS
    markers: tuple[int, ...] = ()  # the ids of the opening marker, the pad and the closing marker


def vision_support(tokenizer: Tokenizer, settings: Settings, no_tower: str | None) -> VisionSupport:
    """Finds the tokens that mark a picture. A tower that was named with `--mmproj` must be usable."""
    if no_tower:
        return VisionSupport(no_tower)
    ids = tokenizer.markup | tokenizer.control
    if missing := [marker for marker in (START, PAD, END) if marker not in ids]:
        refusal = f"the model's vocabulary lacks {missing[0]}"
        if settings.mmproj is not None:
            raise ModelError(f"--mmproj cannot be used: {refusal}")
        return VisionSupport(refusal)
    return VisionSupport(None, settings.image_tokens, (ids[START], ids[PAD], ids[END]))


class Attachments:
    """Holds one request's pictures. Each is read once, however often its message is rendered."""

    def __init__(self, vision: VisionSupport, open_paths: bool = False) -> None:
        self.vision, self._open_paths = vision, open_paths
        self._pictures: list[tuple[str, Picture]] = []  # each after its place in the request
        self._stem = f"[{secrets.token_hex(12)}:"  # which no text can foresee

    def add(self, part: Any, where: str) -> str:
        """Checks a part's picture without decoding it, and returns the mark that stands for it."""
        places = [place for place, _ in self._pictures]
        if where not in places:
            if len(places) == MAX_PICTURES:
                raise PictureCountError(f"{where} passes the limit of {MAX_PICTURES} pictures", "messages")
            try:
                self._pictures.append((where, self._open(part, where)))
            except RequestError as error:
                raise RequestError(str(error), "messages") from None
        return f"{self._stem}{[*places, where].index(where)}]"

    def lay_out(
        self, text: str, encode: Callable[[str], list[int]], numbered: bool, context_length: int | None
    ) -> tuple[list[int], tuple[Placed, ...]]:
        """Encodes rendered text, with each mark as its picture's tokens. `numbered` is `add_vision_id`."""
        if not self._pictures:
            return encode(text), ()
        pieces = re.split(rf"{re.escape(self._stem)}(\d+)\]", text)
        shown = [int(index) for index in pieces[1::2]]
        if dropped := set(range(len(self._pictures))) - set(shown):
            raise RequestError(f"the chat template leaves out {self._pictures[min(dropped)][0]}", "messages")
        opening, pad, closing = self.vision.markers
        pictures = [self._pictures[index][1] for index in shown]
        labels = [f"Picture {number}: " * numbered for number in range(1, len(shown) + 1)]
        tokens, *texts = (encode(a + b) for a, b in zip(pieces[::2], [*labels, ""], strict=True))
        total = len(tokens) + sum(map(len, texts)) + sum(picture.tokens + 2 for picture in pictures)
        if context_length and total >= context_length:
            raise ContextLengthError(total, context_length)
        placed = []
        for picture, following in zip(pictures, texts, strict=True):
            placed.append(Placed(picture, len(tokens), (opening, closing)))
            tokens += [opening, *[pad] * picture.tokens, closing, *following]
        return tokens, tuple(placed)

    def _open(self, part: Any, where: str) -> Picture:
        source, detail = part, None
        kind = (isinstance(part, Mapping) and part.get("type")) or "image"
        for _ in range(3):
            if isinstance(source, Mapping):
                detail = detail or source.get("detail")
                source = next((source[key] for key in SOURCES if source.get(key) is not None), None)
        if detail not in DETAILS:
            raise RequestError(f"{where} has the detail {detail!a:.40}; it must be auto, low or high")
        if isinstance(source, str):
            source = self._read(source, where, kind)
        elif not is_picture(source):
            raise RequestError(
                f"{where} is {kind}, but holds no picture: send its data in base64, not a file's id"
            )
        most = self.vision.max_tokens
        return open_picture(source, min(most, LOW_DETAIL_TOKENS) if detail == "low" else most, where)

    def _read(self, text: str, where: str, kind: str) -> bytes | Path:
        """Decodes a data URL or bare base64. Other text is a path, if the request allows paths."""
        if found := DATA_URL.match(text):
            if found[1].lower().startswith(("video/", "audio/")):
                raise RequestError(f"{where} is {found[1]!a}, but this model takes no video or audio")
            return from_base64(text[found.end() :], where)
        with suppress(RequestError):
            if format_of(from_base64(text[:24], where)):
                return from_base64(text, where)
        if self._open_paths and text.startswith("file://"):
            from urllib.request import url2pathname  # here, since it imports the whole HTTP client

            return Path(url2pathname(urlsplit(text).path))
        if URL.match(text):
            raise RequestError(
                f"{where} is {kind} with a URL, which is never fetched: send the data in base64"
            )
        if self._open_paths:
            return Path(text)
        raise RequestError(
            f"{where} is {kind}, but holds no PNG, JPEG, WebP, GIF or BMP in base64; a path is never opened"
        )


def is_picture(value: object) -> bool:
    """Says whether a value is a path, bytes or a Pillow image. No JSON value is."""
    return isinstance(value, os.PathLike | bytes | bytearray | memoryview) or hasattr(value, "getpixel")


def from_base64(text: str, where: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")  # which takes either alphabet, and spare padding
    except ValueError:
        raise RequestError(f"{where} is not valid base64") from None
