"""Checks messages as agents send them, and puts them in the form that templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from hybrid.errors import RequestError
from hybrid.request import Constraint, Json

MAX_MESSAGES = 10_000
MAX_ARGUMENT_MARKS = 200_000  # commas and opening brackets in all the arguments that come as JSON text
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
ROLES |= {"tool": "tool", "function": "tool"}
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}

# Claude Code starts its system prompt with this line, and changes it with every request.
BILLING_LINE = re.compile(r"(?m)\A\s*x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\n]*(?:;|$))+ *|.*)\s*")

Message = dict[str, Any]


def normalise(messages: Sequence[Json]) -> list[Message]:
    """Returns messages with four roles, string content, parsed arguments and one leading system message."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError("messages must be a list of at least one message", "messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"{len(messages)} messages pass the limit of {MAX_MESSAGES}", "messages")
    result = [normalise_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    parse_arguments([call["function"] for message in result for call in message.get("tool_calls", ())])
    leading = next(
        (index for index, message in enumerate(result) if message["role"] != "system"), len(result)
    )
    if leading > 1:
        texts = (message["content"] for message in result[:leading])
        result[:leading] = [{"role": "system", "content": "\n\n".join(filter(None, texts))}]
    return result


def normalise_message(message: Json, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content", "messages")
    role = message.get("role")
    if not isinstance(role, str) or role not in ROLES:
        raise RequestError(f"{where} has the role {role!a:.80}; use one of {', '.join(ROLES)}", "messages")
    if message.get("images"):
        raise RequestError(f"{where} holds images, which are not supported: send text only", "messages")
    result = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    result["role"] = role = ROLES[role]
    texts = content_texts(message.get("content"), where)
    if role == "system":
        texts = [BILLING_LINE.sub("", text) for text in texts]
    result["content"] = content = "".join(texts)
    if role != "assistant":
        return result

    reasoning = result.get("reasoning_content", result.get("reasoning", result.get("thinking")))
    if reasoning is None and "</think>" in content and not re.search(r"\A\s*<think>|\n</think>\n", content):
        reasoning = ""  # or the template would take everything before a mere mention for reasoning
    if reasoning is not None:
        result["reasoning_content"] = "".join(content_texts(reasoning, f"the reasoning of {where}"))
    calls = message.get("tool_calls") or ([result["function_call"]] if "function_call" in result else [])
    if not isinstance(calls, list | tuple):
        raise RequestError(f"{where}.tool_calls must be a list", "messages")
    if calls:
        result["tool_calls"] = [normalise_call(call, f"{where}.tool_calls") for call in calls]
    return result


def content_texts(content: Any, where: str) -> list[str]:
    if content is None:
        return []
    texts = []
    for part in content if isinstance(content, list | tuple) else [content]:
        text = part
        if isinstance(part, Mapping):
            kind = str(part.get("type", next(iter(part), "text")))
            if kind not in TEXT_PARTS:
                raise RequestError(
                    f"{where} holds a part of type {kind!a:.80}; images, audio and files are not supported: "
                    "send text only",
                    "messages",
                )
            text = part.get(TEXT_PARTS[kind])
        if not isinstance(text, str):
            raise RequestError(f"the content of {where} must be a string or a list of text parts", "messages")
        texts.append(text)
    return texts


def normalise_call(call: Any, where: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"each of {where} must name a function", "messages")
    arguments = function.get("arguments") or {}
    outer = call if "function" in call else {}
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
        if isinstance(function["arguments"], str):
            function["arguments"] = closed_json(function["arguments"])
        if not isinstance(function["arguments"], Mapping):
            raise RequestError(
                f"the arguments of {function['name']!a:.80} must be a JSON object, or a string holding one",
                "messages",
            )


def closed_json(text: str) -> Any:
    """Parses arguments, closing JSON that was cut off. Refusing such a call would end the conversation."""
    for ending in ("", '"}', "}", "null}"):
        try:
            value = json.loads(text.strip() + ending or "{}", strict=False)
            return {} if value is None else value
        except (ValueError, RecursionError):
            continue
    return {"arguments": text} if text.lstrip().startswith("{") else None


def continues_last_message(messages: Sequence[Any], constraint: Constraint | None) -> bool:
    """Returns whether the reply continues the last message, rather than starting a new turn.

    It continues an assistant's message that follows another message and makes no call. A constrained
    answer has to match from its first character, so it never does. The messages need not be checked yet.
    """
    last = messages[-1] if len(messages) > 1 else None
    if constraint is not None or not isinstance(last, Mapping) or last.get("role") != "assistant":
        return False
    return not last.get("tool_calls") and last.get("function_call") is None
