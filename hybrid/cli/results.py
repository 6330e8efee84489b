"""Keeps a batch's results in a file, from which a job that was killed resumes.

The file has one JSON record for each input, in the inputs' order, so its length says how far the job got.
"""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from hybrid import host
from hybrid.cli import terminal
from hybrid.errors import HybridError, UsageError
from hybrid.hub.store import key_of

Record = dict[str, Any]

START = b'{"line": '  # of every record


class ResultFile:
    def __init__(self, name: str, job: str) -> None:
        """`job` identifies the model, the prompt and the options. Each record carries it."""
        self.name, self.job = name, job

    def __enter__(self) -> Self:
        path = Path(self.name).expanduser().resolve()
        if path.exists() and not path.is_file():
            raise UsageError(f"--output must be a regular file, which {self.name} is not")
        host.make_private(locks := host.home() / "locks")
        with ExitStack() as stack:
            try:
                stack.enter_context(host.lock(locks / key_of(path), wait=False))
            except TimeoutError:
                raise HybridError(f"another job is writing to {self.name}") from None
            self.file = stack.enter_context(path.open("a+b"))
            self.held = stack.pop_all()
        return self

    def __exit__(self, *failure: object) -> None:
        self.held.close()

    def skip_answered(self, inputs: Iterator[Record]) -> int:
        """Consumes the inputs that the file has answered, and returns how many of their records are errors.

        A last record that was only partly written is dropped.
        """
        self.file.seek(0)
        end = count = errors = 0
        for line in self.file:
            if not line.endswith(b"\n") and START.startswith(line[: len(START)]):
                break
            errors += "error" in self.checked(line, next(inputs, None))
            end, count = end + len(line), count + 1
        self.file.truncate(end)
        self.file.seek(0, os.SEEK_END)
        if count:
            terminal.note(
                f"{self.name} has {count} result(s), {errors} of them errors. Going on after those."
            )
        return errors

    def checked(self, line: bytes, expected: Record | None) -> Record:
        problem = "holds something other than this command's results"
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            record: Record = json.loads(line)
            if record["job"] != self.job:
                problem = "holds results for another model, PROMPT or options"
            elif not expected or any(record[key] != value for key, value in expected.items()):
                problem = f"has a result for another line {record['line']} than the input has"
            else:
                return record
        raise UsageError(f"{self.name} {problem}; name another --output, or delete it")

    def append(self, record: Record) -> None:
        self.file.write(json.dumps(record | {"job": self.job}).encode() + b"\n")
        self.file.flush()
