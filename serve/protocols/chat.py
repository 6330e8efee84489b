"""OpenAI's chat completions, and its list of models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hybrid.events import Event, Finished, Progress, Reasoning, Text, Token, ToolArguments, ToolStart
from hybrid.reply import Choice, fold
from hybrid.request import Request
from hybrid.serve.models import ServedModel, ServedModels
from hybrid.serve.protocols import openai, shared
from hybrid.serve.protocols.encoder import TokenLogprob, new_id
from hybrid.serve.protocols.openai import ChoicesRequest, ConversationRequest, Envelope, OpenAIError
from hybrid.serve.protocols.protocol import HELLO, Generation, Protocol
from hybrid.serve.protocols.shared import ChatTool
from hybrid.serve.schema import Body, Empty, Items, JsonObject, OneOf, ReplyBody, Scalar, omitted
from hybrid.session import Session
from hybrid.text.prompt import continues_last_message

PROTOCOL = Protocol("OpenAI", openai.error)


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


class CalledFunction(ReplyBody):
    name: str | None = omitted()
    arguments: str


class ChatToolCall(ReplyBody):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class AssistantMessage(ReplyBody):
    role: Literal["assistant"] = "assistant"
    content: str | None
    reasoning_content: str | None = omitted()
    tool_calls: list[ChatToolCall] | None = omitted()


class ChatLogprobs(ReplyBody):
    content: list[TokenLogprob]


class ChatChoice(ReplyBody):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: str


class ChatCompletion(Envelope):
    object: Literal["chat.completion"] = "chat.completion"
    choices: list[ChatChoice]


class ToolCallDelta(ReplyBody):
    index: int
    id: str | None = omitted()
    type: Literal["function"] | None = omitted()
    function: CalledFunction


class ChatDelta(ReplyBody):
    role: Literal["assistant"] | None = omitted()
    content: str | None = omitted()
    reasoning_content: str | None = omitted()
    tool_calls: list[ToolCallDelta] | None = omitted()


class ChunkChoice(ReplyBody):
    index: int
    delta: ChatDelta
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class PromptProgress(ReplyBody):
    total: int
    cache: int
    processed: int


class ChatChunk(Envelope):
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    choices: list[ChunkChoice]
    prompt_progress: PromptProgress | None = omitted()


class ModelPath(Body):
    model: str


class ModelMeta(ReplyBody):
    """The figures that llama.cpp's clients look for."""

    n_ctx: int
    n_ctx_train: int
    n_params: int
    size: int


class ModelCard(ReplyBody):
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
    embedding: bool = Field(
        description="Whether it is an embedding model or a reranker, and so writes no text."
    )
    default: bool = Field(description="Whether it answers a chat that names no model.")
    meta: ModelMeta


class ModelList(ReplyBody):
    object: Literal["list"] = "list"
    data: list[ModelCard]
    has_more: bool = False
    first_id: str
    last_id: str


@PROTOCOL.post(
    "/v1/chat/completions",
    ChatCompletion,
    events=(ChatChunk, OpenAIError),
    example={"messages": HELLO, "max_tokens": 256},
)
def chat(body: ChatRequest, session: Session) -> Generation:
    """Answers a conversation."""
    names = {"logprobs": "top_logprobs"}
    request = replace(
        openai.generation(body, names),
        messages=[message.given for message in body.messages],
        logprobs=shared.top_logprobs(body, body.top_logprobs, body.logprobs),
    )
    check_continuation(body, request)
    request = openai.with_tools(
        openai.with_thinking(request, body, names), body, shared.chat_tools(body.tools)
    )
    return Generation([request], ChatEncoder(session, body, scored=request.logprobs is not None), names)


def check_continuation(body: ChatRequest, request: Request) -> None:
    """Refuses vLLM's two switches unless they agree with what the messages and the constraint decide."""
    messages = request.messages or ()
    continued = continues_last_message(messages, request.constraint)
    if not continued and continues_last_message(messages, None):
        for field, continuing in (("continue_final_message", True), ("add_generation_prompt", False)):
            if body.given.get(field) == continuing:
                raise body.error(
                    field,
                    "asks to continue the last message, but an answer under response_format or another "
                    "constraint must match from its first character; leave one of them out",
                )
    body.refuse(continue_final_message=continued, add_generation_prompt=not continued)


