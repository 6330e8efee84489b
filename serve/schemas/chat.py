"""Models of OpenAI's chat completions and list of models."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hybrid.serve.schemas.base import Body, Items, JsonObject, OneOf, Reply, Scalar, omitted
from hybrid.serve.schemas.openai import ChoicesRequest, ConversationRequest, Envelope
from hybrid.serve.schemas.shared import ChatTool, TokenLogprob

ChatContent = Annotated[str | Items[Annotated[str | JsonObject, OneOf()]] | JsonObject, OneOf()]


class ChatMessage(Body):
    """One message. The chat template gets its other fields too."""

    HANDED_ON = True

    role: str = Field(description="system, developer, user, assistant, tool or function.", examples=["user"])
    content: Annotated[str | Items[Any] | JsonObject | Scalar, OneOf()] | None = Field(
        default=None, description="Text, or parts such as `{type: text, text}`. A tool may give any JSON."
    )
    reasoning_content: ChatContent | None = None
    tool_calls: Items[JsonObject] | None = Field(default=None, description="As a reply gave them.")
    tool_call_id: Any = None


class ChatRequest(ChoicesRequest, ConversationRequest):
    UNSUPPORTED: ClassVar[dict[str, Any]] = ChoicesRequest.UNSUPPORTED | {
        "functions": None,
        "function_call": "none",
        "audio": None,
        "modalities": ["text"],
        "web_search_options": None,
        "moderation": None,
        "echo": False,
        "chat_template": None,
        "documents": None,
    }

    messages: Items[ChatMessage]
    tools: Items[ChatTool] = Field(default_factory=list)
    logprobs: bool | None = None
    return_progress: bool = False
    continue_final_message: Any = Field(
        default=None, description="A last assistant message is always continued."
    )
    add_generation_prompt: Any = Field(default=None, description="The opposite of `continue_final_message`.")


class CalledFunction(Reply):
    name: str | None = omitted()
    arguments: str


class ChatToolCall(Reply):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class AssistantMessage(Reply):
    role: Literal["assistant"] = "assistant"
    content: str | None
    reasoning_content: str | None = omitted()
    tool_calls: list[ChatToolCall] | None = omitted()


class ChatLogprobs(Reply):
    content: list[TokenLogprob]


class ChatChoice(Reply):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: str


class ChatCompletion(Envelope):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class ToolCallDelta(Reply):
    index: int
    id: str | None = omitted()
    type: Literal["function"] | None = omitted()
    function: CalledFunction


class ChatDelta(Reply):
    role: Literal["assistant"] | None = omitted()
    content: str | None = omitted()
    reasoning_content: str | None = omitted()
    tool_calls: list[ToolCallDelta] | None = omitted()


class ChunkChoice(Reply):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class PromptProgress(Reply):
    total: int
    cache: int
    processed: int


class ChatChunk(Envelope):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChunkChoice]
    prompt_progress: PromptProgress | None = omitted()


class ModelPath(Body):
    model: str


class ModelCard(Reply):
    """A model, with both OpenAI's and Anthropic's fields: their clients list models at the same path."""

    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "hybrid"
    max_model_len: int
    type: Literal["model"] = "model"
    lifecycle: Literal["active"] = "active"
    max_input_tokens: int
    display_name: str
    created_at: str
    embedding: bool = Field(description="Whether it is an embedding model, which writes no text.")


class ModelList(Reply):
    object: Literal["list"] = "list"
    data: list[ModelCard]
    has_more: bool = False
    first_id: str
    last_id: str
