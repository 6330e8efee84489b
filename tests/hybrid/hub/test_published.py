"""Today's models on a mock hub: aliases, revisions, early refusals and MTP heads in files of their own."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import hybrid
from hybrid import host, hub
from hybrid.cli import main
from hybrid.errors import BackendError, ModelError, NetworkError, NotFoundError
from hybrid.hub import listings, names, store
from hybrid.modelfile.header import read_gguf
from tests.support.mock_hub import COMMIT, listed
from tests.support.mock_hub import mock_hub as mock_hub
from tests.support.models import rewrite, tensor, write

PLAIN, WITH_HEAD = "unsloth/Qwen3.5-4B-GGUF", "unsloth/Qwen3.5-4B-MTP-GGUF"


@pytest.fixture(scope="module")
def files(tmp_path_factory, mtp_model):
    """A model without its MTP head, and that head as llama.cpp's converter writes it."""
    folder = tmp_path_factory.mktemp("published")
    whole = read_gguf(mtp_model.path)
    head = {name: t for name, t in whole.tensors.items() if name.startswith("blk.4.") or "blk." not in name}
    trunk = {name: t for name, t in whole.tensors.items() if not name.startswith("blk.4.")}
    return write(folder / "m.gguf", whole.metadata, trunk), write(folder / "head.gguf", whole.metadata, head)


@pytest.mark.parametrize(
    ("alias", "expected"),
    [
        ("qwen3.8", "unsloth/Qwen3.8-27B-GGUF:Q4_K_M"),
        ("qwen3.8:ud-iq2_m", "unsloth/Qwen3.8-27B-GGUF:UD-IQ2_M"),
        ("qwen3.6:latest", "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:Q4_K_M"),
        ("Qwen3.5:4B-q8_0", "unsloth/Qwen3.5-4B-MTP-GGUF:Q8_0"),
        ("qwen3.5:122b-bf16", "unsloth/Qwen3.5-122B-A10B-MTP-GGUF:BF16"),
        ("qwen3-embedding", "Qwen/Qwen3-Embedding-0.6B-GGUF:Q8_0"),
        ("qwen3.8:4b", "None"),
    ],
)
def test_an_alias_may_leave_out_the_size_and_give_a_quantisation(alias, expected):
    assert str(names.parse(alias)) == expected


def test_a_new_download_has_the_head_and_an_earlier_one_stays_in_use(mock_hub):
    mock_hub.repos[PLAIN] = {"m-Q4_K_M.gguf": b"old", "m-Q8_0.gguf": b"old"}
    mock_hub.repos[WITH_HEAD] = {"m-Q4_K_M.gguf": b"new", "m-Q8_0.gguf": b"new"}
    hub.resolve(f"{PLAIN}:Q4_K_M")
    assert [hub.resolve(name).read_bytes() for name in ("qwen3.5:4b", "qwen3.5:4b-q8_0")] == [b"old", b"new"]
    assert set(listed()) == {"qwen3.5:4b", "qwen3.5:4b-q8_0"}
    assert hub.remove("qwen3.5:4b") == hub.remove("qwen3.5:4b-q8_0") == 3 and not listed()


def test_a_refused_alias_suggests_other_sources(mock_hub):
    with pytest.raises(NetworkError, match=r"HF_ENDPOINT.*local GGUF.*ollama://") as caught:
        hub.resolve("qwen3.6")
    assert "check the name" not in str(caught.value)


def test_drafters_are_not_taken_for_models():
    published = [f"{kind}-M-Q8_0.gguf" for kind in ("dflash", "eagle3", "dspark", "MTP/mtp")]
    assert names.models_among([*published, "M-MTP-Q8_0.gguf"]) == ["M-MTP-Q8_0.gguf"]


def test_a_head_comes_with_its_model_drafts_for_it_and_goes_with_it(mock_hub, files):
    model, head = (path.read_bytes() for path in files)
    mock_hub.repos["org/m"] = {"M-Q8_0.gguf": model, "MTP/mtp-M-Q4_0.gguf": head, "mtp-Other-Q4_0.gguf": b""}
    with hybrid.load("org/m:Q8_0", gpu=False, threads=1, cache_disk=0) as session:
        assert "mtp" in session.drafting["drafters"]
    assert hub.remove("org/m:Q8_0") == len(model) + len(head)


