"""`run`, `chat`, `ps`, `stop` and `launch` with this user's running server."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hybrid import hub
from hybrid.cli import registry, servers
from hybrid.cli.agents import AGENTS
from hybrid.cli.parser import parse
from hybrid.cli.screen import Screen
from hybrid.cli.server import configure
from hybrid.errors import UsageError
from tests.support.servers import PATIENCE, launched, local_client, until
from tests.support.systems import is_private, needs_posix

USING = "using the server"
# An agent that prints how it was set up, and exits once its input ends.
AGENT = """import json, os, sys
files = [open(word).read() for word in [*sys.argv, *os.environ.values()] if word.endswith("settings.json")]
print(json.dumps({"argv": sys.argv[1:], "env": dict(os.environ), "files": files}), flush=True)
sys.exit(int(sys.stdin.read() or 7))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server with a key, and with defaults that would spoil any reply."""
    home = tmp_path_factory.mktemp("home")
    flags = ["--system", "x", "-n", 1, "--stop", "e", "--max-thinking", 1, "--api-key", "a-secret"]
    with launched("demo", *flags, "--context-length", 2048, env={"HYBRID_HOME": str(home)}) as (url, _):
        yield url, home


@pytest.fixture
def served(hybrid, server, monkeypatch):
    monkeypatch.setenv("HYBRID_HOME", str(server[1]))
    return hybrid


@pytest.fixture
def agents(tmp_path, monkeypatch):
    (folder := tmp_path / "bin").mkdir()
    for name in AGENTS:
        (folder / name).write_text(f"#!{sys.executable}\n{AGENT}")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(Path(hub.__file__).parents[2]))


def test_run_gets_a_local_reply_from_the_server_without_loading(served, asked):
    command = ["run", "demo", "Tell me a story.", "--json", "--temperature", 1.5, "--seed", 3, "-n", 60]
    remote = served(*command)
    assert USING in remote.err and not asked
    local = served(*command, "--local")
    keys = ("text", "reasoning", "tokens", "finish_reason", "prompt_tokens", "backend")
    assert [json.loads(remote.out)[key] for key in keys] == [json.loads(local.out)[key] for key in keys]
    assert USING not in local.err and asked


def test_chat_and_batches_use_the_server_and_get_its_refusals(served, asked):
    chat = served("chat", "demo", stdin="Hello\nWhat is 2 + 3?")
    assert USING in chat.err and chat.out.endswith("2 + 3 = 5.\n")
    bad = served(
        "run", "demo", "--each-line", "--jsonl", stdin='{"messages": [3]}\n{"prompt": "a", "stop": 1}'
    )
    assert bad.code == 5 and bad.out.count('"error"') == 2
    assert "/drop" in served("chat", "demo", "-n", 1, stdin=("x " * 700 + "\n") * 3).err
    batch = served("run", hub.DEMO, "--each-line", stdin="x " * 3000 + "\nHello")
    assert batch.code == 5 and "2048" in batch.out and "Hello!" in batch.out and not asked


def test_ctrl_c_stops_a_servers_reply(served, monkeypatch):
    monkeypatch.setattr(Screen, "write", lambda *_: signal.raise_signal(signal.SIGINT))
    result = served("run", "demo", "Tell me a story.")
    assert result.code == 130 and USING in result.err and "stopped" in result.err


@pytest.mark.parametrize("flags", [["--context-length", 512], ["--no-save"], ["--image-tokens", 64]])
def test_a_flag_that_asks_for_another_load_gets_one(served, asked, flags):
    assert "loading a copy" in served("run", "demo", "Hello", "-n", 1, *flags).err and asked


def test_another_file_is_loaded_here(served, asked):
    assert USING not in served("run", shutil.copy(hub.DEMO, "demo.gguf"), "Hello", "-n", 1).err and asked


def test_stop_unloads_and_the_next_run_loads_again(served):
    assert "demo" in served("ps").out
    assert served("stop", "other").code == 3 and served("stop", hub.DEMO).code == 0
    until(lambda: "demo" not in served("ps").out)
    assert "Hello!" in served("run", "demo", "Hello").out and "demo" in served("ps").out


def test_a_servers_record_is_private_and_counts_only_while_it_runs(served, server, tmp_path, monkeypatch):
    (record,) = registry.folder().glob("server.*")
    assert is_private(record) and is_private(record.parent) and "a-secret" not in record.read_text()
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path))
    registry.folder().mkdir()
    shutil.copy(record, registry.folder() / f"server.{os.getpid()}.json")  # as if its id had been reused
    assert servers.running() == [] and not list(registry.folder().iterdir())


@needs_posix("#!")
@pytest.mark.parametrize("agent", AGENTS)
def test_launch_points_each_agent_at_the_running_server(served, server, agents, agent, monkeypatch):
    printed = []
    monkeypatch.setattr(
        "hybrid.cli.launch.run_agent",
        lambda command, env: printed.append(
            subprocess.run(command, env=os.environ | env, input="0", capture_output=True, text=True).stdout
        ),
    )
    assert "starting" not in served("launch", agent, "--", "-p", "--", "hi").err
    (text,), (running,) = printed, servers.running()
    assert all(part in text for part in (server[0], running.key, "demo", "2048"))
    assert json.loads(text)["argv"][-3:] == ["-p", "--", "hi"] and running.key not in str(
        json.loads(text)["argv"]
    )


@needs_posix("#!")
def test_a_launched_server_lasts_as_long_as_any_agent_uses_it(hybrid, agents):
    command = [sys.executable, "-m", "hybrid", "launch", "claude", "demo", "--no-gpu", "--threads", "1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as first:
        env = json.loads(first.stdout.readline())["env"]
        with subprocess.Popen(command, **pipes) as second, local_client() as client:
            assert json.loads(second.stdout.readline())["env"] == env
            first.stdin.close()
            assert first.wait(PATIENCE) == 7
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 99, "model": "demo"}
            assert "Hello!" in client.post(env["ANTHROPIC_BASE_URL"] + "/v1/messages", json=body).text
            second.kill()
    until(lambda: not servers.running())


@needs_posix("#!")
def test_launch_says_why_it_cannot_start(hybrid, agents, monkeypatch):
    failed = hybrid("launch", "codex", "demo", "--no-gpu", "--draft", "absent.gguf")
    assert failed.code == 3 and "absent.gguf" in failed.err
    assert "after --" in hybrid("launch", "codex", "demo", "exec").err
    monkeypatch.setenv("PATH", "")
    assert "npm install" in hybrid("launch", "codex", "demo").err


def test_serve_takes_a_folder_of_models(hybrid):
    def names(*words):
        return [model.name for model in configure(parse(["serve", *words])[1])[0]]

    Path("models/more").mkdir(parents=True)
    shutil.copy(hub.DEMO, "models/a.gguf")
    assert names("models") == ["models"]
    shutil.copy(hub.DEMO, "models/more/b.gguf")
    assert names("models", "demo") == ["a", "b", "demo"]
    with pytest.raises(UsageError, match="--name"):
        names("models", "--name", "x")
