"""Renders a request with the model's chat template, and tokenises the text."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from hybrid.errors import ContextLengthError, ModelError, RequestError, UsageError
from hybrid.images import PlacedImage
from hybrid.request import Json, Request
from hybrid.settings import Settings
from hybrid.text.meter import spend
from hybrid.text.prompt import effort
from hybrid.text.prompt.attachments import Attachments, VisionSupport
from hybrid.text.prompt.escape import RESULT, RESULT_END, Escaper, is_result
from hybrid.text.prompt.messages import continues_last_message, normalise, with_reasoning_apart
from hybrid.text.prompt.results import Message
from hybrid.text.prompt.template import Template
from hybrid.text.tokenizer import Tokenizer, any_of, check_length, check_text
from hybrid.text.tools import Tools
from hybrid.validate import check_ids

log = logging.getLogger("hybrid")

RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
BLANK = "\ud801"  # stands for text that is filled in after rendering; like GUARD, no valid text holds it
EARLIER = f"{BLANK}reply"
THINK, THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    boundaries: tuple[int, ...] = ()  # offsets at which a message or the generation header starts
    in_reasoning: bool = False  # the reply starts inside an open <think>
    opens_reasoning: bool = False  # the model is left to open one itself
    images: tuple[PlacedImage, ...] = ()
    attachments: Attachments | None = field(default=None, compare=False, repr=False)  # for the next turn


class PromptBuilder:
    """Renders and tokenises requests for one model. Safe to share between threads.

    It learns how turns start and end by rendering a sample conversation. `end_tokens` holds the file's end
    tokens and the one with which the template ends a turn, which some files do not list.
    """

    def __init__(
        self, metadata: Mapping[str, Any], tokenizer: Tokenizer, settings: Settings, vision: VisionSupport
    ) -> None:
        self._tokenizer, self.vision = tokenizer, vision
        self.template = source = settings.chat_template or file_template(metadata)
        try:
            self._template = Template(source)
        except ValueError as error:
            if settings.chat_template:
                raise UsageError(f"the chat template is not valid Jinja: {error}") from None
            raise ModelError(
                f"the file's chat template is not valid Jinja: {error}; give another with --chat-template"
            ) from None
        detected = "qwen3_coder" if "<function=" in source else "hermes"
        self._format_given = settings.tool_format != "auto"
        self.tool_format = settings.tool_format if self._format_given else detected

        self._escaper = Escaper(tokenizer)
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        self._named = {name: tokenizer.decode([token]) for name, token in named.items() if token is not None}

        # Between an answer and the next question lie the end of one turn and the start of another.
        seam = self._try("user", "assistant", "user").partition(f"{BLANK}1")[2].partition(f"{BLANK}2")[0]
        found = list(any_of(tokenizer.control).finditer(seam))
        self.end_tokens = tokenizer.end_tokens
        if found and not seam[: found[0].start()].strip() and (len(found) > 1 or "user" not in seam):
            self.end_tokens |= {tokenizer.control[found.pop(0)[0]]}
        self._turn_start = tokenizer.control[found[0][0]] if found else None
        self._user_header = seam[found[0].start() :] if found else ""
        self._takes_late_system = (
            f"{BLANK}2" in self._try("user", "assistant", "system", "user").partition(f"{BLANK}1")[2]
        )
        self.has_thinking_switch = "enable_thinking" in self._template.variables
        self.efforts: list[str] = []  # the reasoning efforts that the template knows
        if effort.VARIABLE in self._template.variables:
            self.efforts = effort.template_levels(
                source, lambda level: bool(self._try("user", enable_thinking=True, reasoning_effort=level))
            )

    def build(self, request: Request, context_length: int, tools: Tools) -> Prompt:
        """Returns a checked request's prompt, which leaves a position free, or raises RequestError."""
        in_reasoning = opens_reasoning = False
        attachments = Attachments(self.vision, request.open_paths)
        images: tuple[PlacedImage, ...] = ()
        if (request.prompt is None) == (request.messages is None):
            raise RequestError("give either a prompt or messages", "prompt")
        if request.messages is not None:
            messages = with_defaults(normalise(request.messages, attachments), request)
            # Before the cost of rendering. A template may drop much of what the assistant wrote.
            shown = (message["content"] for message in messages if message["role"] != "assistant")
            check_length("".join(shown), context_length)
            text, in_reasoning, opens_reasoning = self._chat_text(request, messages, tools)
            tokens, images = self._lay_out(text, request, attachments, context_length)
        elif request.tools or request.template_kwargs or request.thinking:
            raise RequestError(
                "tools, thinking and template arguments need messages, not a raw prompt", "prompt"
            )
        elif isinstance(request.prompt, str):
            check_text(request.prompt, "prompt")
            tokens = self._lay_out(request.prompt, request, attachments, context_length)[0]
        else:
            ids: Any = list(request.prompt) if isinstance(request.prompt, Iterator) else request.prompt
            check_ids(ids, self._tokenizer.size, "prompt")
            tokens = [int(token) for token in (*request.context, *ids)]
        if not tokens:
            raise RequestError("the prompt is empty", "prompt")
        if len(tokens) >= context_length:
            raise ContextLengthError(len(tokens), context_length)
        return Prompt(tokens, self._boundaries(tokens), in_reasoning, opens_reasoning, images, attachments)

    def next_turn(
        self, request: Request, tools: Tools, reply_message: Json, attachments: Attachments | None = None
    ) -> Prompt | None:
        """Returns the history with this reply as the next turn will render it, up to the next message."""
        if request.messages is None or request.context:
            return None
        attachments = attachments or Attachments(self.vision, request.open_paths)
        try:
            *history, reply = normalise([*request.messages, reply_message], attachments)
            if continues_last_message(request.messages, request.constraint):
                reply["content"] = history.pop()["content"] + reply["content"]
            following = {"role": "tool" if "tool_calls" in reply else "user", "content": BLANK}
            messages = [*map(self._escaper.message, with_defaults([*history, reply], request)), following]
            text, found, _ = self._render(request, messages, tools).partition(BLANK)
            tokens, images = self._lay_out(text, request, attachments)
        except RequestError:  # the next request will be told why
            return None
        boundaries = self._boundaries(tokens)
        # Without a turn's start to stop at, leave out the tokens that may merge with the unknown text.
        tokens = tokens[: boundaries[-1] if boundaries else -2]
        return Prompt(tokens, boundaries[:-1], images=images) if found and tokens else None

    def _chat_text(self, request: Request, messages: list[Message], tools: Tools) -> tuple[str, bool, bool]:
        """Renders the conversation. Returns the text, and `Prompt`'s `in_reasoning` and `opens_reasoning`."""
        if not self.template:
            raise RequestError(
                "this model has no chat template: send a raw prompt, or give one with --chat-template",
                "messages",
            )
        messages = [*map(self._escaper.message, messages)]
        begun = messages.pop() if continues_last_message(messages, request.constraint) else {}
        if request.context:  # only what follows an earlier reply's text is new
            earlier = [{"role": "user", "content": "-"}, {"role": "assistant", "content": EARLIER}]
            text = self._render(request, earlier + messages, tools).rpartition(EARLIER)[2]
        else:
            text = self._render(request, messages, tools)
        thinking = (
            request.template_kwargs.get("enable_thinking") if request.thinking is None else request.thinking
        )
        self._check_unused(request, tools, bool(thinking))

        tail = re.search(rf"{THINK}\s*({THINK_END}\s*)?\Z", text[-64:])
        is_open = tail is not None and tail[1] is None
        content, reasoning = begun.get("content", ""), begun.get("reasoning_content", "")
        if content.lstrip().startswith(THINK):
            text = text.removesuffix(tail[0] if tail else "") + content.lstrip()
            return text, THINK_END not in content, False
        if is_open and (content or thinking is False):
            return f"{text}{reasoning.strip()}\n{THINK_END}\n\n{content}", False, False
        if is_open:
            return text + reasoning, True, False
        # Some models open their own reasoning, which a grammar would forbid.
        may_think = not tail and not content and thinking is not False and THINK in self.template
        opens = may_think and self.has_thinking_switch
        if opens and tools.constrained:
            return f"{text}{THINK}\n", True, False
        return text + content, False, opens

    def _render(self, request: Request, messages: Sequence[Message], tools: Tools) -> str:
        """Renders finished turns. A template that insists on a user's turn gets an empty one."""
        if "reasoning_content" in self.template:
            messages = [*map(with_reasoning_apart, messages)]
        first = int(messages[0]["role"] == "system")
        opened = [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]
        if messages[0]["role"] == "tool":  # Qwen's template would give it no header
            return self._run_template(request, opened, tools)
        try:
            return self._run_template(request, messages, tools)
        except RequestError:
            if any(message["role"] == "user" and not is_result(message) for message in messages):
                raise
            return self._run_template(request, opened, tools)

    def _run_template(self, request: Request, messages: Sequence[Message], tools: Tools) -> str:
        variables = self._escaper.data(request.template_kwargs, "template_kwargs")
        if taken := [name for name in RESERVED if name in variables]:
            raise RequestError(f"template arguments cannot set {taken[0]!r}", "template_kwargs")
        if request.thinking is not None:
            variables["enable_thinking"] = request.thinking
        if not isinstance(variables.get("enable_thinking", True), bool):
            raise RequestError("enable_thinking must be true or false", "template_kwargs")
        variables["tools"] = self._escaper.data(tools.shown, "tools") or None

        # Some templates refuse or move a system message in mid-conversation. Render a user's turn in its
        # place, and swap the role and text in afterwards. That turn poses as a tool result, because a real
        # user's turn would make the template drop the reasoning before it.
        stand_in = f"{RESULT}{BLANK}{RESULT_END}"
        shown, late = list(messages), []
        for index, message in enumerate(messages):
            if index and message["role"] == "system" and not self._takes_late_system:
                shown[index] = {"role": "user", "content": stand_in}
                late.append(message["content"].strip())
        spend()
        text = self._template.render(self._variables(shown) | variables)
        parts = text.split(stand_in)
        if len(parts) != len(late) + 1:
            raise RequestError(
                "the chat template cannot show a system message in mid-conversation", "messages"
            )
        for index, content in enumerate(late):
            if parts[index].endswith(self._user_header):
                parts[index] = parts[index].removesuffix(self._user_header)
                parts[index] += self._user_header.replace("user", "system")
            parts[index] += content
        return "".join(parts)

    def _variables(self, messages: Sequence[Message]) -> dict[str, Any]:
        fixed = {"add_generation_prompt": True, "tools": None, "documents": None}
        return {"messages": messages, **fixed, **self._named}

    def _try(self, *roles: str, **arguments: Any) -> str:
        """Renders a conversation whose contents are numbered blanks; empty if the template refuses it."""
        messages = [{"role": role, "content": f"{BLANK}{index}"} for index, role in enumerate(roles)]
        try:
            return self._template.render(self._variables(messages) | arguments)
        except RequestError:
            return ""

    def _check_unused(self, request: Request, tools: Tools, thinking: bool) -> None:
        """Refuses tools that could have no effect. Options that agents send to any model get a warning."""
        variables = self._template.variables
        if "tools" not in variables and tools.callable:
            if not tools.required and not self._format_given:
                raise RequestError(
                    "this model does not support tools: its chat template never shows them; leave them out, "
                    "require a call with tool_choice, or give another template with --chat-template",
                    "tools",
                )
            log.warning("the chat template does not show tools to the model; see --chat-template")
        if thinking and "enable_thinking" not in variables and THINK not in self.template:
            log.warning("thinking was asked for, but the chat template has no reasoning")
        if unused := set(request.template_kwargs) - variables - {"enable_thinking", "add_vision_id"}:
            log.warning("the chat template does not use the arguments %.200a", sorted(unused))

    def _lay_out(
        self, text: str, request: Request, attachments: Attachments, context_length: int | None = None
    ) -> tuple[list[int], tuple[PlacedImage, ...]]:
        """Encodes text with its images, after the request's `context`, or a BOS if the model wants one."""
        encode = partial(self._tokenizer.encode_prompt, context_length=context_length)
        numbered = bool(request.template_kwargs.get("add_vision_id"))
        tokens, images = attachments.lay_out(text, encode, numbered, context_length)
        bos = list(self._tokenizer.start_tokens)
        before = [int(token) for token in request.context] or ([] if tokens[:1] == bos else bos)
        return before + tokens, tuple(replace(each, start=each.start + len(before)) for each in images)

    def _boundaries(self, tokens: Sequence[int]) -> tuple[int, ...]:
        if self._turn_start is None:
            return tuple(at + 1 for at, token in enumerate(tokens[:-1]) if token in self.end_tokens)
        return tuple(at for at, token in enumerate(tokens) if token == self._turn_start and at)


def with_defaults(messages: list[Message], request: Request) -> list[Message]:
    """Adds the request's default system message and its examples, unless its `context` has them already."""
    if request.context:
        return messages
    if request.default_system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": request.default_system}, *messages]
    examples = normalise(request.examples, Attachments(VisionSupport())) if request.examples else []
    first = int(messages[0]["role"] == "system")
    return [*messages[:first], *examples, *messages[first:]]


def file_template(metadata: Mapping[str, Any]) -> str:
    source = metadata.get("tokenizer.chat_template", "")
    if not isinstance(source, str):
        raise ModelError("tokenizer.chat_template is not a string")
    if not source and str(metadata.get("general.architecture")).startswith("qwen35"):  # as Ollama stores them
        log.warning(
            "the file has no chat template; using a built-in one in Qwen3.5's format (see --chat-template)"
        )
        return Path(__file__).parent.with_name("qwen35.jinja").read_text(encoding="utf-8")
    return source
