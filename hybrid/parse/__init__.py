"""Splits a model's streamed output into reasoning, answer text and tool calls."""

from hybrid.parse.reply import FORMATS, ReplyParser

__all__ = ["FORMATS", "ReplyParser"]
