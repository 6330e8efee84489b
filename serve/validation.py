"""Validates a request against its model, and words errors and warnings in the client's own field names."""

import contextlib
import logging
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from hybrid.errors import RequestError
from hybrid.serve.schema import Body, shown
from hybrid.warn import WarnOnce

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
MAX_REPORTED = 50  # of one request's fields, so that no request can flood the log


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
    return RequestError.at(name, complaint)


@contextlib.contextmanager
def client_names(names: Mapping[str, str]) -> Iterator[None]:
    """Rewords the session's `RequestError`s. `names` maps the session's field names to the client's."""
    try:
        yield
    except RequestError as error:
        error.rename(names)
        raise


def report_unused(body: Body, route: str, warned: WarnOnce) -> None:
    """Logs each field that had no effect, the first time that it comes."""
    names = dict.fromkeys(re.sub(r"[0-9]+]", "]", name[:120]) for name in body.unused())
    for name in filter(warned.due, islice(names, MAX_REPORTED)):
        log.warning("%s: %s is accepted, but has no effect", route, name)
