"""Constrains an answer to a schema, a pattern or a tool call, with llguidance."""

import json
import re
import threading
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hybrid.errors import RequestError
from hybrid.kernels.tensor import Floats
from hybrid.request import Constraint, Request
from hybrid.text.lark import json_grammar, tool_grammar
from hybrid.text.parse.loose_json import quoted
from hybrid.text.parse.sections import GAP
from hybrid.text.schema import enforceable
from hybrid.text.tokenizer import Tokenizer, check_text
from hybrid.text.tools import Tools, is_constrained

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Of a constraint, or of the schemas of all constrained tools, less their annotations.
MAX_SCHEMA_CHARACTERS = 262_144
TRIAL_STEPS = 4
# Text to a grammar, even in a file that calls them control tokens.
CALL_TAGS = ("<tool_call>", "</tool_call>")


class Matcher:
    """Follows one answer through the grammar."""

    def __init__(self, matcher: "LLMatcher", tokenizer: Tokenizer) -> None:
        self._start, self._matcher, self._tokenizer = matcher, matcher.deep_copy(), tokenizer

    def enter(self, closed_by: str) -> list[int]:
        """Starts the answer, given the text that closed the reasoning. Returns tokens to force before it."""
        start = closed_by.removeprefix("</think>")
        if GAP.startswith(start):
            return self._tokenizer.encode(GAP.removeprefix(start))
        self.restart(start.removeprefix("\n").removeprefix("\n"))
        return []

    def restart(self, text: str) -> None:
        """Goes back to the grammar's start, and follows `text` from there."""
        self._matcher = self._start.deep_copy()
        for token in self._tokenizer.encode(text):
            self.accept(token)

    def fits(self, answer: str) -> bool:
        """Returns whether the grammar allows this as a whole answer."""
        trial, tokens = self._start.deep_copy(), self._tokenizer.encode(answer)
        return trial.try_consume_tokens(tokens) == len(tokens) and trial.is_accepting()

    def mask(self, logits: Floats) -> None:
        """Sets the logit of every token that cannot come next to minus infinity."""
        allowed = allowed_tokens(self._matcher)
        self._check()
        np.putmask(logits, allowed[: len(logits)] == 0, -np.inf)

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """Returns the tokens that must come next."""
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"the constraint could not be followed: {summary(self._matcher.get_error())}")


class Grammar:
    def __init__(self, start: "LLMatcher", tokenizer: Tokenizer) -> None:
        self._start, self._tokenizer = start, tokenizer

    def matcher(self) -> Matcher:
        return Matcher(self._start, self._tokenizer)


class GrammarCompiler:
    """Compiles the grammars of one model's requests. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, tool_format: str) -> None:
        self._tokenizer, self._tool_format = tokenizer, tool_format
        self._vocabulary: LLTokenizer | None = None  # slow to build, so left to the first request for one
        self._lock = threading.Lock()

    def compile(self, request: Request, tools: Tools) -> Grammar | None:
        """Returns the grammar that binds the request's answer, if any. A bad one raises RequestError."""
        if not is_constrained(request, tools):
            return None
        grammars = [{"name": "answer", **answer_grammar(request.constraint)}] if request.constraint else []
        if not tools.callable:
            return self._build(grammars, "the constraint", "response_format")
        check_size(tools.enforced, "tools")
        reply = {"name": "reply", "lark_grammar": tool_grammar(request, tools, self._tool_format)}
        try:
            return self._build([reply, *grammars], "the tools' schemas together", "tools")
        except RequestError:  # name the part that is at fault, if one is
            if grammars:
                self._build(grammars, "the constraint", "response_format")
            for name in tools.enforced:
                alone = replace(tools, callable={name: tools.callable[name]}, required=True)
                lark = tool_grammar(request, alone, self._tool_format)
                self._build([{"lark_grammar": lark}], f"the schema of the tool {name!r}", "tools")
            raise

    def _build(self, grammars: list[dict[str, Any]], what: str, param: str) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        source, limits = json.dumps({"grammars": grammars}), LLParserLimits(verbose_errors=False)
        try:
            with self._lock:
                if self._vocabulary is None:
                    self._vocabulary = build_vocabulary(self._tokenizer)
            start = LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
            error = try_out(start.deep_copy())
        except ValueError as refusal:
            error = str(refusal)
        if not error:
            return Grammar(start, self._tokenizer)
        if param == "tools" or "%json" in source:  # the lines that llguidance quotes are not the user's
            error = re.sub(r"(?m)^\s*\d* *\|.*|at \d+\(\d+\): ", "", error)
        raise RequestError(f"{what} cannot be enforced: {summary(error)}", param)


