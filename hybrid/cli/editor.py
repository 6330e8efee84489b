"""Reads a chat's messages from a terminal, with line editing and history."""

import logging
import sys
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from hybrid.cli import terminal
from hybrid.host import home

log = logging.getLogger(__name__)


def typed_messages(commands: Iterable[str]) -> Iterator[str]:
    """Yields messages until Ctrl-D. Pasted lines stay one message, and Alt-Enter starts a new line."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        [("bold", ">>> ")],
        prompt_continuation="... ",
        history=open_history(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=keys,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    while True:
        try:
            yield editor.prompt()
            terminal.note("")
        except KeyboardInterrupt:
            terminal.note("Ctrl-D or /quit leaves the chat.")
        except EOFError:
            return


def open_history() -> History:
    path = home() / "history"
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        return ForgivingHistory(path)
    except OSError as error:
        log.warning("typed lines will not be remembered: %s", error)
        return InMemoryHistory()


class ForgivingHistory(FileHistory):
    def store_string(self, string: str) -> None:
        try:
            super().store_string(string)
        except OSError as error:  # a full disk must not lose the message
            log.warning("this line will not be remembered: %s", error)
