"""Implements `hybrid run`, which answers one prompt or many, or starts a chat if a terminal gives none."""

import json
import sys
from argparse import Namespace

from hybrid.cli import flags, terminal
from hybrid.cli.client import open_session
from hybrid.cli.inputs import is_folder, read_folder, read_image, read_input
from hybrid.cli.prompt import Part, build_request, input_names, questions_of, summary, with_prompt
from hybrid.cli.screen import ask, check_complete, timing
from hybrid.cli.stdin import stdin_has_data, wait_for_stdin
from hybrid.errors import HybridError, UsageError


def run(args: Namespace) -> int:
    if args.parallel not in (None, 1) and not args.each_line:
        raise UsageError("--parallel needs --each-line: without it, run makes one request at a time")
    if (args.jsonl or args.output) and not args.each_line:
        raise UsageError(f"{'--jsonl' if args.jsonl else '--output'} needs --each-line")
    for_one_prompt = (args.question, args.flagged_question, args.input, args.image, args.json_schema)
    scripted = args.raw or args.json or args.each_line
    if sys.stdin.isatty() and all(value is None for value in for_one_prompt) and not scripted:
        from hybrid.cli.chat import chat  # imported late, so that a single prompt starts sooner

        return chat(args)
    args = flags.with_model_defaults(args, args.model, system=not args.raw)
    settings, request = flags.settings_of(args), build_request(args)
    if args.each_line:
        from hybrid.cli.batch import answer_each

        return answer_each(args, settings, request)
    parts, without_stdin = gather_prompt(args)
    request = with_prompt(request, parts, args.system, args.raw)
    with open_session(args.model, settings, args.local) as session:
        plain = args.plain or args.raw or bool(request.constraint)
        reply = ask(session, request, quiet=args.json, plain=plain)
        if args.json:
            terminal.say(json.dumps(summary(args.model, session, reply), indent=2))
        else:
            terminal.note(timing(session, reply))
    if reply.finish_reason == "cancelled":
        raise KeyboardInterrupt
    check_complete(session, request, reply)
    if without_stdin and stdin_has_data():
        raise HybridError("standard input came too late, so the answer leaves it out; `-i -` waits for it")
    return 0


def gather_prompt(args: Namespace) -> tuple[list[Part], bool]:
    """Lists images, files, piped text and the question, and says whether an idle pipe was left out.

    The question is last, so that another question finds the rest in the cache.
    """
    names, questions, images = input_names(args), questions_of(args), args.image or []
    if named := "-" in names + images:
        wait_for_stdin(needed=True)
    parts: list[Part] = [*map(read_image, images)]
    for name in names:
        files = read_folder(name).items() if is_folder(name) else None
        parts += [f"File: {file}\n{text}" for file, text in files] if files else [read_input(name)]
    piped = not named and not sys.stdin.isatty()
    if arrived := piped and wait_for_stdin(needed=not (parts or questions)):
        parts.append(read_input("-"))
    if not (parts := [part for part in [*parts, *questions] if part]):
        raise UsageError("there is no prompt: give one as PROMPT, with --input FILE or on standard input")
    return parts, piped and not arrived
