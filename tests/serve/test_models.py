"""Several models on one server: names, loading on demand, giving way, and unloading when idle."""

import base64
import contextlib
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from hybrid import host
from hybrid.cli import main
from hybrid.cli.parser import parse
from hybrid.cli.server import configure
from hybrid.engine.admission import MARGIN
from hybrid.errors import UsageError
from hybrid.hub import DEMO
from hybrid.serve import model_pool
from hybrid.serve.protocols import all_routes
from hybrid.serve.protocols.ollama import seconds
from hybrid.session import Session
from tests.support.models import rewrite
from tests.support.protocols import user
from tests.support.servers import local_client, serving, until
from tests.support.systems import changes_open_files
from tests.support.vision import saved

CHAT = "/v1/chat/completions"
HELLO = "Hello! How can I help you today?"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Holds copies of the demo, and is all that the machine has of models."""
    for name in "abc":
        shutil.copy(DEMO, tmp_path / f"{name}.gguf")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    monkeypatch.setattr("hybrid.hub.other_programs.lm_studio", lambda: tmp_path / "lm-studio")
    monkeypatch.setattr("hybrid.hub.store.shared_cache", lambda: tmp_path / "shared")
    monkeypatch.setattr(model_pool, "sweep", lambda: None)  # a full collection takes long in this process
    return tmp_path


@contextlib.contextmanager
def served(*arguments):
    models, _ = configure(parse(["serve", *arguments, "--no-gpu", "--threads", "1"])[1])
    with serving(models) as url, local_client(base_url=url) as client:
        client.models = models
        yield client


def ask(client, model, text="Hello", **fields):
    return client.post(CHAT, json={"model": model, "messages": user(text), "think": False, **fields})


def states(client):
    return {model["name"]: model["state"] for model in client.get("/health").json()["models"]}


def loaded(client):
    return [model["name"] for model in client.get("/api/ps").json()["models"]]


def hold(count, client, monkeypatch):
    """Leaves memory for so many models, and beyond them only for tokenizers and requests."""

    def available():
        return 1 << 40 if sum(bool(model.session) for model in client.models) < count else 2 * MARGIN

    monkeypatch.setattr(host, "available", available)


def test_a_request_picks_its_model_by_any_name_and_only_that_one_loads(folder):
    with served("a.gguf", str(folder / "b.gguf"), "demo", "--name", "first") as client:
        names = ["first", "b", "demo"]
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == names
        assert [model["name"] for model in client.get("/api/tags").json()["models"]] == names
        assert client.get("/v1/models/b").json()["max_model_len"] > 0
        assert client.get("/props?model=b").json()["model"] == "b"
        assert client.post("/tokenize", json={"model": "b", "text": "Hello"}).status_code == 200
        assert (client.get("/ready").status_code, loaded(client)) == (200, [])

        for name in ("b", "B:latest", "b.gguf", str(folder / "b.gguf")):
            reply = ask(client, name).json()
            assert (reply["model"], reply["choices"][0]["message"]["content"]) == ("b", HELLO)
        assert states(client) == {"first": "unloaded", "b": "loaded", "demo": "unloaded"}
        assert client.get("/health").json()["model"] == "b"
        assert 'hybrid_model_requests_total{model="b"} 4.0' in client.get("/metrics").text

        assert [ask(client, name).json()["model"] for name in ("first", "a", None, "")] == ["first"] * 4


def embedders(folder, *names):
    for name in names:
        rewrite(
            DEMO, folder / f"{name}.gguf", lambda metadata, _: metadata.update({"qwen35.pooling_type": 3})
        )


def embed(client, model):
    return client.post("/v1/embeddings", json={"model": model, "input": "Hello"})


def test_an_unknown_name_gets_404_and_the_names_on_every_route(folder):
    embedders(folder, "emb-one", "emb-other")
    with served("a.gguf", "b.gguf", "emb-one.gguf", "emb-other.gguf") as client:
        for route in all_routes():
            if Session in route.parameters and route.protocol.published:
                body = {**(route.example or {}), "model": "emb-othr"}
                sent = {"json": body} if route.method == "POST" else {"params": body}
                reply = client.request(route.method, route.path, **sent)
                assert reply.status_code == 404 and "a, b, emb-one, emb-other" in reply.text, route.path
        assert client.post("/generate", json={"prompt": "Hi", "model_id": "c"}).status_code == 404
        assert (loaded(client), embed(client, None).json()["model"]) == ([], "emb-one")


def test_the_only_model_of_a_kind_answers_to_any_name_but_is_never_unloaded_by_one(folder, caplog):
    embedders(folder, "e", "f")
    with served("e.gguf", "a.gguf", "f.gguf") as client:
        assert [ask(client, "gpt-4o").json()["model"] for _ in range(2)] == ["a", "a"]
        assert embed(client, "ada").status_code == 404
        for fields in ({}, {"prompt": "Hello"}, {"keep_alive": "0s"}):
            body = {"model": "gpt-4o", "keep_alive": 0} | fields
            assert (client.post("/api/generate", json=body).status_code, loaded(client)) == (404, ["a"])
    warnings = [entry.getMessage() for entry in caplog.records if entry.levelno == logging.WARNING]
    assert warnings == ["there is no model 'gpt-4o', so a answers for it"]


def test_a_lone_model_answers_to_no_unknown_name_of_another_kind(folder):
    embedders(folder, "e")
    with served("a.gguf") as client:
        assert [embed(client, name).status_code for name in ("ada", "a", None)] == [404, 400, 400]
        assert "this server has a; none is an embedding model" in embed(client, "ada").text
    with served("e.gguf") as client:
        assert (ask(client, "gpt-4o").status_code, embed(client, "ada").status_code) == (404, 200)
        assert client.post("/tokenize", json={"model": "ada", "text": "Hello"}).status_code == 200


def test_a_default_model_answers_to_unknown_names_of_its_own_kind(folder):
    embedders(folder, "e", "f")
    with served("a.gguf", "b.gguf", "e.gguf", "f.gguf", "--default-model", "b") as client:
        assert [ask(client, name).json()["model"] for name in ("gpt-4o", None, "a")] == ["b", "b", "a"]
        assert [card["id"] for card in client.get("/v1/models").json()["data"] if card["default"]] == ["b"]
        assert embed(client, "ada").status_code == 404
        assert client.post("/api/chat", json={"model": "gpt-4o", "keep_alive": 0}).status_code == 404
    with pytest.raises(UsageError, match="--default-model: model 'c' not found; this server has a, b"):
        configure(parse(["serve", "a.gguf", "b.gguf", "--default-model", "c"])[1])


def test_a_request_with_no_name_skips_the_models_that_cannot_load(folder):
    os.truncate(folder / "a.gguf", 1000)
    rewrite(
        DEMO, folder / "b.gguf", lambda metadata, _: metadata.update({"tokenizer.chat_template": "{% if"})
    )
    shutil.copy(DEMO, folder / "my-reranker.gguf")
    with served("a.gguf", "b.gguf", "my-reranker.gguf", "c.gguf") as client:
        assert ask(client, None).json()["model"] == "c"
        assert [ask(client, name).status_code for name in ("a", "b", "gpt-4o")] == [500, 500, 404]


def test_an_unloaded_model_refuses_a_long_prompt_without_loading():
    with served("a.gguf", "b.gguf", "--context-length", "64") as client:
        refusal = ask(client, "b", "1 " * 100, stream=True)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "context_length_exceeded")
        assert set(states(client).values()) == {"unloaded"}


def test_the_least_recently_used_model_gives_way_even_to_waiting_requests(monkeypatch):
    with served("a.gguf", "b.gguf", "c.gguf", "--cache-ram", "64M") as client:
        hold(2, client, monkeypatch)
        for name in "abac":
            assert ask(client, name).status_code == 200
        assert loaded(client) == ["a", "c"]

        def stream(name, **fields):
            body = {"model": name, "prompt": "Hello", "ignore_eos": True, "stream": True, **fields}
            return client.send(client.build_request("POST", "/v1/completions", json=body), stream=True)

        running, waiting = stream("a", n=128), [stream(name, max_tokens=3) for name in "bcab"]
        running.close()
        assert all(reply.read().endswith(b"[DONE]\n\n") for reply in waiting)
        assert [model.loads for model in client.models] == [2, 3, 2]


def test_a_small_embedder_stays_while_chat_models_take_turns(folder, monkeypatch):
    embedders(folder, "e")
    with served("e.gguf", "a.gguf", "b.gguf", "--cache-ram", "64M") as client:
        hold(2, client, monkeypatch)
        assert [model["embedding"] for model in client.get("/v1/models").json()["data"]] == [
            True,
            False,
            False,
        ]
        assert client.post("/v1/embeddings", json={"model": "ada", "input": "Hello"}).json()["model"] == "e"
        assert [ask(client, name).json()["model"] for name in (None, "b", "a")] == ["a", "b", "a"]
        assert loaded(client) == ["e", "a"]
        assert client.post("/api/embed", json={"model": "e", "keep_alive": 0}).status_code == 200
        assert loaded(client) == ["a"]


def test_room_is_made_for_a_vision_encoder_only_at_the_first_image(monkeypatch):
    image = [{"type": "image", "image": base64.b64encode(saved(Image.new("RGB", (64, 64)))).decode()}]
    with served("demo", "b.gguf", "--cache-ram", "64M") as client:
        assert ask(client, "demo").status_code == 200
        for content, staying in (("Hello", ["demo", "b"]), (image, ["demo"]), (image, ["demo", "b"])):
            assert ask(client, "b").status_code == 200
            with monkeypatch.context() as patch:
                hold(2, client, patch)
                assert ask(client, "demo", content, max_tokens=1).status_code == 200
            assert loaded(client) == staying


@changes_open_files
def test_a_model_that_fails_or_changes_costs_only_its_own_requests(folder):
    os.truncate(folder / "b.gguf", 1000)
    with served("b.gguf", "a.gguf", "org/absent:Q4_0", "--offline") as client:
        for name, cause in (("b", "cut short"), ("org/absent:Q4_0", "no request starts a download")):
            refusal = ask(client, name)
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (500, "model_load_failed")
            assert cause in refusal.text
        assert ask(client, "a").status_code == client.get("/v1/models").status_code == 200
        assert list(states(client).values()) == ["failed", "loaded", "failed"]

        shutil.copy(DEMO, folder / "b.gguf")
        assert ask(client, "b").status_code == 200
        os.truncate(folder / "b.gguf", 1000)
        assert ask(client, "b").json()["error"]["code"] == "model_changed"
        assert ask(client, "a").status_code == client.get("/ready").status_code == 200
        shutil.copy(DEMO, folder / "b.gguf")
        until(lambda: ask(client, "b").status_code == 200)
        assert client.models.find("a").loads == 1


def test_an_idle_model_is_freed_whole_and_resumes_from_the_disk(monkeypatch):
    monkeypatch.setattr(model_pool, "SWEEP_SECONDS", 0)
    with served("a.gguf", "--idle-unload", "0.05") as client:
        prompt = {"prompt": "1 " * 600, "max_tokens": 2, "ignore_eos": True}
        first = client.post("/v1/completions", json=prompt).json()
        until(lambda: not client.models.only.held())
        health = client.get("/health")
        assert (health.status_code, health.json()["model_loaded"]) == (200, False)
        again = client.post("/v1/completions", json=prompt).json()
    assert again["choices"] == first["choices"]
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 1000


def test_an_idle_model_is_unloaded_on_time_while_another_runs(monkeypatch):
    held = []
    with served("a.gguf", "b.gguf") as client, ThreadPoolExecutor() as threads:
        ask(client, "a")
        with monkeypatch.context() as patch:
            patch.setattr(Session, "submit", lambda *call: held.append(call))
            running = threads.submit(ask, client, "b")
            until(lambda: held)
        try:
            client.post("/api/generate", json={"model": "a", "keep_alive": "300ms"})
            until(lambda: loaded(client) == ["b"])
        finally:
            Session.submit(*held[0])
        assert running.result().status_code == 200


def test_keep_alive_loads_keeps_and_unloads_and_ps_shows_it(capsys):
    with served("a.gguf", "b.gguf") as client:

        def generate(**fields):
            return client.post("/api/generate", json={"model": "b", "stream": False, **fields}).json()

        def ps():
            assert main(["ps", "--port", str(client.base_url.port)]) == 0
            return [line.split() for line in capsys.readouterr().out.splitlines()[1:]]

        assert generate(keep_alive="1h30m")["done_reason"] == "load"
        assert [[row[0], *row[-3:]] for row in ps()] == [["b", "in", "90", "min"]]
        generate(keep_alive=-1)
        assert ps()[0][-1] == "never"
        assert (generate(keep_alive=0)["done_reason"], ps()) == ("unload", [])
        assert generate(keep_alive=0)["done_reason"] == "unload" and client.models.find("b").loads == 1
        assert (generate(prompt="Hello", think=False, keep_alive="0s")["response"], ps()) == (HELLO, [])
        generate(prompt="Hello", keep_alive="50ms")
        until(lambda: not loaded(client))
        assert generate(keep_alive="soon")["error"].startswith("keep_alive must be a number of seconds or")
    assert main(["ps", "--port", str(client.base_url.port)]) == 10


def test_durations_are_read_as_go_writes_them():
    given = (300, "300", "1.5h", "2m30s", "500ms", "0", "-1m", -1, "")
    assert [seconds(each) for each in given] == [
        300,
        300,
        5400,
        150,
        0.5,
        0,
        float("inf"),
        float("inf"),
        None,
    ]


def test_serve_alone_follows_the_models_on_this_machine(folder, monkeypatch):
    monkeypatch.setattr("hybrid.serve.models.RESCAN_SECONDS", 0)
    with served() as client:
        assert states(client) == {"demo": "unloaded"} and ask(client, "qwen3.5:4b").status_code == 404
        (repository := folder / "home/models/v1/hub/unsloth/Qwen3.5-4B-GGUF").mkdir(parents=True)
        shutil.copy(DEMO, repository / "Qwen3.5-4B-Q4_K_M.gguf")
        for name in ("qwen3.5:4b", "Qwen3.5-4B-Q4_K_M", None):
            assert ask(client, name).json()["model"] == "qwen3.5:4b"
        assert states(client) == {"qwen3.5:4b": "loaded", "demo": "unloaded"}
