"""What earlier releases stored keeps opening. Their own `hybrid` wrote these files; never edit them.

Commit 7803c09:
data/chat.json    `/save`, in a chat with the demo model
data/home/        HYBRID_HOME after `pull` of a GGUF file, of a safetensors model, and of a file whose
                  download broke off, all from the mock hub; and after `run` with PROMPT, of which a second
                  run found 77 tokens cached
Commit dc662a5:
data/home/        the same folder after `pull` of `org/eye` and `org/eye-source`, which have vision encoders,
                  and of a revision of `org/pinned`; and after a `chat` with the demo model about an image
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

import hybrid
from hybrid import hub
from hybrid.cli import conversation, main
from tests.support.systems import WINDOWS
from tests.support.vision import saved

DATA = Path(__file__).with_name("data")
PROMPT = "Seventy bytes or so make a prompt long enough for its state to be saved to disk."
TOKENS = [271, 240, 51, 247, 181, 148, 134, 88]  # its greedy continuation at 7803c09
SEEN = [85, 7, 7, 197, 197, 78]  # the greedy reply of `org/eye` about a red square, at dc662a5
PINNED = "hf://org/pinned/resolve/v1/tiny-F16.gguf"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A copy of the stored folder, with the modification times that git does not keep."""
    home = shutil.copytree(DATA / "home", tmp_path / "home")
    for path in home.glob("models/v1/converted/*/source.json"):
        record = json.loads(path.read_bytes())
        for name, (_, modified) in record["files"].items():
            source = home / "models/v1/hub" / record["source"].removeprefix("hf://")
            os.utime(source / name, ns=(modified, modified))
    monkeypatch.setenv("HYBRID_HOME", str(home))
    return home


@contextmanager
def nothing_rewritten(home, model):
    if WINDOWS and model.endswith("source"):
        pytest.skip("the conversion's record has Linux's file times, which are finer than Windows keeps")
    before = {path: path.stat().st_ino for path in home.rglob("*.gguf")}
    yield
    assert {path: path.stat().st_ino for path in home.rglob("*.gguf")} == before


def continued(model, prompt, **settings):
    with hybrid.load(model, offline=True, gpu=False, threads=1, **settings) as session:
        return session.generate(prompt, max_tokens=len(TOKENS), temperature=0, logprobs=0)


def test_a_saved_chat_opens_whole_and_is_saved_again_without_loss(tmp_path):
    stored, chat = json.loads((DATA / "chat.json").read_bytes()), conversation.load(str(DATA / "chat.json"))
    assert (chat.system, chat.thinking) == ("Sois brève, s\u2019il te plaît.", True)
    assert chat.messages == stored["messages"] and chat.turns[-1]["content"] == "2 + 3 = 5."
    path = str(shutil.copy(DATA / "chat.json", tmp_path))
    conversation.save(path, chat, "demo")
    assert conversation.load(path) == chat


def test_a_chat_that_was_saved_automatically_continues_with_its_image(home):
    (path,) = home.glob("chats/*.json")
    before = json.loads(path.read_bytes())["messages"]
    command = [sys.executable, "-m", "hybrid", "chat", "--continue", "--threads", "1", "--cache-disk", "0"]
    done = subprocess.run(command, input="/retry\nHello\n", text=True, capture_output=True, check=True)
    after = json.loads(path.read_bytes())["messages"]
    assert "Red." in done.stdout and after[:2] == before and after[2]["content"] == "Hello"


def test_a_model_store_is_listed_with_its_unfinished_download(home, capsys):
    assert main(["list", "--json"]) == 0
    ours = {m["name"]: m for m in json.loads(capsys.readouterr().out) if m["source"] == "hybrid"}
    assert ours.keys() == {"org/tiny:F16", "hf://org/source", "org/eye:F16", "hf://org/eye-source", PINNED}
    assert ours["org/tiny:F16"]["size"] == 37408
    assert hub.unfinished() == {"hf://org/cut/cut-F16.gguf": 1000}


@pytest.mark.parametrize("model", ["org/tiny:F16", "hf://org/source", PINNED])
def test_a_stored_model_runs_without_a_new_download_or_conversion(home, model):
    with nothing_rewritten(home, model):
        assert continued(model, PROMPT, cache_disk=0).token_ids == TOKENS


@pytest.mark.parametrize("model", ["org/eye:F16", "hf://org/eye-source"])
def test_a_stored_vision_encoder_runs_without_a_new_download_or_conversion(home, model):
    red = saved(Image.new("RGB", (64, 64), "red"))
    with nothing_rewritten(home, model), hybrid.load(model, offline=True, gpu=False, threads=1) as session:
        assert session.chat("Look", images=[red], max_tokens=len(SEEN), temperature=0).token_ids == SEEN


@pytest.mark.parametrize(
    "prompt", [PROMPT, PROMPT + " And more.", PROMPT[:40]], ids=["same", "longer", "shorter"]
)
def test_a_prompt_cache_may_miss_but_changes_no_token(home, prompt):
    assert {path.suffix for path in (home / "prompts").iterdir()} == {".state", ".kv"}
    cold, warm = continued("org/tiny:F16", prompt, cache_disk=0), continued("org/tiny:F16", prompt)
    assert cold.cached_tokens == 0
    assert warm.token_ids == cold.token_ids
    scores = [[token.score.logprob for token in reply.choices[0].tokens] for reply in (warm, cold)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)
