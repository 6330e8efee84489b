import hashlib
import json

import pytest

from hybrid import hub
from hybrid.errors import ModelError


class Store:
    """Ollama's store, as its newer releases lay it out."""

    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir()

    def blob(self, value):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        digest = hashlib.sha256(data).hexdigest()
        (self.root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return f"sha256:{digest}"

    def manifest(self, **layers):
        kind = "application/vnd.ollama.image."
        return {"layers": [{"mediaType": kind + k, "digest": self.blob(v)} for k, v in layers.items()]}

    def tag(self, document, folder="manifests-v2/ollama.com"):
        path = self.root / folder / "library/m/latest"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document))


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return Store(tmp_path)


def test_the_newer_layout_wins_and_the_model_is_listed_once(store):
    store.tag(store.manifest(model=b"old"), "manifests/registry.ollama.ai")
    store.tag(store.manifest(model=b"new"))
    assert hub.resolve("ollama://m").read_bytes() == b"new"
    assert [name for name, _ in hub.ollama.models()] == ["ollama://m:latest"]


def test_a_list_of_manifests_gives_the_pulled_one_that_has_a_gguf_file(store):
    children = [store.manifest(tensor=b"mlx"), store.manifest(model=b"gguf", system=b"Be brief.")]
    digests = ["sha256:" + "0" * 64, *map(store.blob, children)]
    store.tag({"manifests": [{"digest": digest} for digest in digests]})
    assert hub.resolve("ollama://m").read_bytes() == b"gguf"
    assert hub.defaults_of("ollama://m") == {"system": "Be brief."}


def test_parameters_take_the_names_of_flags_and_the_rest_are_warned_of(store, caplog):
    given = {"temperature": 1, "num_predict": 9, "num_ctx": 512, "stop": ["x"], "seed": -1, "mirostat": 2}
    store.tag(store.manifest(model=b"gguf", params=given))
    expected = {"temperature": 1.0, "max_tokens": 9, "context_length": 512, "stop": ["x"]}
    assert hub.defaults_of("ollama://m") == expected
    assert ["mirostat" in message for message in caplog.messages] == [True]
    assert hub.defaults_of("demo") == {}


@pytest.mark.parametrize("params", [{"top_k": "many"}, {"top_k": 1.5}, {"stop": [1]}, [], b"{"])
def test_malformed_parameters_are_refused(store, params):
    store.tag(store.manifest(model=b"gguf", params=params))
    with pytest.raises(ModelError):
        hub.defaults_of("ollama://m")


def test_an_adapter_is_refused_by_name(store):
    store.tag(store.manifest(model=b"gguf", adapter=b"lora"))
    with pytest.raises(ModelError, match="ollama://m has a LoRA adapter"):
        hub.resolve("ollama://m")
