"""Implements `hybrid run --each-line`, which answers many inputs with one load of the model."""

import hashlib
import io
import json
import threading
from argparse import Namespace
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path

from hybrid.cli import terminal
from hybrid.cli.client import events_of, open_session
from hybrid.cli.in_order import answer_in_order
from hybrid.cli.inputs import is_folder, read_document, read_folder, read_image
from hybrid.cli.prompt import Part, content_of, input_names, questions_of, summary, with_prompt
from hybrid.cli.results import Record, ResultFile
from hybrid.cli.screen import check_complete
from hybrid.cli.servers import PROMPT_SETTINGS
from hybrid.cli.stdin import wait_for_stdin
from hybrid.errors import RequestError, UsageError
from hybrid.reply import fold
from hybrid.request import Constraint, Json, Request, Sampling
from hybrid.settings import Settings

OPTIONS = ("max_tokens", "stop", "thinking", "thinking_budget", "reasoning_effort", "tools", "tool_choice")
SAMPLING = tuple(field.name for field in fields(Sampling) if field.name != "logit_bias")
KEYS = ("id", "prompt", "messages", "system", "json_schema", *OPTIONS, *SAMPLING)


def answer_each(args: Namespace, settings: Settings, request: Request) -> int:
    """Writes a record for each line that is not blank, even after a refusal. Returns the exit code."""
    for folder in filter(is_folder, input_names(args)) if args.output else ():
        if Path(args.output).expanduser().resolve().is_relative_to(Path(folder).expanduser().resolve()):
            raise UsageError(
                f"--output would be read as input, since it is in {folder}; name a file outside it"
            )
    # What all the prompts share goes first, so that it is prefilled once.
    shared: list[Part] = [*map(read_image, args.image or ()), *filter(None, questions_of(args))]
    errors, results = 0, None

    def answer(record: Record, cancel: threading.Event) -> Record:
        try:
            line = parse_line(record["input"]) if args.jsonl else {"prompt": record["input"]}
            record = record | ({"id": line["id"]} if "id" in line else {})
            asked = request_for(line, args, request, shared)
            reply = fold(events_of(session, asked, cancel))
            check_complete(session, asked, reply)
            return record | summary(args.model, session, reply)
        except RequestError as error:
            return record | {"error": str(error)}

    def show(record: Record) -> None:
        nonlocal errors
        if "error" in record:
            errors += 1
            terminal.complain(f"line {record['line']}: {record['error']}")
        if results:
            results.append(record)
        else:
            terminal.say(json.dumps(record))

    with ExitStack() as stack:
        records: Iterator[Record] = stack.enter_context(closing(input_records(args)))
        session = stack.enter_context(open_session(args.model, settings, args.local, load=False))
        if args.output:
            rendering = [getattr(settings, name) for name in PROMPT_SETTINGS]
            job = ascii(
                (args.model, args.system, args.raw, args.jsonl, shared, request_values(request), rendering)
            )
            results = stack.enter_context(
                ResultFile(args.output, hashlib.sha256(job.encode()).hexdigest()[:12])
            )
            errors = results.skip_answered(records)
        if first := next(records, None):
            session.load()
            records, slots = chain([first], records), session.settings.parallel
            if shared and slots > 1:  # or else each slot would prefill the shared part
                show(answer(next(records), threading.Event()))
            answer_in_order(records, answer, show, slots)
    return RequestError.exit_code if errors else 0


def request_values(request: Request) -> list[tuple[str, object]]:
    """Lists what the flags set, in a form that stays the same when a later version adds a field."""
    given = vars(request) | vars(request.sampling)
    return [
        (name, given[name]) for name in sorted({"constraint", *OPTIONS, *SAMPLING}) if given[name] is not None
    ]


def parse_line(line: str) -> Json:
    """Reads a line of JSON: a request, or a string that is its prompt."""
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise RequestError(f"this is not JSON: {error.msg} at column {error.colno}") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"this is not JSON: {error}") from None
    if not isinstance(value, dict | str):
        raise RequestError("this must be a JSON object, or a string")
    return {"prompt": value} if isinstance(value, str) else {k: v for k, v in value.items() if v is not None}


def request_for(line: Json, args: Namespace, request: Request, shared: list[Part]) -> Request:
    """Lays a line's fields over those of the flags. `Session.prepare` checks their values."""
    if unknown := line.keys() - set(KEYS):
        raise RequestError(f"there is no field {min(unknown)!r:.40}; there are {', '.join(KEYS)}")
    options = {name: line[name] for name in OPTIONS if name in line}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if "json_schema" in line:
        options["constraint"] = Constraint("json", line["json_schema"])
    sampling = replace(request.sampling, **{name: line[name] for name in SAMPLING if name in line})
    request, system = replace(request, **options, sampling=sampling), line.get("system", args.system)
    if not isinstance(system, str | None) or (args.raw and line.keys() & {"system", "messages"}):
        raise RequestError("system must be a string, and --raw takes neither system nor messages")
    match line.get("prompt"), line.get("messages"):
        case str(prompt), None:
            return with_prompt(request, [*shared, prompt], system, args.raw)
        case None, list(messages):
            return replace(request, messages=with_shared(messages, shared), default_system=system or "")
    raise RequestError("a request needs either prompt, as a string, or messages, as a list")


def with_shared(messages: list[Json], shared: list[Part]) -> list[Json]:
    """Puts the shared part at the start of the user's first message."""
    for at, message in enumerate(messages if shared else ()):
        match message:
            case {"role": "user", "content": str() | list() as own}:
                parts = [*shared, *([own] if isinstance(own, str) else own)]
                return [*messages[:at], {**message, "content": content_of(parts)}, *messages[at + 1 :]]
    if shared:
        raise RequestError("messages has no user's message for PROMPT to go into")
    return messages


def input_records(args: Namespace) -> Generator[Record, None, None]:
    """Yields the lines of the files and folders, or else of standard input, as they arrive."""

    def lines_of(name: str) -> Iterator[str]:
        if is_folder(name):
            yield from (line for text in read_folder(name).values() for line in io.StringIO(text))
        elif name != "-" or wait_for_stdin(needed=True):
            yield from read_document(name)

    for number, line in enumerate(chain.from_iterable(map(lines_of, input_names(args) or ["-"])), 1):
        if line.strip():
            yield {"line": number, "input": line.removesuffix("\n")}
