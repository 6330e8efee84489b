import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hybrid import hub
from hybrid.errors import ModelError, NetworkError, NotFoundError, UsageError
from hybrid.hub import names, store
from hybrid.modelfile.header import read_gguf
from hybrid.models.describe import describe
from hybrid.models.weights import load_weights
from tests.support.mock_hub import listed
from tests.support.mock_hub import mock_hub as mock_hub
from tests.support.models import rewrite, tensor, write
from tests.support.systems import needs_links

BIG = np.random.default_rng(0).bytes(1 << 20)
PUBLISHED = [
    "README.md",
    "mmproj-F16.gguf",
    "M-mmproj-Q8_0.gguf",
    "mtp-M-Q8_0.gguf",
    "imatrix_unsloth.gguf",
    "M-Q4_K_M.gguf",
    "M-UD-Q4_K_XL.gguf",
    "M-IQ4_XS.gguf",
    "m.q6_k.gguf",
    "BF16/M-BF16-00002-of-00002.gguf",
    "BF16/M-BF16-00001-of-00002.gguf",
]


@pytest.fixture(autouse=True)
def mock(mock_hub):
    mock_hub.repos["org/big"] = {"big-Q8_0.gguf": BIG}
    return mock_hub


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("hf://o/r", ["M-Q4_K_M.gguf"]),
        ("o/r:q4_k_m", ["M-Q4_K_M.gguf"]),
        ("hf.co/o/r:Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("hf://o/r:UD-Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("o/r:Q6_K", ["m.q6_k.gguf"]),
        ("o/r:BF16", sorted(PUBLISHED[-2:])),
        ("https://huggingface.co/o/r/blob/main/M-IQ4_XS.gguf", ["M-IQ4_XS.gguf"]),
        ("https://huggingface.co/o/r/resolve/main/M-IQ4_XS.gguf?download=true", ["M-IQ4_XS.gguf"]),
        ("https://huggingface.co/o/r/tree/main", ["M-Q4_K_M.gguf"]),
        ("hf://o/r/BF16/M-BF16-00002-of-00002.gguf", sorted(PUBLISHED[-2:])),
        ("o/r:F16", []),
        ("o/r:Q8_0", []),
        ("o/r:Q4_K", []),
        ("o/r:Q4_XS", []),
    ],
)
def test_a_name_picks_the_models_files_and_never_a_projector(model, expected):
    assert names.choose(names.parse(model), PUBLISHED) == expected


@pytest.mark.parametrize(
    "model", ["hf://", "hf://org", "hf://o/r/../../x.gguf", "hf://../r", "hf://o/r//x.gguf", "hf://o/r/Q4_0"]
)
def test_a_malformed_name_is_a_usage_error(model, mock):
    with pytest.raises(UsageError):
        hub.resolve(model)
    assert not mock.requests


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        ("absent.gguf", "absent.gguf$"),
        ("org/big", "hf://org/big"),
        ("qwen3.5:7b", "qwen3.5:35b-a3b"),
        ("", "no such file"),
    ],
)
def test_an_absent_path_is_not_looked_for_on_the_hub(model, hint, mock):
    with pytest.raises(NotFoundError, match=hint):
        hub.resolve(model)
    assert not mock.requests


def test_an_alias_is_pulled_listed_used_without_the_network_and_removed(mock, dense_model):
    data = dense_model.path.read_bytes()
    mock.repos["unsloth/Qwen3.5-35B-A3B-GGUF"] = {
        "mmproj-Q4_K_M.gguf": b"",
        "Qwen3.5-35B-A3B-Q4_K_M.gguf": data,
    }
    path = hub.pull("qwen3.5:35b-a3b")
    assert path.read_bytes() == data
    mock.requests.clear()
    for spelling in (
        "Qwen3.5:35B-A3B",
        "hf://unsloth/Qwen3.5-35B-A3B-GGUF",
        "unsloth/Qwen3.5-35B-A3B-GGUF:q4_k_m",
    ):
        assert hub.resolve(spelling) == hub.resolve(spelling, offline=True) == path
    assert not mock.requests
    assert listed() == {"qwen3.5:35b-a3b": "hybrid"}
    assert hub.remove("qwen3.5:35b-a3b") == len(data)
    assert not path.exists()
    assert not listed()
    with pytest.raises(NotFoundError):
        hub.remove("qwen3.5:35b-a3b")


