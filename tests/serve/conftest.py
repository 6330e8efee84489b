import pytest

import hybrid
from hybrid.hub import DEMO
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import ModelOptions
from hybrid.settings import Settings
from tests.support.models import rewrite
from tests.support.servers import local_client, serving


@pytest.fixture(scope="session")
def demo_url():
    with serving(lambda: hybrid.load("demo", gpu=False, threads=1, cache_disk=0)) as url:
        yield url


@pytest.fixture(scope="session")
def scripted_url(scripted_model):
    with serving(lambda: hybrid.load(scripted_model, gpu=False, threads=1, cache_disk=0)) as url:
        yield url


@pytest.fixture(scope="session")
def client(demo_url):
    """Plain HTTP to the demo server."""
    with local_client(base_url=demo_url) as client:
        yield client


@pytest.fixture(scope="session")
def every_kind(tmp_path_factory):
    """Plain HTTP to a server of three edited demos: one that fills gaps, an embedder and a reranker."""
    folder = tmp_path_factory.mktemp("every_kind")

    def coder(metadata, _):
        tokens = list(metadata["tokenizer.ggml.tokens"])
        for key, text in {"pre": "<tool_call>", "suf": "</tool_call>", "mid": "<tool_response>"}.items():
            metadata[f"tokenizer.ggml.fim_{key}_token_id"] = tokens.index(text)

    def embedder(metadata, _):
        metadata["qwen35.pooling_type"] = 3

    def reranker(metadata, _):
        labels = {"<tool_call>": "yes", "</tool_call>": "no"}
        metadata["tokenizer.ggml.tokens"] = [labels.get(t, t) for t in metadata["tokenizer.ggml.tokens"]]

    settings = Settings(gpu=False, threads=1, cache_disk=0)
    paths = [rewrite(DEMO, folder / f"{edit.__name__}.gguf", edit) for edit in (coder, embedder, reranker)]
    models = ServedModels([ServedModel(ModelOptions(str(path), settings=settings)) for path in paths])
    with serving(models) as url, local_client(base_url=url) as client:
        yield client
