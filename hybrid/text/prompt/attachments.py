"""Reads the images in a request's messages, and places them in its prompt.

A chat template sees an image as a short mark in its message's text, so any template can show images.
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
from hybrid.images import (
    END,
    LOW_DETAIL_TOKENS,
    MAX_IMAGES,
    PAD,
    START,
    ImageInput,
    PlacedImage,
    format_of,
    open_image,
)
from hybrid.settings import IMAGE_TOKENS, Settings
from hybrid.text.tokenizer import Tokenizer

# The keys under which OpenAI, Anthropic, Ollama, MCP and transformers put an image, or what holds it.
SOURCES = ("image_url", "image", "source", "url", "data", "base64", "path")
DETAILS = (None, "auto", "low", "high", "original")
DATA_URL = re.compile(r"data:([^,;]{0,100})[^,]{0,200};base64,", re.IGNORECASE)
URL = re.compile(r"[a-z][a-z\d+.-]{1,20}://", re.IGNORECASE)


class ImageCountError(RequestError):
    """A request has more images than the limit."""


@dataclass(frozen=True)
class VisionSupport:
    """Says how a model takes images, or why it takes none."""

    refusal: str | None = "it has no vision encoder"
    max_tokens: int = IMAGE_TOKENS
    markers: tuple[int, ...] = ()  # the ids of the opening marker, the pad and the closing marker


def vision_support(tokenizer: Tokenizer, settings: Settings, no_vision: str | None) -> VisionSupport:
    """Finds the tokens that mark an image. A vision encoder that was named with `--mmproj` must be usable."""
    if no_vision:
        return VisionSupport(no_vision)
    ids = tokenizer.markup | tokenizer.control
    if missing := [marker for marker in (START, PAD, END) if marker not in ids]:
        refusal = f"the model's vocabulary lacks {missing[0]}"
        if settings.mmproj is not None:
            raise ModelError(f"--mmproj cannot be used: {refusal}")
        return VisionSupport(refusal)
    return VisionSupport(None, settings.image_tokens, (ids[START], ids[PAD], ids[END]))


class Attachments:
    """Holds one request's images. Each is read once, however often its message is rendered."""

    def __init__(self, vision: VisionSupport, open_paths: bool = False) -> None:
        self.vision, self._open_paths = vision, open_paths
        self._images: list[tuple[str, ImageInput]] = []  # each after its place in the request
        self._stem = f"[{secrets.token_hex(12)}:"  # which no text can foresee

    def add(self, part: Any, where: str) -> str:
        """Checks a part's image without decoding it, and returns the mark that stands for it."""
        places = [place for place, _ in self._images]
        if where not in places:
            if len(places) == MAX_IMAGES:
                raise ImageCountError.at(where, f"passes the limit of {MAX_IMAGES} images")
            self._images.append((where, self._open(part, where)))
        return f"{self._stem}{[*places, where].index(where)}]"

    def lay_out(
        self, text: str, encode: Callable[[str], list[int]], numbered: bool, context_length: int | None
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Encodes rendered text, with each mark as its image's tokens. `numbered` is `add_vision_id`."""
        if not self._images:
            return encode(text), ()
        pieces = re.split(rf"{re.escape(self._stem)}(\d+)\]", text)
        shown = [int(index) for index in pieces[1::2]]
        if dropped := set(range(len(self._images))) - set(shown):
            raise RequestError.at(self._images[min(dropped)][0], "is left out by the chat template")
        opening, pad, closing = self.vision.markers
        images = [self._images[index][1] for index in shown]
        labels = [f"Picture {number}: " * numbered for number in range(1, len(shown) + 1)]
        tokens, *texts = (encode(a + b) for a, b in zip(pieces[::2], [*labels, ""], strict=True))
        total = len(tokens) + sum(map(len, texts)) + sum(image.tokens + 2 for image in images)
        if context_length and total >= context_length:
            raise ContextLengthError(total, context_length)
        placed = []
        for image, following in zip(images, texts, strict=True):
            placed.append(PlacedImage(image, len(tokens), (opening, closing)))
            tokens += [opening, *[pad] * image.tokens, closing, *following]
        return tokens, tuple(placed)

    def _open(self, part: Any, where: str) -> ImageInput:
        source, detail = part, None
        kind = (isinstance(part, Mapping) and part.get("type")) or "image"
        for _ in range(3):
            if isinstance(source, Mapping):
                detail = detail or source.get("detail")
                source = next((source[key] for key in SOURCES if source.get(key) is not None), None)
        if detail not in DETAILS:
            raise RequestError.at(where, f"has the detail {detail!a:.40}; it must be auto, low or high")
        if isinstance(source, str):
            source = self._read(source, where, kind)
        elif not is_image(source):
            raise RequestError.at(
                where, f"is {kind}, but holds no image: send its data in base64, not a file's id"
            )
        most = self.vision.max_tokens
        return open_image(source, min(most, LOW_DETAIL_TOKENS) if detail == "low" else most, where)

    def _read(self, text: str, where: str, kind: str) -> bytes | Path:
        """Decodes a data URL or bare base64. Other text is a path, if the request allows paths."""
        if found := DATA_URL.match(text):
            if found[1].lower().startswith(("video/", "audio/")):
                raise RequestError.at(where, f"is {found[1]!a}, but this model takes no video or audio")
            return from_base64(text[found.end() :], where)
        with suppress(RequestError):
            if format_of(from_base64(text[:24], where)):
                return from_base64(text, where)
        if self._open_paths and text.startswith("file://"):
            from urllib.request import url2pathname  # here, since it imports the whole HTTP client

            return Path(url2pathname(urlsplit(text).path))
        if URL.match(text):
            raise RequestError.at(
                where, f"is {kind} with a URL, which is never fetched: send the data in base64"
            )
        if self._open_paths:
            return Path(text)
        raise RequestError.at(
            where, f"is {kind}, but holds no PNG, JPEG, WebP, GIF or BMP in base64; a path is never opened"
        )


def is_image(value: object) -> bool:
    """Says whether a value is a path, bytes or a Pillow image. No JSON value is."""
    return isinstance(value, os.PathLike | bytes | bytearray | memoryview) or hasattr(value, "getpixel")


def from_base64(text: str, where: str) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")  # which takes either alphabet, and spare padding
    except ValueError:
        raise RequestError.at(where, "is not valid base64") from None
