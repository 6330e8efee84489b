"""The files in deploy/: nginx's is run as shipped, and so are the command lines in the others."""

import contextlib
import json
import re
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
import yaml

from hybrid.cache.disk import STATE_NAME
from hybrid.serve.options import ServeOptions
from hybrid.serve.server import SAVE_SECONDS
from tests.support.programs import program
from tests.support.servers import answers, launched, local_client, until
from tests.support.systems import needs_posix

DEPLOY = Path(__file__).resolve().parents[2] / "deploy"
ROUTE = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
NAMING_HEADERS = (
    "X-Conversation-Id",
    "X-Claude-Code-Session-Id",
    "Session-Id",
    "X-Session-Affinity",
    "X-OpenWebUI-Chat-Id",
)


@contextlib.contextmanager
def proxy(nginx, folder, replicas):
    """nginx on the shipped configuration, with nothing changed but its three ports."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        own = f"127.0.0.1:{probe.getsockname()[1]}"
    addresses = [own, *(url.removeprefix("http://") for url in replicas)]
    site = re.sub(
        r"127\.0\.0\.1:808(\d)", lambda m: addresses[int(m[1])], (DEPLOY / "nginx.conf").read_text()
    )
    scratch = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "scgi", "uwsgi"))
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {scratch}\n{site} }}"
    )
    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            with local_client(base_url=f"http://{own}") as client:
                until(lambda: process.poll() is not None or answers(client, "/ready"))
                assert process.poll() is None, "nginx refused its configuration"
                yield client
        finally:
            process.kill()


class Fleet:
    """Two replicas behind nginx. Their audit logs tell which of them answered."""

    def __init__(self, stack, folder):
        nginx = program("nginx")
        self.audits = [folder / f"{name}.jsonl" for name in "ab"]
        started = [
            stack.enter_context(launched("demo", "--no-gpu", "--audit-log", log)) for log in self.audits
        ]
        urls, self.processes = zip(*started, strict=True)
        self.client = stack.enter_context(proxy(nginx, folder, urls))

    def ask(self, messages, headers):
        response = self.client.post(ROUTE, json={"messages": messages, "max_tokens": 40}, headers=headers)
        assert response.status_code == 200, response.text
        served = [response.headers["x-request-id"] in log.read_text() for log in self.audits]
        return served.index(True), response.json()


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path / "home"))
    with contextlib.ExitStack() as stack:
        yield Fleet(stack, tmp_path)


def test_conversations_spread_over_the_replicas_and_each_keeps_to_one(fleet):
    homes = {name: fleet.ask(HELLO, {"X-Conversation-Id": name})[0] for name in map(str, range(24))}
    examples = {home: name for name, home in homes.items()}
    assert set(examples) == {0, 1}
    for header in NAMING_HEADERS:
        assert all(fleet.ask(HELLO, {header: name})[0] == home for home, name in examples.items()), header
    assert len({fleet.ask(HELLO, {})[0] for _ in range(4)}) == 1

    # The page's own requests pass the Origin check, and a large one meets the replica's limit, not nginx's.
    fleet.ask(HELLO, {"Origin": str(fleet.client.base_url)})
    large = fleet.client.post(ROUTE, json={"messages": [{"role": "user", "content": "word " * 400_000}]})
    assert large.json()["error"]["code"] == "context_length_exceeded"


def test_a_conversation_goes_on_from_the_shared_cache_when_its_replica_is_killed(fleet, tmp_path):
    headers = {"X-Conversation-Id": "long"}
    messages = [{"role": "system", "content": "You are a helpful assistant. " * 400}, *HELLO]
    home, first = fleet.ask(messages, headers)
    messages += [first["choices"][0]["message"], {"role": "user", "content": "What is 2 + 3?"}]
    enough = first["usage"]["prompt_tokens"] - 64
    until(lambda: any(int(STATE_NAME.match(file.name)[2]) >= enough for file in tmp_path.rglob("*.state")))
    same, undisturbed = fleet.ask(messages, headers)
    assert same == home

    fleet.processes[home].kill()
    fleet.processes[home].wait()
    other, resumed = fleet.ask(messages, headers)
    assert other != home
    assert resumed["choices"] == undisturbed["choices"]
    assert resumed["usage"]["prompt_tokens_details"]["cached_tokens"] >= enough


def test_the_image_with_the_manifests_arguments_answers_the_three_probes_without_the_key():
    entry = json.loads(re.search(r"^ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text(), re.M)[1])
    pod = next(yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()))["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert entry[:3] == ["hybrid", "serve", "run"]
    assert container["ports"] == [{"name": "http", "containerPort": ServeOptions.port}]
    assert pod["terminationGracePeriodSeconds"] > ServeOptions.drain_timeout + SAVE_SECONDS
    flags = [*entry[3:], *container["args"][1:], "--host", "127.0.0.1", "--context-length", "4096"]
    with launched("demo", *flags, env={container["env"][0]["name"]: "secret"}) as (url, _):
        client = local_client(base_url=url)
        paths = {
            container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")
        }
        assert [client.get(path).status_code for path in paths] == [200] * 3
        assert client.get("/v1/models").status_code == 401


@needs_posix("systemd")
def test_the_units_command_stops_cleanly_within_its_time():
    unit = dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "hybrid@.service").read_text(), re.M))
    command = shlex.split(unit["ExecStart"])
    assert command[1:5] == ["serve", "${MODEL}", "--port", "%i"]
    assert int(unit["TimeoutStopSec"]) > ServeOptions.drain_timeout + SAVE_SECONDS
    with launched("demo", *(word for word in command[5:] if word != "$FLAGS")) as (_, process):
        process.terminate()
        assert process.wait(120) == 0
