"""OpenAI's embeddings, and what the other protocols' share with them."""

import base64
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, WithJsonSchema

from hybrid.events import Embedded, Event, Started
from hybrid.serve.limits import NUMBER_BYTES
from hybrid.serve.protocols import openai, shared
from hybrid.serve.protocols.completions import Prompts
from hybrid.serve.protocols.encoder import WholeEncoder
from hybrid.serve.protocols.protocol import Generation, Protocol
from hybrid.serve.schema import Body, Integer, ModelName, ReplyBody
from hybrid.session import Session
from hybrid.text.embedding import EmbeddingRequest, unit_vector
from hybrid.text.meter import spend

PROTOCOL = Protocol("OpenAI", openai.error)


MAX_INPUTS = 2048  # OpenAI's limit


# It stays an array until its JSON is written, since a list of floats takes eight times the memory.
Vector = Annotated[Any, WithJsonSchema({"type": "array", "items": {"type": "number"}})]


class EmbeddingsRequest(Body):
    model: ModelName = None
    input: Prompts = Field(description="Text, token ids, or a list of either.")
    model_token_ids: bool = Field(
        default=False, description="Declares that the ids in `input` are this model's."
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(default=None, description="Keeps only the first values.")


class Embedding(ReplyBody):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: Vector | str = Field(description="A unit vector: numbers, or little-endian float32 in base64.")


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


def usage(events: Sequence[Event]) -> EmbeddingsUsage:
    tokens = sum(event.prompt_tokens for event in events if isinstance(event, Started))
    return EmbeddingsUsage(prompt_tokens=tokens, total_tokens=tokens)


def embedding(
    session: Session,
    field: str,
    inputs: Sequence[str | list[int]],
    reply: Callable[[Sequence[Event]], BaseModel],
    **options: Any,
) -> Generation:
    """Embeds the inputs in a field. The request is charged for its vectors, which may dwarf its texts."""
    spend(NUMBER_BYTES * len(inputs) * session.config.hidden)
    requests = [EmbeddingRequest(each, **options) for each in inputs]
    return Generation(requests, WholeEncoder(session, reply), {"prompt": field})


@PROTOCOL.post("/v1/embeddings", Embeddings, example={"input": "Hello"}, kind="embedding")
def embeddings(body: EmbeddingsRequest, session: Session) -> Generation:
    """Embeds one or more inputs."""
    inputs = shared.prompts(body, body.input, "input", MAX_INPUTS)
    if not (isinstance(inputs[0], str) or body.model_token_ids):
        raise body.error(
            "input",
            "holds token ids, and those of another tokenizer would give meaningless vectors. Send text: give "
            "LangChain's OpenAIEmbeddings check_embedding_ctx_length=False. If the ids are this model's, "
            'add "model_token_ids": true',
        )

    def reply(events: Sequence[Event]) -> Embeddings:
        data = []
        for index, each in enumerate(embedded(events)):
            vector, packed = unit_vector(each, body.dimensions), body.encoding_format == "base64"
            values = base64.b64encode(vector.astype("<f4").tobytes()).decode() if packed else vector
            data.append(Embedding(index=index, embedding=values))
        return Embeddings(model=session.name, data=data, usage=usage(events))

    return embedding(session, "input", inputs, reply, dimensions=body.dimensions)
