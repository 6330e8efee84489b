"""Reranking, in the two shapes that llama.cpp takes: Jina's and Cohere's, and Hugging Face TEI's."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hybrid.events import Event
from hybrid.serve.protocols import openai, shared
from hybrid.serve.protocols.embeddings import MAX_INPUTS, EmbeddingsUsage, embedded, usage
from hybrid.serve.protocols.encoder import WholeEncoder
from hybrid.serve.protocols.protocol import Generation, Protocol
from hybrid.serve.schema import Body, Integer, Items, ModelName, OneOf, ReplyBody, ReplyList, aliased, omitted
from hybrid.session import Session
from hybrid.text.embedding import RerankRequest, relevance

PROTOCOL = Protocol("llama.cpp", openai.error)
OPTIONS: dict[str, Any] = {
    "kind": "rerank",
    "example": {"query": "Where is Paris?", "documents": ["Llamas eat grass.", "Paris is in France."]},
}


class Document(Body):
    UNSUPPORTED: ClassVar[dict[str, Any]] = {"image": None}

    text: str


class RerankBody(Body):
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        "truncate": False,
        "raw_scores": False,
        "max_tokens_per_doc": 0,
        "rank_fields": ["text"],
    }

    model: ModelName = None
    query: str
    documents: Items[Annotated[str | Document, OneOf()]] | None = aliased("documents", "texts")
    top_n: Integer = Field(default=0, ge=0, description="Gives only the best so many; 0 gives all.")
    return_documents: bool | None = aliased("return_documents", "return_text")
    instruction: str | None = Field(default=None, description="What makes a document relevant.")


class RankedText(ReplyBody):
    text: str


class Ranked(ReplyBody):
    index: int
    relevance_score: float = Field(description="From 0 to 1.")
    document: RankedText | None = omitted()


class Ranking(ReplyBody):
    object: Literal["list"] = "list"
    model: str
    results: list[Ranked]
    usage: EmbeddingsUsage


class TeiRanked(ReplyBody):
    index: int
    score: float
    text: str | None = omitted()


class TeiRanking(ReplyList[TeiRanked]):
    """The reply to a request that has `texts` in place of `documents`."""


@PROTOCOL.post("/reranking", Ranking | TeiRanking, **OPTIONS)
@PROTOCOL.post("/v1/reranking", Ranking | TeiRanking, **OPTIONS)
@PROTOCOL.post("/rerank", Ranking | TeiRanking, **OPTIONS)
@PROTOCOL.post("/v1/rerank", Ranking | TeiRanking, **OPTIONS)
def rerank(body: RerankBody, session: Session) -> Generation:
    """Sorts documents by their relevance to a query, the best first."""
    field = body.key("documents")
    texts = [each if isinstance(each, str) else each.text for each in body.documents or ()]
    shared.prompts(body, texts, field, MAX_INPUTS)
    shown = [text if body.return_documents else None for text in texts]

    def reply(events: Sequence[Event]) -> Ranking | TeiRanking:
        scores = enumerate(map(relevance, embedded(events)))
        best = sorted(scores, key=lambda each: -each[1])[: body.top_n or None]
        if field == "texts":
            return TeiRanking([TeiRanked(index=at, score=score, text=shown[at]) for at, score in best])
        documents = [None if text is None else RankedText(text=text) for text in shown]
        results = [Ranked(index=at, relevance_score=score, document=documents[at]) for at, score in best]
        return Ranking(model=session.name, results=results, usage=usage(events))

    requests = [RerankRequest(query=body.query, document=t, instruction=body.instruction) for t in texts]
    return Generation(requests, WholeEncoder(session, reply), {"prompt": field, "document": field})
