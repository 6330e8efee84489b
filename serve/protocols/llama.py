"""The routes of llama.cpp's server: raw completion, fill in the middle, and the rendered chat template."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hybrid.events import Event, Finished, Text, Token
from hybrid.reply import fold
from hybrid.request import Request
from hybrid.serve.api_error import ApiError
from hybrid.serve.protocols import chat, openai, shared
from hybrid.serve.protocols.encoder import Encoder, sse
from hybrid.serve.protocols.protocol import Generation, Protocol, Route
from hybrid.serve.schemas import llama as schema
from hybrid.serve.schemas.chat import ChatRequest
from hybrid.serve.schemas.openai import OpenAIError
from hybrid.session import Session
from hybrid.text.infill import InfillRequest


def completion(body: schema.LlamaCompletionRequest, session: Session) -> Generation:
    """Continues a raw prompt."""
    (prompt,) = shared.prompts(body, body.prompt, most=1)
    request, names = generation(body)
    return Generation([replace(request, prompt=prompt)], LlamaEncoder(session, body), names)


def infill(body: schema.InfillRequest, session: Session) -> Generation:
    """Writes what belongs between a prefix and a suffix."""
    request, names = generation(body)
    layout = shared.infill(session, "input_suffix")
    if "infill" in (body.samplers or ()) and body.temperature is None:  # that sampler is nearly greedy
        request = replace(request, sampling=replace(request.sampling, temperature=0.0))
    files = [(file.filename, file.text) for file in body.input_extra]
    request = layout.apply(request, body.input_prefix + body.prompt, body.input_suffix, files)
    return Generation([request], LlamaEncoder(session, body, layout.stops), names)


def generation(body: schema.LlamaRequest) -> tuple[Request, dict[str, str]]:
    """Returns a request that lacks only its prompt, and the client's names for its fields."""
    names = {"logprobs": "n_probs"}
    request = replace(openai.generation(body, names), logprobs=body.n_probs or None)
    if body.n_indent or body.t_max_predict_ms > 0:
        seconds = body.t_max_predict_ms / 1000 if body.t_max_predict_ms > 0 else None
        request = InfillRequest(**vars(request), min_indent=body.n_indent, max_seconds=seconds)
    return request, names


def apply_template(body: ChatRequest, session: Session) -> schema.AppliedTemplate:
    """Gives the prompt that a chat request would have, without running the model."""
    asked = chat.chat(body, session)
    tokens = shared.rendered_tokens(asked.requests[0], asked.names, session)
    return schema.AppliedTemplate(prompt=session.tokenizer.decode(tokens))


class LlamaEncoder(Encoder):
    """Sends each piece of text with the tokens since the last, then the totals. `ends` are our own stops."""

    def __init__(self, session: Session, body: schema.LlamaRequest, ends: Sequence[str] = ()) -> None:
        super().__init__(session, body.stream)
        self.with_ids, self.wanted, self.ends = body.return_tokens or body.stream, body.response_fields, ends
        self.tokens: list[Token] = []  # not yet sent

    def feed(self, event: Event) -> Iterator[str]:
        match event:
            case Token():
                self.tokens.append(event)
            case Text():
                yield sse(schema.LlamaCompletion(**self.part(event.text), stop=False))
            case Finished():
                yield sse(self.last("", event))

    def part(self, text: str) -> dict[str, Any]:
        tokens, self.tokens = self.tokens, []
        ids = [token.id for token in tokens] if self.with_ids else []
        return {"content": text, "tokens": ids, "completion_probabilities": self.logprobs(tokens) or None}

    def last(self, text: str, finished: Finished) -> schema.LlamaCompletion:
        word = "" if finished.stop in self.ends else finished.stop or ""
        whole = schema.LlamaCompletion(
            **self.part(text),
            stop=True,
            model=self.model,
            stop_type="limit" if finished.reason == "length" else "word" if word else "eos",
            stopping_word=word,
            truncated=False,
            tokens_predicted=self.usage.completion,
            tokens_evaluated=self.usage.prompt,
            tokens_cached=self.usage.cached,
            timings=openai.timings(self.usage),
        )
        if not self.wanted:
            return whole
        flat = whole.model_dump()
        flat |= {f"timings/{name}": value for name, value in flat["timings"].items()}
        return schema.LlamaCompletion(**{name: flat[name] for name in self.wanted if name in flat})

    def end(self) -> str:
        return ""

    def fail(self, failure: ApiError) -> str:
        return sse(openai.error(failure))

    def fold(self, events: Sequence[Event]) -> schema.LlamaCompletion:
        choice = fold(events).choices[0]
        self.tokens = list(choice.tokens)
        return self.last(choice.text, choice.finished)


EVENTS = (schema.LlamaCompletion, OpenAIError)
PROTOCOL = Protocol(
    name="llama.cpp",
    routes=(
        Route(
            "POST", "/completion", completion, schema.LlamaCompletionRequest, schema.LlamaCompletion, EVENTS
        ),
        Route("POST", "/infill", infill, schema.InfillRequest, schema.LlamaCompletion, EVENTS),
        Route("POST", "/apply-template", apply_template, ChatRequest, schema.AppliedTemplate),
    ),
    prefixes=("/completion", "/infill", "/apply-template"),
    error=openai.error,
    error_model=OpenAIError,
)
