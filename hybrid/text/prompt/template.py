"""Runs a chat template as transformers does, within limits: it comes from a downloaded file."""

import gc
import json
import re
import time
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from hybrid.errors import RequestError

MAX_SECONDS = 0.75  # of the rendering thread's CPU time, so that a busy machine refuses nothing
MAX_CHARACTERS = 64 << 20
MAX_INTEGER_BITS = 4096


class Deadline:
    """Limits a render's time. It restarts once after a full garbage collection, which can use it all up."""

    def __init__(self) -> None:
        self.at = time.thread_time() + MAX_SECONDS
        self.collections: int | None = gc.get_stats()[-1]["collections"]

    def check(self) -> None:
        if time.thread_time() <= self.at:
            return
        if self.collections in (None, gc.get_stats()[-1]["collections"]):
            raise RequestError(f"the chat template passed its time limit of {MAX_SECONDS} s", "messages")
        self.at, self.collections = time.thread_time() + MAX_SECONDS, None


deadline: ContextVar[Deadline] = ContextVar("deadline")


class Template:
    """A compiled template. Bad source raises ValueError."""

    def __init__(self, source: str) -> None:
        sandbox = Sandbox()
        try:
            tree = sandbox.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name)}
            meter(tree)
            tree.set_environment(sandbox)
            self._compiled = sandbox.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise ValueError("it is nested too deeply") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        """Renders the text, or raises RequestError with the template's reason or the limit it passed."""
        deadline.set(Deadline())
        context, parts, size = self._compiled.new_context(dict(variables)), [], 0
        try:
            for part in self._compiled.root_render_func(context):
                parts.append(part)
                check_size(size := size + len(part))
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(f"the chat template failed: {one_line(error)}", "messages") from None
        finally:  # a macro and its context hold each other, which would keep the messages in memory
            context.vars.clear()
            context.parent.clear()
        return "".join(parts)


class GenerationBlocks(Extension):
    """Accepts `{% generation %}`, which marks the assistant's text for training and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, GenerationBlocks]
        )
        self.filters.update(tojson=to_json, metered=metered)
        self.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
        del self.globals["lipsum"]

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise OverflowError(f"a number passed the limit of {MAX_INTEGER_BITS} bits")
        elif isinstance(left, str | list | tuple) and isinstance(right, int):
            check_size(len(left) * right)
        elif isinstance(right, str | list | tuple) and isinstance(left, int):
            check_size(len(right) * left)
        return super().call_binop(context, operator, left, right)


def meter(tree: nodes.Template) -> None:
    """Makes every loop turn, assignment and macro call check the limits."""

    def checked(value: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(value, "metered", [], [], None, None)

    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Assign))):
        if isinstance(node, nodes.For | nodes.Macro):
            node.body.insert(0, nodes.ExprStmt(checked(nodes.Const(None))))
        elif isinstance(node, nodes.Assign) and isinstance(node.node, nodes.Expr):
            node.node = checked(node.node)


@jinja2.pass_context  # which also keeps the compiler from folding it away
def metered(context: Context, value: Any) -> Any:
    deadline.get().check()
    if isinstance(value, str | list | tuple):
        check_size(len(value))
    return value


def check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise RequestError(
            f"the chat template passed its size limit of {MAX_CHARACTERS} characters", "messages"
        )


def refuse(reason: object) -> NoReturn:
    raise RequestError(f"the chat template refused the messages: {one_line(reason)}", "messages")


def one_line(reason: object) -> str:
    return " ".join(str(reason)[:500].split()).encode(errors="ignore").decode()


def to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Writes JSON as transformers does, in key order and with no HTML escapes. Keeps GUARD and VERBATIM."""
    encoder = json.JSONEncoder(ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)
    text = "".join(encoder.iterencode(value))  # `encode` would hold the GIL to its end
    return (
        re.sub(r"[^\0-~\ud800\ud802]+", lambda run: json.dumps(run[0])[1:-1], text) if ensure_ascii else text
    )
