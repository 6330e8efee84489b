"""Implements `hybrid chat`: a conversation, and the commands that change it."""

import re
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from hybrid.cli import conversation, flags, terminal
from hybrid.cli.conversation import Conversation
from hybrid.cli.files import read_lines
from hybrid.cli.stream import ask, timing
from hybrid.errors import HybridError, UsageError
from hybrid.request import Json, Request
from hybrid.session import Session

HELP = """\
/clear             forget the conversation, but keep the system prompt
/system [TEXT|off] show, set or remove the system prompt
/think [on|off]    turn reasoning on or off
/retry             answer the last message again
/undo              take back the last message and its reply
/save FILE         write the conversation as JSON
/load FILE         go on from a saved conversation
/help              show this
/quit              leave; so does Ctrl-D
Ctrl-C stops a reply. Alt-Enter starts a new line. Begin a message with // to send a /."""


def chat(args: Namespace) -> int:
    """Holds a conversation. Piped input goes on after a failed line; the first gives the exit code."""
    settings, request, typed = flags.settings_of(args), flags.request_of(args), sys.stdin.isatty()
    code = 0
    with Session.open(args.model, settings) as session:
        talk = Chat(session, request, Conversation(args.system or "", args.thinking), typed)
        if typed:
            from hybrid.cli.editor import typed_messages

            terminal.note(f"{session.name} on {session.backend}. /help lists the commands.")
        for line in typed_messages(talk.commands) if typed else read_lines("-"):
            try:
                talk.take(line.rstrip("\n"))
            except EOFError:
                break
            except HybridError as error:
                terminal.complain(str(error))
                code = code or error.exit_code
            except KeyboardInterrupt:
                if not typed:
                    raise
    return 0 if typed else code


class Chat:
    """Acts on each line. `now` changes only once a step has succeeded, so a failure loses nothing."""

    def __init__(self, session: Session, request: Request, now: Conversation, typed: bool) -> None:
        self.session, self.request, self.now, self.typed = session, request, now, typed
        self.unanswered: Json | None = None  # the last message, if it failed or was stopped before any answer
        self.commands: dict[str, Callable[[str], None]] = {
            "/clear": self.clear,
            "/system": self.system,
            "/think": self.think,
            "/retry": self.retry,
            "/undo": self.undo,
            "/save": self.save,
            "/load": self.load,
            "/help": lambda _: terminal.say(HELP),
            "/quit": self.quit,
            "/exit": self.quit,
        }

    def take(self, line: str) -> None:
        if command := re.fullmatch(r"(/[a-z]+)(\s.*)?", line.strip(), re.DOTALL):
            name, argument = command[1], (command[2] or "").strip()
            if name not in self.commands:
                raise UsageError(
                    f"there is no command {name}; /help lists them, and /{name} sends it as text"
                )
            if argument and name not in ("/system", "/think", "/save", "/load"):
                raise UsageError(f"{name} takes nothing after it")
            self.commands[name](argument)
        elif line.strip():
            self.unanswered = {"role": "user", "content": re.sub(r"^/(?=/[a-z])", "", line)}
            self.answer(*self.now.turns, self.unanswered)

    def answer(self, *turns: Json) -> None:
        asked = replace(self.now, turns=turns)
        reply = ask(self.session, replace(self.request, messages=asked.messages, thinking=asked.thinking))
        terminal.note(timing(self.session, reply))
        if reply.text or reply.finish_reason != "cancelled":
            self.keep(*turns, reply.message())
        if reply.finish_reason == "cancelled":
            raise KeyboardInterrupt

    def keep(self, *turns: Json) -> None:
        self.now, self.unanswered = replace(self.now, turns=turns), None

    def clear(self, _: str) -> None:
        self.keep()
        terminal.note("The conversation is cleared.")

    def system(self, text: str) -> None:
        if text:
            self.now = replace(self.now, system="" if text == "off" else text)
        terminal.note(
            f"System prompt: {self.now.system}" if self.now.system else "There is no system prompt."
        )

    def think(self, word: str) -> None:
        if word not in ("", "on", "off"):
            raise UsageError(f"/think takes on or off, not {word!r}")
        self.now = replace(self.now, thinking=word == "on" if word else not self.thinks())
        terminal.note(f"Thinking is {'on' if self.now.thinking else 'off'}.")

    def thinks(self) -> bool:
        probe = Request(messages=[{"role": "user", "content": "Hello"}], thinking=self.now.thinking)
        return self.session.prepare(probe).prompt.in_reasoning

    def retry(self, _: str) -> None:
        if self.unanswered:
            self.answer(*self.now.turns, self.unanswered)
        else:
            self.answer(*self.now.turns[: self.last_question() + 1])

    def undo(self, _: str) -> None:
        self.keep(*self.now.turns[: None if self.unanswered else self.last_question()])
        terminal.note("The last message is taken back.")

    def last_question(self) -> int:
        if self.now.last_question is None:
            raise UsageError("there is no message yet")
        return self.now.last_question

    def save(self, argument: str) -> None:
        conversation.save(file_name(argument), self.now, self.session.name)
        terminal.note(f"Saved {len(self.now.messages)} messages.")

    def load(self, argument: str) -> None:
        self.now, self.unanswered = conversation.load(file_name(argument)), None
        for turn in self.now.turns if self.typed else ():
            terminal.note(
                f"\n>>> {turn['content']}" if turn["role"] == "user" else turn["content"], dim=False
            )
        terminal.note(f"Loaded {len(self.now.messages)} messages.")

    def quit(self, _: str) -> None:
        raise EOFError


def file_name(argument: str) -> str:
    """Reads a command's file name, without the quotes that terminals put around a dropped file."""
    name = re.sub(r"""^(['"])(.*)\1$""", r"\2", argument)
    if name in ("", "-"):
        raise UsageError("name a file, as in /save chat.json or /load chat.json")
    return name
