"""Floods, silent clients, unread logs, large replies and a changed model file: none may wedge the server."""

import asyncio
import contextlib
import json
import logging
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import hybrid
from hybrid.serve import body, connections, job_response, json_pieces, log_writer
from hybrid.serve.logs import Formatter, Repeats
from hybrid.serve.options import ServeOptions
from hybrid.serve.protocols.completions import CompletionChoice, CompletionLogprobs
from hybrid.text import grammar
from tests.serve.test_queue import CHAT, HELLO, content, rigged
from tests.support.protocols import frames, user
from tests.support.servers import PATIENCE, launched, local_client, serving, until
from tests.support.systems import changes_open_files

DEMO = Path(hybrid.__file__).with_name("data") / "demo.gguf"
HEAD = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999\r\n\r\n".encode()
SILENCES = [b"", HEAD[:30], HEAD + b"{", b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /he"]


@pytest.fixture(scope="module")
def rig():
    with rigged(max_queue_bytes=4 << 20) as rig:
        yield rig


def connect(client, data):
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE)
    connection.sendall(data)
    return connection


def metric(client, name):
    rows = client.get("/metrics").text.splitlines()
    return next(float(row.split()[-1]) for row in rows if row.startswith(f"hybrid_{name} "))


def test_a_thousand_requests_can_wait_by_default(rig):
    connections.host.allow_open_files(4096)  # both ends are in this process
    first = rig.occupy()
    with contextlib.ExitStack() as stack:
        for _ in range(1000):
            stack.enter_context(rig.send({"prompt": [5]}, "/v1/completions"))
        until(lambda: rig.health()["queue_depth"] == 1000)
    until(lambda: rig.health()["queue_depth"] == 0)
    rig.gate.opened.set()
    assert content(first.result()) == HELLO


def test_unparsed_bodies_count_against_the_queue_and_leave_room_for_small_requests(rig):
    with connect(rig.client, HEAD + b" " * (3 << 20)):
        until(lambda: metric(rig.client, "queue_bytes") == 3 << 20)
        refusal = rig.ask("Hello", padding=" " * 500_000)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "2")
        assert "--max-queue-bytes" in refusal.text
        assert content(rig.ask("Hello")) == HELLO
    until(lambda: metric(rig.client, "queue_bytes") == 0)
    assert content(rig.ask("Hello", padding=" " * (5 << 20))) == HELLO  # alone, it fits


def test_waiting_prompts_count_by_their_tokens(rig):
    first, long = rig.occupy(), {"prompt": [[5] * 10_000] * 5}
    with rig.send(long, "/v1/completions"):
        until(lambda: rig.health()["queue_depth"])
        assert "--max-queue-bytes" in rig.client.post("/v1/completions", json=long).text
    until(lambda: not rig.health()["queue_depth"])
    rig.gate.opened.set()
    assert content(first.result()) == HELLO


def test_silent_clients_are_dropped_but_not_those_that_wait_for_the_server(caplog):
    with rigged(receive_timeout=0.5, send_timeout=0.1) as rig:
        waiting = rig.occupy()
        silent = [connect(rig.client, data) for data in SILENCES[:3]]
        with connect(rig.client, SILENCES[3][:-7]) as reused:
            assert reused.recv(12) == b"HTTP/1.1 200"
            reused.sendall(b"GET /he")
            with connect(rig.client, HEAD) as trickling, pytest.raises(ConnectionError):
                until(lambda: trickling.sendall(b" "))
            assert reused.makefile("rb").read().endswith(b"}")
        for connection in silent:
            with connection:
                assert connection.recv(1) == b""
        rig.gate.opened.set()
        assert content(waiting.result()) == HELLO

        with rig.send(
            {"prompt": [5] * 300, "echo": True, "logprobs": 100, "max_tokens": 0}, "/v1/completions"
        ):
            until(lambda: "stopped reading" in caplog.text)
            until(lambda: metric(rig.client, "queue_bytes") == 0)


def test_few_descriptors_silent_clients_and_unread_logs_leave_the_server_up_and_stoppable(tmp_path):
    resource = pytest.importorskip("resource", reason="Windows has no resource")

    def limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    os.mkfifo(audit := tmp_path / "audit")
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, os.open(audit, os.O_RDONLY | os.O_NONBLOCK))
        flags = ("--no-gpu", "--receive-timeout", 999, "--audit-log", audit)
        url, process = stack.enter_context(launched("demo", *flags, stderr=subprocess.PIPE, preexec_fn=limit))
        client = stack.enter_context(local_client(base_url=url))
        for index in range(160):
            stack.enter_context(connect(client, SILENCES[index % 4]))
        assert client.get("/health/live").status_code == 200
        for _ in range(120):  # twice what a pipe holds
            assert client.get("/" + "é" * 200).status_code == 404
        assert content(client.post(CHAT, json={"messages": user("Hello")})) == HELLO
        process.terminate()
        assert process.wait(PATIENCE) == 0
        log = process.stderr.read().decode()
    assert (log.count("too many connections"), log.count("ulimit -n"), log.count("Traceback")) == (1, 1, 0)


def test_lines_that_an_unread_pipe_cannot_take_are_counted():
    reading, writing = os.pipe()
    handler = log_writer.LogWriter(lambda data: os.write(writing, data), backlog_bytes=10_000)
    handler.setFormatter(Formatter(as_json=True))
    for _ in range(300):
        handler.handle(logging.makeLogRecord({"msg": "x" * 1000, "levelno": logging.INFO}))
    asyncio.run(handler.caught_up())
    dropped = handler.dropped
    with open(reading) as pipe:
        entries = [json.loads(pipe.readline()) for _ in range(300 - dropped)]
        handler.flush()
        handler.handle(logging.makeLogRecord({"msg": "later", "levelno": logging.INFO}))
        entries.append(json.loads(pipe.readline()))
    os.close(writing)
    assert sum(entry.get("lines_dropped", 0) for entry in entries) == dropped > 200


