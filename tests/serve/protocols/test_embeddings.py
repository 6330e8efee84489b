import json
from types import SimpleNamespace

import numpy as np
import ollama
import openai
import pytest
import torch
from tokenizers import Tokenizer, processors

import hybrid
from hybrid.errors import ModelError
from hybrid.hub import resolve
from tests.support.models import build
from tests.support.servers import local_client, serving

TEXTS = ["the thin line", "", "in the end, " * 70]  # the last takes several chunks


def embedder(folder, kind, mode):
    """A model in sentence-transformers' layout, and transformers' pooled states for TEXTS."""
    built = build(folder, kind)
    tokenizer = Tokenizer.from_file(path := str(built.folder / "tokenizer.json"))
    end = ("<|endoftext|>", tokenizer.token_to_id("<|endoftext|>"))
    tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[end])
    tokenizer.save(path)
    (built.folder / "1_Pooling").mkdir()
    (built.folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    ids = [tokenizer.encode(text).ids for text in TEXTS]
    with torch.no_grad():
        states = [built.model.model(torch.tensor([each])).last_hidden_state[0].numpy() for each in ids]
    pooled = np.array([each[-1] if mode == "lasttoken" else each.mean(0) for each in states])
    return SimpleNamespace(folder=built.folder, ids=ids, pooled=pooled)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return embedder(tmp_path_factory.mktemp("embedder"), "qwen3", "lasttoken")


@pytest.fixture(scope="module")
def url(model):
    with serving(lambda: hybrid.load(model.folder, gpu=False, threads=1, context_length=1024)) as url:
        yield url


@pytest.mark.parametrize(("kind", "mode"), [("dense", "mean_tokens"), ("dense", "lasttoken")])
def test_pooled_states_equal_those_of_transformers(tmp_path, kind, mode):
    model = embedder(tmp_path, kind, mode)
    for backend, tolerance in (("numpy", 1e-3), ("cpu", 5e-3)):
        with hybrid.load(model.folder, backend=backend, threads=1 if backend == "cpu" else None) as session:
            vectors = session.embed(TEXTS)
            np.testing.assert_allclose(vectors, unit(model.pooled), atol=tolerance)
            assert np.array_equal(session.embed(TEXTS[0]), vectors[0])
            assert session.embed([]).shape == (0, 64)
    with hybrid.load(model.folder, backend="cpu", threads=1, parallel=4) as session:
        assert np.array_equal(session.embed(TEXTS * 5), np.tile(vectors, (5, 1)))


def test_other_pooling_is_refused(tmp_path):
    with pytest.raises(ModelError, match="cls_token"):
        resolve(str(embedder(tmp_path, "qwen3", "cls_token").folder))


def test_openais_client_gets_the_vectors_in_base64_and_as_numbers(model, url):
    create = openai.OpenAI(base_url=url + "/v1", api_key="x", http_client=local_client()).embeddings.create
    reply = create(model="e", input=TEXTS)
    np.testing.assert_allclose([each.embedding for each in reply.data], unit(model.pooled), atol=5e-3)
    assert reply.usage.prompt_tokens == sum(map(len, model.ids))
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        create(model="e", input=model.ids)
    declared = {"extra_body": {"model_token_ids": True}}
    short = create(model="e", input=model.ids[0], dimensions=16, encoding_format="float", **declared)
    np.testing.assert_allclose(short.data[0].embedding, unit(model.pooled[0, :16]), atol=5e-3)


def test_ollamas_client_gets_unit_vectors_and_from_the_old_route_raw_ones(model, url, caplog):
    client = ollama.Client(url, trust_env=False, verify=False)
    np.testing.assert_allclose(client.embed("e", TEXTS).embeddings, unit(model.pooled), atol=5e-3)
    np.testing.assert_allclose(client.embeddings("e", TEXTS[0]).embedding, model.pooled[0], atol=5e-2)
    assert client.show("e").capabilities == ["embedding"]
    with pytest.raises(ollama.ResponseError, match=r"context length.*input\[1\]"):
        client.embed("e", ["x", "x" * 2000], truncate=False)
    assert client.embed("e", "x" * 2000).prompt_eval_count == 1023 and "only the first" in caplog.text


def test_llama_cpps_routes_give_a_list_of_rows_in_the_norm_that_is_asked_for(model, url):
    with local_client(base_url=url) as client:

        def rows(path, **body):
            reply = client.post(path, json=body).json()
            assert [each["index"] for each in reply] == list(range(len(reply)))
            return np.concatenate([each["embedding"] for each in reply])

        for found in (rows("/embedding", input=TEXTS), rows("/embeddings", content=model.ids)):
            np.testing.assert_allclose(found, unit(model.pooled), atol=5e-3)
        raw, scaled, taxicab = (rows("/embedding", content=TEXTS[0], embd_normalize=p)[0] for p in (-1, 0, 1))
        np.testing.assert_allclose(raw, model.pooled[0], atol=5e-2)
        assert (abs(scaled).max(), abs(taxicab).sum()) == pytest.approx((32760, 1))
        assert client.post("/embeddings", json={"input": "a"}).json()["object"] == "list"


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        ("/v1/embeddings", {"input": "a", "dimensions": 65}, "from 1 to 64"),
        ("/v1/embeddings", {"input": []}, "input is required"),
        ("/v1/embeddings", {"input": [[9999]], "model_token_ids": True}, "the vocabulary is 0 to"),
        ("/embeddings", {"input": [1, 2]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": ["a", "b", "x" * 99_000]}, "input[2]"),
        ("/v1/completions", {"prompt": "a"}, "is an embedding model"),
    ],
)
def test_bad_requests_are_told_why(url, path, body, complaint):
    with local_client() as client:
        reply = client.post(url + path, json=body)
    assert reply.status_code == 400 and complaint in reply.text


@pytest.mark.parametrize("path", ["/v1/embeddings", "/api/embed", "/api/embeddings"])
def test_a_chat_model_says_what_to_use(client, path):
    reply = client.post(path, json={"prompt" if path == "/api/embeddings" else "input": "a"})
    assert reply.status_code == 400 and "qwen3-embedding" in reply.text
