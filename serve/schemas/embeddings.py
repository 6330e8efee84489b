"""Models of OpenAI's and Ollama's embeddings."""

from typing import Annotated, Literal

from pydantic import Field

from hybrid.serve.schemas.base import Body, Integer, ModelName, Reply, Strings
from hybrid.serve.schemas.completions import Prompts
from hybrid.serve.schemas.ollama import KeepAlive

Vector = Annotated[list[float], Field(description="Normalised to a Euclidean length of 1.")]


class EmbeddingsRequest(Body):
    model: ModelName = None
    input: Prompts = Field(description="Text, this model's token ids, or a list of either.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(default=None, description="Keeps only the first values.")


class Embedding(Reply):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: Vector | str = Field(description="Numbers, or little-endian float32 in base64.")


class EmbeddingsUsage(Reply):
    prompt_tokens: int
    total_tokens: int


class Embeddings(Reply):
    object: Literal["list"] = "list"
    model: str
    data: list[Embedding]
    usage: EmbeddingsUsage


class OllamaEmbedRequest(Body):
    model: ModelName = None
    keep_alive: KeepAlive = None
    input: Strings = Field(default_factory=list)
    dimensions: Integer | None = Field(default=None, description="Keeps only the first values; 0 keeps all.")
    truncate: bool = Field(default=False, description="Cuts a text that is too long. Unlike Ollama: opt-in.")


class OllamaEmbedReply(Reply):
    model: str
    embeddings: list[Vector]
    total_duration: int
    load_duration: int = 0
    prompt_eval_count: int


class OllamaEmbeddingRequest(Body):
    model: ModelName = None
    keep_alive: KeepAlive = None
    prompt: str = ""


class OllamaEmbeddingReply(Reply):
    embedding: list[float] = Field(description="Not normalised, as in Ollama.")
