"""Splits a model's streamed output into reasoning, answer text and tool calls."""

from hybrid.text.parse.sections import TOOL_PARSERS, ReplyParser

__all__ = ["TOOL_PARSERS", "ReplyParser"]
