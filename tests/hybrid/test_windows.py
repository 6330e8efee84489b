"""Windows' console, pipes, paths and open files."""

import json
import os
import signal
import subprocess
import sys

import pytest

import hybrid
from hybrid import host
from hybrid.cache import disk_clear, disk_info
from hybrid.cache.folder import Folder
from hybrid.errors import HybridError
from hybrid.hub import DEMO
from tests.support.servers import PATIENCE, launched, local_client
from tests.support.systems import CLOSE, is_private, send, windows_only

pytestmark = windows_only
COMMAND = [sys.executable, "-m", "hybrid"]
COUNTING = " ".join(map(str, range(300)))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_HOME", str(tmp_path / "my 模型 é"))
    return tmp_path / "my 模型 é"


@pytest.mark.parametrize(
    "event", [signal.SIGINT, signal.SIGTERM, CLOSE], ids=["ctrl-c", "ctrl-break", "close"]
)
def test_a_stopped_server_restarts_from_the_disk_cache_with_bit_identical_results(home, event):
    body, replies = {"prompt": COUNTING, "max_tokens": 8, "temperature": 0, "logprobs": 5}, []
    for _ in range(2):
        with launched("demo", "--backend", "cpu") as (url, process), local_client(base_url=url) as client:
            replies.append(client.post("/v1/completions", json=body).json())
            send(process, event)
            assert process.wait(PATIENCE) == 0
    cold, cached = (reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies)
    assert cold == 0 and cached >= replies[1]["usage"]["prompt_tokens"] - 64
    assert replies[0]["choices"] == replies[1]["choices"] and replies[0]["choices"][0]["logprobs"]


@pytest.mark.parametrize("event", [signal.SIGTERM, CLOSE], ids=["ctrl-break", "close"])
def test_a_chat_that_waits_for_input_stops_and_saves_the_cache(home, event):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "chat", "demo", "--no-gpu", "-n", "1"], text=True, **pipes) as process:
        print(COUNTING, file=process.stdin, flush=True)
        next(line for line in process.stderr if "tok/s" in line)
        send(process, event)
        assert process.wait(PATIENCE) == 130 and "Traceback" not in process.stderr.read()
    again = [*COMMAND, "run", "demo", COUNTING, "--no-gpu", "-n", "1", "--json"]
    reply = json.loads(subprocess.check_output(again, stdin=subprocess.DEVNULL))
    assert reply["cached_tokens"] >= reply["prompt_tokens"] - 64


def test_powershells_pipes_and_any_path_work(home):
    home.mkdir()
    (model := home / "démo 1.gguf").write_bytes(DEMO.read_bytes())
    command = [*COMMAND, "run", model, "--backend", "cpu", "--thinking", "off"]
    done = subprocess.run(command, input="\ufeffTell me a story.\r\n".encode(), capture_output=True)
    assert "🦙 lived above a café" in done.stdout.decode() and b"\r" not in done.stdout
    model.unlink()
    assert model.name in subprocess.run(command, input=b"Hi", capture_output=True).stderr.decode()


def test_nul_is_no_terminal():
    done = subprocess.run([*COMMAND, "run", "demo"], stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 2 and b"no prompt" in done.stderr


def test_a_cache_file_that_is_held_open_stays_and_others_are_evicted(home):
    folder = Folder(budget=25)
    assert folder.evict_to_fit(20, 2, rank=0)
    for rank, name in enumerate(["held.kv", "other.kv"], 1):
        folder.write(name, [bytes(10)], rank * 10**9)
    with (folder.path / "held.kv").open("rb"):
        assert folder.evict_to_fit(10, 1, rank=10**10) and folder.names() == ["held.kv"]
        assert not folder.evict_to_fit(20, 1, rank=10**10)
        folder.write("later.kv", [bytes(10)], 10**10)
        with pytest.raises(HybridError, match="cannot clear"):
            disk_clear()
        assert disk_info()["segments"] == 1


def test_an_existing_folder_is_made_private_with_what_is_put_in_it(home):
    home.mkdir()
    host.make_private(home)
    (home / "file").touch()
    assert is_private(home) and is_private(home / "file")


def test_a_session_that_is_closed_lets_its_model_be_removed(tmp_path):
    (model := tmp_path / "mine.gguf").write_bytes(DEMO.read_bytes())
    with hybrid.load(model, gpu=False) as session:
        session.chat("Hello")
        with pytest.raises(PermissionError):
            model.unlink()
    model.unlink()


def test_the_home_folder_is_among_the_users_local_data(monkeypatch):
    for name in ("HYBRID_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert host.home().is_relative_to(os.environ["LOCALAPPDATA"])