def test_the_plan_counts_a_head_in_its_own_file_as_one_in_the_models(mock_hub, files, mtp_model, capsys):
    def plan(*arguments):
        assert main(["serve", "plan", *map(str, arguments), "--json", "--no-gpu"]) == 0
        out, warnings = capsys.readouterr()
        assert not warnings
        return [json.loads(out)[key] for key in ("weights", "kv")]

    whole = plan(mtp_model.path)
    assert all(less < more for less, more in zip(plan(files[0]), whole, strict=True))
    assert plan(files[0], "--draft", files[1]) == whole
    mock_hub.repos["org/m"] = {
        "M-Q8_0.gguf": files[0].read_bytes(),
        "MTP/mtp-M-Q4_0.gguf": files[1].read_bytes(),
    }
    assert plan("org/m:Q8_0") == whole and not listed()
    assert plan(hub.resolve("org/m:Q8_0")) == whole


def test_draft_takes_a_heads_file_which_is_no_model(files):
    def reply(draft):
        with hybrid.load(files[0], gpu=False, threads=1, cache_disk=0, draft=draft) as session:
            return session.generate("the", max_tokens=12, temperature=0).token_ids, session.drafting[
                "drafters"
            ]

    assert reply(str(files[1])) == (reply("off")[0], ["mtp"])
    with pytest.raises(ModelError, match="--draft"):
        hybrid.load(files[1])
    with pytest.raises(ModelError, match="does not go with demo"):
        hybrid.load("demo", draft=str(files[1]))


@pytest.mark.parametrize(
    ("key", "value"), [("general.architecture", "gemma4"), ("tokenizer.ggml.model", "llama")]
)
def test_a_file_that_cannot_run_is_refused_from_its_header(mock_hub, files, tmp_path, key, value):
    def edit(metadata, tensors):
        metadata[key], tensors["v.x"] = value, tensor(np.ones(2 << 20))

    mock_hub.repos["org/m"] = {"m-Q8_0.gguf": rewrite(files[0], tmp_path / "big", edit).read_bytes()}
    mock_hub.budget = 3 << 19
    with pytest.raises(ModelError, match=f"^org/m/m-Q8_0.gguf .*not downloaded.*{value}"):
        hub.resolve("org/m:Q8_0")
    assert not store.files_in(store.root())


