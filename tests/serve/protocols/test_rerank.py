"""The reranking routes. The scores themselves are compared with transformers' in the session's tests."""

import pytest

QUERY, DOCUMENTS = "Where is Paris?", ["Llamas hum.", "Paris is in France.", "", "1 2 3"]


@pytest.fixture(scope="module")
def best(every_kind):
    """Each document's index and score, the best first, from requests of one document each."""
    replies = (every_kind.post("/rerank", json={"query": QUERY, "documents": [text]}) for text in DOCUMENTS)
    scores = [reply.json()["results"][0]["relevance_score"] for reply in replies]
    assert len(set(scores)) == len(scores) and all(0 <= score <= 1 for score in scores)
    return sorted(enumerate(scores), key=lambda each: -each[1])


def test_open_webuis_request_gets_the_best_documents_first(every_kind, best):
    body = {
        "model": "any",
        "query": QUERY,
        "documents": [DOCUMENTS[0], *({"text": t} for t in DOCUMENTS[1:])],
    }
    reply = every_kind.post("/v1/rerank", json=body | {"top_n": 3, "return_documents": True}).json()
    assert (reply["model"], reply["usage"]["total_tokens"] > 0) == ("reranker", True)
    assert reply["results"] == [
        {"index": at, "relevance_score": score, "document": {"text": DOCUMENTS[at]}} for at, score in best[:3]
    ]


def test_texts_get_teis_reply_and_an_instruction_counts(every_kind, best):
    body = {"query": QUERY, "texts": DOCUMENTS}
    reply = every_kind.post("/reranking", json=body).json()
    assert reply == [{"index": at, "score": score} for at, score in best]
    assert every_kind.post("/reranking", json=body | {"instruction": "Find jokes"}).json() != reply


@pytest.mark.parametrize(
    ("documents", "complaint"),
    [
        ([], "documents is required"),
        (["a", "1 " * 17_000], "documents[1]"),
        ([{"image": "a"}], "documents[0]"),
    ],
)
def test_bad_documents_are_named(every_kind, documents, complaint):
    reply = every_kind.post("/v1/rerank", json={"query": QUERY, "documents": documents})
    assert reply.status_code == 400 and complaint in reply.json()["error"]["message"]


def test_a_chat_model_never_stands_in_for_a_reranker(client):
    body = {"query": QUERY, "documents": DOCUMENTS}
    assert "no reranker" in client.post("/v1/rerank", json=body).text
    assert client.post("/v1/rerank", json=body | {"model": "bge-reranker"}).status_code == 404
