"""Implements `hybrid run`, which answers one prompt or many, or starts a chat if a terminal gives none."""

import io
import json
import os
import sys
import threading
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any

from hybrid import host
from hybrid.cli import flags, terminal
from hybrid.cli.chat import chat
from hybrid.cli.files import is_folder, read_folder, read_json, read_lines
from hybrid.cli.images import read_image, read_input
from hybrid.cli.in_order import answer_in_order
from hybrid.cli.screen import ask, filled_context, rate, timing
from hybrid.errors import RequestError, UsageError
from hybrid.reply import Reply, fold
from hybrid.request import Constraint, Json, Request
from hybrid.session import Session
from hybrid.validate import flag

PIPE_WAIT = 5  # seconds


def run(args: Namespace) -> int:
    if args.parallel not in (None, 1) and not args.each_line:
        raise UsageError("--parallel needs --each-line: without it, run makes one request at a time")
    for_one_prompt = (args.question, args.flagged_question, args.input, args.image, args.json_schema)
    scripted = args.raw or args.json or args.each_line
    if sys.stdin.isatty() and all(value is None for value in for_one_prompt) and not scripted:
        return chat(args)
    args = flags.with_model_defaults(args, args.model, system=not args.raw)
    settings, request = flags.settings_of(args), build_request(args)
    if args.each_line:
        with closing(input_lines(args)) as lines, Session.open(args.model, settings) as session:
            return answer_each(args, session, request, lines)
    request = with_prompt(args, request, gather_prompt(args))
    with Session.open(args.model, settings) as session:
        plain = args.plain or args.raw or bool(request.constraint)
        reply = ask(session, request, quiet=args.json, plain=plain)
        if args.json:
            terminal.say(json.dumps(summary(args.model, session, reply), indent=2))
        else:
            terminal.note(timing(session, reply))
    if reply.finish_reason == "cancelled":
        raise KeyboardInterrupt
    cut_off = reply.finish_reason == "length" or reply.choices[0].finished.stop
    if request.constraint and cut_off and not args.json:
        limit = "--context-length" if filled_context(session, reply) else "--max-tokens"
        limit = limit if reply.finish_reason == "length" else "--stop"
        raise RequestError(f"{limit} cut the answer off, so it may not fit the schema")
    return 0


def answer_each(args: Namespace, session: Session, request: Request, lines: Iterator[str]) -> int:
    """Prints an object for each line that is not blank. It goes on after a refusal, and returns its code."""
    code, questions, images = 0, questions_of(args), [*map(read_image, args.image or ())]
    numbered = ((number, line.removesuffix("\n")) for number, line in enumerate(lines, 1) if line.strip())

    def answer(item: tuple[int, str], cancel: threading.Event) -> dict[str, Any]:
        result = {"line": item[0], "input": item[1]}
        try:
            prepared = session.prepare(with_prompt(args, request, [*images, item[1], *questions]))
            return result | summary(args.model, session, fold(session.events(prepared, cancel)))
        except RequestError as error:
            return result | {"error": str(error)}

    def show(result: dict[str, Any]) -> None:
        nonlocal code
        if "error" in result:
            code = RequestError.exit_code
            terminal.complain(f"line {result['line']}: {result['error']}")
        terminal.say(json.dumps(result))

    answer_in_order(numbered, answer, show, session.settings.parallel)
    return code


def input_lines(args: Namespace) -> Generator[str, None, None]:
    """Yields the lines of the files and folders, or else of standard input, as they arrive."""
    for name in [*(args.input or []), *["-"] * (args.question == "-")] or ["-"]:
        if is_folder(name):
            yield from (line for text in read_folder(name).values() for line in io.StringIO(text))
        else:
            yield from read_lines(name)


def build_request(args: Namespace) -> Request:
    request = flags.request_of(args)
    for name in ("system", "thinking", "thinking_budget", "reasoning_effort", "chat_template", "image"):
        if args.raw and getattr(args, name) is not None:
            raise UsageError(f"--raw uses no chat template, so {flag(name)} cannot apply")
    if args.json_schema is not None:
        request = replace(request, constraint=Constraint("json", read_json(args.json_schema)))
    return request


