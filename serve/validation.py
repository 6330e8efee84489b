"""Validates a request against its model, and words errors and warnings in the client's own field names."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hybrid.errors import RequestError
from hybrid.serve.schemas.base import Body, shown

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)

EXPECTED = {  # by pydantic's error type
    "string_type": "a string",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
}
MAX_REPORTED = 500  # clients choose the names, so the set of those already logged must be bounded


def validate(model: type[B], data: Any) -> B:
    """Returns parsed JSON as a request model, or raises a `RequestError` for the first fault."""
    if isinstance(data, dict):
        model.flatten(data)
    try:
        body = model.model_validate(data)
    except ValidationError as error:
        raise request_error(error.errors(include_url=False)[0]) from None
    body.bind(data, "")
    return body


def request_error(fault: ErrorDetails) -> RequestError:
    """Rewords one of pydantic's errors."""
    steps = [step for step in fault["loc"] if not str(step).startswith("<")]  # without `OneOf`'s tags
    expected, context, verb = EXPECTED.get(fault["type"]), fault.get("ctx", {}), "be"
    while steps and isinstance(steps[-1], int) and expected != "an object":
        steps, verb = steps[:-1], "hold only"
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    name = path.removeprefix(".") or "the body"
    if fault["type"] == "literal_error":
        expected = "one of " + ", ".join(each or '""' for each in re.findall("'(.*?)'", context["expected"]))
    if expected:
        complaint = f"must {verb} {expected}, not {shown(fault['input'])}"
    elif fault["type"] == "missing":
        complaint = "is required"
    else:
        complaint = str(context.get("error") or f"is not valid: {fault['msg']}")
    return RequestError(f"{name} {complaint}", name)


@contextlib.contextmanager
def client_names(names: Mapping[str, str]) -> Iterator[None]:
    """Rewords the session's `RequestError`s. `names` maps the session's field names to the client's."""
    try:
        yield
    except RequestError as error:
        if error.param is None:
            raise
        name = names.get(error.param, error.param)
        message, found = re.subn(r"messages\[\d+]", lambda at: names.get(at[0], at[0]), str(error), count=1)
        message = message.removeprefix(".")  # after a message whose fields are the body's own
        if name != error.param and not found:
            # Further into a sentence, a name such as "stop" or "messages" is an ordinary word.
            start = r"\b" if "_" in error.param else "^"
            message, found = re.subn(rf"{start}{re.escape(error.param)}\b", name, message, count=1)
            message = message if found else f"{name}: {message}"
        raise RequestError(message, name) from None


def report_unused(body: Body, route: str, reported: set[str]) -> None:
    """Logs each field that had no effect, the first time that it comes."""
    for name in body.unused():
        if len(reported) >= MAX_REPORTED:
            return
        if (entry := f"{route}: {re.sub(r'[0-9]+]', ']', name[:120])}") not in reported:
            reported.add(entry)
            log.warning("%s is accepted, but has no effect", entry)
