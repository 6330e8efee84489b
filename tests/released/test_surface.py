"""Programs written for commits 7803c09 and dc662a5 keep working: no name, flag, route or field may go."""

import json
import threading
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from pathlib import Path

import pytest

import hybrid
from hybrid.cli.parser import VERBS, parse
from hybrid.hub import DEMO
from hybrid.modelfile.header import read_gguf
from tests.released import probes
from tests.support.models import rewrite
from tests.support.servers import local_client, serving

FLAGS, ROUTES, REPLIES = (
    json.loads((Path(__file__).with_name("data") / name).read_bytes())
    for name in ("flags.json", "routes.json", "replies.json")
)
NAMES = """Constraint ContextLengthError Embedded Finished HybridError ModelError OutOfMemoryError Progress
    PromptScored Reasoning Reply RequestError Score Session Started Text Token ToolArguments ToolCall ToolEnd
    ToolStart UsageError load"""
SETTINGS = {
    "backend": "auto",
    "gpu": False,
    "device": 0,
    "threads": 1,
    "context_length": 16384,
    "kv_type": "f16",
    "offline": True,
    "chat_template": None,
    "tool_format": "auto",
    "cache_ram": 0,
    "cache_disk": 0,
    "draft": "off",
    "draft_max": None,
    "draft_backend": None,
    "draft_device": None,
    "gpu_layers": None,
    "cpu_experts": None,
    "gpu_memory": None,
    "parallel": 1,
    "mmproj": None,
    "images": True,
    "image_tokens": 1024,
}
OPTIONS = {
    "temperature": 0,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repeat_penalty": 1,
    "repeat_last_n": 8,
    "repeat_slope": 0,
    "logit_bias": {1: -1.0},
    "seed": 1,
    "max_tokens": 100,
    "stop": "never",
    "ignore_eos": False,
    "n": 2,
    "logprobs": 1,
    "prompt_logprobs": True,
    "cancel": threading.Event(),
    "stream": False,
}
CHAT_OPTIONS = {
    "tools": probes.TOOLS,
    "tool_choice": "required",
    "tool_name": "get_weather",
    "parallel_tool_calls": False,
    "thinking": True,
    "thinking_budget": 50,
    "template_kwargs": {},
    "reasoning_effort": None,
    "allowed_tools": None,
    "images": [],
    "open_paths": False,
}
MEAN_POOLING = {"qwen35.pooling_type": 1}
EVENTS = {
    "Started": "prompt_tokens cached_tokens",
    "Progress": "read total picture",
    "PromptScored": "scores",
    "Token": "id part score.token score.logprob score.top",
    "Reasoning": "text",
    "Text": "text",
    "ToolStart": "index name",
    "ToolArguments": "index text",
    "ToolEnd": "index",
    "Finished": """reason stop completion_tokens reasoning_tokens accepted_draft_tokens rejected_draft_tokens
        prefill_seconds decode_seconds""",
}


@pytest.fixture(scope="module")
def session():
    with hybrid.load(model="demo", **SETTINGS) as session:
        yield session


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The demo model, and copies of it that fill in the middle and that embed."""
    folder, tokens = (
        tmp_path_factory.mktemp("variants"),
        list(read_gguf(DEMO).metadata["tokenizer.ggml.tokens"]),
    )
    markers = {"pre": "<tool_call>", "suf": "</tool_call>", "mid": "<tool_response>"}
    fim = {f"tokenizer.ggml.fim_{key}_token_id": tokens.index(text) for key, text in markers.items()}
    return {
        "demo": "demo",
        "coder": rewrite(DEMO, folder / "coder.gguf", lambda keys, _: keys.update(fim)),
        "embedder": rewrite(DEMO, folder / "embedder.gguf", lambda keys, _: keys.update(MEAN_POOLING)),
    }


@pytest.fixture(scope="module")
def clients(models):
    with ExitStack() as stack:
        opening = (partial(hybrid.load, path, gpu=False, threads=1, cache_disk=0) for path in models.values())
        urls = [stack.enter_context(serving(each)) for each in opening]
        yield dict(
            zip(models, (stack.enter_context(local_client(base_url=url)) for url in urls), strict=True)
        )


def missing(value, names):
    """Returns those of the dotted attribute names that `value` lacks."""
    absent = []
    for name in names.split():
        try:
            attrgetter(name)(value)
        except AttributeError:
            absent.append(name)
    return absent


def test_every_released_name_is_exported():
    assert set(NAMES.split()) <= set(hybrid.__all__)
    assert missing(hybrid, NAMES + " __version__") == []


def test_a_session_and_its_replies_keep_their_keywords_and_attributes(session):
    names = "name context_length backend on_gpu fallback_reason busy defaults drafting tokenizer close"
    assert missing(session, f"{names} placement embed") == []
    reply = session.chat(messages=probes.ASK, **OPTIONS, **CHAT_OPTIONS)
    names = "prompt_tokens cached_tokens prompt_scores text reasoning token_ids finish_reason message"
    assert missing(reply, names) == []
    assert missing(reply.choices[1], "text reasoning tool_calls tokens finished message") == []
    (call,) = reply.tool_calls
    assert (call.name, json.loads(call.arguments), call.complete) == ("get_weather", {"city": "Paris"}, True)
    constraint = hybrid.Constraint(kind="choice", value=["yes"])
    assert session.generate(prompt="Well?", constraint=constraint, **OPTIONS).text == "yes"


def test_events_keep_their_fields(session):
    events = [
        *session.chat(probes.ASK, tools=probes.TOOLS, thinking=True, logprobs=1, stream=True),
        *session.chat("Hello", logprobs=1, prompt_logprobs=True, stream=True),
    ]
    for name, fields in EVENTS.items():
        assert missing(next(e for e in events if isinstance(e, getattr(hybrid, name))), fields) == []


def test_an_embedding_keeps_its_keywords_and_its_event(models):
    with hybrid.load(models["embedder"], threads=1, cache_disk=0) as session:
        assert session.embed(texts=["Hi", "Ho"], dimensions=8).shape == (2, 8)
    assert hybrid.Embedded(values=b"1234").values == b"1234"


def test_errors_keep_their_kinds_and_name_the_field(session):
    with pytest.raises(hybrid.RequestError) as raised:
        session.chat("Hello", max_tokens=-1)
    assert raised.value.param == "max_tokens" and isinstance(raised.value, hybrid.HybridError)
    assert issubclass(hybrid.ContextLengthError, hybrid.RequestError)
    assert issubclass(hybrid.OutOfMemoryError, MemoryError)


@pytest.mark.parametrize("verb", FLAGS)
def test_a_verb_keeps_its_flags(verb):
    assert set(FLAGS[verb]) - probes.flag_facts(VERBS[verb]) == set()


def test_serve_run_still_means_serve():
    assert parse(["serve", "run", "demo"]) == parse(["serve", "demo"])


def test_every_route_is_still_described(clients):
    assert set(ROUTES) - probes.route_facts(clients["demo"]) == set()


@pytest.mark.parametrize("name", REPLIES)
def test_a_route_keeps_its_status_and_reply_fields(clients, name):
    assert set(REPLIES[name]) - probes.reply_facts(clients[probes.model_for(name)], name) == set()