def test_shards_come_from_one_revision_even_after_an_interruption(mock_hub):
    shards = [f"m-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    mock_hub.repos["org/m"], mock_hub.budget = dict.fromkeys(shards, b"old"), 3
    with pytest.raises(NetworkError):
        hub.resolve("org/m:Q8_0")
    mock_hub.repos["org/m"], mock_hub.budget = dict.fromkeys(shards, b"new"), None
    folder = hub.resolve("org/m:Q8_0").parent
    assert [(folder / shard).read_bytes() for shard in shards] == [b"new", b"new"]
    assert all(COMMIT in path for _, path, _ in mock_hub.requests if path.endswith(shards[1]))


def test_a_download_tells_the_hub_nothing_about_the_machine(mock_hub, monkeypatch):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    mock_hub.repos["org/m"] = {"m-Q8_0.gguf": b"model"}
    subprocess.run([sys.executable, "-c", "from hybrid import hub; hub.resolve('org/m:Q8_0')"], check=True)
    assert all("org/m" in path for _, path, _ in mock_hub.requests)
    named = {part.partition("/")[0] for agent in mock_hub.user_agents for part in agent.split("; ")}
    assert named == {"unknown", "hf_hub", "python"}


def test_a_file_at_a_commit_is_kept_apart_from_the_latest(mock_hub):
    mock_hub.repos["org/m"] = {"m-Q8_0.gguf": b"old"}
    address = f"https://huggingface.co/org/m/blob/{COMMIT}/m-Q8_0.gguf"
    assert hub.resolve(address).read_bytes() == b"old"
    assert all(f"/resolve/{COMMIT}/m-Q8_0.gguf" in path for _, path, _ in mock_hub.requests)
    mock_hub.repos["org/m"] = {"m-Q8_0.gguf": b"new"}
    assert hub.resolve("org/m:Q8_0").read_bytes() == b"new"
    assert sorted(hub.resolve(name, offline=True).read_bytes() for name in listed()) == [b"new", b"old"]
    assert hub.remove(address) == 3 and list(listed()) == ["org/m:Q8_0"]


@pytest.mark.parametrize("remembered", [True, False], ids=["this store", "an older store"])
def test_a_tag_is_never_taken_for_the_end_of_a_longer_one(mock_hub, remembered):
    mock_hub.repos["org/M-GGUF"] = {"M-I-Compact.gguf": b"longer", "M-Compact.gguf": b"shorter"}
    assert hub.resolve("org/M-GGUF:I-Compact").read_bytes() == b"longer"
    if not remembered:
        listings.path_of("org/M-GGUF").unlink()
    with pytest.raises(NetworkError):
        hub.resolve("org/M-GGUF:Compact", offline=True)
    with pytest.raises(NotFoundError):
        hub.remove("org/M-GGUF:Compact")
    assert hub.resolve("org/M-GGUF:Compact").read_bytes() == b"shorter"
    assert hub.resolve("org/M-GGUF:I-Compact", offline=True).read_bytes() == b"longer"


@pytest.mark.parametrize("first", ["org/m:UD-Q4_K_XL", "hf://org/m/m-large-Q4_K_XL.gguf"])
def test_a_tag_means_one_file_whatever_else_is_pulled_or_published(mock_hub, first):
    files = {"m-UD-Q4_K_XL.gguf": b"other", "m-large-Q4_K_XL.gguf": b"other", "mm-Q4_K_XL.gguf": b"meant"}
    mock_hub.repos["org/m"] = files
    hub.resolve(first)
    assert hub.resolve("org/m:Q4_K_XL").read_bytes() == b"meant"
    files["m-Q4_K_XL.gguf"] = b"later"
    hub.resolve("hf://org/m/m-Q4_K_XL.gguf")
    assert hub.resolve("org/m:Q4_K_XL").read_bytes() == b"meant"


@pytest.mark.parametrize(
    ("alias", "published", "expected"),
    [
        ("ternary-bonsai-2", ["B-F16", "B-PTQ1_0", "B-PQ2_0-mtp", "B-PQ2_0", "B-mmproj-BF16"], "B-PQ2_0"),
        ("ternary-bonsai-2.5:27b-ptq1_0", ["B-PTQ1_0", "B-PQ2_0"], "B-PTQ1_0"),
        ("ternary-bonsai:27b", ["B-Q2_0", "B-Q2_g64"], "B-Q2_g64"),
        ("hf://prism-ml/Bonsai-27B-gguf", ["B-F16", "B-Q1_0"], "B-Q1_0"),
        ("qwen3.8-flash-next:125b", ["UD-IQ4_XS/F-UD-IQ4_XS", "MTP/mtp-F-IQ4_XS"], "UD-IQ4_XS/F-UD-IQ4_XS"),
        ("qwen3-reranker", ["qwen3-reranker-0.6b-q8_0"], "qwen3-reranker-0.6b-q8_0"),
    ],
)
def test_the_low_bit_and_newer_aliases_pick_their_files(alias, published, expected):
    assert names.choose(names.parse(alias), [f"{file}.gguf" for file in published]) == [f"{expected}.gguf"]


@pytest.mark.parametrize("model", ["org/m:Q8_0", "hf://org/safetensors"])
def test_a_model_too_large_for_memory_is_refused_before_its_download(
    mock_hub, dense_model, monkeypatch, model
):
    mock_hub.repos["org/m"] = {"m-Q8_0.gguf": dense_model.path.read_bytes()}
    mock_hub.repos["org/safetensors"] = {
        path.name: path.read_bytes() for path in dense_model.folder.iterdir()
    }
    monkeypatch.setattr("hybrid.hub.remote.SMALL", 0)
    for measure in ("available", "physical"):
        monkeypatch.setattr(host, measure, lambda: 1000)
    for fetch in (hybrid.load, hub.pull):
        with pytest.raises(BackendError, match=r"^org/.*not downloaded.*does not fit in memory.*--force"):
            fetch(model)
    assert not store.files_in(store.root())
    assert hub.pull(model, force=True).exists()


def test_a_split_model_too_large_for_the_disk_is_refused_before_its_first_file(mock_hub, monkeypatch):
    mock_hub.repos["org/m"] = {f"m-Q8_0-0000{n}-of-00002.gguf": bytes(600) for n in (1, 2)}
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(hybrid.HybridError, match=r"needs 1\.2 KiB"):
        hub.resolve("org/m:Q8_0")
    assert not mock_hub.transfers()
