"""Finds the image or file in a message's part, in any of the forms that clients send."""

import base64
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote_to_bytes, urlsplit

from hybrid.errors import RequestError
from hybrid.images import NAMES, format_of, read_file
from hybrid.text.documents import is_pdf

IMAGE_PARTS = ("image", "image_url", "input_image")
FILE_PARTS = ("file", "input_file", "document", "resource")
# The keys under which OpenAI, Anthropic, Ollama, MCP and transformers put the data, or what holds it.
KEYS = (
    *("image_url", "image", "file", "resource", "source"),
    *("file_data", "data", "base64", "blob", "text", "url", "file_url", "path"),
)
NAME_KEYS = ("filename", "title", "name", "uri")
DATA_URL = re.compile(r"data:([^,;]{0,100})([^,]{0,200}),", re.IGNORECASE)
URL = re.compile(r"[a-z][a-z\d+.-]{1,20}://", re.IGNORECASE)
BASE64 = re.compile(r"[\w+/=\s-]*", re.ASCII)
DOCUMENT = re.compile(r"(?is)data:(text/|application/(pdf|json))|JVBERi0|.{0,4096}\.pdf\Z")  # %PDF- in base64


@dataclass(frozen=True)
class Source:
    """What a part holds, not yet decoded or checked."""

    kind: str  # the part's type
    value: Any
    is_text: bool  # the value is a file's text as it is
    name: str
    detail: Any

    @classmethod
    def of(cls, part: Any, kind: str) -> Self:
        value, key, facts = part, None, dict[str, Any]()
        for _ in range(3):
            if isinstance(value, Mapping):
                facts |= {name: each for name, each in value.items() if each is not None}
                key = next((key for key in KEYS if value.get(key) is not None), None)
                value = value.get(key)
        name = next((facts[key] for key in NAME_KEYS if isinstance(facts.get(key), str)), "")
        if not name and (key == "path" or isinstance(value, os.PathLike)):
            name = os.path.basename(str(value))
        is_text = kind in FILE_PARTS and isinstance(value, str) and "text" in (key, facts.get("type"))
        return cls(kind, value, is_text, name[:200], facts.get("detail"))

    @property
    def may_be_document(self) -> bool:
        """Whether the part is a file, or says that it is one although it stands in an image's place."""
        if isinstance(self.value, bytes) and is_pdf(self.value):
            return True
        named = isinstance(self.value, str | os.PathLike) and DOCUMENT.match(str(self.value))
        return self.kind in FILE_PARTS or bool(named)

    def load(self, where: str, open_paths: bool) -> Any:
        """Returns the file's bytes, or a Pillow image. A string is a path only with `open_paths`."""
        if isinstance(self.value, os.PathLike):
            return read_file(os.fspath(self.value))
        if isinstance(self.value, bytes | bytearray | memoryview):
            return bytes(self.value)
        if is_image(self.value):
            return self.value
        if not isinstance(text := self.value, str):
            raise RequestError.at(
                where, f"is {self.kind}, but holds no data: send it in base64, not a file's id"
            )
        if found := DATA_URL.match(text):
            if found[1].lower().startswith(("video/", "audio/")):
                raise RequestError.at(where, f"is {found[1]!a}, but this model takes no video or audio")
            if "base64" in found[2].lower():
                return from_base64(text[found.end() :], where)
            return unquote_to_bytes(text[found.end() :].encode(errors="replace"))
        if open_paths and text.startswith("file://"):
            from urllib.request import url2pathname  # here, since it imports the whole HTTP client

            return read_file(url2pathname(urlsplit(text).path))
        if URL.match(text):
            raise RequestError.at(
                where, f"is {self.kind} with a URL, which is never fetched: send the data in base64"
            )
        if not (open_paths and os.path.exists(text)) and BASE64.fullmatch(text):
            data = from_base64(text, where, b"")
            if format_of(data) or (data and self.may_be_document and " " not in text):
                return data
        if open_paths:
            return read_file(text)
        wanted = "file" if self.kind in FILE_PARTS else NAMES
        raise RequestError.at(
            where, f"is {self.kind}, but holds no {wanted} in base64; a path is never opened"
        )


def is_image(value: object) -> bool:
    """Says whether a value is a path, bytes or a Pillow image. No JSON value is."""
    return isinstance(value, os.PathLike | bytes | bytearray | memoryview) or hasattr(value, "getpixel")


def from_base64(text: str, where: str, otherwise: bytes | None = None) -> bytes:
    try:
        return base64.urlsafe_b64decode(text + "==")  # which takes either alphabet, and spare padding
    except ValueError:
        if otherwise is None:
            raise RequestError.at(where, "is not valid base64") from None
        return otherwise