def test_pull_and_rm_take_a_bare_repository(mock, dense_model):
    mock.repos["org/tiny"] = {"tiny-F16.gguf": dense_model.path.read_bytes()}
    path = hub.pull("org/tiny")
    assert path == hub.resolve("hf://org/tiny", offline=True)
    assert hub.remove("org/tiny") == dense_model.path.stat().st_size and not path.exists()


def test_an_unfinished_download_is_shown_by_a_name_that_removes_it():
    folder = store.own_folder("org/big")
    folder.mkdir(parents=True)
    (folder / "big-00002-of-00002.gguf.0123.partial").write_bytes(b"12345")
    name = "hf://org/big/big-00001-of-00002.gguf"
    assert hub.unfinished() == {name: 5} and not listed()
    assert hub.remove(name) == 5 and not hub.unfinished()


def test_a_split_model_comes_whole_from_the_hub(mock, dense_model, tmp_path):
    file, repo = read_gguf(dense_model.path), mock.repos.setdefault("org/split", {})
    for number in range(2):
        keys = (dict(file.metadata) if number == 0 else {}) | {"split.no": number, "split.count": 2}
        part = write(tmp_path / "part", keys, dict(list(file.tensors.items())[number::2]))
        repo[f"F16/m-F16-0000{number + 1}-of-00002.gguf"] = part.read_bytes()
    assert describe(hub.peek("org/split:F16"))["tensor_count"] == len(file.tensors)
    paths = load_weights(hub.pull("org/split:F16")).file.paths
    paths[1].unlink()
    assert not listed()
    assert load_weights(hub.resolve("org/split:F16")).file.tensors.keys() == file.tensors.keys()
    assert hub.remove("org/split:F16") == sum(map(len, repo.values()))


def test_a_download_that_was_killed_goes_on_from_where_it_was(mock):
    mock.budget, mock.stall = len(BIG) // 2, threading.Event()
    command = [sys.executable, "-c", "from hybrid import hub; hub.resolve('org/big:Q8_0')"]
    path, deadline = store.own_folder("org/big") / "big-Q8_0.gguf", time.monotonic() + 120
    with subprocess.Popen(command) as process:
        while (
            not sum(each.stat().st_size for each in store.partial_files(path)) and time.monotonic() < deadline
        ):
            time.sleep(0.02)
        process.kill()
    held = store.partial_files(path)[0].stat().st_size
    assert held
    assert not listed()
    mock.budget = None
    mock.stall.set()
    assert hub.resolve("org/big:Q8_0").read_bytes() == BIG
    assert mock.transfers() == [(path.name, 0), (path.name, held)]
    assert not store.partial_files(path)


def test_dropped_connections_are_resumed_at_once(mock):
    mock.burst = 200_000
    assert hub.resolve("org/big:Q8_0").read_bytes() == BIG
    assert [at for _, at in mock.transfers()] == list(range(0, len(BIG), 200_000))


@pytest.mark.parametrize("then", ["no ranges", "a new version", "removed"])
def test_a_partial_file_never_spoils_the_next_attempt(mock, then):
    mock.budget = 2048
    with pytest.raises(NetworkError, match=r"2\.0 KiB of 1\.0 MiB is kept"):
        hub.resolve("org/big:Q8_0")
    mock.budget, mock.ranges = None, then != "no ranges"
    if then == "a new version":
        mock.repos["org/big"]["big-Q8_0.gguf"] = BIG[::-1]
    if then == "removed":
        assert hub.remove("org/big:Q8_0") == 2048
    path = hub.resolve("org/big:Q8_0")
    assert path.read_bytes() == mock.repos["org/big"]["big-Q8_0.gguf"]
    assert not store.partial_files(path)


