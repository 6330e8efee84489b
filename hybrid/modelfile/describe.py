"""The former import path of `hybrid.models.describe`."""

from hybrid.models.describe import describe, report

__all__ = ["describe", "report"]
