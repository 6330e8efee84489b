"""Describes the flags and the HTTP replies of a build of hybrid, so that two builds can be compared.

`data/flags.json` and `data/replies.json` hold what these functions returned for commit dc662a5, which
includes all that they returned for 7803c09.
"""

import json
import re
from argparse import ArgumentParser

HELLO = [{"role": "user", "content": "Hello"}]
ASK = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
SCORES = {"logprobs": True, "top_logprobs": 1}
THINKING = {"type": "enabled", "budget_tokens": 1024}

# Each of these is sent whole and streamed.
GENERATING = {
    "/v1/chat/completions text": {"messages": HELLO, "stream_options": {"include_usage": True}, **SCORES},
    "/v1/chat/completions call": {"messages": ASK, "tools": TOOLS},
    "/v1/chat/completions cut": {"messages": HELLO, "max_tokens": 2, "n": 2},
    "/v1/completions text": {"prompt": "Hi", "max_tokens": 3, "stream_options": {"include_usage": True}},
    "/v1/completions echo": {"prompt": "Hi there", "max_tokens": 2, "echo": True, "logprobs": 1},
    "/v1/responses text": {"input": HELLO, "top_logprobs": 1, "include": ["message.output_text.logprobs"]},
    "/v1/responses call": {"input": ASK, "tools": [{"type": "function", **FUNCTION}]},
    "/v1/responses cut": {"input": HELLO, "max_output_tokens": 2},
    "/v1/messages text": {"messages": HELLO, "max_tokens": 2000, "stop_sequences": ["help"]},
    "/v1/messages call": {
        "messages": ASK,
        "max_tokens": 2000,
        "thinking": THINKING,
        "tools": [{"name": "get_weather", "description": "The weather in a city.", "input_schema": CITY}],
    },
    "/api/chat text": {"messages": HELLO, **SCORES},
    "/api/chat call": {"messages": ASK, "tools": TOOLS, "think": True},
    "/api/generate text": {"prompt": "Hello", "think": True, **SCORES},
    "/completion text": {"prompt": "Hi", "n_predict": 3, "n_probs": 1, "return_tokens": True},
    "/infill text": {"input_prefix": "one", "input_suffix": "three", "n_predict": 3},
}
OTHERS = {
    "/generate": {"prompt": "Hi", "max_tokens": 3},
    "/stream/generate": {"prompt": "Hi", "max_tokens": 3},
    "/tokenize": {"text": "Hi"},
    "/detokenize": {"token_ids": [70]},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/batch/generate": {"prompts": ["Hi"], "max_tokens": 3},
    "/batch/tokenize": {"texts": ["Hi"]},
    "/apply-template": {"messages": HELLO},
    "/api/show": {"model": "demo"},
    "/api/chat load": {"model": "demo", "messages": []},
    "/api/generate load": {"model": "demo"},
}
EMBEDDING = {
    "/v1/embeddings": {"input": ["Hi"]},
    "/v1/embeddings base64": {"input": "Hi", "encoding_format": "base64"},
    "/api/embed": {"input": ["Hi"]},
    "/api/embeddings": {"prompt": "Hi"},
}
GETS = (
    "/ /health /health/live /health/ready /ready /metrics /props /v1/models /v1/models/demo "
    "/v1/health /models /docs /api/tags /api/ps /api/version /v1/absent /v1/messages /api/absent"
)
REFUSED = "/v1/chat/completions /v1/completions /v1/responses /v1/messages /api/chat /api/generate /generate"
# The values of these keys are pinned too.
LABELS = {"type", "object", "role", "finish_reason", "stop_reason", "done_reason", "code"}
SCALARS = {bool: "boolean", int: "number", float: "number"}
FREE_KEYS = {"top_logprobs"}  # a completion's is keyed by token text


def requests():
    """Returns each request's body by its name, which begins with its path. A GET has None."""
    found = dict.fromkeys(GETS.split()) | OTHERS | EMBEDDING
    found |= {f"{path} refused": {"prompt": 1.5, "messages": 1, "input": 1} for path in REFUSED.split()}
    for name, body in GENERATING.items():
        whole = {key: value for key, value in body.items() if key != "stream_options"}
        found |= {name: whole | {"stream": False}, f"{name} streamed": body | {"stream": True}}
    return found


def model_for(name):
    """Says which variant of the demo model a request is for."""
    return "embedder" if name in EMBEDDING else "coder" if name.startswith("/infill") else "demo"


def route_facts(client):
    """Returns each method and path that the server describes, with `{}` for a path's parameter."""
    paths = client.get("/openapi.json").json()["paths"]
    return {f"{method} {re.sub('{.*}', '{}', path)}" for path in paths for method in paths[path]}


def reply_facts(client, name):
    """Sends one request to a server of its model, and returns its status, media type and fields."""
    path, body = name.split()[0], requests()[name]
    response = client.get(path) if body is None else client.post(path, json=body)
    media = response.headers["content-type"].partition(";")[0]
    facts, event = {f"status {response.status_code}", media}, ""
    if media == "application/json":
        return facts | set(fields(response.json()))
    for line in response.text.split("\n") if media != "text/html" else ():
        if line.startswith("event: "):
            event = line.removeprefix("event: ") + " "
        elif line.startswith(("{", "data: {")):
            facts |= {event + field for field in fields(json.loads(line.removeprefix("data: ")))}
        elif line.startswith(("data: ", "# TYPE hybrid_")):
            facts.add(line)
    return facts


def fields(value, path=""):
    """Yields the path and the JSON type of every leaf, such as `.choices[].index: number`."""
    key = path.removesuffix("[]").rpartition(".")[2]
    if isinstance(value, dict) and value:
        for name, item in value.items():
            free = key in FREE_KEYS and "logprob" not in value
            yield from fields(item, f"{path}.{'*' if free else name}")
    elif isinstance(value, list) and value:
        for item in value:
            yield from fields(item, path + "[]")
    elif isinstance(value, str):
        yield f"{path}: {json.dumps(value) if key in LABELS else 'string'}"
    else:
        yield f"{path}: {SCALARS.get(type(value)) or json.dumps(value)}"


def flag_facts(verb):
    """Returns a verb's flags, each with whether it takes a value and with each of its choices."""
    parser, facts = ArgumentParser(), set()
    for declare in verb.flags:
        declare(parser)
    for action in parser._actions:
        for name in action.option_strings or [action.metavar or action.dest]:
            facts.add(f"{name} VALUE" if action.option_strings and action.nargs != 0 else name)
            facts |= {f"{name} {choice}" for choice in action.choices or ()}
    return facts
