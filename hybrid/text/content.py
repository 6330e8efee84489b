"""Turns a message's content, in the forms that clients send, into text and reasoning."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hybrid.errors import RequestError

TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
REASONING_PARTS = ("reasoning", "reasoning_text", "summary_text", "thinking")
REASONING_KEYS = ("text", "reasoning", "thinking", "content", "summary")
MEDIA = re.compile("image|audio|video|file|document")
SURROGATE = re.compile("[\ud800-\udfff]")

# Reasoning that a client left in a reply's text. The opening tag is absent when the prompt supplied it.
INLINE_REASONING = re.compile(
    r"(?s)\s*<think>(?P<tagged>.*?)</think>|\s*<think>\n(?P<cut>.*)|(?P<bare>(?:(?!<think>).)*?)\n</think>\n"
)


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # the types of the parts that the model cannot take


def read_content(
    content: Any, where: str, role: str, awaits_reply: bool = False, images: Any = None
) -> Content:
    """Sorts a string, a part or a list of parts, and Ollama's `images` after them.

    `awaits_reply` marks the user's newest message.
    """
    found = Content()
    parts = listed(content)
    if role == "tool" and is_data(content):
        parts = [as_json(content, where)]
    placed = [(f"content[{index}]", part) for index, part in enumerate(parts)]
    placed += [(f"images[{index}]", {"image": image}) for index, image in enumerate(listed(images or None))]
    for place, part in placed:
        kind = part_type(part)
        if kind in REASONING_PARTS:
            (found.thoughts if role == "assistant" else found.texts).extend(reasoning_texts(part))
        elif kind and kind not in TEXT_PARTS:
            found.texts.append(stand_in(kind, f"{where}.{place}", role, awaits_reply))
            found.left_out.append(kind)
        elif isinstance(
            text := part.get(TEXT_PARTS[kind]) if kind and isinstance(part, Mapping) else part, str
        ):
            found.texts.append(text)
        else:
            raise RequestError(f"the content of {where} must be a string or a list of text parts", "messages")
    return found


def stand_in(kind: str, where: str, role: str, awaits_reply: bool) -> str:
    """Returns the note that replaces a part which the model cannot take, or refuses the part.

    Only the user's newest message is refused. A client sends older ones again with every turn, so refusing
    one of those would end the conversation.
    """
    if awaits_reply:
        raise RequestError(
            f"{where} is {kind}, but this model takes text only: no images, audio or files", "messages"
        )
    if media := MEDIA.search(kind):
        return f"\n[{media[0].capitalize()} left out: this model takes text only.]\n"
    # In its own turns these are another vendor's records, and the model would imitate a note about them.
    return "" if role == "assistant" else f"\n[A part of type {kind} was left out.]\n"


def part_type(part: Any) -> str | None:
    """Returns a part's type, which some clients give only as a key. None if it is not a part."""
    if not isinstance(part, Mapping):
        return "text" if isinstance(part, str) else None
    if isinstance(kind := part.get("type"), str) and kind:
        return whole_characters(kind[:60])
    return next((key for key in (*TEXT_PARTS, "image", "image_url", "audio", "video") if key in part), None)


def is_data(result: Any) -> bool:
    """Returns whether a tool's result is JSON data of its own, rather than text or parts."""
    if isinstance(result, Mapping):
        kind = str(result.get("type", part_type(result) if len(result) == 1 else None))
        return kind not in TEXT_PARTS and not MEDIA.search(kind)
    return bool(parts := listed(result)) and not all(map(part_type, parts))


def reasoning_texts(part: Mapping[str, Any]) -> list[str]:
    """Returns the texts of a reasoning part, which holds a string or a list of text parts."""
    held: Any = next(filter(None, map(part.get, REASONING_KEYS)), [])
    texts = (piece.get("text") if isinstance(piece, Mapping) else piece for piece in listed(held))
    return [text for text in texts if isinstance(text, str)]


def listed(value: Any) -> Sequence[Any]:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def as_json(value: Any, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise RequestError(f"the content of {where} must be text or JSON data", "messages") from None


def split_reasoning(text: str) -> tuple[str, str]:
    """Returns the reasoning that opens a reply's text, and the answer. A mere mention of a tag is answer."""
    tagged = "</think>" in text or "<think>" in text
    if not tagged or not (found := INLINE_REASONING.match(text)):
        return "", text
    return found[str(found.lastgroup)].strip(), text[found.end() :].lstrip("\n")


def whole_characters(text: str) -> str:
    """Replaces each lone surrogate, as a client leaves when it cuts text inside an emoji, with U+FFFD."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)
