"""OpenAI's text completions: prompts as text or token ids, with no chat template."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from hybrid.events import Event, Finished, PromptScored, Score, Started, Text, Token
from hybrid.serve.limits import TOKEN_BYTES
from hybrid.serve.protocols import openai, shared
from hybrid.serve.protocols.encoder import token_text
from hybrid.serve.protocols.openai import ChoicesRequest, Envelope, OpenAIError
from hybrid.serve.protocols.protocol import Generation, Protocol
from hybrid.serve.schema import Integer, Items, OneOf, ReplyBody
from hybrid.session import Session
from hybrid.text.meter import spend

PROTOCOL = Protocol("OpenAI", openai.error)


Scored = tuple[int, Score | None]  # a prompt's first token has no score


def prompt_form(value: Any) -> int:
    """Picks the member of `Prompts` by a list's first item."""
    if not isinstance(value, list):
        return 0
    first = value[0] if value else None
    return 2 if isinstance(first, str) else 3 if isinstance(first, list) else 1


Prompts = Annotated[str | Items[Integer] | Items[str] | Items[Items[Integer]], OneOf(prompt_form)]


class CompletionRequest(ChoicesRequest):
    prompt: Prompts = Field(description="Text, token ids, or a list of either.")
    suffix: str = Field(default="", description="The text that follows the reply.")
    echo: bool = False
    logprobs: Annotated[Integer | bool, OneOf()] | None = None


class CompletionLogprobs(ReplyBody):
    """A table with one entry in each column for each token. A prompt's first token has no score."""

    tokens: list[str] = Field(default_factory=list)
    token_ids: list[int] = Field(default_factory=list)
    bytes: list[list[int]] = Field(default_factory=list)
    token_logprobs: list[float | None] = Field(default_factory=list)
    top_logprobs: list[dict[str, float] | None] = Field(default_factory=list)
    text_offset: list[int] = Field(default_factory=list)


class CompletionChoice(ReplyBody):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: str | None


class Completion(Envelope):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"] = "text_completion"
    choices: list[CompletionChoice]


@PROTOCOL.post(
    "/v1/completions",
    Completion,
    events=(Completion, OpenAIError),
    example={"prompt": "Hello", "max_tokens": 16},
)
def complete(body: CompletionRequest, session: Session) -> Generation:
    """Continues one or more prompts, or fills the gap between each and `suffix`."""
    logprobs = (0 if body.logprobs else None) if isinstance(body.logprobs, bool) else body.logprobs
    scored = logprobs is not None
    names: dict[str, str] = {}
    request = replace(openai.generation(body, names), logprobs=logprobs, prompt_logprobs=body.echo and scored)
    requests = [replace(request, prompt=prompt) for prompt in shared.prompts(body, body.prompt)]
    if body.suffix:
        body.refuse(echo=False)
        if not all(isinstance(each.prompt, str) for each in requests):
            raise body.error("suffix", "needs the prompt as text, not as token ids")
        layout = shared.infill(session, "suffix")
        for index, each in enumerate(requests):
            requests[index] = layout.apply(each, str(each.prompt), body.suffix)
            spend(TOKEN_BYTES * len(requests[index].prompt or ()))
    return Generation(requests, CompletionsEncoder(session, body, scored), names)


class CompletionsEncoder(openai.ChunkEncoder):
    id_prefix = "cmpl-"
    chunk_model = Completion

    def __init__(self, session: Session, body: CompletionRequest, scored: bool) -> None:
        super().__init__(session, body)
        self.echo = body.echo
        self.scored = scored
        self.prompt: list[Scored] = []
        self.new_choice()

    def new_choice(self) -> None:
        self.echoed = not self.echo
        self.tokens: list[Scored] = []  # not yet sent
        self.offset = 0  # characters before the next token
        self.characters = codecs.getincrementaldecoder("utf-8")("replace")

    def parts(self, event: Event) -> Iterator[CompletionChoice]:
        """Yields the successive parts of each choice, the last with its finish reason."""
        if isinstance(event, Token | Finished) and not self.echoed:
            self.echoed, self.tokens = True, list(self.prompt)
            yield self.part(self.tokenizer.decode([token for token, _ in self.prompt]))
        match event:
            case Started() if self.echo:
                self.prompt = [(token, None) for token in self.prompts[self.index // self.n].prompt.tokens]
            case PromptScored():
                self.prompt[1:] = [(score.token, score) for score in event.scores]
            case Token():
                self.tokens.append((event.id, event.score))
            case Text():
                yield self.part(event.text)
            case Finished():
                yield self.part("", event.reason)
                self.index += 1
                self.new_choice()

    def part(self, text: str, reason: str | None = None) -> CompletionChoice:
        tokens, self.tokens = self.tokens, []
        table = self.table(tokens) if self.scored and tokens else None
        return CompletionChoice(index=self.index, text=text, logprobs=table, finish_reason=reason)

    def table(self, tokens: Sequence[Scored]) -> CompletionLogprobs:
        table = CompletionLogprobs()
        for token, score in tokens:
            piece = self.tokenizer.piece(token)
            table.tokens.append(token_text(piece))
            table.token_ids.append(token)
            table.bytes.append(list(piece))
            table.token_logprobs.append(score.logprob if score else None)
            table.top_logprobs.append(self.alternatives(score) if score else None)
            table.text_offset.append(self.offset)
            self.offset += len(self.characters.decode(piece))
        return table

    def alternatives(self, score: Score) -> dict[str, float]:
        # Reversed, so that of two tokens with the same text, the likelier is kept.
        top = {token_text(self.tokenizer.piece(other)): p for other, p in reversed(score.top)}
        return dict(sorted(top.items(), key=lambda item: -item[1]))

    def feed(self, event: Event) -> Iterator[str]:
        for part in self.parts(event):
            yield self.chunk(Completion(**self.head, choices=[part]), finished=part.finish_reason is not None)

    def fold(self, events: Sequence[Event]) -> Completion:
        choices, texts, table = [], [], CompletionLogprobs()
        for part in (each for event in events for each in self.parts(event)):
            texts.append(part.text)
            for column, cells in part.logprobs or ():
                getattr(table, column).extend(cells)
            if part.finish_reason:
                part.text, part.logprobs = "".join(texts), table if self.scored else None
                choices.append(part)
                texts, table = [], CompletionLogprobs()
        return Completion(**self.totals(), choices=choices)
