"""Reads a chat's messages from a terminal, with line editing and history."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from hybrid.cli import conversation, saved, terminal
from hybrid.cli.commands import COMMANDS, quote_is_open
from hybrid.errors import HybridError

RECALLED_CHATS = 50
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


def typed_messages() -> Iterator[str]:
    """Yields messages until Ctrl-D. Pasted lines stay one message, and Alt-Enter starts a new line."""
    keys = KeyBindings()
    quoting = Condition(lambda: quote_is_open(editor.default_buffer.text)) & ~is_searching
    keys.add("enter", filter=quoting)(lambda event: event.current_buffer.insert_text("\n"))
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        [("bold", ">>> ")],
        prompt_continuation="... ",
        history=SavedMessages(),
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


class SavedMessages(History):
    """Recalls the user's messages from the latest saved chats. It keeps no copy that could outlive a chat."""

    def load_history_strings(self) -> Iterator[str]:
        for path in saved.paths()[:RECALLED_CHATS]:
            with suppress(HybridError):  # `--resume` reports it
                turns = conversation.load(str(path)).turns
                yield from (conversation.text_of(turn) for turn in turns[::-1] if turn["role"] == "user")

    def store_string(self, string: str) -> None:
        """Does nothing: `History` keeps this run's lines in memory."""