class ChatEncoder(openai.ChunkEncoder):
    id_prefix = "chatcmpl-"
    chunk_model = ChatChunk

    def __init__(self, session: Session, body: ChatRequest, scored: bool) -> None:
        super().__init__(session, body)
        self.with_progress = body.return_progress
        self.scored = scored
        self.tokens: list[Token] = []  # whose scores have not been sent
        self.announced = False

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Token() if self.scored:
                self.tokens.append(event)
            case Text():
                yield self.delta(ChatDelta(content=event.text))
            case Reasoning():
                yield self.delta(ChatDelta(reasoning_content=event.text))
            case ToolStart():
                call = ToolCallDelta(index=event.index, **dict(tool_call(event.name, "")))
                yield self.delta(ChatDelta(tool_calls=[call]))
            case ToolArguments():
                function = CalledFunction(arguments=event.text)
                call = ToolCallDelta(index=event.index, function=function)
                yield self.delta(ChatDelta(tool_calls=[call]))
            case Progress() if self.with_progress:
                done = PromptProgress(total=event.total, cache=self.usage.cached, processed=event.read)
                yield self.delta(ChatDelta(), progress=done)
            case Finished():
                yield self.delta(ChatDelta(), event.reason)
                self.index, self.announced = self.index + 1, False

    def delta(
        self,
        delta: ChatDelta,
        reason: str | None = None,
        progress: PromptProgress | None = None,
    ) -> str:
        if not self.announced:
            delta.role, self.announced = "assistant", True
        entries, self.tokens = self.logprobs(self.tokens), []
        logprobs = ChatLogprobs(content=entries) if entries else None
        choice = ChunkChoice(index=self.index, delta=delta, logprobs=logprobs, finish_reason=reason)
        chunk = ChatChunk(**self.head, choices=[choice], prompt_progress=progress)
        return self.chunk(chunk, finished=reason is not None)

    def fold(self, events: Sequence[Event]) -> ChatCompletion:
        choices = [self.choice(*each) for each in enumerate(fold(events).choices)]
        return ChatCompletion(**self.totals(), choices=choices)

    def choice(self, index: int, choice: Choice) -> ChatChoice:
        calls = [tool_call(call.name, call.arguments) for call in choice.tool_calls]
        message = AssistantMessage(
            content=(choice.text or None) if calls else choice.text,
            reasoning_content=choice.reasoning or None,
            tool_calls=calls or None,
        )
        return ChatChoice(
            index=index,
            message=message,
            logprobs=ChatLogprobs(content=self.logprobs(choice.tokens)) if self.scored else None,
            finish_reason=choice.finished.reason,
        )


def tool_call(name: str, arguments: str) -> ChatToolCall:
    return ChatToolCall(id=new_id("call_"), function=CalledFunction(name=name, arguments=arguments))


@PROTOCOL.get("/v1/models", ModelList)
def models(body: Empty, served: ServedModels) -> ModelList:
    """Lists the server's models, loaded or not."""
    default = served.default("chat")
    cards = [model_card(each, each is default) for each in served.listed()]
    return ModelList(data=cards, first_id=cards[0].id, last_id=cards[-1].id)


@PROTOCOL.get("/v1/models/{model:path}", ModelCard)
def model(body: ModelPath, served: ServedModels) -> ModelCard:
    """Describes a model."""
    if found := served.find(body.model):
        return model_card(found, found is served.default("chat"))
    raise served.not_found(body.model)


def model_card(model: ServedModel, default: bool) -> ModelCard:
    facts = model.facts()
    return ModelCard(
        id=model.name,
        created=int(facts.modified.timestamp()),
        max_model_len=facts.context_length,
        max_input_tokens=facts.context_length,
        display_name=model.name,
        created_at=facts.modified.isoformat(),
        embedding=facts.embeds,
        default=default,
        meta=ModelMeta(
            n_ctx=facts.context_length,
            n_ctx_train=facts.trained_length,
            n_params=facts.parameters,
            size=facts.size,
        ),
    )
