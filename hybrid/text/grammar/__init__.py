"""Compiles a request's constraint and tools into a grammar of llguidance."""

import json
import re
import threading
from collections.abc import Mapping
from contextvars import Context
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from hybrid.errors import RequestError
from hybrid.request import Constraint, Request
from hybrid.text.grammar.lark import json_grammar, tool_grammar
from hybrid.text.grammar.matcher import Matcher, allowed_tokens, summary
from hybrid.text.meter import spend
from hybrid.text.parse.loose_json import quoted
from hybrid.text.schema.check import Check
from hybrid.text.schema.reduce import MAX_SCHEMA_CHARACTERS, Budget, check_repeats, enforceable
from hybrid.text.schema.stack import with_stack_for
from hybrid.text.tokenizer import Tokenizer, check_text
from hybrid.text.tools import Tools

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

__all__ = ["MAX_SCHEMA_CHARACTERS", "GrammarCompiler", "Matcher"]

MAX_GBNF_RULES = 1000  # llguidance's converter takes quadratic time
TRIAL_STEPS = 4
# Text to a grammar, even in a file that calls them control tokens.
CALL_TAGS = ("<tool_call>", "</tool_call>")


class GrammarCompiler:
    """Compiles the grammars of one model's requests. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, tool_format: str) -> None:
        self._tokenizer, self._tool_format = tokenizer, tool_format
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, request: Request, tools: Tools) -> Matcher | None:
        """Returns a matcher for the answer, if a grammar binds it. A bad one raises RequestError."""
        if not tools.constrained:
            return None
        answer, check = answer_grammar(request.constraint) if request.constraint else (None, None)
        grammars = [] if answer is None else [{"name": "answer", "lark_grammar": answer}]
        return Matcher(self._start(request, tools, grammars), self._tokenizer, check)

    def vocabulary(self) -> "LLTokenizer":
        """Returns llguidance's index of the tokens. The first call builds it, and holds the GIL meanwhile."""
        with self._lock:
            self._vocabulary = self._vocabulary or build_vocabulary(self._tokenizer)
            return self._vocabulary

    def _start(self, request: Request, tools: Tools, grammars: list[dict[str, Any]]) -> "LLMatcher":
        if not tools.callable:
            return self._build(grammars, "the constraint", "constraint")
        check_size(tools.enforced, "tools")
        reply = {"name": "reply", "lark_grammar": tool_grammar(request, tools, self._tool_format)}
        try:
            return self._build([reply, *grammars], "the tools' schemas together", "tools")
        except RequestError:  # name the part that is at fault, if one is
            if grammars:
                self._build(grammars, "the constraint", "constraint")
            for name in tools.enforced:
                alone = replace(tools, callable={name: tools.callable[name]}, required=True)
                lark = tool_grammar(request, alone, self._tool_format)
                self._build([{"lark_grammar": lark}], f"the schema of the tool {name!r}", "tools")
            raise

    def _build(self, grammars: list[dict[str, Any]], what: str, path: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        spend()
        source, limits = json.dumps({"grammars": grammars}), LLParserLimits(verbose_errors=False)

        def build() -> tuple["LLMatcher", str]:
            start = LLMatcher(vocabulary, source, log_level=0, limits=limits)
            return start, try_out(start.deep_copy())

        try:
            vocabulary = self.vocabulary()
            start, error = with_stack_for(source, build)
        except ValueError as refusal:
            error = str(refusal)
        if not error:
            return start
        if path == "tools" or "%json" in source:  # the lines that llguidance quotes are not the user's
            error = re.sub(r"(?m)^\s*\d* *\|.*|at \d+\(\d+\): ", "", error)
        raise RequestError(f"{what} cannot be enforced: {summary(error)}", path)


def try_out(matcher: "LLMatcher") -> str:
    """Walks a few tokens into a grammar and returns any error: llguidance finds some only as it goes."""
    for _ in range(TRIAL_STEPS):
        allowed = allowed_tokens(matcher)
        if matcher.is_error() or matcher.is_accepting():
            break
        matcher.compute_ff_tokens()
        matcher.consume_token(int(allowed.argmax()))
    return matcher.get_error()


def answer_grammar(constraint: Constraint) -> tuple[str, Check | None]:
    """Returns a constraint in Lark, and a check for any part of it that Lark cannot say."""
    kind, value = constraint.kind, constraint.value
    check_size(value, "constraint")
    if kind == "json":
        try:
            schema = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise RequestError(f"the schema is not valid JSON: {error}", "constraint") from None
        if not isinstance(schema, Mapping):
            raise RequestError("a JSON schema must be an object", "constraint")
        reduced, check = enforceable(schema, "the schema", "constraint", Budget())
        return json_grammar(reduced), check
    return text_grammar(kind, value), None


def text_grammar(kind: str, value: Any) -> str:
    from llguidance import gbnf_to_lark, regex_to_lark

    if kind == "choice":
        if not (isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value)):
            raise RequestError("the choices must be a list of at least one string", "constraint")
        return f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, value))}"
    if not isinstance(value, str):
        raise RequestError(f"a {kind} constraint must be a string", "constraint")
    check_repeats(value, "constraint")
    if kind == "regex":
        return f"start: /{regex_to_lark(value, use_ascii='dw') or '()'}/"
    if "::=" not in value or gbnf_to_lark.is_lark_syntax(value):
        return value
    if value.count("::=") > MAX_GBNF_RULES:
        raise RequestError(f"the grammar passes the limit of {MAX_GBNF_RULES} rules in GBNF", "constraint")
    try:
        return gbnf_to_lark.gbnf_to_lark(value)
    except Exception as error:  # the converter raises plain exceptions
        raise RequestError(f"the GBNF grammar is not valid: {summary(str(error))}", "constraint") from None


def check_size(value: Any, path: str) -> None:
    try:
        # Not `dumps`, which holds the GIL to its end.
        text = "".join(json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the schema is not plain JSON: {error}", path) from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise RequestError(
            f"the schema has {len(text)} characters, above the schema size limit of {MAX_SCHEMA_CHARACTERS}",
            path,
        )
    check_text(text, path)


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
        return Context().run(self._encode, text)  # outside the meter: an exception here would be a panic

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(text)
        return (
            ids if set(ids).isdisjoint(self.special_token_ids) else self.tokenizer.encode(text, special=False)
        )
