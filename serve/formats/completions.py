"""OpenAI's text completions: prompts as text or token ids, read as they are."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from hybrid.events import Event, Finished, PromptScored, Score, Started, Text, Token
from hybrid.request import Json, Request
from hybrid.serve.fields import Fields
from hybrid.serve.formats import openai
from hybrid.serve.formats.encoder import Wire, spelling
from hybrid.session import Session

MAX_PROMPTS = 256
COLUMNS = ("tokens", "token_ids", "bytes", "token_logprobs", "top_logprobs", "text_offset")

Scored = tuple[int, Score | None]  # a prompt's first token has no score


def complete(body: Fields, session: Session) -> "Completions":
    openai.merge_extra_body(body)
    body.raw("model")
    body.refuse(suffix=None)
    echo, scored = bool(body.get("echo", bool)), body.raw("logprobs")
    logprobs = (0 if scored else None) if isinstance(scored, bool) else body.get("logprobs", int)
    request = replace(
        openai.generation(body), logprobs=logprobs, prompt_logprobs=echo and logprobs is not None
    )
    given = prompts(body)
    if len(given) > 1:  # the likeliest refusal need not wait for all the others to be tokenised
        session.prepare(replace(request, prompt=max(given, key=len)))
    return Completions(session, [replace(request, prompt=prompt) for prompt in given], body, echo)


def prompts(body: Fields) -> Sequence[str | list[int]]:
    given = body.raw("prompt")
    if given is None or given == []:
        raise body.error("prompt", "is required")
    if not isinstance(given, list):
        return [body.need("prompt", str)]
    if not isinstance(given[0], str | list):
        return [body.values("prompt", int)]
    if len(given) > MAX_PROMPTS:
        raise body.error("prompt", f"lists {len(given)} prompts, over the limit of {MAX_PROMPTS}")
    if isinstance(given[0], str):
        return body.values("prompt", str)
    return [Fields({"prompt": ids}).values("prompt", int) for ids in body.values("prompt", list)]


class Completions(openai.ChunkEncoder):
    id_prefix = "cmpl-"
    chunk_object = "text_completion"

    def __init__(self, session: Session, requests: Sequence[Request], body: Fields, echo: bool) -> None:
        super().__init__(session, requests, body)
        self.echo = echo
        self.scored = requests[0].logprobs is not None
        self.unstarted = iter(self.prompts)
        self.prompt: list[Scored] = []
        self.new_choice()

    def new_choice(self) -> None:
        self.echoed = not self.echo
        self.tokens: list[Scored] = []  # not yet sent
        self.offset = 0  # characters before the next token
        self.characters = codecs.getincrementaldecoder("utf-8")("replace")

    def parts(self, event: Event) -> Iterator[tuple[dict[str, Any], str | None]]:
        """The successive parts of each choice, the last with its finish reason."""
        if isinstance(event, Token | Finished) and not self.echoed:
            self.echoed, self.tokens = True, list(self.prompt)
            yield self.part(self.tokenizer.decode([token for token, _ in self.prompt])), None
        match event:
            case Started() if self.echo:
                self.prompt = [(token, None) for token in next(self.unstarted).prompt.tokens]
            case PromptScored():
                self.prompt[1:] = [(score.token, score) for score in event.scores]
            case Token():
                self.tokens.append((event.id, event.score))
            case Text():
                yield self.part(event.text), None
            case Finished():
                yield self.part(""), event.reason
                self.index += 1
                self.new_choice()

    def part(self, text: str) -> dict[str, Any]:
        tokens, self.tokens = self.tokens, []
        if not (self.scored and tokens):
            return {"text": text, "logprobs": None}
        rows = [self.row(*scored) for scored in tokens]
        return {"text": text, "logprobs": dict(zip(COLUMNS, zip(*rows, strict=True), strict=True))}

    def row(self, token: int, score: Score | None) -> tuple[Any, ...]:
        piece, offset = self.tokenizer.piece(token), self.offset
        self.offset += len(self.characters.decode(piece))
        # Reversed, so that the likelier of two tokens with one spelling stands.
        top = score and {spelling(self.tokenizer.piece(other)): p for other, p in reversed(score.top)}
        ranked = top and dict(sorted(top.items(), key=lambda item: -item[1]))
        return spelling(piece), token, list(piece), score and score.logprob, ranked, offset

    def feed(self, event: Event) -> Iterator[str]:
        return (self.chunk(part, reason) for part, reason in self.parts(event))

    def fold(self, events: Sequence[Event]) -> Json:
        choices, parts = [], []
        for part, reason in (each for event in events for each in self.parts(event)):
            parts.append(part)
            if reason:
                tables = [part["logprobs"] for part in parts if part["logprobs"]]
                columns = {name: [cell for table in tables for cell in table[name]] for name in COLUMNS}
                text, parts = "".join(part["text"] for part in parts), []
                logprobs = columns if self.scored else None
                choices.append(
                    {"index": self.index, "text": text, "logprobs": logprobs, "finish_reason": reason}
                )
        return self.totals("text_completion", choices)


WIRE = Wire(
    routes=(("POST", "/v1/completions", complete),), prefixes=("/v1/completions",), error=openai.error
)