def test_a_damaged_download_is_discarded(mock):
    mock.corrupt = True
    with pytest.raises(NetworkError, match="checksum"):
        hub.resolve("org/big:Q8_0")
    mock.corrupt = False
    assert hub.resolve("org/big:Q8_0").read_bytes() == BIG


def test_two_pulls_at_once_download_once(mock):
    with ThreadPoolExecutor(2) as pool:
        assert [path.read_bytes() for path in pool.map(hub.resolve, ["org/big:Q8_0"] * 2)] == [BIG, BIG]
    assert len(mock.transfers()) == 1


@pytest.mark.parametrize("model", ["qwen3.5:4b", "hf://org/other/file.gguf"])
@pytest.mark.parametrize("cause", ["--offline", "HTTP 403", "HTTP 500", "could not be reached"])
def test_a_hub_failure_is_one_line_that_says_what_is_here(mock, model, cause):
    hub.resolve("org/big:Q8_0")
    mock.requests.clear()
    mock.refusal = int(cause[5:]) if "HTTP" in cause else None
    if "reached" in cause:
        mock.close()
    with pytest.raises(NetworkError, match=f"^.*{cause}.*available locally: demo, org/big:Q8_0$"):
        hub.resolve(model, offline=cause == "--offline")
    assert bool(mock.requests) == ("HTTP" in cause)


def test_a_file_that_the_repository_lacks_is_not_found(mock):
    with pytest.raises(NotFoundError, match="has Q8_0"):
        hub.resolve("org/big:Q2_K")
    with pytest.raises(NotFoundError, match=r"other\.gguf"):
        hub.resolve("hf://org/big/other.gguf")
    mock.repos["org/odd"] = {"../../../m-Q8_0.gguf": BIG}
    with pytest.raises(NotFoundError, match="no GGUF"):
        hub.resolve("org/odd:Q8_0")


def test_a_repositorys_safetensors_model_is_converted_once(mock, dense_model):
    mock.repos["org/st"] = files_of(dense_model.folder) | {"pytorch_model.bin": b""}
    assert describe(hub.peek("hf://org/st"))["tensors"] == describe(read_gguf(dense_model.path))["tensors"]
    assert not listed()
    path = hub.resolve("hf://org/st")
    assert load_weights(path).config == load_weights(dense_model.path).config
    assert "pytorch_model.bin" not in dict(mock.transfers())
    made = path.stat().st_ino
    mock.requests.clear()
    assert hub.resolve("hf://org/st").stat().st_ino == made
    assert (hub.safetensors_folder("hf://org/st") / "config.json").exists()
    assert not mock.requests
    assert listed() == {"hf://org/st": "hybrid"}
    hub.remove("hf://org/st")
    assert not store.files_in(store.root())


def test_a_safetensors_model_that_we_cannot_run_is_refused_before_its_weights_come(mock):
    mock.repos["org/bert"] = {"config.json": b'{"model_type": "bert"}', "model.safetensors": BIG}
    with pytest.raises(ModelError, match="bert"):
        hub.resolve("hf://org/bert")
    assert mock.transfers() == [("config.json", 0)]


def test_peeking_at_the_hub_needs_only_the_start_of_the_file(mock, dense_model, tmp_path):
    big = rewrite(
        dense_model.path, tmp_path / "big", lambda _, t: t.update({"v.x": tensor(np.ones(1 << 20))})
    )
    mock.repos["org/big"]["big-Q8_0.gguf"], mock.budget = big.read_bytes(), 3 << 19
    assert describe(hub.peek("org/big:Q8_0")) | {"path": ""} == describe(read_gguf(big)) | {"path": ""}
    assert not listed()


