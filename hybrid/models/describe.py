"""Describes a model from its header alone."""

from hybrid.modelfile.describe import describe, report

__all__ = ["describe", "report"]
