"""Fill in the middle, and the routes of llama.cpp's and apr's servers."""

import json

import numpy as np
import pytest

import hybrid
from hybrid.engine.infill import InfillProcessor
from hybrid.events import Text
from hybrid.hub import DEMO
from hybrid.modelfile.header import read_gguf
from hybrid.text.infill import Infill, InfillRequest
from hybrid.text.tokenizer import Tokenizer
from tests.support.models import rewrite
from tests.support.servers import local_client, serving

PREFIX, SUFFIX, MIDDLE = "<tool_call>", "</tool_call>", "<tool_response>"  # stand-ins, named by the keys
GREEDY = {"temperature": 0, "max_tokens": 6}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    def edit(metadata, _):
        for key, text in {"pre": PREFIX, "suf": SUFFIX, "mid": MIDDLE}.items():
            metadata[f"tokenizer.ggml.fim_{key}_token_id"] = list(metadata["tokenizer.ggml.tokens"]).index(
                text
            )

    path = rewrite(DEMO, tmp_path_factory.mktemp("coder") / "coder.gguf", edit)
    return hybrid.load(path, gpu=False, threads=1, cache_disk=0)


@pytest.fixture(scope="module")
def coder(session):
    with serving(lambda: session) as url, local_client(base_url=url) as client:
        yield client


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a = ", "suffix": SUFFIX, **GREEDY}),
        (
            "/api/generate",
            {"prompt": "a = ", "suffix": SUFFIX, "stream": False, "options": {"num_predict": 1}},
        ),
        ("/infill", {"input_prefix": "a", "prompt": " = ", "input_suffix": SUFFIX, **GREEDY}),
    ],
)
def test_a_gap_is_laid_out_with_the_files_tokens_and_text_stays_text(coder, session, monkeypatch, path, body):
    seen, submit = [], session.submit
    monkeypatch.setattr(session, "submit", lambda job: seen.extend(job.prompts) or submit(job))
    assert coder.post(path, json=body).status_code == 200
    encode = session.tokenizer.encode
    assert seen[0].prompt.tokens == encode(f"{PREFIX}a = {SUFFIX}") + encode(SUFFIX, False) + encode(MIDDLE)
    assert PREFIX in seen[0].ends


def test_llama_vims_request_gets_the_fields_that_it_names(coder):
    body = {
        "id_slot": 0,
        "input_prefix": "def f():\n",
        "input_suffix": "\n\n",
        "input_extra": [{"text": "import os\n", "time": [1, 2], "filename": "a.py"}],
        "prompt": "    ",
        "n_predict": 4,
        "stop": [],
        "n_indent": 4,
        "top_k": 40,
        "top_p": 0.9,
        "stream": False,
        "samplers": ["top_k", "top_p", "infill"],
        "cache_prompt": True,
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 250,
        "response_fields": ["content", "timings/prompt_n", "truncated", "tokens_cached"],
    }
    reply = coder.post("/infill", json=body)
    assert reply.json().keys() == set(body["response_fields"]) and '"content":"' in reply.text
    warm_up = body | {"n_predict": 0, "samplers": [], "response_fields": [""]}
    assert coder.post("/infill", json=warm_up).json() == {}


@pytest.mark.parametrize(
    ("limits", "expected"),
    [({"min_indent": 2}, "a\n  b\n\n   c\n"), ({"max_seconds": -1.0}, "a\n"), ({"max_seconds": 1e3}, None)],
)
def test_a_completion_ends_with_its_block_or_its_time(session, limits, expected):
    text, tokenizer = "a\n  b\n\n   c\n d\n  e", session.tokenizer
    tokens = [token for character in text for token in tokenizer.encode(character)]
    prepared = session.prepare(InfillRequest("x", max_tokens=len(tokens), **limits))
    writer = InfillProcessor(prepared, 0, tokenizer, "hermes")
    for token in tokens:
        if writer.reason is None:
            writer.write(np.where(np.arange(tokenizer.size) == token, 99, 0).astype(np.float32))
    assert "".join(event.text for event in writer.take() if isinstance(event, Text)) == (expected or text)


def test_a_model_without_the_tokens_says_so(client):
    reply = client.post("/infill", json={"input_prefix": "a", "input_suffix": "b"})
    assert reply.status_code == 400 and "fill-in-the-middle" in reply.text


def test_an_applied_template_completes_as_the_chat_does_whole_and_streamed(client):
    chat = {"messages": HELLO, "enable_thinking": False, "presence_penalty": 0, **GREEDY}
    answer = client.post("/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
    body = {"prompt": client.post("/apply-template", json=chat).json()["prompt"], **GREEDY}
    whole = client.post("/completion", json=body).json()
    lines = client.post("/completion", json=body | {"stream": True}).text.splitlines()
    parts = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert whole["content"] == "".join(part["content"] for part in parts) == answer
    assert [part["stop"] for part in parts] == [False] * (len(parts) - 1) + [True]
    assert whole["tokens_predicted"] == sum(len(part["tokens"]) for part in parts)


def test_batches_equal_their_single_requests(client):
    texts = ["Hello", "é The"]
    for route, one, many in [("/generate", "prompt", "prompts"), ("/tokenize", "text", "texts")]:
        singles = [client.post(route, json={one: text, "max_tokens": 4}).json() for text in texts]
        assert client.post("/batch" + route, json={many: texts, "max_tokens": 4}).json() == {
            "results": singles
        }
        assert client.post("/batch" + route, json={many: []}).status_code == 400


def test_tokenize_takes_llama_cpps_content(client):
    ids = client.post("/tokenize", json={"text": "a ᚠ"}).json()["token_ids"]
    assert client.post("/tokenize", json={"content": "a ᚠ"}).json()["tokens"] == ids
    pieces = client.post("/tokenize", json={"content": "a ᚠ", "with_pieces": True}).json()["tokens"]
    assert pieces[0] == {"id": ids[0], "piece": "a"} and pieces[-1]["piece"][-1] == "ᚠ".encode()[-1]


def test_models_are_listed_for_openai_and_for_apr(client):
    listed = client.get("/models").json()
    assert listed["data"] == client.get("/v1/models").json()["data"]
    assert [(each["id"], each["loaded"]) for each in listed["models"]] == [("demo", True)]


def test_health_answers_under_v1_too(client):
    assert client.get("/v1/health").json()["status"] == "ok"


def test_qwens_tokens_are_found_by_their_texts_and_other_files_come_first():
    metadata = dict(read_gguf(DEMO).metadata)
    added = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"]
    metadata["tokenizer.ggml.tokens"] = [*metadata["tokenizer.ggml.tokens"], *added]
    metadata["tokenizer.ggml.token_type"] = np.append(metadata["tokenizer.ggml.token_type"], [3] * 5)
    tokenizer = Tokenizer(metadata)
    request = Infill(metadata, tokenizer, 99, "suffix").apply(InfillRequest(), "a", "b", [("c.py", "c\n")])
    assert tokenizer.decode(request.prompt) == (
        "<|repo_name|>project\n<|file_sep|>c.py\nc\n<|file_sep|>filename\n"
        "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    )
