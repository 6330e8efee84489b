"""Models of apr's routes and `/props`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hybrid.serve.schemas.base import (
    Body,
    Integer,
    Items,
    JsonObject,
    OneOf,
    Reply,
    Stops,
    aliased,
    omitted,
)
from hybrid.serve.schemas.chat import ModelList
from hybrid.serve.schemas.health import Placement
from hybrid.serve.schemas.shared import SamplingFields


class AprRequest(Body):
    model_id: str | None = aliased("model_id", "model")


class GenerateFields(SamplingFields, AprRequest):
    UNSUPPORTED: ClassVar[dict[str, Any]] = SamplingFields.UNSUPPORTED | {"n": 1}

    max_tokens: Integer = 50
    stop: Stops | None = None
    strategy: Literal["greedy", "top_k", "top_p"] | None = None
    stream: Any = Field(default=None, description="The route decides; this can only agree with it.")


class GenerateRequest(GenerateFields):
    prompt: Annotated[str | Items[Integer], OneOf()]


class BatchGenerateRequest(GenerateFields):
    prompts: Items[str]


class TokenizeRequest(AprRequest):
    text: str | None = aliased("text", "content")
    add_special: bool = Field(default=False, description="Starts with the BOS token, if the model uses one.")
    parse_special: bool = Field(default=True, description="Reads a control token's text as that token.")
    with_pieces: bool = Field(default=False, description="Gives `tokens` as ids with their texts.")


class BatchTokenizeRequest(AprRequest):
    texts: Items[str]


class DetokenizeRequest(AprRequest):
    token_ids: Items[Integer] | None = aliased("tokens", "token_ids")


class AprError(Reply):
    error: str
    code: str


class Generated(Reply):
    token_ids: list[int]
    text: str
    num_generated: int


class TokenEvent(Reply):
    token_id: int
    text: str


class DoneEvent(Reply):
    num_generated: int


class BatchGenerated(Reply):
    results: list[Generated]


class TokenPiece(Reply):
    id: int
    piece: str | list[int] = Field(description="Bytes, where the token holds part of a character.")


class Tokenized(Reply):
    token_ids: list[int]
    num_tokens: int
    tokens: list[int] | list[TokenPiece] | None = omitted()  # for llama.cpp's clients, which send `content`


class BatchTokenized(Reply):
    results: list[Tokenized]


class AprModel(Reply):
    id: str
    name: str
    description: str
    format: Literal["gguf"] = "gguf"
    loaded: bool


class AprModels(ModelList):
    """OpenAI's list, with apr's beside it."""

    models: list[AprModel]


class Detokenized(Reply):
    text: str


class Modalities(Reply):
    vision: bool = Field(description="Whether the model takes images.")
    audio: bool = False


class Props(Reply):
    model: str
    chat_template: str | None
    tool_format: str | None
    context_length: int
    total_slots: int = Field(description="The requests that may advance together: --parallel.")
    defaults: JsonObject = Field(description="The sampling of a chat request that sets none.")
    backend: str
    backend_detail: str
    placement: Placement
    kv_type: str
    modalities: Modalities
    drafting: JsonObject = Field(description="How speculative decoding is set up.")
