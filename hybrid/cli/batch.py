"""Implements `hybrid run --each-line`, which answers many inputs with one load of the model."""

import io
import json
import threading
from argparse import Namespace
from collections.abc import Generator
from contextlib import closing
from typing import Any

from hybrid.cli import terminal
from hybrid.cli.images import is_folder, read_document, read_folder, read_image
from hybrid.cli.in_order import answer_in_order
from hybrid.cli.prompt import Part, input_names, questions_of, summary, with_prompt
from hybrid.cli.screen import check_complete
from hybrid.cli.stdin import wait_for_stdin
from hybrid.errors import RequestError
from hybrid.reply import fold
from hybrid.request import Request
from hybrid.session import Session
from hybrid.settings import Settings

Record = dict[str, Any]  # one line of the output


def answer_each(args: Namespace, settings: Settings, request: Request) -> int:
    """Prints a record for each line that is not blank. It goes on after a refusal, and returns its code."""
    # What all the prompts share goes first, so that it is prefilled once.
    shared: list[Part] = [*map(read_image, args.image or ()), *filter(None, questions_of(args))]
    code = 0

    def answer(record: Record, cancel: threading.Event) -> Record:
        try:
            asked = with_prompt(request, [*shared, record["input"]], args.system, args.raw)
            reply = fold(session.events(session.prepare(asked), cancel))
            check_complete(session, asked, reply)
            return record | summary(args.model, session, reply)
        except RequestError as error:
            return record | {"error": str(error)}

    def show(record: Record) -> None:
        nonlocal code
        if "error" in record:
            code = RequestError.exit_code
            terminal.complain(f"line {record['line']}: {record['error']}")
        terminal.say(json.dumps(record))

    with closing(input_lines(args)) as lines, Session.open(args.model, settings) as session:
        numbered = ((number, line.removesuffix("\n")) for number, line in enumerate(lines, 1))
        records = ({"line": number, "input": line} for number, line in numbered if line.strip())
        answer_in_order(records, answer, show, session.settings.parallel)
    return code


def input_lines(args: Namespace) -> Generator[str, None, None]:
    """Yields the lines of the files and folders, or else of standard input, as they arrive."""
    for name in input_names(args) or ["-"]:
        if is_folder(name):
            yield from (line for text in read_folder(name).values() for line in io.StringIO(text))
        elif name != "-" or wait_for_stdin(needed=True):
            yield from read_document(name)