def test_a_repeated_failure_is_logged_once_and_later_with_its_count(monkeypatch):
    def entry(cause):
        return logging.makeLogRecord({"msg": "failed: %s", "args": (cause,), "levelno": logging.ERROR})

    repeats = Repeats(60)
    assert [repeats.filter(entry(cause)) for cause in "aaba"] == [True, False, True, False]
    monkeypatch.setattr("hybrid.warn.time", SimpleNamespace(monotonic=lambda: time.monotonic() + 61))
    assert repeats.filter(later := entry("a")) and later.fields == {"repeats": 2}


@changes_open_files
def test_a_model_file_that_is_written_to_is_refused_by_name_until_it_loads_again(tmp_path, monkeypatch):
    monkeypatch.setattr("hybrid.serve.worker.FIRST_RELOAD", 0.02)
    path, hello = shutil.copy2(DEMO, tmp_path / "mine.gguf"), {"messages": user("Hello")}
    with (
        serving(lambda: hybrid.load(path, gpu=False, threads=1, cache_disk=0)) as url,
        local_client(base_url=url) as client,
    ):
        os.truncate(path, 1000)
        refusal = client.post(CHAT, json=hello)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "model_changed")
        assert "mine.gguf" in refusal.text
        until(lambda: "cut short" in client.post(CHAT, json=hello).text)
        assert [client.get(probe).status_code for probe in ("/ready", "/health/live")] == [503, 200]
        shutil.copyfile(DEMO, path)
        until(lambda: client.get("/ready").status_code == 200)
        assert content(client.post(CHAT, json=hello)) == HELLO

        endless = {"prompt": "Hello", "ignore_eos": True, "stream": True, "n": 128}
        with (
            client.stream("POST", "/v1/completions", json=endless) as running,
            client.stream("POST", "/v1/completions", json=endless) as waiting,
        ):
            with path.open("r+b") as file:
                file.write(b"GGUF")
            for reply in (running, waiting):
                assert frames(reply.read().decode())[-1]["error"]["code"] == "model_changed"


def test_a_large_reply_is_encoded_in_small_pieces_of_the_same_json():
    top = [None, *({f"é{rank}": -rank / 7 for rank in range(100)} for _ in range(400))]
    table = CompletionLogprobs(token_ids=list(range(12_000)), top_logprobs=top)
    choice = CompletionChoice(index=0, text="", logprobs=table, finish_reason=None)
    parts = list(json_pieces.json_pieces(choice, json.dumps))
    assert json.loads("".join(parts)) == choice.model_dump()
    assert max(part.count(",") for part in parts) <= json_pieces.PIECE_VALUES


def test_an_echo_is_never_encoded_on_the_event_loop_and_has_a_limit(rig, monkeypatch):
    from hybrid.serve.protocols.completions import CompletionsEncoder

    def table(self, tokens, real=CompletionsEncoder.table):
        with pytest.raises(RuntimeError, match="no running event loop"):
            asyncio.get_running_loop()
        return real(self, tokens)

    monkeypatch.setattr(CompletionsEncoder, "table", table)
    asked = {"prompt": [5] * 100, "echo": True, "logprobs": 100, "n": 3, "max_tokens": 2, "seed": 1}
    whole = rig.client.post("/v1/completions", json=asked).json()["choices"]
    chunks = frames(rig.client.post("/v1/completions", json=asked | {"stream": True}).text)
    tables = (part["logprobs"] for chunk in chunks for part in chunk["choices"] if part["logprobs"])
    streamed = [row for table in tables for row in table["top_logprobs"]]
    assert streamed == [row for choice in whole for row in choice["logprobs"]["top_logprobs"]]
    assert len(streamed) > 300
    refusal = rig.client.post("/v1/completions", json=asked | {"prompt": [5] * 2000, "n": 128})
    assert refusal.status_code == 400 and str(job_response.MAX_ECHOED) in refusal.text


def test_no_request_has_to_index_the_vocabulary_for_its_constraint(monkeypatch):
    built, build = [], grammar.build_vocabulary
    monkeypatch.setattr(grammar, "build_vocabulary", lambda tokens: built.append(tokens) or build(tokens))
    with rigged() as rig:
        until(lambda: built)
        assert content(rig.ask("Hello", guided_choice=["yes"])) == "yes"
    assert len(built) == 1


@pytest.mark.parametrize("block", [1, 2, 3, 7])
def test_a_body_means_the_same_however_it_is_cut_into_blocks(monkeypatch, block):
    monkeypatch.setattr(body, "BLOCK", block)
    value = {'a\\"[': ['\\\\"', "[" * 200, "\\ud800", "🦙", 1.5, None, {"": "\\"}]}
    assert body.parse_json(rb'["\ud83e \udd99\ud83e\udd99"]') == ["\ufffd \ufffd🦙"]
    assert body.parse_json(json.dumps(value).encode()) == value


def test_the_default_time_outs_drop_a_silent_client_within_a_minute():
    assert ServeOptions.receive_timeout + ServeOptions.send_timeout <= 60


def test_a_refusal_comes_as_a_stream_to_a_client_that_needs_one(rig):
    asked = {"input": "1 " * 17_000, "stream": True}
    assert rig.client.post("/v1/responses", json=asked).status_code == 400
    reply = rig.client.post("/v1/responses", json=asked, headers={"originator": "codex_cli_rs"})
    assert reply.status_code == 200
    assert frames(reply.text)[-1]["response"]["error"]["code"] == "context_length_exceeded"
