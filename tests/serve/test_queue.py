"""The queue, leaving clients, failures and the probes, with a real model held at a chosen event."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import ollama
import openai
import pytest

import hybrid
from hybrid.errors import InferenceError
from hybrid.events import Finished, Progress, Started, Text, Token
from tests.support.protocols import PROTOCOLS, bodies, frames, streamed_bodies, user
from tests.support.servers import PATIENCE, local_client, serving, until

CHAT = "/v1/chat/completions"
HELLO = "Hello! How can I help you today?"


class Gate:
    """Stops the engine, mutex in hand, after the next event of a kind: until opened, or cancelled."""

    def __init__(self, session):
        self.submit, session.submit = session.submit, self.gated
        self.kind = self.error = None
        self.reached, self.opened = threading.Event(), threading.Event()
        self.served = []  # each request, and its events

    def close_after(self, kind, error=None):
        self.reached.clear()
        self.opened.clear()
        self.kind, self.error = kind, error

    def gated(self, job):
        put, seen = job.put, []

        def watched(events):
            if job.started and not seen:
                self.served.append((job.prompts[0].request, seen))
            seen.extend(events)
            put(events)
            if self.kind in map(type, events):
                self.kind = None
                if self.error:
                    return job.fail(self.error)
                self.reached.set()
                until(lambda: self.opened.is_set() or job.cancelled)
            return None

        job.put = watched
        self.submit(job)


class Rig:
    def __init__(self, url, client, gate, pool):
        self.url, self.client, self.gate, self.pool = url, client, gate, pool

    def health(self):
        return self.client.get("/health").json()

    def ask(self, text, **fields):
        return self.client.post(CHAT, json={"messages": user(text), "enable_thinking": False, **fields})

    def occupy(self, kind=Started):
        self.gate.close_after(kind)
        reply = self.pool.submit(self.ask, "Hello")
        assert self.gate.reached.wait(PATIENCE)
        return reply

    def send(self, body, path=CHAT):
        """A client that reads only when the test does."""
        connection, data = socket.socket(), json.dumps(body).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.client.base_url.port))
        head = f"POST {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection


@contextlib.contextmanager
def rigged(**options):
    session = hybrid.load("demo", gpu=False, threads=1, cache_disk=0, draft="off")
    gate = Gate(session)
    with (
        ThreadPoolExecutor(8) as pool,
        serving(lambda: session, **options) as url,
        local_client(base_url=url) as client,
    ):
        yield Rig(url, client, gate, pool)


@pytest.fixture(scope="module")
def shared_rig():
    with rigged(max_queue=3, keep_alive=0.05) as rig:
        yield rig


@pytest.fixture
def rig(shared_rig):
    shared_rig.gate.served.clear()
    yield shared_rig
    shared_rig.gate.opened.set()
    assert content(shared_rig.ask("Hello")) == HELLO  # whatever happened, the next request is right
    assert [shared_rig.health()[key] for key in ("status", "busy", "queue_depth")] == ["ok", False, 0]


def content(response):
    return response.json()["choices"][0]["message"]["content"]


def fill_queue(rig):
    replies = []
    for depth in (1, 2, 3):
        replies.append(rig.pool.submit(rig.ask, f"Count to {depth + 2}."))
        until(lambda: rig.health()["queue_depth"] == depth)  # noqa: B023
    return replies


def test_waiting_requests_are_served_in_order(rig):
    first, rest = rig.occupy(), fill_queue(rig)
    assert rig.health()["busy"]
    rig.gate.opened.set()
    answers = [content(reply.result()) for reply in (first, *rest)]
    assert answers == [HELLO, "1, 2, 3.", "1, 2, 3, 4.", "1, 2, 3, 4, 5."]
    order = [request.messages[0]["content"] for request, _ in rig.gate.served]
    assert order == ["Hello", "Count to 3.", "Count to 4.", "Count to 5."]


def test_a_full_queue_gives_503_but_a_bad_request_still_gets_its_400(rig):
    replies = [rig.occupy(), *fill_queue(rig)]
    for path, body in [*bodies("Hello").items(), *streamed_bodies("Hello").items()]:
        response = rig.client.post(path, json=body)
        assert (response.status_code, response.headers["retry-after"]) == (503, "2")
        assert "--max-queue" in response.text
    assert (
        rig.client.post("/v1/messages", json=bodies("Hi")["/v1/messages"]).json()["error"]["type"]
        == "overloaded_error"
    )
    for path, body in streamed_bodies("1 " * 17_000).items():
        response = rig.client.post(path, json=body)
        assert (response.status_code, response.headers["content-type"]) == (400, "application/json")
        assert "16384" in response.text
    assert rig.ask("Hello", guided_json={"type": "no such type"}).status_code == 400
    assert rig.client.post("/tokenize", json={"text": "Hello"}).status_code == 200
    assert len(rig.gate.served) == 1
    rig.gate.opened.set()
    assert all(reply.result().status_code == 200 for reply in replies)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_is_never_served(rig, stream):
    first = rig.occupy()
    with rig.send({"messages": user("Count to 9."), "stream": stream}):
        until(lambda: rig.health()["queue_depth"] == 1)
    until(lambda: rig.health()["queue_depth"] == 0)
    rig.gate.opened.set()
    assert content(first.result()) == HELLO
    assert len(rig.gate.served) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", [Progress, Token], ids=["prefill", "decode"])
def test_a_client_that_leaves_frees_the_session_within_a_step(rig, stream, phase):
    rig.gate.close_after(phase)
    prompt = [f"{stream} " + "1 " * 3000 if phase is Progress else "Hello", "a second prompt"]
    with rig.send({"prompt": prompt, "ignore_eos": True, "stream": stream}, "/v1/completions"):
        assert rig.gate.reached.wait(PATIENCE)
    until(lambda: not rig.health()["busy"])
    [(_, events)] = rig.gate.served
    assert sum(type(event) is phase for event in events) <= 2
    assert isinstance(events[-1], Finished) and events[-1].reason == "cancelled"


def test_a_client_that_leaves_in_mid_body_is_forgotten(rig, caplog):
    with socket.create_connection(("127.0.0.1", rig.client.base_url.port)) as connection:
        connection.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{{".encode()
        )
    until(lambda: f'outcome="cancelled",route="{CHAT}"' in rig.client.get("/metrics").text)
    assert not rig.gate.served and not [record for record in caplog.records if record.levelname == "ERROR"]


def test_a_client_that_stops_reading_loses_the_session_and_is_told_why():
    body = {"prompt": "Hello", "ignore_eos": True, "stream": True, "logprobs": 100}
    with rigged(send_timeout=0.2) as rig, rig.send(body, "/v1/completions") as connection:
        until(lambda: rig.gate.served)
        assert content(rig.ask("Hello")) == HELLO
        assert rig.gate.served[0][1][-1].reason == "cancelled"
        *chunks, last = frames(connection.makefile("rb").read().decode())
        assert last["error"]["code"] == "client_not_reading"
        assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}


@pytest.mark.parametrize("path", streamed_bodies(""))
@pytest.mark.parametrize("queued", [False, True], ids=["prefill", "queued"])
def test_a_waiting_stream_is_kept_alive(rig, path, queued):
    rig.occupy() if queued else rig.gate.close_after(Started)
    sign = {"/v1/messages": "event: ping", "/api/chat": '"content":""', "/api/generate": '"response":""'}
    with rig.client.stream("POST", path, json=streamed_bodies("Hello")[path]) as response:
        signs = (line for line in response.iter_lines() if sign.get(path, ": keep-alive") in line)
        assert next(signs) and next(signs)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_the_vendors_clients_read_past_keep_alives(rig, name):
    rig.occupy()
    answer = rig.pool.submit(PROTOCOLS[name].ask, rig.url, user("Hello"), stream=True)
    until(lambda: rig.health()["queue_depth"])
    threading.Timer(0.2, rig.gate.opened.set).start()
    assert answer.result().content == HELLO


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("chat", openai.APIError),
        ("responses", openai.APIError),
        ("anthropic", anthropic.APIStatusError),
        ("ollama", ollama.ResponseError),
    ],
)
def test_a_failure_in_mid_reply_raises_in_each_client(rig, name, error, stream):
    rig.gate.close_after(Text, InferenceError("the logits are not finite"))
    with pytest.raises(error, match="the logits are not finite"):
        PROTOCOLS[name].ask(rig.url, user("Hello"), stream=stream)


@pytest.mark.parametrize("path", streamed_bodies(""))
def test_an_unforeseen_failure_ends_the_stream_with_an_error_and_no_details(rig, path):
    rig.gate.close_after(Token, KeyError("a secret"))
    text = rig.client.post(path, json=streamed_bodies("Hello")[path]).text
    last = frames(text)[-1]
    assert "KeyError" in str(last.get("response", last)["error"])
    assert "a secret" not in text and "[DONE]" not in text


def test_a_stalled_worker_turns_liveness_off_until_it_moves():
    with rigged(stall_timeout=0.2) as rig:
        reply = rig.occupy(Token)
        until(lambda: rig.client.get("/health/live").status_code == 503)
        assert rig.health()["status"] == "stalled" and rig.client.get("/ready").status_code == 503
        rig.gate.opened.set()
        assert content(reply.result()) == HELLO
        threading.Event().wait(0.3)  # idle is not stalled
        assert rig.client.get("/health/live").status_code == 200
