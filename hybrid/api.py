"""What a program asks of a session: chat, generate, act, score, embed and rerank.

Each turns its arguments into requests, and their events into a result. `session.py` runs the requests.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Literal, TypeVar, Unpack, cast, overload

import numpy as np

from hybrid.engine.scoring import ScoreRequest
from hybrid.errors import ContextLengthError, RequestError
from hybrid.events import Embedded, Event, Started
from hybrid.kernels.tensor import Floats
from hybrid.models.config import Config
from hybrid.options import ChatOptions, GenerateOptions
from hybrid.reply import ParsedReply, Reply, fold
from hybrid.request import Constraint, Json, Request, Sampling
from hybrid.runtime.snapshot import common_prefix
from hybrid.stream import Stream
from hybrid.text.embedding import EmbeddingRequest, RerankRequest, relevance, unit_vector
from hybrid.text.frontend import Prepared
from hybrid.text.prompt import continues_last_message, with_images
from hybrid.text.prompt.messages import role_of
from hybrid.text.tokenizer import Tokenizer

T = TypeVar("T")
Prompt = str | Sequence[int]
Texts = list[str] | tuple[str, ...]
Prompts = Texts | Sequence[Sequence[int]]
Chat = str | Sequence[Json]  # one user's message, or a conversation
Chats = Texts | Sequence[Sequence[Json]]

MAX_ROUNDS = 10  # of tool calls in `act`, unless told


class Api(ABC):
    config: Config
    context_length: int

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @abstractmethod
    def prepare(self, request: Request) -> Prepared: ...

    @abstractmethod
    def events(self, prepared: Prepared, cancel: threading.Event | None = None) -> Stream: ...

    @abstractmethod
    def run(self, prompts: Sequence[Prepared], cancel: threading.Event | None = None) -> Stream: ...

    @overload
    def generate(
        self, prompt: Prompt, *, stream: Literal[False] = ..., **options: Unpack[GenerateOptions]
    ) -> Reply: ...
    @overload
    def generate(
        self, prompt: Prompt, *, stream: Literal[True], **options: Unpack[GenerateOptions]
    ) -> Stream: ...
    @overload
    def generate(self, prompt: Prompts, **options: Unpack[GenerateOptions]) -> list[Reply]: ...
    @overload
    def generate(
        self, prompt: Prompt | Prompts, *, stream: bool, **options: Unpack[GenerateOptions]
    ) -> Any: ...
    def generate(self, prompt: Any, *, stream: bool = False, **options: Any) -> Any:
        """Continues text or token ids as they are. A list of prompts gives a list of replies."""
        cancel, batch = pop_cancel(options), is_batch(prompt, stream)
        requests = [request_of(options, prompt=each) for each in (prompt if batch else [prompt])]
        prepared = self._prepare_each(requests, "prompt" if batch else None)
        if stream:
            return self.events(prepared[0], cancel)
        replies = self._replies(prepared, cancel)
        return replies if batch else replies[0]

    @overload
    def chat(
        self, messages: Chat, *, stream: Literal[False] = ..., **options: Unpack[ChatOptions]
    ) -> Reply: ...
    @overload
    def chat(
        self, messages: Chat, *, response_format: type[T], **options: Unpack[ChatOptions]
    ) -> ParsedReply[T]: ...
    @overload
    def chat(
        self,
        messages: Chat,
        *,
        stream: Literal[True],
        response_format: Any = ...,
        **options: Unpack[ChatOptions],
    ) -> Stream: ...
    @overload
    def chat(self, messages: Chats, **options: Unpack[ChatOptions]) -> list[Reply]: ...
    @overload
    def chat(
        self, messages: Chats, *, response_format: type[T], **options: Unpack[ChatOptions]
    ) -> list[ParsedReply[T]]: ...
    @overload
    def chat(
        self,
        messages: Chat | Chats,
        *,
        stream: bool = ...,
        response_format: object = ...,
        **options: Unpack[ChatOptions],
    ) -> Any: ...
    def chat(
        self, messages: Any, *, stream: bool = False, response_format: Any = None, **options: Any
    ) -> Any:
        """Answers a conversation, or one user's message. A list of either gives a list of replies.

        With a `response_format`, such as a pydantic model, the answer is JSON of that type: see `parsed`.
        """
        cancel, batch, typed = pop_cancel(options), is_batch(messages, stream), None
        if response_format is not None:
            from hybrid.typed import Typed  # pydantic is slow to import

            if isinstance(response_format, Mapping) or options.get("constraint"):
                raise RequestError.at("response_format", "takes a type, and no constraint beside it")
            typed = Typed.of(response_format, "response_format")
            options["constraint"] = Constraint("json", typed.schema)
        if isinstance(tools := options.get("tools"), list | tuple) and any(map(callable, tools)):
            from hybrid.typed import Toolbox

            options["tools"] = Toolbox(tools).tools
        requests = [chat_request(each, **options) for each in (messages if batch else [messages])]
        prepared = self._prepare_each(requests, "messages" if batch else None)
        if stream:
            return self.events(prepared[0], cancel)
        replies = [
            replace(reply, messages=conversation(request, reply))
            for request, reply in zip(requests, self._replies(prepared, cancel), strict=True)
        ]
        if typed:
            replies = [ParsedReply(**vars(reply), parse=typed.parse) for reply in replies]
        return replies if batch else replies[0]

    @overload
    def act(self, messages: Chat, *, max_rounds: int = ..., **options: Unpack[ChatOptions]) -> Reply: ...
    @overload
    def act(
        self,
        messages: Chat,
        *,
        response_format: type[T],
        max_rounds: int = ...,
        **options: Unpack[ChatOptions],
    ) -> ParsedReply[T]: ...
    @overload
    def act(
        self,
        messages: Chat,
        *,
        response_format: object,
        max_rounds: int = ...,
        **options: Unpack[ChatOptions],
    ) -> Any: ...
    def act(self, messages: Chat, *, max_rounds: int = MAX_ROUNDS, **options: Any) -> Any:
        """Chats, and gives the model the results of the `tools` that it calls, until it answers.

        Returns the last reply, whose `messages` are the whole conversation. If `max_rounds` rounds of calls
        were not enough, that reply's calls have not been run.
        """
        from hybrid.typed import Toolbox

        if not (isinstance(tools := options.get("tools"), list | tuple) and all(map(callable, tools))):
            raise RequestError.at("tools", "must be a list of functions")
        if type(max_rounds) is not int or max_rounds < 0:
            raise RequestError.at("max_rounds", f"is {max_rounds!a:.40}; it must be a whole number from 0")
        if options.get("stream") or is_batch(messages, stream=False):
            raise RequestError("act takes one conversation, and does not stream")
        options["tools"] = (toolbox := Toolbox(tools)).tools
        reply: Reply = self.chat(messages, **options)
        for name in ("system", "images", "tool_choice", "tool_name"):  # these are for the first round
            options.pop(name, None)
        for _ in range(max_rounds):
            if reply.finish_reason != "tool_calls":
                break
            results = [*map(toolbox.answer, reply.message()["tool_calls"])]
            reply = self.chat([*reply.messages, *results], **options)
        return reply

    def score(self, context: Chat, choices: Iterable[str]) -> list[float]:
        """Returns each choice's log-probability, as the text after `context` or a conversation's answer."""
        choices = texts_of(choices, "choices")
        if "" in choices:
            raise RequestError.at(f"choices[{choices.index('')}]", "is empty")
        if isinstance(context, str):
            bare, *prepared = (self.prepare(ScoreRequest(context + choice)) for choice in ("", *choices))
        else:
            bare = self.prepare(ScoreRequest(messages=context, thinking=False, open_paths=True))
            prepared = [self._followed_by(bare, choice) for choice in choices]
        # A choice's first token may take in the context's last characters, so scores start where any differs.
        tokens = np.array(bare.prompt.tokens)
        shared = [max(common_prefix(tokens, np.array(each.prompt.tokens)), 1) for each in prepared]
        request = ScoreRequest(first=min(shared, default=1))
        replies = self._replies([replace(each, request=request) for each in prepared])
        scores = [[score.logprob for score in reply.prompt_scores or ()] for reply in replies]
        # What is still the context's own in the choice that keeps most of it is taken off them all.
        own = sum(scores[shared.index(max(shared))][: max(shared) - request.first]) if scores else 0.0
        return [sum(each) - own for each in scores]

    def embed(self, texts: str | Iterable[str], *, dimensions: int | None = None) -> Floats:
        """Returns an embedding model's vectors, each of length 1: [size] for a text, or [texts, size]."""
        if isinstance(texts, str):
            return np.asarray(self.embed([texts], dimensions=dimensions)[0])
        requests = (EmbeddingRequest(text, dimensions=dimensions) for text in texts_of(texts, "texts"))
        events = self.run(self._prepare_each(requests, "prompt", "texts"))
        vectors = [unit_vector(event, dimensions) for event in events if isinstance(event, Embedded)]
        return np.array(vectors, np.float32).reshape(-1, dimensions or self.config.hidden)

    def rerank(self, query: str, documents: Iterable[str], *, instruction: str | None = None) -> list[float]:
        """Returns each document's relevance to the query, from 0 to 1, as a reranker judges it."""
        documents = texts_of(documents, "documents")
        requests = [RerankRequest(query=query, document=each, instruction=instruction) for each in documents]
        events = self.run(self._prepare_each(requests, "prompt", "documents"))
        return [relevance(event) for event in events if isinstance(event, Embedded)]

    def _followed_by(self, prepared: Prepared, text: str) -> Prepared:
        """Adds text to a rendered chat as it is, so that nothing in it is read as markup."""
        tokens = [*prepared.prompt.tokens, *self.tokenizer.encode(text, special=False)]
        if len(tokens) >= self.context_length:
            raise ContextLengthError(len(tokens), self.context_length)
        return replace(prepared, prompt=replace(prepared.prompt, tokens=tokens))

    def _prepare_each(
        self, requests: Iterable[Request], field: str | None, argument: str = ""
    ) -> list[Prepared]:
        """Prepares all before any runs. A fault in `field` is named by its index in `argument`."""
        prepared = []
        for index, request in enumerate(requests):
            try:
                prepared.append(self.prepare(request))
            except RequestError as error:
                error.rename({field: f"{argument or field}[{index}]"} if field else {})
                raise
        return prepared

    def _replies(self, prepared: Sequence[Prepared], cancel: threading.Event | None = None) -> list[Reply]:
        groups: list[list[Event]] = []
        for event in self.run(prepared, cancel):
            groups += [[]] if isinstance(event, Started) else []
            groups[-1].append(event)
        return [*map(fold, groups)]


