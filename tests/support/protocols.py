"""Each chat protocol behind one signature, spoken by its vendor's own client."""

import json
from dataclasses import dataclass, field
from functools import cache

import anthropic
import ollama
import openai

from tests.support.servers import PATIENCE

WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "The weather in a city.",
        "parameters": {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}},
    },
}


@dataclass
class Answer:
    """`history` is the conversation with this answer, in the protocol's own shape."""

    reasoning: str
    content: str
    calls: list
    finish: str
    prompt_tokens: int
    cached_tokens: int | None
    history: list = field(repr=False)
    ids: list = field(default_factory=list)


@cache
def openai_client(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="unused", max_retries=0, timeout=PATIENCE)


@cache
def anthropic_client(url):
    return anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0, timeout=PATIENCE)


@cache
def ollama_client(url):
    return ollama.Client(url, timeout=PATIENCE, trust_env=False)


def call(name, arguments):
    return {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}


class Chat:
    stop, called, cut_off = "stop", "tool_calls", "length"

    def ask(self, url, history, tools=(), thinking=False, stream=False, limit=400):
        create = openai_client(url).chat.completions.create
        extra = {"chat_template_kwargs": {"enable_thinking": thinking}}
        asked = {
            "model": "any",
            "messages": history,
            "tools": list(tools),
            "temperature": 0,
            "extra_body": extra,
        }
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            options = {"include_usage": True}
            for chunk in create(**asked, max_completion_tokens=limit, stream=True, stream_options=options):
                assert all(choice.delta.content != "" for choice in chunk.choices)
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = create(**asked, max_completion_tokens=limit)
        message, calls = reply.choices[0].message, reply.choices[0].message.tool_calls or []
        return Answer(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [call(c.function.name, c.function.arguments) for c in calls],
            reply.choices[0].finish_reason,
            reply.usage.prompt_tokens,
            reply.usage.prompt_tokens_details.cached_tokens,
            [*history, message.model_dump(exclude_none=True)],
            [c.id for c in calls],
        )

    def result(self, answer, text):
        return {"role": "tool", "tool_call_id": answer.ids[0], "content": text}


class Responses:
    stop, called, cut_off = "completed", "completed", "incomplete"

    def ask(self, url, history, tools=(), thinking=False, stream=False, limit=400):
        asked = {
            "model": "any",
            "input": history,
            "tools": [{"type": "function", **tool["function"]} for tool in tools],
            "reasoning": {"effort": "high" if thinking else "none"},
            "temperature": 0,
            "max_output_tokens": limit,
        }
        if stream:
            with openai_client(url).responses.stream(**asked) as events:
                seen = list(events)
            assert [event.sequence_number for event in seen] == list(range(len(seen)))
            reply = seen[-1].response
            for index, item in enumerate(reply.output):
                deltas = [e.delta for e in seen if e.type.endswith(".delta") and e.output_index == index]
                assert "".join(deltas) == (
                    item.arguments if item.type == "function_call" else item.content[0].text
                )
        else:
            reply = openai_client(url).responses.create(**asked)
            openai.types.responses.Response.model_validate(reply.to_dict())
        calls = [item for item in reply.output if item.type == "function_call"]
        return Answer(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [call(item.name, item.arguments) for item in calls],
            reply.status,
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
            [*history, *(item.to_dict(warnings=False) for item in reply.output)],
            [item.call_id for item in calls],
        )

    def result(self, answer, text):
        return {"type": "function_call_output", "call_id": answer.ids[0], "output": text}


class Anthropic:
    stop, called, cut_off = "end_turn", "tool_use", "max_tokens"

    def ask(self, url, history, tools=(), thinking=False, stream=False, limit=400):
        functions = [tool["function"] for tool in tools]
        asked = {
            "model": "any",
            "messages": history,
            "tools": [
                {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
                for f in functions
            ],
            "thinking": {"type": "enabled", "budget_tokens": 1024} if thinking else {"type": "disabled"},
            "max_tokens": limit,
            "extra_body": {"temperature": 0},
        }
        if stream:
            with anthropic_client(url).messages.stream(**asked) as events:
                reply = events.get_final_message()
        else:
            reply = anthropic_client(url).messages.create(**asked)
            anthropic.types.Message.model_validate(reply.to_dict())
        calls = [block for block in reply.content if block.type == "tool_use"]
        return Answer(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [call(block.name, block.input) for block in calls],
            reply.stop_reason,
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.cache_read_input_tokens,
            [*history, {"role": "assistant", "content": reply.content}],
            [block.id for block in calls],
        )

    def result(self, answer, text):
        return {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": answer.ids[0], "content": text}],
        }


class Ollama:
    stop, called, cut_off = "stop", "stop", "length"

    def ask(self, url, history, tools=(), thinking=False, stream=False, limit=400):
        options = {"temperature": 0, "num_predict": limit}
        reply = ollama_client(url).chat(
            "any", history, tools=tools, think=thinking, stream=stream, options=options
        )
        parts = list(reply) if stream else [reply]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        message = ollama.Message(
            role="assistant",
            thinking="".join(part.message.thinking or "" for part in parts),
            content="".join(part.message.content for part in parts),
            tool_calls=[each for part in parts for each in part.message.tool_calls or ()],
        )
        calls = [call(each.function.name, each.function.arguments) for each in message.tool_calls]
        last = parts[-1]
        return Answer(
            message.thinking,
            message.content,
            calls,
            last.done_reason,
            last.prompt_eval_count,
            None,
            [*history, message],
        )

    def result(self, answer, text):
        return {"role": "tool", "tool_name": answer.calls[0]["name"], "content": text}


PROTOCOLS = {"chat": Chat(), "responses": Responses(), "anthropic": Anthropic(), "ollama": Ollama()}


def user(text):
    return [{"role": "user", "content": text}]


def bodies(text):
    """The least that each route which generates needs, to answer `text`."""
    return {
        "/v1/chat/completions": {"messages": user(text)},
        "/v1/completions": {"prompt": text},
        "/v1/responses": {"input": text},
        "/v1/messages": {"messages": user(text), "max_tokens": 400},
        "/api/chat": {"messages": user(text), "stream": False},
        "/api/generate": {"prompt": text, "stream": False},
        "/generate": {"prompt": text},
    }


def streamed_bodies(text):
    return {
        path.replace("/generate", "/stream/generate") if path == "/generate" else path: body
        | {"stream": True}
        for path, body in bodies(text).items()
    }


def frames(text):
    """The JSON values of an event stream, or of lines of JSON."""
    lines = (line.removeprefix("data: ") for line in text.split("\n"))
    return [json.loads(line) for line in lines if line.startswith("{")]
