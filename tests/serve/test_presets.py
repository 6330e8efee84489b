"""A server's defaults for requests: from its flags, from `--config`, and from an Ollama model."""

import json
import math

import pytest

from hybrid.cli import main
from hybrid.cli.parser import parse
from hybrid.cli.server import configure
from hybrid.errors import HybridError
from hybrid.hub import DEMO
from hybrid.request import Request, Sampling
from hybrid.text.preset import Preset
from tests.hybrid.hub.test_ollama import Store
from tests.serve.test_models import CHAT, HELLO, ask, folder, served  # noqa: F401
from tests.support.protocols import user


def configured(text, *arguments):
    with open("serve.toml", "w") as file:
        file.write(text)
    models, options = configure(parse(["serve", "--config", "serve.toml", *arguments])[1])
    return {model.name: model.options for model in models}, options


def test_flags_are_defaults_that_a_request_overrides():
    flags = ("--system", "Be brief.", "--thinking", "off", "-n", "3", "--top-k", "7")
    with served("demo", *flags) as client:

        def chat(messages=None, **fields):
            return client.post(CHAT, json={"messages": messages or user("Hello"), **fields}).json()

        def system(text):
            return [{"role": "system", "content": text}, *user("Hello")]

        reply = chat()
        assert reply["usage"]["completion_tokens"] == 3
        assert HELLO.startswith(reply["choices"][0]["message"]["content"])
        assert chat(max_tokens=-1)["choices"][0]["message"]["content"] == HELLO
        assert chat(enable_thinking=True, max_tokens=20)["choices"][0]["message"]["reasoning_content"]
        tokens = reply["usage"]["prompt_tokens"]
        assert chat(system("Be brief."))["usage"]["prompt_tokens"] == tokens
        assert chat(system("Hi"))["usage"]["prompt_tokens"] < tokens
        counted = client.post("/v1/messages/count_tokens", json={"messages": user("Hello")})
        assert counted.json()["input_tokens"] == tokens
        assert client.get("/props").json()["defaults"]["top_k"] == 7
        assert client.post("/v1/completions", json={"prompt": "Hello"}).status_code == 200
        assert (
            client.post("/generate", json={"prompt": "Hello", "ignore_eos": True}).json()["num_generated"]
            == 3
        )
        system_in_capitals = [{"role": "System", "content": "Be brief."}, *user("Hello")]
        assert chat(system_in_capitals)["usage"]["prompt_tokens"] == tokens
        assert "messages[1]" in chat([*user("Hello"), {"role": "judge", "content": "?"}])["error"]["message"]


def test_thinking_by_default_reaches_anthropics_protocol_unless_it_is_disabled():
    with served("demo", "--thinking", "on") as client:
        for fields, kind in (({}, "thinking"), ({"thinking": {"type": "disabled"}}, "text")):
            reply = client.post("/v1/messages", json={"messages": user("Hello"), **fields})
            assert reply.json()["content"][0]["type"] == kind


def test_no_request_can_lift_the_cap_on_thinking():
    with served("demo", "--max-thinking", "3") as client:

        def thoughts(**fields):
            usage = client.post(CHAT, json={"messages": user("Hello"), "think": True, **fields}).json()[
                "usage"
            ]
            return usage["completion_tokens_details"]["reasoning_tokens"]

        lifting = ({}, {"thinking_budget": -1}, {"thinking_budget": 999}, {"reasoning_effort": "max"})
        assert {thoughts(**fields) for fields in lifting} == {thoughts(thinking_budget=3)}
        assert thoughts(thinking_budget=1) < thoughts()
        capped = client.post(CHAT, json={"messages": user("Hello"), "think": True}).json()["choices"][0][
            "message"
        ]
        claude = client.post(
            "/v1/messages", json={"messages": user("Hello"), "thinking": {"type": "adaptive"}}
        )
        assert claude.json()["content"][0]["thinking"] == capped["reasoning_content"] and capped["content"]


def test_a_requests_zero_and_its_effort_beat_the_defaults():
    preset = Preset.of(
        {"temperature": 0.5, "seed": 1, "thinking": False, "thinking_budget": 9, "max_tokens": 5}
    )
    asked = Request(messages=[], sampling=Sampling(temperature=0), reasoning_effort="high", max_tokens=0)
    filled = preset.fill(asked)
    assert filled.sampling == Sampling(temperature=0, seed=1)
    assert (filled.thinking, filled.thinking_budget, filled.max_tokens) == (None, None, 0)