def pop_cancel(options: dict[str, Any]) -> Any:
    if (cancel := options.pop("cancel", None)) is not None and not hasattr(cancel, "is_set"):
        raise RequestError.at("cancel", f"is {cancel!a:.40}; it must be a threading.Event")
    return cancel


def is_batch(given: object, stream: bool) -> bool:
    """Tells a list of prompts or of conversations from one list of token ids or of messages."""
    items = given if isinstance(given, list | tuple) else ()
    batch = bool(items) and all(isinstance(each, str | list | tuple) for each in items)
    if batch and stream:
        raise RequestError.at("stream", "takes one prompt or conversation, not a list of them")
    return batch


def texts_of(given: object, name: str) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError.at(name, "must be a list of strings")
    return cast(list[str], texts)


def request_of(options: Mapping[str, Any], **own: Any) -> Request:
    """Makes a request of a caller's options, and of the fields that the method fills in itself."""
    if unknown := options.keys() - (ChatOptions.__annotations__.keys() - {"system", "images"}):
        raise RequestError(f"there is no option {min(unknown)}", min(unknown))
    values = {name: value for name, value in {**own, **options}.items() if value is not None}
    if isinstance(values.get("stop"), str):
        values["stop"] = [values["stop"]]
    sampling = {field.name: values.pop(field.name) for field in fields(Sampling) if field.name in values}
    return Request(sampling=Sampling(**sampling), **values)


def chat_request(messages: Any, images: Any = None, system: str | None = None, **options: Any) -> Request:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if images is not None:
        messages = with_images(messages, images)
    if isinstance(messages, list | tuple):
        messages = list(messages)  # the caller goes on to change its own during the idle prefill
        if system and messages and role_of(messages[0]) == "system":
            raise RequestError.at("system", "is given, but the messages start with a system message already")
    if not isinstance(system, str | None):
        raise RequestError.at("system", "must be a string")
    return request_of(options, messages=messages, open_paths=True, default_system=system)


def conversation(request: Request, reply: Reply) -> list[Json]:
    """Returns a chat's messages with its reply, which may complete a last message of the assistant's."""
    messages, message = list(request.messages or ()), reply.message()
    if continues_last_message(messages, request.constraint):
        begun = messages.pop()
        for name in message.keys() & {"content", "reasoning_content"}:
            start = begun.get(name) or ""
            text = start if isinstance(start, str) else "".join(part.get("text", "") for part in start)
            message[name] = text + message[name]
        message = {**begun, **message}
    system = [{"role": "system", "content": request.default_system}] if request.default_system else []
    return [*system, *messages, message]
