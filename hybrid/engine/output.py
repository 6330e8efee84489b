"""Produces one choice: each row of logits becomes a token, and the token becomes events."""

import codecs
from typing import Literal

from hybrid.engine.context import Context
from hybrid.engine.sampling import Sampler, score
from hybrid.events import Event, FinishReason, Piece, Text, Token, ToolArguments, ToolEnd, ToolStart
from hybrid.kernels.tensor import Floats
from hybrid.text.frontend import Prepared
from hybrid.text.grammar import Matcher
from hybrid.text.parse import ReplyParser
from hybrid.text.tokenizer import Tokenizer

END_OF_REASONING = "</think>\n\n"
CHARACTER_GRACE = 3  # tokens by which a budget may be passed, to finish a character


class OutputProcessor:
    """Samples a choice, parses it, and decides when it ends.

    It knows nothing of steps or drafts, so the same logits give the same reply however they were computed.
    """

    def __init__(self, prepared: Prepared, index: int, tokenizer: Tokenizer, tool_format: str) -> None:
        self.request, self.tokenizer, self.tokens_left = prepared.request, tokenizer, prepared.max_tokens
        self.context = Context(prepared.prompt.tokens)
        self.sampler = Sampler(prepared.sampling, index, len(prepared.prompt.tokens))
        self.matcher = prepared.grammar.fresh() if prepared.grammar else None
        fits = self.matcher.fits if self.matcher else None
        self.parser = ReplyParser(
            self.request, prepared.tools, tool_format, prepared.prompt.in_reasoning, fits, prepared.ends
        )
        self._may_be_prose = self.request.constraint is None and not prepared.tools.required
        self.reason: FinishReason | None = None if self.tokens_left else "length"
        self.reasoning_tokens = 0
        self._utf8, self._unfinished = codecs.getincrementaldecoder("utf-8")("replace"), 0
        self._closing: list[int] = []  # tokens still to force, to close the reasoning
        self._closed_early = False  # whether an end token has been replaced with those
        self._events: list[Event] = []
        self._part: Literal["reasoning", "answer", "end"] = "answer"
        self._checks, self._called, self._written = prepared.tools.checks, "", list[str]()
        self._watch_budget()

    @property
    def _binding(self) -> Matcher | None:
        """The matcher, unless the model is reasoning or quoting, where any markup is only text."""
        return (
            self.matcher if self.matcher and not (self.parser.in_reasoning or self.parser.quoting) else None
        )

    def write(self, logits: Floats) -> int:
        """Picks the next token, and sets `reason` if it is the last."""
        logits, thinking = logits[: self.tokenizer.size], self.parser.in_reasoning
        matcher = self._binding
        token = self._pick(logits, matcher)
        self.context.append(token)
        self.tokens_left -= 1

        silent = token in self.tokenizer.end_tokens
        # Nothing can follow the end of a grammar, whatever `ignore_eos` says.
        ended = silent and (self.matcher is not None or not self.request.ignore_eos)
        text = "" if silent else self._utf8.decode(self.tokenizer.piece(token))
        self._unfinished = 0 if text else self._unfinished + 1
        pieces = self._checked(self.parser.feed(text)) if text else []
        if thinking and not self.parser.in_reasoning:
            self._leave_reasoning()
        elif not matcher and (matcher := self._binding):  # a quotation has ended; a call may start here
            matcher.restart("".join(text.rpartition("<tool_call>" if "<tool_call>" in text else "<")[1:]))
        # The blank line after the reasoning belongs to it, so that the answer's tokens spell the answer.
        gap = self._part == "reasoning" and not pieces and set(text) == {"\n"}
        self._part = (
            "end" if ended else "reasoning" if thinking or gap or self.parser.in_reasoning else "answer"
        )
        self.reasoning_tokens += self._part == "reasoning"
        wanted = self.request.logprobs
        self._events += (
            Token(token, None if wanted is None else score(logits, token, wanted), self._part),
            *pieces,
        )

        if self.parser.done or ended:
            self.finish("stop")
        elif not self.tokens_left:
            self.finish("length")
        else:
            self._watch_budget()
        return token

    def forced(self) -> list[int]:
        """Returns the tokens that a grammar or a thinking budget forces next."""
        matcher = self._binding
        return matcher.forced() if matcher and not self._closing else list(self._closing)

    def finish(self, reason: FinishReason) -> None:
        """Ends the choice, releasing any text that was held back."""
        if not self.parser.stopped and (text := self._utf8.decode(b"", final=True)):
            self._events += self._checked(self.parser.feed(text))
        self._events += self._checked(self.parser.finish(reason != "stop"))
        if (
            self.matcher
            and self.matcher.check
            and reason == "stop"
            and not (self._called or self.parser.stopped)
        ):
            self.matcher.check("".join(self._written))
        if self.parser.stopped or (self.parser.done and reason == "length"):
            reason = "stop"
        self.reason = "tool_calls" if reason == "stop" and self.parser.calls else reason

    def take(self) -> list[Event]:
        """Returns the events since the last call."""
        events, self._events = self._events, []
        return events

    def _checked(self, pieces: list[Piece]) -> list[Piece]:
        """Gathers a constrained answer or call, and checks a strict call before its end is sent."""
        for piece in pieces if self.matcher else ():
            match piece:
                case ToolStart():
                    self._called, self._written = piece.name, []
                case Text() | ToolArguments():
                    self._written.append(piece.text)
                case ToolEnd() if check := self._checks.get(self._called):
                    check("".join(self._written))
        return pieces

    def _pick(self, logits: Floats, matcher: Matcher | None) -> int:
        if self._closing:
            return self._closing.pop(0)
        if matcher:
            token = self.sampler.pick(logits, self.context.tokens, matcher.mask)
            if token not in self.tokenizer.end_tokens:
                matcher.accept(token)
            return token
        token = self.sampler.pick(logits, self.context.tokens)
        # A model that ends inside its reasoning has not answered. Under a grammar it has to, however often.
        may_close = self.matcher is not None or not (self._closed_early or self.request.ignore_eos)
        if token in self.tokenizer.end_tokens and may_close and self.parser.would_end_in_reasoning():
            self._closed_early = True
            token, *self._closing = self._ending()
        return token

    def _leave_reasoning(self) -> None:
        """Decides what is still to be forced, now that the parser has seen the reasoning end.

        If the model closed the reasoning before our forced ending did, the rest of ours is dropped.
        """
        closed_by = self.parser.closed_by
        if self.matcher and not self._may_be_prose:
            self._closing = self.matcher.enter(closed_by)
            return
        if self.matcher:
            self.matcher.restart(closed_by)
        if self._closing:
            rest = END_OF_REASONING[len(closed_by) :] if END_OF_REASONING.startswith(closed_by) else ""
            self._closing = self.tokenizer.encode(rest)

    def _watch_budget(self) -> None:
        """Forces the reasoning to end once its budget is spent, but not inside a call or a character."""
        budget = self.request.thinking_budget
        if budget is None or self.reasoning_tokens < budget or self._closing:
            return
        mid_character = 0 < self._unfinished <= CHARACTER_GRACE
        if self.parser.in_reasoning and not mid_character and not self.parser.may_be_calling:
            self._closing = self._ending()

    def _ending(self) -> list[int]:
        """Returns the tokens that close the reasoning, starting on a line of their own."""
        at_line_start = self.tokenizer.piece(int(self.context.tokens[-1])).endswith(b"\n")
        return self.tokenizer.encode(END_OF_REASONING if at_line_start else "\n" + END_OF_REASONING)
