"""Reads a chat's messages from a terminal, with line editing and history."""

import logging
import re
import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from hybrid.cli import terminal
from hybrid.cli.commands import COMMANDS, quote_is_open
from hybrid.host import home

log = logging.getLogger(__name__)

FILE_ARGUMENT = re.compile(r"""/(?!system)[a-z]+ +['"]?(.*)""")
LAST_WORD = re.compile(r"(?<!\S)(\S+)\Z")


class Completions(Completer):
    """Completes a command, a command's file name with any spaces in it, or else the last word as a path."""

    commands = WordCompleter(list(COMMANDS), sentence=True)

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        text = document.text_before_cursor
        if commands := list(self.commands.get_completions(document, complete_event)):
            yield from commands
        elif name := FILE_ARGUMENT.match(text) or LAST_WORD.search(text):
            for found in PathCompleter(expanduser=True).get_completions(Document(name[1]), complete_event):
                yield Completion(found.text + "/" * found.display_text.endswith("/"), display=found.display)


def typed_messages(remember: bool) -> Iterator[str]:
    """Yields messages until Ctrl-D. Pasted lines stay one message, and Alt-Enter starts a new line."""
    keys = KeyBindings()
    quoting = Condition(lambda: quote_is_open(editor.default_buffer.text)) & ~is_searching
    keys.add("enter", filter=quoting)(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        [("bold", ">>> ")],
        prompt_continuation="... ",
        history=open_history() if remember else InMemoryHistory(),
        completer=Completions(),
        complete_style=CompleteStyle.READLINE_LIKE,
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
        return BestEffortHistory(path)
    except OSError as error:
        log.warning("typed lines will not be remembered: %s", error)
        return InMemoryHistory()


class BestEffortHistory(FileHistory):
    def store_string(self, string: str) -> None:
        try:
            super().store_string(string)
        except OSError as error:  # a full disk must not lose the message
            log.warning("this line will not be remembered: %s", error)
