"""OpenAI's chat completions, and its list of models."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hybrid.events import Event, Finished, Progress, Reasoning, Text, Token, ToolArguments, ToolStart
from hybrid.reply import Choice, fold
from hybrid.request import Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.models import Model, Models
from hybrid.serve.protocols import openai, shared
from hybrid.serve.protocols.encoder import new_id
from hybrid.serve.protocols.protocol import Generation, Protocol, Route
from hybrid.serve.schemas import chat as schema
from hybrid.serve.schemas.base import Empty
from hybrid.serve.schemas.openai import OpenAIError
from hybrid.session import Session
from hybrid.text.messages import continues_last_message


def chat(body: schema.ChatRequest, session: Session) -> Generation:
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


def check_continuation(body: schema.ChatRequest, request: Request) -> None:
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
    chunk_model = schema.ChatChunk

    def __init__(self, session: Session, body: schema.ChatRequest, scored: bool) -> None:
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
                yield self.delta(schema.ChatDelta(content=event.text))
            case Reasoning():
                yield self.delta(schema.ChatDelta(reasoning_content=event.text))
            case ToolStart():
                call = schema.ToolCallDelta(index=event.index, **dict(tool_call(event.name, "")))
                yield self.delta(schema.ChatDelta(tool_calls=[call]))
            case ToolArguments():
                function = schema.CalledFunction(arguments=event.text)
                call = schema.ToolCallDelta(index=event.index, function=function)
                yield self.delta(schema.ChatDelta(tool_calls=[call]))
            case Progress() if self.with_progress:
                done = schema.PromptProgress(total=event.total, cache=self.usage.cached, processed=event.read)
                yield self.delta(schema.ChatDelta(), progress=done)
            case Finished():
                yield self.delta(schema.ChatDelta(), event.reason)
                self.index, self.announced = self.index + 1, False

    def delta(
        self,
        delta: schema.ChatDelta,
        reason: str | None = None,
        progress: schema.PromptProgress | None = None,
    ) -> str:
        if not self.announced:
            delta.role, self.announced = "assistant", True
        entries, self.tokens = self.logprobs(self.tokens), []
        logprobs = schema.ChatLogprobs(content=entries) if entries else None
        choice = schema.ChunkChoice(index=self.index, delta=delta, logprobs=logprobs, finish_reason=reason)
        chunk = schema.ChatChunk(**self.head, choices=[choice], prompt_progress=progress)
        return self.chunk(chunk, finished=reason is not None)

    def fold(self, events: Sequence[Event]) -> schema.ChatCompletion:
        choices = [self.choice(*each) for each in enumerate(fold(events).choices)]
        return schema.ChatCompletion(**self.totals(), choices=choices)

    def choice(self, index: int, choice: Choice) -> schema.ChatChoice:
        calls = [tool_call(call.name, call.arguments) for call in choice.tool_calls]
        message = schema.AssistantMessage(
            content=(choice.text or None) if calls else choice.text,
            reasoning_content=choice.reasoning or None,
            tool_calls=calls or None,
        )
        return schema.ChatChoice(
            index=index,
            message=message,
            logprobs=schema.ChatLogprobs(content=self.logprobs(choice.tokens)) if self.scored else None,
            finish_reason=choice.finished.reason,
        )


def tool_call(name: str, arguments: str) -> schema.ChatToolCall:
    return schema.ChatToolCall(
        id=new_id("call_"), function=schema.CalledFunction(name=name, arguments=arguments)
    )


def models(body: Empty, served: Models) -> schema.ModelList:
    """Lists the server's models, loaded or not."""
    gpus = [gpu(each) for each in served.listed()]
    return schema.ModelList(data=gpus, first_id=gpus[0].id, last_id=gpus[-1].id)


def model(body: schema.ModelPath, served: Models) -> schema.ModelCard:
    """Describes a model."""
    if found := served.find(body.model):
        return gpu(found)
    lead = "only model is" if served.only else "models are"
    names = ", ".join(each.name for each in served)
    raise ApiError(404, "model_not_found", f"this server's {lead} {names}", "model")


def gpu(model: Model) -> schema.ModelCard:
    facts = model.facts()
    return schema.ModelCard(
        id=model.name,
        created=int(facts.modified.timestamp()),
        max_model_len=facts.context_length,
        max_input_tokens=facts.context_length,
        display_name=model.name,
        created_at=facts.modified.isoformat(),
        embedding=facts.embeds,
    )


PROTOCOL = Protocol(
    name="OpenAI",
    routes=(
        Route(
            "POST",
            "/v1/chat/completions",
            chat,
            schema.ChatRequest,
            schema.ChatCompletion,
            (schema.ChatChunk, OpenAIError),
        ),
        Route("GET", "/v1/models", models, Empty, schema.ModelList, about_server=True),
        Route("GET", "/v1/models/{model:path}", model, schema.ModelPath, schema.ModelCard, about_server=True),
    ),
    prefixes=("/v1/chat/", "/v1/models"),
    error=openai.error,
    error_model=OpenAIError,
)
