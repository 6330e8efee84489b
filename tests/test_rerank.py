"""Reranking gives transformers' scores, as Qwen3-Reranker's model card computes them."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

import hybrid
from hybrid.convert import convert
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.options import ModelOptions
from hybrid.settings import Settings
from tests.support.models import rewrite
from tests.support.servers import local_client, serving

SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
WEB_SEARCH = "Given a web search query, retrieve relevant passages that answer the query"
QUERY = "Is the Louvre in Paris? "
DOCUMENTS = ["the Louvre is in Paris.", "", "  no\r\n\nyes \n", "卢浮宫在巴黎。", "Llamas eat grass. " * 40]
# In place of the tiny model's. The last joins the prompt's final space with a document's first.
MERGES = [("y", "e"), ("ye", "s"), ("n", "o"), ("Ġ", "Ġ")]
SOURCES = ["safetensors", "renamed", "llama.cpp"]
CLOSE = {"numpy": 1e-4, "cpu": 2e-3}


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def reranker(request, tiny_model, tmp_path_factory):
    """Each form of one model by its name in SOURCES, and a function that gives transformers' scores."""
    built = tiny_model("qwen3") if request.param else tiny_model("qwen3", tie_word_embeddings=False)
    root = tmp_path_factory.mktemp("reranker")
    folder = shutil.copytree(built.folder, root / "Qwen3-Reranker-0.6B")
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    pieces = [*list(saved["model"]["vocab"])[: -len(MERGES)], *map("".join, MERGES)]
    saved["model"] |= {"vocab": {piece: index for index, piece in enumerate(pieces)}, "merges": MERGES}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    answers = [tokenizer.token_to_id(answer) for answer in ("yes", "no")]

    def as_llama_cpp(metadata, tensors):
        metadata |= {"qwen3.pooling_type": 4, "qwen3.classifier.output_labels": ["yes", "no"]}
        head = tensors.get("output.weight", tensors["token_embd.weight"])
        tensors["cls.output.weight"] = head.rows(np.array(answers))

    def scores(instruction=WEB_SEARCH):
        prompts = (
            f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n"
            f"<Instruct>: {instruction}\n<Query>: {QUERY}\n<Document>: {document}<|im_end|>\n"
            "<|im_start|>assistant\n<think>\n\n</think>\n\n"
            for document in DOCUMENTS
        )
        yes, no = np.exp([built.logprobs(tokenizer.encode(each).ids)[-1, answers] for each in prompts]).T
        return (yes / (yes + no)).tolist()

    convert(folder, root / "renamed.gguf", name="tuned")  # nothing says that it is a reranker
    rewrite(root / "renamed.gguf", root / "ranked.gguf", as_llama_cpp)
    return dict(zip(SOURCES, [folder, root / "renamed.gguf", root / "ranked.gguf"], strict=True)), scores


@pytest.mark.parametrize("source", SOURCES)
def test_a_session_gives_transformers_scores(reranker, source):
    paths, scores = reranker
    with hybrid.load(paths[source], gpu=False, threads=1, cache_disk=0) as session:
        for options in ({}, {"instruction": "Find jokes"}):
            wanted = pytest.approx(scores(**options), abs=CLOSE[session.backend])
            assert session.rerank(QUERY, DOCUMENTS, **options) == wanted


def test_the_routes_give_transformers_scores_in_order(reranker):
    paths, scores = reranker
    wanted, settings = scores(), Settings(gpu=False, threads=1, cache_disk=0)
    order = np.argsort(wanted)[::-1].tolist()
    models = ServedModels(
        [ServedModel(ModelOptions(str(path), settings=settings)) for path in paths.values()]
    )
    with serving(models) as url, local_client(base_url=url) as client:
        names = [each["id"] for each in client.get("/v1/models").json()["data"]]
        assert len(names) == len(SOURCES)
        for name in names:
            for route in ("/v1/rerank", "/rerank"):
                reply = client.post(route, json={"model": name, "query": QUERY, "documents": DOCUMENTS})
                found = {each["index"]: each["relevance_score"] for each in reply.json()["results"]}
                assert list(found) == order
                assert found == pytest.approx(dict(enumerate(wanted)), abs=CLOSE["cpu"])
