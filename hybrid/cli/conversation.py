"""Writes and reads a conversation as JSON, for `/save`, `/load` and the automatically saved chats."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from hybrid.cli.files import read_json
from hybrid.errors import HybridError, InputError
from hybrid.request import Json

FORMAT, VERSION = "hybrid-chat", 1


@dataclass(frozen=True)
class Conversation:
    system: str = ""
    thinking: bool | None = None
    turns: tuple[Json, ...] = ()  # every message after the system prompt
    model: str = ""  # the one that it was saved with
    title: str = ""  # given on the chat page

    @property
    def messages(self) -> list[Json]:
        return [{"role": "system", "content": self.system}, *self.turns] if self.system else [*self.turns]


def text_of(turn: Json) -> str:
    """Returns a message's text, with a word in place of each image or file."""
    content = turn["content"]
    if isinstance(content, str):
        return content
    return "\n".join(map(text_of_part, content))


def text_of_part(part: Json) -> str:
    if part["type"] == "file":
        return f"[file {part['file'].get('filename', '')}]"
    return str(part["text"]) if part["type"] == "text" else "[image]"


def is_part(part: object) -> bool:
    match part:
        case {"type": "text", "text": str()} | {"type": "image_url", "image_url": {"url": str()}}:
            return True
        case {"type": "file", "file": {"file_data": str()}}:
            return True
    return False


def save(name: str, conversation: Conversation, model: str) -> None:
    """Writes the conversation whole or not at all. It replaces no file but an earlier saved chat."""
    path = Path(os.path.realpath(os.path.expanduser(name)))
    saved = {"format": FORMAT, "version": VERSION, "model": model, "thinking": conversation.thinking}
    if conversation.title:
        saved["title"] = conversation.title
    text = json.dumps(saved | {"messages": conversation.messages}, indent=2, ensure_ascii=False)
    try:
        if path.exists() and not replaceable(path):
            raise HybridError(f"{name} exists and is not a saved chat; choose another name")
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".hybrid-") as folder:
            draft = Path(folder, "chat")
            draft.touch(0o600)
            draft.write_text(text + "\n", "utf-8", "backslashreplace")
            draft.replace(path)
    except OSError as error:
        raise HybridError(f"cannot write {name}: {error.strerror}") from None


def replaceable(path: Path) -> bool:
    try:
        return path.is_file() and (path.stat().st_size == 0 or bool(load(str(path))))
    except InputError:
        return False


def load(name: str) -> Conversation:
    saved = read_json(name)
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise InputError(f'{name} is not a saved chat: it lacks "format": "{FORMAT}"')
    if saved.get("version") != VERSION:
        raise InputError(
            f"{name} has version {saved.get('version')!r:.20}; this program reads version {VERSION}"
        )
    turns, thinking = saved.get("messages"), saved.get("thinking")
    if not isinstance(turns, list) or not isinstance(thinking, bool | None):
        raise InputError(f'{name} needs a list of "messages", and "thinking" as true, false or null')
    for number, turn in enumerate(turns, 1):
        if not isinstance(turn, dict) or turn.get("role") not in ("system", "user", "assistant"):
            raise InputError(f'message {number} of {name} needs a "role" of system, user or assistant')
        content = turn.get("content")
        if not (isinstance(content, str) or (isinstance(content, list) and all(map(is_part, content)))):
            raise InputError(
                f'message {number} of {name} needs its "content" as a string, or as text, image or file parts'
            )
    system = text_of(turns.pop(0)) if turns and turns[0]["role"] == "system" else ""
    model, title = (text if isinstance(text := saved.get(key), str) else "" for key in ("model", "title"))
    return Conversation(system, thinking, tuple(turns), model, title)
