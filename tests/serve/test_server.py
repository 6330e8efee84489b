"""Starting and stopping."""

import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import hybrid
from hybrid.errors import ModelError, UsageError
from hybrid.serve.options import ServeOptions
from hybrid.serve.server import listen
from tests.support.protocols import bodies, frames
from tests.support.servers import PATIENCE, launched, local_client, server_of, serving, until
from tests.support.systems import send

ENDLESS = {"prompt": "Hello", "ignore_eos": True, "stream": True, "n": 128}


def test_the_port_answers_while_the_model_loads():
    go = threading.Event()

    def load():
        go.wait(PATIENCE)
        return hybrid.load("demo", gpu=False, threads=1, cache_disk=0, context_length=999)

    with serving(load, ready=False) as url, local_client(base_url=url) as client:
        assert client.get("/health/live").status_code == client.get("/").status_code == 200
        for path in ("/health", "/health/ready", "/ready"):
            response = client.get(path)
            assert response.status_code == 503
            assert (response.json()["status"], response.json()["model_loaded"]) == ("loading", False)
        for path, body in bodies("Hello").items():
            response = client.post(path, json=body)
            assert response.status_code == 503 and "retry-after" in response.headers
        go.set()
        until(lambda: client.get("/ready").status_code == 200)
        health = client.get("/health").json()
    assert health.pop("uptime_sec") > 0 and health.pop("backend") in ("cpu", "numpy")
    assert health.pop("placement")["gpu_layers"] == 0
    assert health == {
        "status": "ok",
        "version": hybrid.__version__,
        "model_loaded": True,
        "on_gpu": False,
        "compute_mode": "cpu",
        "fallback_reason": None,
        "context_length": 999,
        "busy": False,
        "running": 0,
        "queue_depth": 0,
        "model": "demo",
        "models": [{"name": "demo", "state": "loaded", "on_gpu": False}],
    }


def test_a_failed_load_stops_the_server_with_that_error(tmp_path):
    (tmp_path / "empty.gguf").touch()
    server = server_of(lambda: hybrid.load(str(tmp_path / "empty.gguf")))
    with listen("127.0.0.1", 0) as listener, pytest.raises(ModelError, match="empty"):
        server.run([listener])


def test_a_port_in_use_is_a_usage_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UsageError, match="--port"):
        listen("127.0.0.1", taken.getsockname()[1])


@pytest.mark.parametrize(
    "option", [{"port": 70_000}, {"max_queue": -1}, {"drain_timeout": float("nan")}, {"max_body": 0}], ids=str
)
def test_a_bad_option_is_named(option):
    with pytest.raises(UsageError, match="--" + next(iter(option)).replace("_", "-")):
        ServeOptions(**option)


def test_sigterm_turns_readiness_off_finishes_the_queue_and_saves_the_cache(tmp_path):
    home = {"HYBRID_HOME": str(tmp_path)}
    prompt = {"prompt": "1 " * 600, "max_tokens": 2, "ignore_eos": True}
    with (
        launched("demo", "--no-gpu", "--drain-timeout", 999, env=home) as (url, process),
        local_client(base_url=url) as client,
    ):
        running = client.send(client.build_request("POST", "/v1/completions", json=ENDLESS), stream=True)
        with client.stream("POST", "/v1/completions", json=prompt | {"stream": True}) as queued:
            send(process, signal.SIGTERM)
            until(lambda: client.get("/ready").status_code == 503)
            assert client.get("/health/live").status_code == 200
            assert client.post("/v1/completions", json=prompt).json()["error"]["code"] == "shutting_down"
            running.close()
            assert queued.read().endswith(b"data: [DONE]\n\n")
        assert process.wait(PATIENCE) == 0
    with launched("demo", "--no-gpu", env=home) as (url, _), local_client(base_url=url) as client:
        usage = client.post("/v1/completions", json=prompt).json()["usage"]
        assert usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] <= 64


@pytest.mark.parametrize(("stop", "drain"), [(signal.SIGTERM, 0.1), (signal.SIGINT, 999)])
def test_a_reply_that_outlasts_the_drain_ends_in_an_error(stop, drain):
    with (
        launched("demo", "--no-gpu", "--drain-timeout", drain, stderr=subprocess.PIPE) as (url, process),
        local_client(base_url=url) as client,
        client.stream("POST", "/v1/completions", json=ENDLESS) as response,
    ):
        send(process, stop)
        assert frames(response.read().decode())[-1]["error"]["code"] == "shutting_down"
        assert b"Traceback" not in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 0


HUNG = """
import threading
from hybrid.cli import main
from hybrid.runtime.runner import Runner
from hybrid.session import Session

def hang(*arguments, **options):
    threading.Event().wait()

def load(self, real=Session.load):
    real(self)
    Runner.forward = hang

Session.load = load
main("serve demo --no-gpu --threads 1 --cache-disk 0 --port 0 --stall-timeout 0.1 --drain-timeout 0".split())
"""


def test_a_hung_forward_pass_cannot_keep_the_process_alive():
    with subprocess.Popen([sys.executable, "-c", HUNG], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if "listening on" in line).split()[-1]
            next(line for line in process.stderr if "is ready" in line)
            with (
                local_client(base_url=url) as client,
                client.stream("POST", "/v1/completions", json=ENDLESS) as reply,
            ):
                until(lambda: client.get("/health/live").status_code == 503)
                send(process, signal.SIGTERM)
                assert frames(reply.read().decode())[-1]["error"]["code"] == "shutting_down"
            assert process.wait(PATIENCE) == 8
        finally:
            process.kill()


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's count of context switches")
def test_an_idle_server_never_wakes():
    def switches():
        statuses = (task.read_text() for task in Path(f"/proc/{process.pid}/task").glob("*/status"))
        return [line for status in statuses for line in status.splitlines() if "ctxt_switches" in line]

    def slept():
        before = switches()
        threading.Event().wait(1.1)
        return switches() == before

    with launched("demo", "--no-gpu") as (url, process), local_client(base_url=url) as client:
        client.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 2}).raise_for_status()
        assert until(slept)
