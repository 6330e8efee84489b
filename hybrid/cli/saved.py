"""Saves chats as they go, in the format of `/save`, and finds them for `--continue` and `--resume`."""

import filecmp
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from hybrid.cli import conversation
from hybrid.cli.conversation import Conversation
from hybrid.errors import HybridError
from hybrid.host import data_home, home, lock
from hybrid.warn import WarnOnce

log = logging.getLogger(__name__)


def folder() -> Path:
    return data_home() / "chats"


def make_folder() -> None:
    data_home().mkdir(0o700, parents=True, exist_ok=True)
    folder().mkdir(0o700, exist_ok=True)


def new_path() -> Path:
    return folder() / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}.json"


def migrate() -> None:
    """Moves what version 0.1 kept in the cache folder. A chat that cannot be moved is read where it is."""
    old = home() / "chats"
    try:
        (home() / "history").unlink(missing_ok=True)  # it holds the text of deleted chats too
        if old.is_dir() and old.resolve() != folder().resolve():
            make_folder()
            with lock(data_home() / "chats.lock"):
                for path in list(old.glob("*")):
                    move(path, folder() / path.name)
            with suppress(OSError):  # another process was first, or it is a link
                old.rmdir()
    except OSError as error:
        log.warning("saved chats were not all moved from %s to %s: %s", old, folder(), error)


def move(path: Path, target: Path) -> None:
    """Moves a file with its times, and replaces none. At every moment, one of the two copies is whole."""
    if not (target.exists() and filecmp.cmp(path, target, shallow=False)):
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".hybrid-") as scratch:
            copy = Path(scratch, "copy")
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, copy)
            for file in filter(Path.is_file, [copy, *copy.rglob("*")]):
                with suppress(PermissionError), file.open("r+b") as stream:  # it may be read-only
                    os.fsync(stream.fileno())
            copy.rename(new_path().with_suffix(path.suffix) if target.exists() else target)
    (shutil.rmtree if path.is_dir() else os.unlink)(path)


def paths() -> list[Path]:
    """Lists the saved chats' files, the latest first."""
    folders = {each.resolve(): each for each in (home() / "chats", folder())}.values()
    return sorted((path for each in folders for path in each.glob("*.json")), key=stamp, reverse=True)


def recent() -> Iterator[tuple[Path, Conversation]]:
    """Yields the saved chats, the latest first. One that cannot be read gets a warning, and is left alone."""
    for path in paths():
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
            self.path = new_path()
        try:
            if not chat.turns:
                self.path.unlink(missing_ok=True)
                return
            make_folder()
            conversation.save(str(self.path), chat, self.model)
            self.seen = stamp(self.path)
        except (HybridError, OSError) as error:  # a full disk must not end the chat
            if self.warning.due(self.seen):  # again only after a write has succeeded
                log.warning("this chat is not being saved: %s; /save FILE writes it elsewhere", error)
