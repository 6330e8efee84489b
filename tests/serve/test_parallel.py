"""A server with `--parallel`."""

import json
import logging
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest

import hybrid
from hybrid import host
from hybrid.engine.admission import MARGIN
from hybrid.engine.generation import GenerationTask
from hybrid.errors import InferenceError
from hybrid.runtime.memory import host_layout
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import ModelOptions
from hybrid.settings import Settings
from tests.support.servers import PATIENCE, local_client, serving, until
from tests.support.spies import runner_of, scheduler_of, spy_on_passes

BODY = {"max_tokens": 60, "ignore_eos": True, "logprobs": 2, "temperature": 1, "seed": 1}


def load(**settings):
    return hybrid.load("demo", gpu=False, threads=1, cache_disk=0, **settings)


def complete(client, prompt, **fields):
    return client.post("/v1/completions", json=BODY | {"prompt": prompt} | fields)


@pytest.fixture(scope="module")
def solo():
    with serving(lambda: load(cache_ram=0, draft="off")) as url, local_client(base_url=url) as client:
        yield client


@pytest.fixture
def server():
    session = load(parallel=3)
    with serving(lambda: session, max_queue=1) as url, local_client(base_url=url) as client:
        yield session, client


def send(url, **fields):
    """Returns a connection that has sent a completion request. Closing it withdraws the request."""
    body, address = json.dumps(BODY | {"prompt": "x"} | fields), httpx.URL(url)
    head = f"Host: {address.host}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    connection = socket.create_connection((address.host, address.port))
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    return connection


def load_of(client):
    health = client.get("/health").json()
    return health["running"], health["queue_depth"]


def slow_until(monkeypatch, runner):
    """Makes every pass wait a little, so that no reply ends before the returned event is set."""
    go, forward = threading.Event(), runner.forward
    monkeypatch.setattr(runner, "forward", lambda *args: (go.wait(0.5), forward(*args))[1])
    return go


def test_requests_run_together_up_to_the_limit_and_then_queue(solo, server, monkeypatch):
    session, client = server
    go, prompts, futures = (
        slow_until(monkeypatch, runner_of(session)),
        ["one", "two", "three", "four"],
        [],
    )

    with ThreadPoolExecutor(4) as pool:
        assert load_of(client) == (0, 0) and client.get("/props").json()["total_slots"] == 3
        for prompt, wanted in zip(prompts, [(1, 0), (2, 0), (3, 0), (3, 1)], strict=True):
            futures.append(pool.submit(complete, client, prompt, max_tokens=200))
            until(lambda wanted=wanted: load_of(client) == wanted)
        assert "hybrid_running 3.0" in client.get("/metrics").text
        assert complete(client, "five").json()["error"]["code"] == "queue_full"
        assert (
            complete(client, [5] * (session.context_length + 1)).json()["error"]["code"]
            == "context_length_exceeded"
        )
        go.set()
        for future, prompt in zip(futures, prompts, strict=True):
            wanted = complete(solo, prompt, max_tokens=200).json()["choices"]
            assert future.result(PATIENCE).json()["choices"] == wanted
    assert load_of(client) == (0, 0)


def test_with_no_memory_to_spare_prompts_run_one_at_a_time(server, monkeypatch):
    session, client = server
    passes = spy_on_passes(monkeypatch, runner_of(session))
    monkeypatch.setattr(host, "available", lambda: 1 << 20)
    assert len(complete(client, ["a", "b", "c"]).json()["choices"]) == 3 and set(map(len, passes)) == {1}


def test_the_wait_for_a_slot_counts_as_queue_time(server, monkeypatch, caplog):
    session, client = server
    go = slow_until(monkeypatch, runner_of(session))
    caplog.set_level(logging.INFO, "hybrid.serve")
    with ThreadPoolExecutor(2) as pool:
        pool.submit(complete, client, "many", n=6, max_tokens=200)
        until(lambda: len(scheduler_of(session).running) == 3)
        short = pool.submit(complete, client, "short", max_tokens=1)
        until(lambda: load_of(client) == (1, 1))
        time.sleep(0.3)
        go.set()
    assert short.result().status_code == 200
    assert max(getattr(line, "fields", {}).get("queue_ms", 0) for line in caplog.records) >= 300
    assert float(re.search(r"hybrid_queue_wait_seconds_sum (.*)", client.get("/metrics").text)[1]) >= 0.3


@pytest.mark.parametrize(("n", "stays"), [(1, True), (4, False)])
def test_other_models_are_unloaded_for_every_choice_that_runs_at_once(monkeypatch, n, stays):
    settings = Settings(gpu=False, threads=1, cache_disk=0, parallel=4)
    models = ServedModels([ServedModel(ModelOptions("demo", name, settings)) for name in "ab"])
    with serving(models) as url, local_client(base_url=url) as client:
        for name in "ab":
            complete(client, [5], model=name, max_tokens=1)
        session = models.in_use.session
        layout = host_layout(session.config, settings, runner_of(session).placement)
        two = 2 * (layout.state_bytes + 1002 * layout.kv_bytes)
        monkeypatch.setattr(host, "available", lambda: MARGIN + two)
        assert complete(client, [5] * 1000, model="b", max_tokens=2, n=n).status_code == 200
        assert (client.get("/health").json()["models"][0]["state"] == "loaded") == stays


