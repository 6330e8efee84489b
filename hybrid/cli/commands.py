"""Acts on each message and command of `hybrid chat`."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from hybrid.cli import conversation, terminal
from hybrid.cli.chat_model import ChatModel
from hybrid.cli.conversation import Conversation
from hybrid.cli.dropped import dropped_images, file_name, unquoted
from hybrid.cli.inputs import read_image
from hybrid.cli.saved import Autosave
from hybrid.cli.screen import ask, check_complete, filled_context, replay, timing
from hybrid.errors import ContextLengthError, HybridError, RequestError, UsageError
from hybrid.hub.catalog import text_models
from hybrid.request import Json, Request
from hybrid.session import Session

KEYS = '''\
Ctrl-C stops a reply. Tab completes commands and file names. Begin a message with // to send a /.
For several lines, press Alt-Enter, or put them between """ and """.'''
OLLAMA_SETTINGS = {"think": "think on", "nothink": "think off", "noformat": "format default"}
QUOTES = '"""'
FILL_AFTER_DROP = 0.75  # of the context. Each drop costs a whole prefill, so it frees several turns' worth.
FULL_CONTEXT_HINT = "/drop drops the oldest turns, /clear starts anew, and /set context-length N holds more"


class Chat:
    """Acts on each line. `now` changes only once a step has succeeded, so a failure loses nothing."""

    def __init__(self, loaded: ChatModel, autosave: Autosave | None, typed: bool, plain: bool) -> None:
        self.loaded, self.autosave = loaded, autosave
        self.typed, self.plain = typed, plain
        self.now = Conversation()
        self.unanswered: Json | None = None  # the last message, if it failed or was stopped before any answer
        self.images: list[Json] = []  # for the next message
        self.in_files: list[list[Json]] = []  # this conversation's messages at each /save and /load

    @property
    def session(self) -> Session:
        return self.loaded.session

    def open(self, chat: Conversation) -> None:
        """Goes on from a conversation, and shows it to someone who is typing."""
        self.now, self.unanswered, self.images, self.in_files = chat, None, [], [chat.messages]
        for turn in chat.turns if self.typed else ():
            if turn["role"] == "user":
                terminal.note(f"\n>>> {conversation.text_of(turn)}\n", dim=False)
            else:
                replay(conversation.text_of(turn), self.plain)
        if chat.turns and chat.turns[-1]["role"] == "user":
            self.now, last = replace(chat, turns=chat.turns[:-1]), chat.turns[-1]
            if isinstance(parts := last["content"], list) and all(part["type"] != "text" for part in parts):
                self.images = list(parts)
                terminal.note(f"Your next message will have {len(parts)} image(s).")
            else:
                self.unanswered = last
                terminal.note("The last message has no reply; /retry answers it.")

    def take(self, line: str) -> None:
        if command := re.fullmatch(r"(/[a-z]+|/\?)(\s.*)?", line.strip(), re.DOTALL):
            name, argument = command[1], (command[2] or "").strip()
            if not (known := COMMANDS.get(SYNONYMS.get(name, name))):
                raise UsageError(f"there is no command {name}; see /help, or send it as text: /{name}")
            if argument and not known.argument:
                raise UsageError(f"{name} takes nothing after it")
            known.act(self, argument)
        elif (text := unquote(re.sub(r"^/(?=/[a-z?])", "", line))).strip():
            self.send(text)

    def send(self, text: str) -> None:
        """Sends a message, with the images whose paths are in it. Paths alone wait for the next message."""
        rest, names = dropped_images(text)
        if names and rest and (refusal := self.session.prompt_builder.vision.refusal):
            terminal.complain(f"{names[0]} is sent as a path, and not as an image: {refusal}", "warning")
        elif names:
            self.attach(names)
            if not (text := rest):
                return
        content = [*self.images, {"type": "text", "text": text}] if self.images else text
        self.unanswered, self.images = {"role": "user", "content": content}, []
        self.record()
        self.answer(*self.now.turns, self.unanswered)

    @property
    def turns(self) -> tuple[Json, ...]:
        return (*self.now.turns, self.unanswered) if self.unanswered else self.now.turns

    def request_for(self, turns: Sequence[Json]) -> Request:
        # The chat page marks a message as `omitted` to keep it without sending it.
        asked = replace(self.now, turns=tuple(t for t in turns if not t.get("omitted")))
        return replace(self.loaded.request, messages=asked.messages, thinking=asked.thinking)

    def answer(self, *turns: Json) -> None:
        try:
            request = self.request_for(turns)
            reply = ask(self.session, request, plain=self.plain or bool(request.constraint))
        except ContextLengthError as error:
            if not (count := self.turns_to_drop(turns)):
                raise
            full = f"the conversation has filled the context length of {error.context_length} tokens"
            if not self.offer_drop(count, full):
                raise RequestError(f"{full}: {FULL_CONTEXT_HINT}; /retry then answers your message") from None
            return
        terminal.note(timing(self.session, reply))
        if reply.text or reply.finish_reason != "cancelled":
            self.keep(*turns, reply.message())
        if reply.finish_reason == "cancelled":
            raise KeyboardInterrupt
        check_complete(self.session, request, reply)
        if filled_context(self.session, reply):
            count = self.turns_to_drop(turns)
            if not (count and self.offer_drop(count, "the reply has filled the context")):
                terminal.note(f"The context is full: {FULL_CONTEXT_HINT}.", dim=False)

    def offer_drop(self, count: int, cause: str) -> bool:
        """Asks someone who is typing whether to drop turns and answer again, and returns whether it did."""
        question = f"{cause.capitalize()}. Drop the oldest {count} turn(s) and answer again?"
        if agreed := self.typed and terminal.confirm(question):
            self.drop(str(count))
            self.retry("")
        return agreed

    def turns_to_drop(self, turns: Sequence[Json]) -> int:
        """Counts the oldest turns that must go to make room. It is 0 if dropping them all would not help."""

        def tokens_from(start: int) -> int:
            try:
                return len(self.session.prepare(self.request_for(turns[start:])).prompt.tokens)
            except ContextLengthError:
                return self.session.context_length

        starts, length = questions(turns)[1:], self.session.context_length
        if not starts or tokens_from(starts[-1]) >= length:
            return 0
        return 1 + bisect_left(
            starts[:-1], True, key=lambda start: tokens_from(start) <= FILL_AFTER_DROP * length
        )

    def drop(self, number: str) -> None:
        starts = questions(self.turns)
        if len(starts) < 2:
            raise UsageError("there is no earlier turn to drop")
        if number and number not in map(str, range(1, len(starts))):
            raise UsageError(f"/drop takes a number of turns from 1 to {len(starts) - 1}, not {number!r}")
        count = int(number or self.turns_to_drop(self.turns[: starts[-1] + 1]) or 1)
        self.now = replace(self.now, turns=self.now.turns[starts[count] :])
        self.record(new=True)
        kept = " The whole conversation stays saved; --resume lists it." if self.autosave else ""
        terminal.note(f"Dropped the oldest {count} turn(s).{kept}")

    def keep(self, *turns: Json, new: bool = False) -> None:
        self.now, self.unanswered = replace(self.now, turns=turns), None
        self.record(new)

    def record(self, new: bool = False) -> None:
        """Saves the conversation. With `new` it gets another file, and the present one stays as it is."""
        if self.autosave:
            self.autosave.write(replace(self.now, turns=self.turns), new)

    def clear(self, _: str) -> None:
        self.now, self.images, self.in_files = replace(self.now, title=""), [], []
        self.keep(new=True)
        terminal.note("The conversation is cleared.")

    def system(self, text: str) -> None:
        if text:
            self.now = replace(self.now, system="" if text == "off" else unquote(text))
            self.record()
        terminal.note(f"System prompt: {self.now.system or 'none'}")

    def think(self, word: str) -> None:
        if word not in ("", "on", "off"):
            raise UsageError(f"/think takes on or off, not {word!r}")
        self.now = replace(self.now, thinking=word == "on" if word else not self.thinks())
        self.record()
        terminal.note(f"Thinking is {'on' if self.now.thinking else 'off'}.")

    def thinks(self) -> bool:
        greeting = [{"role": "user", "content": "Hello"}]
        probe = replace(self.loaded.request, messages=greeting, thinking=self.now.thinking)
        return self.session.prepare(probe).prompt.in_reasoning

    def model(self, argument: str) -> None:
        if argument:
            # `--base` and `--mmproj` named files of the previous model.
            self.loaded.change(model=unquoted(argument), base=None, mmproj=None)
            if self.autosave:
                self.autosave.model = self.loaded.source
            self.record()
        else:
            terminal.note(f"On this machine: {', '.join(each.name for each in text_models())}.")
        terminal.note(f"The model is {self.session.name}, on {self.session.backend}.")

    def set(self, argument: str) -> None:
        """Sets an option. Ollama's `/set parameter NAME VALUE`, `/set nothink` and the like work too."""
        match re.sub(r"^parameter\s+", "", OLLAMA_SETTINGS.get(argument, argument)).split(maxsplit=1):
            case ["system", text]:
                return self.system(text)
            case ["think" | "thinking", text]:
                return self.think(text)
            case [name, text]:
                self.loaded.set(name, re.sub(r'^"(.*)"$', r"\1", text))
            case [name]:
                raise UsageError(f"/set {name} needs a value, as in /set temperature 0.5")
        shown = (f"{name} {getattr(value, 'kind', value)}" for name, value in self.loaded.options().items())
        return terminal.note(f"Options: {', '.join(shown) or 'all are the defaults'}.")

    def retry(self, _: str) -> None:
        self.answer(*self.turns[: self.last_question() + 1])

    def image(self, argument: str) -> None:
        self.attach([file_name(argument, "/image photo.jpg")])

    def attach(self, names: Sequence[str]) -> None:
        if refusal := self.session.prompt_builder.vision.refusal:
            raise RequestError(f"this model takes no images: {refusal}")
        self.images += [read_image(name) for name in names]
        terminal.note(f"Attached {', '.join(names)}. The message has {len(self.images)} image(s).")

    def undo(self, _: str) -> None:
        if self.images:
            self.images.pop()
            terminal.note("The image is taken back.")
            return
        self.keep(*self.turns[: self.last_question()])
        terminal.note("The last message is taken back.")

    def last_question(self) -> int:
        if not (starts := questions(self.turns)):
            raise UsageError("there is no message yet")
        return starts[-1]

    def save(self, argument: str) -> None:
        waiting = [{"role": "user", "content": self.images}] if self.images else []
        whole = replace(self.now, turns=(*self.turns, *waiting))
        name = file_name(argument, "/save chat.json")
        if self.would_lose(name, whole):
            problem = f"{name} holds another chat"
            if not self.typed:
                raise HybridError(f"{problem}; choose another name, or delete it first")
            if not terminal.confirm(f"{problem}. Replace it?"):
                terminal.note("Nothing is saved.")
                return
        conversation.save(name, whole, self.session.name)
        self.in_files.append(whole.messages)
        terminal.note(f"Saved {len(whole.messages)} messages.")

    def would_lose(self, name: str, whole: Conversation) -> bool:
        """Says whether the file holds a chat that is no earlier state of this one."""
        with suppress(HybridError):  # saving refuses any other kind of file
            if os.path.isfile(os.path.expanduser(name)):
                held = conversation.load(name).messages
                return held not in self.in_files and held != whole.messages[: len(held)]
        return False

    def load(self, argument: str) -> None:
        loaded = conversation.load(file_name(argument, "/load chat.json"))
        self.open(loaded)
        self.record(new=True)
        terminal.note(f"Loaded {len(loaded.messages)} messages.")

    def help(self, _: str) -> None:
        rows = ((f"{name} {each.argument}", each.summary) for name, each in COMMANDS.items())
        terminal.say(f"{terminal.table(*rows)}\n{KEYS}")

    def quit(self, _: str) -> None:
        raise EOFError


