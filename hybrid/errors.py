"""Defines the failures that a user can act on. Each carries the command line's exit code."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self


class HybridError(Exception):
    """A failure whose message is one line, fit to show as it is."""

    exit_code = 1


class UsageError(HybridError):
    """A setting is malformed, or contradicts another."""

    exit_code = 2


class NotFoundError(HybridError):
    """A model or an input file does not exist."""

    exit_code = 3


class ModelError(HybridError):
    """A model file is damaged, or needs something that is not implemented."""

    exit_code = 4


class ModelChangedError(ModelError):
    """A model's file was written to while it was loaded."""

    def __init__(self, path: object) -> None:
        super().__init__(f"{path} has been written to since it was loaded; load it again")
        self.path = path


class InputError(HybridError):
    """An input file cannot be read, or is not of the kind that was asked for."""

    exit_code = 4


class RequestError(HybridError):
    """A request cannot be served as it stands.

    `path` leads to the value at fault, where one is: `top_k`, or `messages[2].content[0]`.
    """

    exit_code = 5

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path

    @classmethod
    def at(cls, path: str, complaint: str) -> Self:
        """Makes the error whose message is the path and then the complaint, such as "must be a list"."""
        return cls(f"{path} {complaint}", path)

    @property
    def param(self) -> str | None:
        """The request's field in which the path starts."""
        return self.path and self.path.partition("[")[0].partition(".")[0]

    def rename(self, names: Mapping[str, str]) -> None:
        """Puts the caller's own name in place of the longest start of the path that `names` has.

        A message that does not begin with its path gets the new one in front.
        """
        old = self.path or ""
        starts = [old[:at] for at, mark in enumerate(f"{old}.") if at and mark in ".[" and old[:at] in names]
        new = (names[starts[-1]] + old.removeprefix(starts[-1])).lstrip(".") if starts else old
        if new not in ("", old):
            complaint = str(self).removeprefix(f"{old} ")
            self.path, self.args = new, (f"{new}{':' * (complaint == str(self))} {complaint}",)


class ContextLengthError(RequestError):
    """A prompt leaves no room for a reply. `size` is the phrase for its length, which may be a bound."""

    def __init__(self, prompt_tokens: int, context_length: int, size: str = "has {} tokens") -> None:
        super().__init__(
            f"the prompt {size.format(prompt_tokens)}, which leaves no room for a reply in the context "
            f"length of {context_length} tokens; shorten it or raise --context-length"
        )
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length


class ReplyError(HybridError):
    """A reply is not of the type that was asked for."""

    exit_code = 5


class InferenceError(HybridError):
    """The forward pass failed, or gave logits that are not finite."""

    exit_code = 8


class NetworkError(HybridError):
    """A hub refused or could not be reached."""

    exit_code = 10


class BackendError(HybridError):
    """The back end that was asked for cannot run this model here."""

    exit_code = 14


class OutOfMemoryError(HybridError, MemoryError):
    """Memory ran out, at load or during a request."""

    exit_code = 8


@contextmanager
def memory_errors() -> Iterator[None]:
    """Turns a failed allocation, whoever reports it, into an `OutOfMemoryError`."""
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, HybridError) or (isinstance(error, OSError) and error.errno != errno.ENOMEM):
            raise
        cause = f" ({error})" if str(error) else ""
        raise OutOfMemoryError(
            f"out of memory{cause}; `hybrid serve plan MODEL` shows what a model needs"
        ) from error
