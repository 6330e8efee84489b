"""Constrains an answer to a schema, a pattern or a tool call."""

from hybrid.text.grammar.compiler import MAX_SCHEMA_CHARACTERS, GrammarCompiler
from hybrid.text.grammar.matcher import Matcher

__all__ = ["MAX_SCHEMA_CHARACTERS", "GrammarCompiler", "Matcher"]
