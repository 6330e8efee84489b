"""Reads the images and files in a request's messages, and places the images in its prompt.

A chat template sees an image as a short mark in its message's text, so any template can show images.

Only what the user has just attached is ever refused. A client sends its history and its tools' results
again with every turn, so refusing one of those would end the conversation: it becomes a note.
"""

import html
import logging
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from hybrid.errors import ContextLengthError, HybridError, ModelError, OutOfMemoryError, RequestError
from hybrid.images import END, LOW_DETAIL_TOKENS, PAD, START, ImageInput, PlacedImage, format_of, open_image
from hybrid.settings import IMAGE_TOKENS, Settings
from hybrid.text.documents import document_text
from hybrid.text.meter import shared, spend
from hybrid.text.prompt.sources import IMAGE_PARTS, Source
from hybrid.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_IMAGES = 256  # in one prompt
DROPPED_TOGETHER = 32  # past that, the oldest go in batches, so that most turns keep their cached prefix
DETAILS = (None, "auto", "low", "high", "original")
MEDIA = re.compile("image|audio|video|file|document")
UNREADABLE = "\n[{} left out: it could not be read.]\n"


class Mark(str):
    """Stands for an image in a message's text."""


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
    """Holds one request's parts that are not text. Each is read once, however often it is rendered."""

    def __init__(self, vision: VisionSupport, open_paths: bool = False) -> None:
        self._vision, self._open_paths = vision, open_paths
        self._texts: dict[str, str] = {}  # what stands for each part, by its path
        self._images: dict[str, ImageInput] = {}  # by path, in the order of the conversation
        self._marks: list[str] = []  # the path of each mark's image
        self._new: set[str] = set()  # the paths of what the user has just attached
        self._left_out: list[str] = []  # the reasons for the notes that the log has not been told of
        self._stem = f"[{secrets.token_hex(12)}:"  # which no text can foresee

    def add(self, part: Any, kind: str, where: str, role: str, is_new: bool) -> str:
        """Returns what stands for a part in its message: an image's mark, a file's text, or a note."""
        if where not in self._texts:
            if is_new:
                self._new.add(where)
            self._texts[where] = self._read(Source.of(part, kind), where, role)
        return self._texts[where]

    def lay_out(
        self, text: str, encode: Callable[[str], list[int]], numbered: bool, context_length: int | None
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Encodes rendered text, with each mark as its image's tokens. `numbered` is `add_vision_id`."""
        first, *rest = re.split(rf"{re.escape(self._stem)}(\d+)\]", text) if self._marks else [text]
        shown = [self._marks[int(number)] for number in rest[::2]]
        if hidden := self._images.keys() - set(shown):
            raise RequestError.at(min(hidden), "is left out by the chat template")
        self._drop_oldest()
        self._check_images(context_length)
        if self._left_out:
            log.warning(
                "left out parts of the history that the model cannot take: %.400a", self._left_out[:8]
            )
            self._left_out = []

        images, texts = list[ImageInput](), [[first]]
        for where, following in zip(shown, rest[1::2], strict=True):
            if where in self._images:
                images.append(self._images[where])
                texts[-1].append(f"Picture {len(images)}: " * numbered)
                texts.append([following])
            else:
                texts[-1] += self._texts[where], following
        tokens, *between = (encode("".join(each)) for each in texts)
        placed = []
        for image, after in zip(images, between, strict=True):
            opening, pad, closing = self._vision.markers
            placed.append(PlacedImage(image, len(tokens), (opening, closing)))
            tokens += [opening, *[pad] * image.tokens, closing, *after]
        return tokens, tuple(placed)

    def _read(self, source: Source, where: str, role: str) -> str:
        is_image = not source.may_be_document
        if role == "assistant" or (is_image and (source.kind not in IMAGE_PARTS or self._vision.refusal)):
            return self._not_taken(source.kind, where, role, is_image and source.kind in IMAGE_PARTS)
        if is_image and role == "system":
            raise RequestError.at(where, "is an image, which a system message cannot hold")
        try:
            if source.is_text:
                return framed(source.name, source.value)
            data = self._load(source, where)
            if not is_image and isinstance(data, bytes) and not format_of(data):
                return framed(source.name, named_text(data, source.name, where))
            if self._vision.refusal or role == "system":
                return self._not_taken(source.kind, where, role, True)
            return self._mark(data, source.detail, where)
        except HybridError as error:
            return self._note(where, error, UNREADABLE.format("Image" if is_image else "File"))

    def _load(self, source: Source, where: str) -> Any:
        load = partial(source.load, where, self._open_paths)
        if isinstance(source.value, str) and not self._open_paths:
            return shared((source.kind, source.value), load, len(source.value) * 3 // 4)  # as base64 shrinks
        spend(len(data) if isinstance(data := load(), bytes) else 0)
        return data

    def _mark(self, data: Any, detail: Any, where: str) -> Mark:
        if detail not in DETAILS:
            raise RequestError.at(where, f"has the detail {detail!a:.40}; it must be auto, low or high")
        most = self._vision.max_tokens
        self._images[where] = open_image(
            data, min(most, LOW_DETAIL_TOKENS) if detail == "low" else most, where
        )
        self._marks.append(where)
        note = "\n[Only this file's first page is shown.]\n" * self._images[where].more_pages
        return Mark(f"{self._stem}{len(self._marks) - 1}]{note}")

    def _not_taken(self, kind: str, where: str, role: str, is_image: bool) -> str:
        """Returns the note for a part of a kind that the model, or a message of this role, cannot take."""
        refusal = self._vision.refusal
        takes = "text only" if refusal else "text and images only"
        media = "image" if is_image else (found := MEDIA.search(kind)) and found[0]
        if not media:  # in its own turns these are another vendor's records, and it would imitate a note
            note = "" if role == "assistant" else f"\n[A part of type {kind} was left out.]\n"
        elif role in ("assistant", "system") and not refusal:
            note = f"\n[{media.capitalize()} left out.]\n"
        else:
            note = f"\n[{media.capitalize()} left out: this model takes {takes}.]\n"
        reason = f"no images, since {refusal}" if is_image and refusal else "no audio or video"
        return self._note(
            where, RequestError.at(where, f"is {kind}, but this model takes {takes}: {reason}"), note
        )

    def _note(self, where: str, error: HybridError, note: str) -> str:
        """Puts a note in a part's place, or raises the error if the user has just attached the part."""
        if where in self._new or isinstance(error, OutOfMemoryError):
            raise error
        self._images.pop(where, None)
        self._left_out.append(str(error))
        self._texts[where] = note
        return note

    def _drop_oldest(self) -> None:
        if len(new := [where for where in self._images if where in self._new]) > MAX_IMAGES:
            raise RequestError.at(new[MAX_IMAGES], f"passes the limit of {MAX_IMAGES} images in a message")
        batches = -((MAX_IMAGES - len(self._images)) // DROPPED_TOGETHER)
        old = [where for where in self._images if where not in self._new]
        for where in old[: max(0, batches) * DROPPED_TOGETHER]:
            error = RequestError.at(where, f"is among the oldest of over {MAX_IMAGES} images")
            self._note(where, error, "\n[Image left out: only the latest ones are shown.]\n")

    def _check_images(self, context_length: int | None) -> None:
        """Decodes the images, to find any damage before the queue, unless they cannot fit anyway."""
        if (
            context_length
            and (least := sum(image.tokens for image in self._images.values())) >= context_length
        ):
            raise ContextLengthError(least, context_length, "has at least {} tokens")
        for where, image in list(self._images.items()):
            try:
                shared(image, image.check)
            except RequestError as error:
                self._note(where, error, UNREADABLE.format("Image"))


def named_text(data: bytes, name: str, where: str) -> str:
    """Reads a document. An error gives the part's path, and then the file's own name."""
    try:
        text = document_text(data, where)
    except RequestError as error:
        raise (
            RequestError.at(where, f"({name!r}){str(error).removeprefix(where)}") if name else error
        ) from None
    spend(len(text))
    return text


def framed(name: str, text: str) -> str:
    """Sets a file's text apart from the message around it."""
    label = f' name="{html.escape(name)}"' if name else ""
    return f"<file{label}>\n{text.removesuffix(chr(10))}\n</file>"
