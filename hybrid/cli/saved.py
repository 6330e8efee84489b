"""Saves chats as they go, in the format of `/save`, and finds them for `--continue` and `--resume`."""

import logging
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from hybrid.cli import conversation
from hybrid.cli.conversation import Conversation
from hybrid.errors import HybridError
from hybrid.host import home
from hybrid.warn import WarnOnce

log = logging.getLogger(__name__)


def folder() -> Path:
    return home() / "chats"


def recent() -> Iterator[tuple[Path, Conversation]]:
    """Yields the saved chats, the latest first. One that cannot be read gets a warning, and is left alone."""
    for path in sorted(folder().glob("*.json"), key=stamp, reverse=True):
        try:
            yield path, conversation.load(str(path))
        except HybridError as error:
            log.warning("%s", error)


def stamp(path: Path) -> tuple[int, int]:
    """Returns the time of a file's last change, and its inode, which each saving changes."""
    try:
        status = path.stat()
    except OSError:
        return 0, 0
    return status.st_mtime_ns, status.st_ino


def describe(path: Path, chat: Conversation) -> str:
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(stamp(path)[0] / 1e9))
    title = chat.title or (conversation.text_of(chat.turns[0]) if chat.turns else "")
    return f"{when}  {Path(chat.model).name}  {len(chat.turns)} messages  {' '.join(title.split())[:50]}"


class Autosave:
    """Keeps one chat's file up to date. If another process has changed the file, it starts a new one."""

    def __init__(self, model: str, path: Path | None = None) -> None:
        self.model, self.path = model, path
        self.seen = stamp(path) if path else None
        self.warning = WarnOnce()

    def write(self, chat: Conversation, new: bool = False) -> None:
        self.path = None if new else self.path
        if self.path is None or stamp(self.path) != self.seen:
            if not chat.turns:
                return
            self.path = folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.json"
        try:
            if not chat.turns:
                self.path.unlink(missing_ok=True)
                return
            home().mkdir(0o700, parents=True, exist_ok=True)
            folder().mkdir(0o700, exist_ok=True)
            conversation.save(str(self.path), chat, self.model)
            self.seen = stamp(self.path)
        except (HybridError, OSError) as error:  # a full disk must not end the chat
            if self.warning.due(self.seen):  # again only after a write has succeeded
                log.warning("this chat is not being saved: %s; /save FILE writes it elsewhere", error)
