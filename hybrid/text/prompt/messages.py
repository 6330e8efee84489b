"""Checks messages as agents send them, and puts them in the form that templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.errors import RequestError
from hybrid.request import Constraint, Json
from hybrid.text.meter import spend
from hybrid.text.prompt.attachments import Attachments
from hybrid.text.prompt.content import joined, read_content, split_reasoning
from hybrid.text.prompt.results import Message, in_call_order
from hybrid.text.schema import as_list

MAX_MESSAGES = 10_000
MAX_ARGUMENT_MARKS = 200_000  # commas and opening brackets in all the arguments that come as JSON text
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
ROLES |= {"tool": "tool", "function": "tool"}

# Claude Code starts its system prompt with this line, and changes it with every request.
BILLING_LINE = re.compile(r"(?m)\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*(?:;|$))+ *|.*)\s*")


def normalise(messages: Sequence[Json], attachments: Attachments) -> list[Message]:
    """Returns messages with four roles, string content, parsed arguments and one leading system message.

    Tool results come in the order of their calls. Parts that are not text go into `attachments`.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"{len(messages)} messages pass the limit of {MAX_MESSAGES}", "messages")
    newest = unanswered_question(messages)
    result = [
        normalise_message(message, f"messages[{index}]", attachments, index == newest)
        for index, message in enumerate(messages)
    ]
    parse_arguments([call["function"] for message in result for call in message.get("tool_calls", ())])
    leading = next(
        (index for index, message in enumerate(result) if message["role"] != "system"), len(result)
    )
    if leading > 1:
        texts = (message["content"] for message in result[:leading])
        result[:leading] = [{"role": "system", "content": "\n\n".join(filter(None, texts))}]
    return in_call_order(result)


def with_images(messages: Sequence[Json], images: Any) -> list[Json]:
    """Returns the messages, with more images in the last."""
    if not isinstance(messages, list | tuple) or not messages or role_of(last := messages[-1]) is None:
        raise RequestError("images need a last message to go with", "images")
    return [*messages[:-1], {**last, "images": [*as_list(last.get("images")), *as_list(images)]}]


def role_of(message: Any) -> str | None:
    """Returns which of the four roles a message has, however it is spelt. None if it has none."""
    role = message.get("role") if isinstance(message, Mapping) else None
    return ROLES.get(role.lower()) if isinstance(role, str) else None


def unanswered_question(messages: Sequence[Json]) -> int | None:
    """Returns the index of the last user message, unless a whole turn of the assistant's follows it."""
    for index in reversed(range(len(messages) - continues_last_message(messages, None))):
        if (role := role_of(messages[index])) in ("user", "assistant"):
            return index if role == "user" else None
    return None


def normalise_message(message: Json, where: str, attachments: Attachments, is_new: bool) -> Message:
    spend()
    if not isinstance(message, Mapping):
        raise RequestError.at(where, "must be an object with a role and content")
    if (role := role_of(message)) is None:
        raise RequestError.at(
            where, f"has the role {message.get('role')!a:.80}; use one of {', '.join(ROLES)}"
        )
    result = {k: v for k, v in message.items() if v is not None and k not in ("tool_calls", "images")}
    content = read_content(message.get("content"), where, role, attachments, is_new, message.get("images"))
    texts = [BILLING_LINE.sub("", text) for text in content.texts] if role == "system" else content.texts
    result |= {"role": role, "content": joined(texts)}
    if role != "assistant":
        return result

    given = result.get("reasoning_content", result.get("reasoning", result.get("thinking")))
    if given is not None or content.thoughts:
        if isinstance(given, Mapping):
            given = {**given, "type": "reasoning"}
        apart = read_content(given, f"{where}.reasoning", role, attachments)
        result["reasoning_content"] = joined(apart.texts + apart.thoughts) or joined(content.thoughts)
    calls = message.get("tool_calls") or ([result["function_call"]] if "function_call" in result else [])
    if not isinstance(calls, list | tuple):
        raise RequestError.at(f"{where}.tool_calls", "must be a list")
    if calls:
        result["tool_calls"] = [normalise_call(call, f"{where}.tool_calls") for call in calls]
    return result


def with_reasoning_apart(message: Message) -> Message:
    """Moves the reasoning in a past reply's text to `reasoning_content`, where templates look for it."""
    if message["role"] != "assistant" or "think>" not in (text := message["content"]):
        return message
    given = message.get("reasoning_content")
    if given and not text.lstrip().startswith("<think>"):
        return message
    # Set even when empty, or the template would take everything before a mere mention for reasoning.
    reasoning, answer = split_reasoning(text)
    return message | {"reasoning_content": given or reasoning, "content": answer}


def normalise_call(call: Any, where: str) -> Message:
    key = "custom" if isinstance(call, Mapping) and "custom" in call else "function"
    function = call.get(key, call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError.at(where, "must each name a function")
    arguments = {"input": function.get("input")} if key == "custom" else function.get("arguments")
    outer = call if "function" in call else {"id": call["id"]} if "id" in call else {}
    return {"type": "function", **outer, "function": {"name": function["name"], "arguments": arguments}}


def parse_arguments(functions: Sequence[Message]) -> None:
    """Parses each call's arguments in place. Their size is checked first, since parsing holds the GIL."""
    texts = [function["arguments"] for function in functions if isinstance(function["arguments"], str)]
    if sum(text.count(mark) for text in texts for mark in ",[{") > MAX_ARGUMENT_MARKS:
        raise RequestError(
            f"the tool calls' arguments pass the limit of {MAX_ARGUMENT_MARKS} commas and opening brackets",
            "messages",
        )
    for function in functions:
        value = function["arguments"]
        for _ in range(2):  # some clients encode them twice
            value = closed_json(value) if isinstance(value, str) else value
        # Templates need an object, and refusing an old call would end the conversation.
        function["arguments"] = (
            value if isinstance(value, Mapping) else {} if value in (None, []) else {"arguments": value}
        )


def closed_json(text: str) -> Any:
    """Parses arguments, closing JSON that was cut off. Text that is not JSON is returned as it is."""
    for ending in ("", '"}', "}", "null}"):
        try:
            return json.loads(text.strip() + ending or "{}", strict=False)
        except (ValueError, RecursionError):
            continue
    return text


def continues_last_message(messages: Sequence[Any], constraint: Constraint | None) -> bool:
    """Returns whether the reply continues the last message, rather than starting a new turn.

    It continues an assistant's message that follows another message and makes no call. A constrained
    answer has to match from its first character, so it never does. The messages need not be checked yet.
    """
    if constraint is not None or len(messages) < 2 or role_of(last := messages[-1]) != "assistant":
        return False
    return not last.get("tool_calls") and last.get("function_call") is None
