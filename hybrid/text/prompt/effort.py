"""Turns a reasoning effort into an argument of the chat template, or else into a thinking budget."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from hybrid.request import EFFORTS, Request

VARIABLE = "reasoning_effort"
LEVELS = EFFORTS[1:]  # all but "none", from the least to the most
COMMON_LEVELS = ("low", "medium", "high")
BUDGETS = {"minimal": 256, "low": 1024, "medium": 4096}  # tokens; higher efforts have no limit


def template_levels(source: str, renders: Callable[[str], bool]) -> list[str]:
    """Returns the efforts that a template which reads `reasoning_effort` knows.

    A template that refuses some knows the others. One that refuses none knows those that it names, and the
    common ones too if it names no more than a default.
    """
    accepted = [level for level in LEVELS if renders(level)]
    if len(accepted) < len(LEVELS):
        return accepted
    named = [level for level in LEVELS if re.search(f"['\"]{level}['\"]", source)]
    return named if len(named) > 1 else [level for level in LEVELS if level in (*named, *COMMON_LEVELS)]


def apply_effort(request: Request, levels: Sequence[str]) -> Request:
    """Replaces the request's effort with what it implies. An explicit switch, budget or argument wins."""
    if (effort := request.reasoning_effort) is None:
        return request
    request, arguments = replace(request, reasoning_effort=None), request.template_kwargs
    if request.thinking is None and "enable_thinking" not in arguments:
        request = replace(request, thinking=effort != "none")
    if effort == "none" or request.thinking is False:
        return request
    if levels:
        wanted = LEVELS.index(effort)
        nearest = min(reversed(levels), key=lambda level: abs(LEVELS.index(level) - wanted))  # ties go up
        return replace(request, template_kwargs={VARIABLE: nearest, **arguments})
    if request.thinking_budget is None:
        return replace(request, thinking_budget=BUDGETS.get(effort))
    return request
