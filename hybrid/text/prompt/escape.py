"""Keeps the text of special tokens from being encoded as those tokens, wherever a client wrote it."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from hybrid.errors import RequestError
from hybrid.text.prompt.content import whole_characters
from hybrid.text.prompt.results import Message
from hybrid.text.tokenizer import GUARD, VERBATIM, Tokenizer, any_of
from hybrid.validate import MAX_NESTING

RESULT, RESULT_END = "<tool_response>", "</tool_response>"
NON_ASCII = re.compile(rf"[^\0-\x7f{GUARD}]+")


class Escaper:
    """Copies what goes into a chat template, with GUARD inside each special token's text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        tags = [text for text in tokenizer.markup if text.startswith(("<", "["))]
        self._control, self._control_and_tags = stems(tokenizer.control), stems([*tokenizer.control, *tags])

    def data(self, value: Any, path: str) -> Any:
        return escaped(value, self._control_and_tags, path)

    def message(self, message: Message) -> Message:
        """Escapes a message. Tags such as <tool_call> stay tokens in system and assistant text."""
        authored = message["role"] in ("system", "assistant")
        result: Message = escaped(message, self._control if authored else self._control_and_tags, "messages")
        if is_result(message):
            inner = message["content"].removeprefix(RESULT).removesuffix(RESULT_END)
            result["content"] = RESULT + verbatim(self.data(inner, "messages")) + RESULT_END
        elif message["role"] == "tool":
            result["content"] = verbatim(result["content"])
        elif "tool_calls" in result:
            result["tool_calls"] = verbatim(result["tool_calls"])
        return result


def escaped(value: Any, token_texts: re.Pattern[str], path: str, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise RequestError.at(path, f"passes the nesting limit of {MAX_NESTING}")
    if isinstance(value, str):
        value, start = whole_characters(value), 0
        while found := token_texts.search(value, start):
            value = value.replace(found[0], found[0][0] + GUARD + found[0][1:])
            start = found.start() + 1
        return value
    if isinstance(value, Mapping):
        return {
            escaped(str(key), token_texts, path): escaped(item, token_texts, path, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [escaped(item, token_texts, path, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise RequestError.at(path, f"holds a {type(value).__name__}, which is not JSON data")


def verbatim(value: Any) -> Any:
    """Marks the strings that NFC would change. A name or a line that goes back to a tool has to be exact."""
    if isinstance(value, dict):
        return {key: verbatim(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(verbatim, value)]
    changes = isinstance(value, str) and not unicodedata.is_normalized("NFC", value)
    return NON_ASCII.sub(rf"{VERBATIM}\g<0>", value) if changes else value


def is_result(message: Message) -> bool:
    """Returns whether a user's message is a tool result that the client has formatted itself."""
    content: str = message["content"]
    return message["role"] == "user" and content.startswith(RESULT) and content.endswith(RESULT_END)


def stems(token_texts: Iterable[str]) -> re.Pattern[str]:
    """Matches token texts less their last character, which a template could add (`<function=` NAME `>`)."""
    return any_of(text[:-1] if len(text) > 3 else text for text in token_texts if len(text) > 1)