def with_prompt(args: Namespace, request: Request, parts: list[str | Json]) -> Request:
    texts = [part for part in parts if isinstance(part, str)]
    if args.raw:
        if texts != parts:
            raise UsageError("--raw uses no chat template, so it cannot take an image")
        return replace(request, prompt=joined(texts), messages=None)
    content = joined(texts).rstrip("\n") if texts == parts else [*content_parts(parts)]
    system = [{"role": "system", "content": args.system}] if args.system else []
    return replace(request, messages=[*system, {"role": "user", "content": content}])


def content_parts(parts: list[str | Json]) -> Iterator[Json]:
    """Yields the images, and each run of texts between them as one part."""
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            yield {"type": "text", "text": joined([*map(str, run)]).rstrip("\n")}
        else:
            yield from (part for part in run if not isinstance(part, str))


def gather_prompt(args: Namespace) -> list[str | Json]:
    """Lists images, files, piped text and the question. The question is last, so the rest can be cached."""
    names, questions = [*(args.input or []), *["-"] * (args.question == "-")], questions_of(args)
    images = args.image or []
    parts: list[str | Json] = [*map(read_image, images)]
    for name in names:
        files = read_folder(name).items() if is_folder(name) else None
        parts += [f"File: {file}\n{text}" for file, text in files] if files else [read_input(name)]
    if (
        "-" not in names + images
        and not sys.stdin.isatty()
        and (not (names or images or questions) or pipe_has_input())
    ):
        parts.append(read_input("-"))
    parts = [part for part in [*parts, *questions] if part]
    if not parts:
        raise UsageError("there is no prompt: give one as PROMPT, with --input FILE or on standard input")
    return parts


def questions_of(args: Namespace) -> list[str]:
    """Returns the question, if there is one. A PROMPT of `-` is none: it names standard input."""
    questions = [text for text in (args.question, args.flagged_question) if text is not None]
    if len(questions) > 1:
        raise UsageError("give the prompt once, either as PROMPT or with --prompt")
    return [] if args.question == "-" else questions


def joined(parts: list[str]) -> str:
    return "".join(part.rstrip("\n") + "\n\n" for part in parts[:-1]) + parts[-1]


def pipe_has_input() -> bool:
    """Waits briefly for standard input, which a parent process may leave open and never write to."""
    if host.can_read(sys.stdin, PIPE_WAIT):
        return True
    terminal.complain(
        f"going on without standard input, which was silent for {PIPE_WAIT} s; "
        f"`-i -` waits for it, and `<{os.devnull}` skips it",
        "warning",
    )
    return False


def summary(model: str, session: Session, reply: Reply) -> dict[str, Any]:
    """Builds the object that `--json` prints."""
    choice, settings = reply.choices[0], session.settings
    done = choice.finished
    unbuilt = session.backend == "numpy" and settings.backend != "numpy"
    return {
        "model": model,
        "text": choice.text,
        "reasoning": choice.reasoning,
        "tokens": reply.token_ids,
        "prompt_tokens": reply.prompt_tokens,
        "cached_tokens": reply.cached_tokens,
        "tokens_generated": done.completion_tokens,
        "finish_reason": done.reason,
        "tok_per_sec": round(rate(done.completion_tokens, done.decode_seconds), 2),
        "inference_time_ms": round(1000 * (done.prefill_seconds + done.decode_seconds), 2),
        "used_gpu": session.on_gpu,
        "backend": {
            "requested": "cuda" if settings.gpu else settings.backend,
            "ran": session.backend,
            "fell_back": session.fallbacks > 0 or unbuilt,
        },
        "fallback_reason": session.fallback_reason or ("back end cpu is unavailable" if unbuilt else None),
        "draft": session.drafting
        | {"accepted": done.accepted_draft_tokens, "rejected": done.rejected_draft_tokens},
    }
