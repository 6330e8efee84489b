"""Turns a message's content, in the forms that clients send, into text, images and reasoning."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hybrid.errors import RequestError
from hybrid.text.prompt.attachments import MEDIA, Attachments, Mark
from hybrid.text.prompt.sources import FILE_PARTS, KEYS, is_image
from hybrid.text.schema import as_list

TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
REASONING_PARTS = ("reasoning", "reasoning_text", "summary_text", "thinking")
REASONING_KEYS = ("text", "reasoning", "thinking", "content", "summary")
SURROGATE = re.compile("[\ud800-\udfff]")

# Reasoning that a client left in a reply's text. The opening tag is absent when the prompt supplied it.
INLINE_REASONING = re.compile(
    r"(?s)\s*<think>(?P<tagged>.*?)</think>|\s*<think>\n(?P<cut>.*)|(?P<bare>(?:(?!<think>).)*?)\n</think>\n"
)


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)


def read_content(
    content: Any, where: str, role: str, attachments: Attachments, is_new: bool = False, images: Any = None
) -> Content:
    """Sorts a string, a part or a list of parts. Ollama's `images` come first, as they do in Ollama.

    `is_new`: this is the user's newest message, which has no answer yet.
    """
    found, parts = Content(), as_list(content)
    if role == "tool" and is_data(content):
        parts = [as_json(content, where)]
    placed = [(f"images[{index}]", {"image": image}) for index, image in enumerate(as_list(images or None))]
    placed += [(f"content[{index}]", part) for index, part in enumerate(parts)]
    for place, part in placed:
        kind = part_type(part)
        if kind in REASONING_PARTS:
            (found.thoughts if role == "assistant" else found.texts).extend(reasoning_texts(part))
        elif kind and kind not in TEXT_PARTS:
            found.texts.append(attachments.add(part, kind, f"{where}.{place}", role, is_new))
        elif isinstance(text := part_text(part, kind), str):
            found.texts.append(text)
        elif not (kind and TEXT_PARTS[kind] in part and text is None):  # a null text is an empty one
            raise RequestError.at(f"{where}.content", "must be a string or a list of text parts")
    return found


def joined(texts: Iterable[str]) -> str:
    """Joins parts with a newline, unless white space is there already or one of the two is an image."""
    pieces: list[str] = []
    for text in filter(None, texts):
        apart = not pieces or isinstance(pieces[-1], Mark) or isinstance(text, Mark)
        pieces += [text] if apart or pieces[-1][-1].isspace() or text[0].isspace() else ["\n", text]
    return "".join(pieces)


def part_type(part: Any) -> str | None:
    """Returns a part's type, which some clients give only as a key. None if it is not a part."""
    if not isinstance(part, Mapping):
        return "text" if isinstance(part, str) else "image" if is_image(part) else None
    if isinstance(kind := part.get("type"), str) and kind:
        return whole_characters(kind[:60])
    return next((key for key in (*TEXT_PARTS, "image", "image_url", "audio", "video") if key in part), None)


def part_text(part: Any, kind: str | None) -> Any:
    """Returns what a text part holds, unchecked. Anything else is returned as it is."""
    return part.get(TEXT_PARTS[kind]) if kind and isinstance(part, Mapping) else part


def is_attachment(kind: str) -> bool:
    return kind in FILE_PARTS or bool(MEDIA.search(kind))


def is_data(result: Any) -> bool:
    """Returns whether a tool's result is JSON data of its own, rather than text or parts."""
    if any(map(describes_file, as_list(result))):
        others = (part_type(part) or "" for part in as_list(result) if not describes_file(part))
        return not any(kind in TEXT_PARTS or is_attachment(kind) for kind in others)
    if isinstance(result, Mapping):
        kind = str(result.get("type", part_type(result) if len(result) == 1 else None))
        return kind not in TEXT_PARTS and not is_attachment(kind)
    return bool(parts := as_list(result)) and not all(map(part_type, parts))


def describes_file(part: Any) -> bool:
    """Returns whether this is an entry of a listing, such as {"type": "file", "size": 3}, and not a file."""
    if not isinstance(part, Mapping) or part.get("type") not in FILE_PARTS:
        return False
    held = part.keys() & {*KEYS, "file_id"}
    return not held or ("size" in part and held <= {"path", "url"})


def without_media(value: Any) -> Any:
    """Copies messages for a log, leaving only the type of each image, sound or file."""
    if isinstance(value, list | tuple):
        return [without_media(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if "role" not in value and is_attachment(kind := part_type(value) or ""):
        return {"type": kind}
    copy = dict(value)
    if "content" in copy:
        copy["content"] = without_media(copy["content"])
    if copy.get("images"):
        copy["images"] = [{"type": "image"} for _ in as_list(copy["images"])]
    return copy


def reasoning_texts(part: Mapping[str, Any]) -> list[str]:
    """Returns the texts of a reasoning part, which holds a string or a list of text parts."""
    held: Any = next(filter(None, map(part.get, REASONING_KEYS)), [])
    texts = (piece.get("text") if isinstance(piece, Mapping) else piece for piece in as_list(held))
    return [text for text in texts if isinstance(text, str)]


def as_json(value: Any, where: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise RequestError.at(f"{where}.content", "must be text or JSON data") from None


def split_reasoning(text: str) -> tuple[str, str]:
    """Returns the reasoning that opens a reply's text, and the answer. A mere mention of a tag is answer."""
    tagged = "</think>" in text or "<think>" in text
    if not tagged or not (found := INLINE_REASONING.match(text)):
        return "", text
    return found[str(found.lastgroup)].strip(), text[found.end() :].lstrip("\n")


def whole_characters(text: str) -> str:
    """Replaces each lone surrogate, as a client leaves when it cuts text inside an emoji, with U+FFFD."""
    return text if text.isascii() else SURROGATE.sub("\ufffd", text)