def test_a_folder_is_converted_again_only_when_it_changes_and_is_never_removed(dense_model, tmp_path):
    folder = shutil.copytree(dense_model.folder, tmp_path / "mine")
    path = hub.resolve(str(folder))
    made = path.stat().st_ino
    assert hub.resolve(str(folder / "model.safetensors")).stat().st_ino == made
    (folder / "chat_template.jinja").write_text("new")
    assert read_gguf(hub.resolve(str(folder))).metadata["tokenizer.chat_template"] == "new"
    assert listed() == {str(folder): "hybrid"}
    before = files_of(folder)
    hub.remove(str(folder))
    assert not path.exists()
    assert files_of(folder) == before


def test_a_folder_with_one_gguf_model_means_that_model(tmp_path):
    for name in ("a.gguf", "mmproj-F16.gguf"):
        (tmp_path / name).touch()
    assert hub.resolve(str(tmp_path)) == tmp_path / "a.gguf"
    (tmp_path / "b.gguf").touch()
    with pytest.raises(UsageError, match=r"a\.gguf, b\.gguf"):
        hub.resolve(str(tmp_path))


def test_other_programs_files_are_used_and_never_removed(mock, tmp_path):
    cached, ollama = tmp_path / "HF_HUB_CACHE/models--org--theirs", tmp_path / "OLLAMA_MODELS"
    layers = [
        {"mediaType": f"application/vnd.ollama.image.{k}", "digest": f"sha256:{k}"}
        for k in ("params", "model")
    ]
    files = {
        cached / "refs/main": "abc",
        cached / "snapshots/abc/t-Q4_0.gguf": "theirs",
        ollama / "blobs/sha256-model": "ollama's",
        ollama / "manifests/registry.ollama.ai/library/qwen3.5/latest": json.dumps({"layers": layers}),
        ollama / "manifests/hf.co/org/repo/Q8_0": json.dumps({"layers": layers}),
        ollama / "manifests/registry.ollama.ai/library/broken/1": "{",
        tmp_path / "mine.gguf": "mine",
    }
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    assert hub.resolve("org/theirs:Q4_0").read_text() == "theirs"
    for name in ("qwen3.5", "library/qwen3.5:latest", "hf.co/org/repo:q8_0"):
        assert hub.resolve(f"ollama://{name}").read_text() == "ollama's"
    with pytest.raises(NotFoundError, match=r"ollama pull qwen3\.5:9b"):
        hub.resolve("ollama://qwen3.5:9b")
    with pytest.raises(ModelError, match="manifest"):
        hub.resolve("ollama://broken:1")
    assert listed().items() >= {"org/theirs:Q4_0": "huggingface", "ollama://qwen3.5:latest": "ollama"}.items()

    for model in (
        "demo",
        "org/theirs:Q4_0",
        "ollama://qwen3.5",
        tmp_path / "mine.gguf",
        tmp_path,
    ):
        with pytest.raises(UsageError, match="left alone"):
            hub.remove(str(model))
    assert all(path.exists() for path in files)
    assert not mock.requests


@pytest.mark.parametrize("file", ["..\\a", "a\\..\\..\\b", ".. /a", "C:a", "C:/a", "resolve/main/C:a", "\\a"])
def test_a_name_that_would_leave_its_folder_on_any_system_is_refused(file):
    with pytest.raises(UsageError, match="not of the form"):
        names.parse(f"hf://org/repo/{file}.gguf")


@needs_links
def test_a_file_behind_a_link_in_the_store_is_never_removed(mock, tmp_path):
    (tmp_path / "mine.gguf").write_text("mine")
    store.own_folder("link/out").parent.mkdir(parents=True)
    os.symlink(tmp_path, store.own_folder("link/out"), target_is_directory=True)
    with pytest.raises(UsageError, match="left alone"):
        hub.remove("hf://link/out/mine.gguf")
    assert hub.remove("hf://link/out") == 0
    assert (tmp_path / "mine.gguf").read_text() == "mine"