def try_out(matcher: "LLMatcher") -> str:
    """Walks a few tokens into a grammar and returns any error: llguidance finds some only as it goes."""
    for _ in range(TRIAL_STEPS):
        allowed = allowed_tokens(matcher)
        if matcher.is_error() or matcher.is_accepting():
            break
        matcher.compute_ff_tokens()
        matcher.consume_token(int(allowed.argmax()))
    return matcher.get_error()


def allowed_tokens(matcher: "LLMatcher") -> NDArray[np.uint8]:
    """Returns 1 for each token that may come next and 0 for the rest, padded with zeros."""
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")


def answer_grammar(constraint: Constraint) -> dict[str, Any]:
    from llguidance import gbnf_to_lark, regex_to_lark

    kind, value = constraint.kind, constraint.value
    check_size(value, "response_format")
    if kind == "json":
        try:
            schema = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the schema is not valid JSON: {error}", "response_format") from None
        if not isinstance(schema, Mapping):
            raise RequestError("a JSON schema must be an object", "response_format")
        return {"lark_grammar": json_grammar(enforceable(schema, "the schema", "response_format"))}
    if kind == "choice":
        if (
            not isinstance(value, list | tuple)
            or not value
            or not all(isinstance(each, str) for each in value)
        ):
            raise RequestError("the choices must be a list of at least one string", "guided_choice")
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, value))}"}
    if not isinstance(value, str):
        raise RequestError(f"a {kind} constraint must be a string", f"guided_{kind}")
    if kind == "regex":
        return {"lark_grammar": f"start: /{regex_to_lark(value, use_ascii='dw') or '()'}/"}
    if "::=" not in value or gbnf_to_lark.is_lark_syntax(value):
        return {"lark_grammar": value}
    try:
        return {"lark_grammar": gbnf_to_lark.gbnf_to_lark(value)}
    except Exception as error:  # the converter raises plain exceptions
        raise RequestError(
            f"the GBNF grammar is not valid: {summary(str(error))}", "guided_grammar"
        ) from None


def check_size(value: Any, param: str) -> None:
    try:
        # Not `dumps`, which holds the GIL to its end.
        text = "".join(json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the schema is not plain JSON: {error}", param) from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise RequestError(
            f"the schema has {len(text)} characters, above the schema size limit of {MAX_SCHEMA_CHARACTERS}",
            param,
        )
    check_text(text, param)


def summary(error: str) -> str:
    error = error[:2000].replace("NoExtensionBias", "no text matches it").replace("<non-verbose/>", "")
    return " ".join(error.split())[:400]


def build_vocabulary(tokenizer: Tokenizer) -> "LLTokenizer":
    """Builds llguidance's own form of the tokenizer."""
    from llguidance import LLTokenizer

    if not tokenizer.end_tokens:
        raise RequestError("this model has no end token, so a constrained answer could not finish")
    ends = sorted(tokenizer.end_tokens)
    special = {token for name, token in tokenizer.control.items() if name not in CALL_TAGS} | {*ends}
    table: Any = Vocabulary(
        is_tokenizer_wrapper=True,
        tokens=tokenizer.pieces(),
        special_token_ids=sorted(special),
        eos_token_id=ends[0],
        bos_token_id=None,
        tokenizer=tokenizer,
    )
    vocabulary = LLTokenizer(table, eos_token=ends)
    del table.tokens  # llguidance has copied them, but keeps the table
    return vocabulary


class Vocabulary(SimpleNamespace):
    """Presents a tokenizer to llguidance, which calls it to encode the text that a grammar forces."""

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text)
        return (
            ids if set(ids).isdisjoint(self.special_token_ids) else self.tokenizer.encode(text, special=False)
        )
