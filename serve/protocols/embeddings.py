"""OpenAI's embeddings."""

import base64
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from hybrid.events import Embedded, Event
from hybrid.serve.protocols import openai, shared
from hybrid.serve.protocols.completions import Prompts
from hybrid.serve.protocols.encoder import WholeEncoder
from hybrid.serve.protocols.protocol import Generation, Protocol
from hybrid.serve.schema import Body, Integer, ModelName, ReplyBody
from hybrid.session import Session
from hybrid.text.embedding import EmbeddingRequest, unit_vector

PROTOCOL = Protocol("OpenAI", openai.error)


MAX_INPUTS = 2048  # OpenAI's limit


Vector = Annotated[list[float], Field(description="Normalised to a Euclidean length of 1.")]


class EmbeddingsRequest(Body):
    model: ModelName = None
    input: Prompts = Field(description="Text, this model's token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(default=None, description="Keeps only the first values.")


class Embedding(ReplyBody):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: Vector | str = Field(description="Numbers, or little-endian float32 in base64.")


class EmbeddingsUsage(ReplyBody):
    prompt_tokens: int
    total_tokens: int


class Embeddings(ReplyBody):
    object: Literal["list"] = "list"
    model: str
    data: list[Embedding]
    usage: EmbeddingsUsage


def embedded(events: Sequence[Event]) -> list[Embedded]:
    return [event for event in events if isinstance(event, Embedded)]


@PROTOCOL.post("/v1/embeddings", Embeddings, example={"input": "Hello"}, embeds=True)
def embeddings(body: EmbeddingsRequest, session: Session) -> Generation:
    """Embeds one or more inputs."""
    inputs = shared.prompts(body, body.input, "input", MAX_INPUTS)
    requests = [EmbeddingRequest(each, dimensions=body.dimensions) for each in inputs]

    def reply(events: Sequence[Event]) -> ReplyBody:
        data = []
        for index, each in enumerate(embedded(events)):
            vector, packed = unit_vector(each, body.dimensions), body.encoding_format == "base64"
            values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector.tolist()
            data.append(Embedding(index=index, embedding=values))
        usage = EmbeddingsUsage(prompt_tokens=encoder.usage.prompt, total_tokens=encoder.usage.prompt)
        return Embeddings(model=encoder.model, data=data, usage=usage)

    encoder = WholeEncoder(session, reply)
    return Generation(requests, encoder, {"prompt": "input"})
