"""Finding models: other programs' downloads, the user's own files, and the aliases that suit a machine."""

import json
import shutil

import pytest

from hybrid import host, hub
from hybrid.cli import main
from hybrid.errors import UsageError
from hybrid.hub import catalog, names
from tests.support.mock_hub import listed
from tests.support.mock_hub import mock_hub as mock_hub


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))


@pytest.mark.parametrize("folder", [".lmstudio/models", ".cache/lm-studio/models", "moved/models", "chosen"])
def test_lm_studios_models_are_found_wherever_it_keeps_them(mock_hub, tmp_path, folder):
    home = tmp_path / "HOME"
    files = [
        "lmstudio-community/Qwen3.5-4B-GGUF/Qwen3.5-4B-Q4_K_M.gguf",
        "org/m/m-Q8_0.gguf",
        "my own/m/m.gguf",
    ]
    put(home / folder, {file: file for file in [*files, "org/m/downloading_m-F16.gguf.part"]})
    if folder == "moved/models":
        put(home, {".lmstudio-home-pointer": home / "moved"})
    if folder == "chosen":
        put(home, {".lmstudio/settings.json": json.dumps({"downloadsFolder": str(home / folder)})})
    models = ["qwen3.5:4b", "org/m:Q8_0", str(home / folder / files[2])]
    assert listed() == dict.fromkeys(models, "lmstudio")
    assert [hub.resolve(model).read_text() for model in models] == files
    with pytest.raises(UsageError, match="left alone"):
        hub.remove("qwen3.5:4b")
    assert not mock_hub.requests


def test_llama_cpps_models_are_found_in_both_of_its_layouts(mock_hub, tmp_path):
    files = {
        "unsloth_Qwen3.5-2B-GGUF_Qwen3.5-2B-Q4_K_M.gguf": "flat",
        "unsloth_Qwen3.5-2B-GGUF_mmproj-F16.gguf": "",
        "models--ggml-org--Qwen3.5-0.8B-GGUF/refs/main": "abc",
        "models--ggml-org--Qwen3.5-0.8B-GGUF/snapshots/abc/Qwen3.5-0.8B-Q8_0.gguf": "as the hub's",
        "from-a-url.gguf": "loose",
    }
    put(tmp_path / "LLAMA_CACHE", files)
    models = ["qwen3.5:2b", "qwen3.5:0.8b-q8_0", str(tmp_path / "LLAMA_CACHE/from-a-url.gguf")]
    assert listed() == dict.fromkeys(models, "llama.cpp")
    assert [hub.resolve(model).read_text() for model in models] == ["flat", "as the hub's", "loose"]
    assert not mock_hub.requests


def test_pull_puts_a_file_on_the_list_and_rm_takes_it_off(mock_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(hub.DEMO, "mine.gguf")
    assert main(["pull", "./mine.gguf"]) == main(["pull", "mine.gguf"]) == main(["pull", "demo"]) == 0
    assert listed() == {str(tmp_path / "mine.gguf"): "file"}
    assert main(["rm", "mine.gguf"]) == 0 and not listed()
    assert (tmp_path / "mine.gguf").read_bytes() == hub.DEMO.read_bytes()


def test_a_folders_models_are_named_by_their_files(tmp_path):
    files = ["a.gguf", "x/b.gguf", "y/b.gguf", "x/mmproj-b.gguf", ".trash/c.gguf", "st/model.safetensors"]
    files += (f"d-0000{n}-of-00002.gguf" for n in (1, 2))
    put(tmp_path, dict.fromkeys(files, "") | {"st/config.json": '{"model_type": "qwen3"}'})
    assert list(catalog.folder_models(tmp_path)) == ["a", "d", "st", "x/b.gguf", "y/b.gguf"]


def test_the_available_aliases_suit_the_machines_memory(monkeypatch, capsys):
    monkeypatch.setattr(host, "available", lambda: 13 * 10**9)
    monkeypatch.setattr("hybrid.hub.fit.gpu_bytes", lambda _: 0)
    assert main(["list", "--available", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    fits = {"qwen3.5:9b": "in memory", "qwen3.5:27b-q2_k_xl": "in memory", "qwen3.6:35b-a3b": "streamed"}
    assert {row["name"]: row["fit"] for row in rows}.items() >= fits.items()
    assert all(names.parse(row["name"]).quant == row["type"] for row in rows)
    monkeypatch.setattr(host, "available", lambda: 4 * 10**9)
    assert main(["list", "--available"]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("qwen3.8:27b"))
    assert line.endswith("does not run")
