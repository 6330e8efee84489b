"""Implements `hybrid chat`: finds the conversation to hold, and feeds it what is typed or piped."""

import sys
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hybrid.cli import conversation, flags, saved, terminal
from hybrid.cli.chat_model import ChatModel
from hybrid.cli.commands import Chat, quote_is_open
from hybrid.cli.conversation import Conversation
from hybrid.cli.files import read_lines
from hybrid.errors import HybridError, NotFoundError, UsageError


def chat(args: Namespace) -> int:
    saved.migrate()
    with closing(piped_messages()) as piped:
        return run_chat(args, piped)


def run_chat(args: Namespace, piped: Iterator[str]) -> int:
    """Holds a conversation. Piped input goes on after a failure; the first one gives the exit code."""
    path, now, typed = None, Conversation(), sys.stdin.isatty()
    if resume := getattr(args, "resume", None):
        if not (found := latest() if resume == "latest" else choose(typed, piped)):
            return 0
        path, now = found
    if not (model := args.model or now.model):
        raise UsageError("name a MODEL, or go on with a saved chat by --continue or --resume")
    own = flags.with_model_defaults(args, model, system=path is None)  # a saved chat keeps its own
    now = replace(now, **{k: v for k in ("system", "thinking") if (v := getattr(own, k)) is not None})
    loaded = ChatModel(Namespace(**vars(args) | {"model": model, "system": None, "thinking": None}))
    state = Chat(loaded, None if args.no_save else saved.Autosave(loaded.source, path), typed, args.plain)
    try:
        if not typed:
            state.open(now)
            return take_all(state, piped)
        from hybrid.cli.editor import typed_messages

        terminal.note(f"{state.session.name} on {state.session.backend}. /help lists the commands.")
        state.open(now)
        take_all(state, typed_messages())
    finally:
        state.session.close()
    return 0


def take_all(state: Chat, messages: Iterator[str]) -> int:
    code = 0
    for message in messages:
        try:
            state.take(message)
        except EOFError:
            break
        except HybridError as error:
            terminal.complain(str(error))
            code = code or error.exit_code
        except KeyboardInterrupt:
            if not state.typed:
                raise
    return code


def piped_messages() -> Generator[str, None, None]:
    """Yields each line of standard input. Lines between triple quotes are one message."""
    message = ""
    for line in read_lines("-"):
        message += line
        if not quote_is_open(message):
            yield message.rstrip("\n")
            message = ""
    if message:
        yield message.rstrip("\n")


def latest() -> tuple[Path, Conversation]:
    if not (found := next(saved.recent(), None)):
        raise NotFoundError(f"there is no saved chat in {saved.folder()}; `hybrid chat MODEL` starts one")
    return found


def choose(typed: bool, piped: Iterator[str]) -> tuple[Path, Conversation] | None:
    """Lists the saved chats, with the latest nearest the prompt, and reads the number of one, if any."""
    chats = [(path, saved.describe(path, found)) for path, found in saved.recent()]
    if not chats:
        terminal.note("There is no saved chat.")
        return None
    for number, (_, description) in reversed(list(enumerate(chats, 1))):
        terminal.say(f"{number:>3}  {description}")
    answer = terminal.question("Go on with which number?") if typed else next(piped, "").strip()
    if not answer:
        return None
    if answer not in map(str, range(1, len(chats) + 1)):
        raise UsageError(f"{answer!r:.40} is not a number from 1 to {len(chats)}")
    path = chats[int(answer) - 1][0]
    return path, conversation.load(str(path))
