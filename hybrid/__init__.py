"""Runs Qwen3.5 hybrid models from GGUF.

with hybrid.load("demo") as session:
    print(session.chat("Hello").text)
"""

import os
from typing import TYPE_CHECKING, Any, Unpack

from hybrid.errors import (
    ContextLengthError,
    HybridError,
    ModelError,
    OutOfMemoryError,
    ReplyError,
    RequestError,
    UsageError,
)
from hybrid.events import (
    Embedded,
    Finished,
    Progress,
    PromptScored,
    Reasoning,
    Score,
    Started,
    Text,
    Token,
    ToolArguments,
    ToolEnd,
    ToolStart,
)
from hybrid.options import ChatOptions, GenerateOptions, LoadOptions
from hybrid.reply import ParsedReply, Reply, ToolCall
from hybrid.request import Constraint
from hybrid.settings import Settings
from hybrid.version import __version__ as __version__

if TYPE_CHECKING:
    from hybrid.session import Session

__all__ = [
    "ChatOptions",
    "Constraint",
    "ContextLengthError",
    "Embedded",
    "Finished",
    "GenerateOptions",
    "HybridError",
    "LoadOptions",
    "ModelError",
    "OutOfMemoryError",
    "ParsedReply",
    "Progress",
    "PromptScored",
    "Reasoning",
    "Reply",
    "ReplyError",
    "RequestError",
    "Score",
    "Session",
    "Started",
    "Text",
    "Token",
    "ToolArguments",
    "ToolCall",
    "ToolEnd",
    "ToolStart",
    "UsageError",
    "load",
]


def load(model: str | os.PathLike[str], **settings: Unpack[LoadOptions]) -> "Session":
    """Opens a model, named as on the command line. The keywords are the fields of `Settings`."""
    from hybrid.session import Session

    if not isinstance(model, str | os.PathLike):
        raise UsageError(f"the model is {model!a:.40}; it must be a name or a path")
    if unknown := settings.keys() - vars(Settings()).keys():
        raise UsageError(f"there is no setting {min(unknown)}; there are {', '.join(vars(Settings()))}")
    return Session.open(os.fspath(model), Settings(**settings))


def __getattr__(name: str) -> Any:
    """Imports `Session` on first use, so that `hybrid --help` does not wait for NumPy and the rest."""
    if name != "Session":
        raise AttributeError(f"module 'hybrid' has no attribute {name!r}")
    from hybrid.session import Session

    return Session