class Command(NamedTuple):
    act: Callable[[Chat, str], None]
    argument: str
    summary: str


COMMANDS = {
    "/clear": Command(Chat.clear, "", "start a new conversation, with the same system prompt"),
    "/system": Command(Chat.system, "[TEXT|off]", "show, set or remove the system prompt"),
    "/think": Command(Chat.think, "[on|off]", "turn reasoning on or off"),
    "/model": Command(Chat.model, "[MODEL]", "list the models, or go on with another"),
    "/set": Command(Chat.set, "[NAME VALUE]", "show the options, or set one, as in /set temperature 0.5"),
    "/retry": Command(Chat.retry, "", "answer the last message again"),
    "/undo": Command(Chat.undo, "", "take back the last message and its reply"),
    "/drop": Command(Chat.drop, "[N]", "drop the N oldest turns, or enough to make room"),
    "/image": Command(Chat.image, "FILE", "send an image with the next message"),
    "/save": Command(Chat.save, "FILE", "write the conversation as JSON"),
    "/load": Command(Chat.load, "FILE", "go on from a saved conversation"),
    "/help": Command(Chat.help, "", "show this; so does /?"),
    "/quit": Command(Chat.quit, "", "leave; so do /bye and Ctrl-D"),
}
SYNONYMS = {"/?": "/help", "/exit": "/quit", "/bye": "/quit"}


def questions(turns: Sequence[Json]) -> list[int]:
    """Returns the index of each of the user's messages."""
    return [index for index, turn in enumerate(turns) if turn["role"] == "user"]


def quote_is_open(text: str) -> bool:
    """Says whether a message or a system prompt starts with triple quotes, and has not closed them."""
    text = re.sub(r"^/(set\s+)?system\s+", "", text.strip())
    rest = text[len(QUOTES) :]
    return text.startswith(QUOTES) and not rest.endswith(QUOTES) and QUOTES not in rest.partition("\n")[0]


def unquote(text: str) -> str:
    quoted = re.fullmatch(rf"\s*{QUOTES}\n?(.*?)\n?{QUOTES}\s*", text, re.DOTALL)
    return quoted[1] if quoted else text
