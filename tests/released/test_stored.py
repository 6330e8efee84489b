"""What commit 7803c09 stored keeps opening. That commit's own `hybrid` wrote these files; never edit them.

data/chat.json    `/save`, in a chat with the demo model
data/home/        HYBRID_HOME after `pull` of a GGUF file, of a safetensors model, and of a file whose
                  download broke off, all from the mock hub; and after `run` with PROMPT, of which a second
                  run found 77 tokens cached
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import hybrid
from hybrid import hub
from hybrid.cli import conversation, main
from tests.support.systems import WINDOWS

DATA = Path(__file__).with_name("data")
PROMPT = "Seventy bytes or so make a prompt long enough for its state to be saved to disk."
TOKENS = [271, 240, 51, 247, 181, 148, 134, 88]  # its greedy continuation at that commit


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A copy of the stored folder, with the modification times that git does not keep."""
    home = shutil.copytree(DATA / "home", tmp_path / "home")
    (record,) = home.glob("models/v1/converted/*/source.json")
    for name, (_, modified) in json.loads(record.read_bytes())["files"].items():
        os.utime(home / "models/v1/hub/org/source" / name, ns=(modified, modified))
    monkeypatch.setenv("HYBRID_HOME", str(home))
    return home


def continued(model, prompt, **settings):
    with hybrid.load(model, offline=True, gpu=False, threads=1, **settings) as session:
        return session.generate(prompt, max_tokens=len(TOKENS), temperature=0, logprobs=0)


def test_a_saved_chat_opens_whole_and_is_saved_again_without_loss(tmp_path):
    saved, chat = json.loads((DATA / "chat.json").read_bytes()), conversation.load(str(DATA / "chat.json"))
    assert (chat.system, chat.thinking) == ("Sois brève, s\u2019il te plaît.", True)
    assert chat.messages == saved["messages"] and chat.turns[-1]["content"] == "2 + 3 = 5."
    path = str(shutil.copy(DATA / "chat.json", tmp_path))
    conversation.save(path, chat, "demo")
    assert conversation.load(path) == chat


def test_a_model_store_is_listed_with_its_unfinished_download(home, capsys):
    assert main(["list", "--json"]) == 0
    ours = {m["name"]: m for m in json.loads(capsys.readouterr().out) if m["source"] == "hybrid"}
    assert ours.keys() == {"org/tiny:F16", "hf://org/source"}
    assert ours["org/tiny:F16"]["size"] == 37408
    assert hub.unfinished() == {"hf://org/cut/cut-F16.gguf": 1000}


@pytest.mark.parametrize("model", ["org/tiny:F16", "hf://org/source"])
def test_a_stored_model_runs_without_a_new_download_or_conversion(home, model):
    if WINDOWS and model.startswith("hf://"):
        pytest.skip("the conversion's record has Linux's file times, which are finer than Windows keeps")
    before = {path: path.stat().st_ino for path in home.rglob("*.gguf")}
    assert continued(model, PROMPT, cache_disk=0).token_ids == TOKENS
    assert {path: path.stat().st_ino for path in home.rglob("*.gguf")} == before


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