def test_a_list_of_prompts_uses_the_free_slots_and_keeps_its_order(solo, server, monkeypatch):
    session, client = server
    prompts, passes = (
        ["long " * 300, "b", "c " * 40, "d", "e"],
        spy_on_passes(monkeypatch, runner_of(session)),
    )
    reply, wanted = (complete(each, prompts, n=2, echo=True).json() for each in (client, solo))
    assert reply["choices"] == wanted["choices"] and max(map(len, passes)) == 3
    assert reply["usage"]["total_tokens"] == wanted["usage"]["total_tokens"]


def test_a_prompt_that_fails_ends_its_own_request_alone(solo, server, monkeypatch):
    session, client = server
    go, run = slow_until(monkeypatch, runner_of(session)), GenerationTask.run

    def failing(task, slots):
        if task.prepared.request.prompt == "bad":
            raise InferenceError("injected")
        return run(task, slots)

    monkeypatch.setattr(GenerationTask, "run", failing)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(complete, client, "good", max_tokens=200)
        until(lambda: session.busy)
        assert complete(client, ["first", "bad", "last"], max_tokens=200).status_code == 500
        go.set()
        assert (
            other.result(PATIENCE).json()["choices"]
            == complete(solo, "good", max_tokens=200).json()["choices"]
        )


def test_a_request_for_another_model_waits_its_turn_and_is_not_overtaken(monkeypatch):
    settings = Settings(gpu=False, threads=1, cache_disk=0, parallel=4)
    models = ServedModels([ServedModel(ModelOptions("demo", name, settings)) for name in "ab"])
    with serving(models) as url, local_client(base_url=url) as client, ThreadPoolExecutor(3) as pool:
        complete(client, "load", model="a")
        go, futures = slow_until(monkeypatch, runner_of(models.in_use.session)), []
        for waiting, name in enumerate("aba"):
            futures.append(pool.submit(complete, client, "x", model=name, max_tokens=200))
            until(lambda waiting=waiting: load_of(client) == (1, waiting))
        go.set()
        assert [future.result(PATIENCE).status_code for future in futures] == [200] * 3
        assert client.get("/health").json()["model"] == "a"


def test_a_request_starts_when_the_one_that_held_it_up_leaves(monkeypatch):
    settings = Settings(gpu=False, threads=1, cache_disk=0, parallel=4)
    models = ServedModels([ServedModel(ModelOptions("demo", name, settings)) for name in "ab"])
    with serving(models) as url, local_client(base_url=url) as client:
        complete(client, "load", model="a")
        go, connections = slow_until(monkeypatch, runner_of(models.in_use.session)), []
        for waiting, name in enumerate("aba"):
            connections.append(send(url, model=name, max_tokens=3000))
            until(lambda waiting=waiting: load_of(client) == (1, waiting))
        connections.pop(1).close()
        until(lambda: load_of(client) == (2, 0))
        for connection in connections:
            connection.close()
        go.set()


def test_requests_that_come_and_go_do_not_hide_a_stall(monkeypatch):
    session, go = load(parallel=2), threading.Event()
    with serving(lambda: session, stall_timeout=0.2) as url, local_client(base_url=url) as client:
        complete(client, "warm", max_tokens=1)
        runner, hung = runner_of(session), threading.Event()
        forward = runner.forward
        monkeypatch.setattr(runner, "forward", lambda *a: (hung.set(), go.wait(PATIENCE), forward(*a))[2])
        with send(url):
            until(lambda: hung.is_set() and client.get("/health").json()["status"] == "stalled")
            with send(url):
                until(lambda: load_of(client) == (1, 1))
            until(lambda: load_of(client) == (1, 0))
            status = client.get("/health").json()["status"]
            go.set()
    assert status == "stalled"


@pytest.mark.parametrize("room", [True, False])
def test_an_embedding_runs_beside_a_reply_if_memory_holds_both_models(monkeypatch, room):
    settings = Settings(gpu=False, threads=1, cache_disk=0)
    options = [
        ModelOptions("demo", "a", settings),
        ModelOptions("demo", "b", replace(settings, pooling="last")),
    ]
    models = ServedModels([*map(ServedModel, options)])
    with serving(models) as url, local_client(base_url=url) as client, ThreadPoolExecutor(2) as pool:
        complete(client, "load", model="a")
        if not room:
            monkeypatch.setattr(host, "available", lambda: MARGIN)
        with models.in_use.session.mutex:
            reply = pool.submit(complete, client, "x", model="a")
            until(lambda: load_of(client) == (1, 0))
            embedding = pool.submit(client.post, "/v1/embeddings", json={"model": "b", "input": "x"})
            until(embedding.done if room else lambda: load_of(client) == (1, 1))
            assert not reply.done()
        assert (reply.result().status_code, embedding.result().status_code) == (200, 200)