def test_an_ollama_models_own_defaults_rank_below_the_flags(tmp_path, capsys, monkeypatch):
    (tmp_path / "ollama").mkdir()
    store, params = Store(tmp_path / "ollama"), {"num_predict": 2, "top_k": 3, "num_ctx": 500}
    store.tag(store.manifest(model=DEMO.read_bytes(), system=b"Be brief.", params=params))
    with served("demo", "ollama://m", "--top-k", "9") as client:
        reply, plain = ask(client, "m:latest").json(), ask(client, "demo").json()
        assert (reply["model"], reply["usage"]["completion_tokens"]) == ("ollama://m", 2)
        assert reply["usage"]["prompt_tokens"] > plain["usage"]["prompt_tokens"]
        shown = client.post("/api/show", json={"name": "m"}).json()
        assert shown["system"] == "Be brief."
        assert {"top_k 9", "num_ctx 500"} <= set(shown["parameters"].splitlines())

    def command(*words, typed=""):
        (tmp_path / "stdin").write_text(typed)
        with (tmp_path / "stdin").open() as stdin:
            monkeypatch.setattr("sys.stdin", stdin)
            assert main([*words, "--no-gpu", "--threads", "1", "--thinking", "off"]) == 0
        return capsys.readouterr()

    run = json.loads(command("run", "ollama://m", "--json", typed="Hello").out)
    assert (run["prompt_tokens"], run["tokens_generated"]) == (reply["usage"]["prompt_tokens"], 2)
    assert "Be brief." in command("chat", "ollama://m", typed="/system").err


CONFIG = """
port = 9000
cors-origin = ["http://a.test", "http://b.test"]
cache_ram = "1M"
thinking = false
no-images = true
temperature = 1

[models.a]
temperature = 0.25
stop = "END"
no-images = false
idle-unload = 60

[models.poet]
model = "b.gguf"
system = "Rhyme."
"""


def test_a_config_file_sets_flags_for_all_models_or_one_and_the_command_line_wins():
    models, options = configured(CONFIG, "a.gguf", "poet", "c.gguf", "--port", "1", "--thinking", "on")
    assert (options.port, options.cors_origins) == (1, ("http://a.test", "http://b.test"))
    assert {name: (each.source, each.defaults, each.idle_unload) for name, each in models.items()} == {
        "a": ("a.gguf", {"thinking": True, "temperature": 0.25, "stop": ["END"]}, 60),
        "poet": ("b.gguf", {"thinking": True, "temperature": 1, "system": "Rhyme."}, math.inf),
        "c": ("c.gguf", {"thinking": True, "temperature": 1}, math.inf),
    }
    assert [each.settings.images for each in models.values()] == [True, False, False]
    assert {each.settings.cache_ram for each in models.values()} == {1 << 20}


def test_without_a_model_the_tables_come_first():
    models, _ = configured('[models."c.gguf"]\n[models.demo]\nname = "tiny"\nthinking = "off"')
    assert {name: each.defaults for name, each in models.items()} == {"c": {}, "tiny": {"thinking": False}}


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("temprature = 1", "temprature is not a flag of `hybrid serve`; try temperature"),
        ("port = ", "serve.toml is not TOML"),
        ("port = 'x'", "serve.toml: argument -p/--port: invalid int value"),
        ("port = [1, 2]", "port takes one value"),
        ("system = false", "system takes a value"),
        ("offline = 'yes'", "offline must be true or false"),
        ("name = 'x'", "name belongs in a model's table"),
        ("models = ['a']", "models must hold a table for each model"),
        ("[models.qwen3.5]", "a name with a dot needs quotes"),
        ("[models.a]\nport = 1", "port is for the whole server"),
        ("[models.a]\ntop-p = 7", "top_p"),
        ("idle-unload = -1", "--idle-unload must be 0 or more"),
    ],
)
def test_a_bad_config_file_is_refused_with_the_cause(text, complaint):
    with pytest.raises(HybridError, match=complaint):
        configured(text, "a.gguf")


@pytest.mark.parametrize("arguments", [("a.gguf", "./a.gguf"), ("a.gguf", "--name", "x", "--name", "y")])
def test_names_must_tell_the_models_apart(arguments):
    with pytest.raises(HybridError, match="--name"):
        configured("", *arguments)
