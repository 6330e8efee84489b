"""Embeddings, as OpenAI's route and Ollama's two give them."""

import base64
import time
from collections.abc import Sequence

import numpy as np

from hybrid.events import Embedded, Event
from hybrid.serve.protocols import ollama, openai, shared
from hybrid.serve.protocols.encoder import WholeEncoder
from hybrid.serve.protocols.protocol import Generation, Loading, Protocol, Route
from hybrid.serve.schemas import embeddings as schema
from hybrid.serve.schemas.base import Reply
from hybrid.serve.schemas.ollama import OllamaError
from hybrid.serve.schemas.openai import OpenAIError
from hybrid.session import Session
from hybrid.text.embedding import EmbeddingRequest, unit_vector

MAX_INPUTS = 2048  # OpenAI's limit


def embedded(events: Sequence[Event]) -> list[Embedded]:
    return [event for event in events if isinstance(event, Embedded)]


def embeddings(body: schema.EmbeddingsRequest, session: Session) -> Generation:
    """Embeds one or more inputs."""
    inputs = shared.prompts(body, body.input, "input", MAX_INPUTS)
    requests = [EmbeddingRequest(each, dimensions=body.dimensions) for each in inputs]

    def reply(events: Sequence[Event]) -> Reply:
        data = []
        for index, each in enumerate(embedded(events)):
            vector, packed = unit_vector(each, body.dimensions), body.encoding_format == "base64"
            values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()
            data.append(schema.Embedding(index=index, embedding=values))
        usage = schema.EmbeddingsUsage(prompt_tokens=encoder.usage.prompt, total_tokens=encoder.usage.prompt)
        return schema.Embeddings(model=encoder.model, data=data, usage=usage)

    encoder = WholeEncoder(session, reply)
    return Generation(requests, encoder, {"prompt": "input"})


def embed(body: schema.OllamaEmbedRequest, session: Session) -> Generation | Loading:
    """Embeds one or more texts."""
    arrived, dimensions = time.monotonic(), body.dimensions or None

    def reply(events: Sequence[Event]) -> Reply:
        return schema.OllamaEmbedReply(
            model=encoder.model,
            embeddings=[unit_vector(each, dimensions).tolist() for each in embedded(events)],
            total_duration=int((time.monotonic() - arrived) * 1e9),
            prompt_eval_count=encoder.usage.prompt,
        )

    encoder = WholeEncoder(session, reply)
    if not body.given.get("input"):  # how a client asks Ollama to load a model
        return Loading(reply([]))
    texts = shared.prompts(body, body.input, "input", MAX_INPUTS * 8)  # clients send a whole folder at once
    requests = [EmbeddingRequest(text, dimensions=dimensions, truncate=body.truncate) for text in texts]
    return Generation(requests, encoder, {"prompt": "input"})


def embed_one(body: schema.OllamaEmbeddingRequest, session: Session) -> Generation | Loading:
    """Embeds one text. This is Ollama's older route."""

    def reply(events: Sequence[Event]) -> Reply:
        values = b"".join(each.values for each in embedded(events))
        return schema.OllamaEmbeddingReply(embedding=np.frombuffer(values, np.float32).tolist())

    if not body.prompt:
        return Loading(reply([]))
    return Generation([EmbeddingRequest(body.prompt)], WholeEncoder(session, reply), {})


OPENAI_WIRE = Protocol(
    name="OpenAI",
    routes=(
        Route("POST", "/v1/embeddings", embeddings, schema.EmbeddingsRequest, schema.Embeddings, embeds=True),
    ),
    prefixes=("/v1/embeddings",),
    error=openai.error,
    error_model=OpenAIError,
)
OLLAMA_WIRE = Protocol(
    name="Ollama",
    routes=(
        Route("POST", "/api/embed", embed, schema.OllamaEmbedRequest, schema.OllamaEmbedReply, embeds=True),
        Route(
            "POST",
            "/api/embeddings",
            embed_one,
            schema.OllamaEmbeddingRequest,
            schema.OllamaEmbeddingReply,
            embeds=True,
        ),
    ),
    prefixes=("/api/embed",),
    error=ollama.error,
    error_model=OllamaError,
)
