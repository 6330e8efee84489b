"""Ends an editor's completion where its block of code ends, or when its time is up."""

import time
from typing import Any

from hybrid.engine.output import OutputProcessor
from hybrid.events import Event, Text
from hybrid.kernels.tensor import Floats
from hybrid.text.infill import InfillRequest


class InfillProcessor(OutputProcessor):
    """Produces an `InfillRequest`'s choice. A line's indent is held back until it is known to be enough."""

    request: InfillRequest

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._began = time.monotonic()
        self._kept: list[Event] = []
        self._indent: str | None = None  # of the line being begun; None in the middle of a line
        self._has_line = self._dedented = False

    def write(self, logits: Floats) -> int:
        token, seconds = super().write(logits), self.request.max_seconds
        self._filter_events()
        late = self._has_line and seconds is not None and time.monotonic() - self._began > seconds
        if self.reason is None and (self._dedented or late):
            self.finish("length")
        return token

    def take(self) -> list[Event]:
        self._filter_events()
        events, self._kept = self._kept, []
        return events

    def _filter_events(self) -> None:
        for event in super().take():
            if not isinstance(event, Text):
                self._kept.append(event)
            elif text := "".join(map(self._release, event.text)):
                self._kept.append(Text(text))

    def _release(self, character: str) -> str:
        """Returns the text that this character releases."""
        if self._dedented:
            return ""
        indent = self._indent or ""
        if self._indent is not None and len(indent) < self.request.min_indent and character != "\n":
            self._dedented = not character.isspace()
            self._indent += character
            return ""
        self._indent = "" if character == "\n" else None
        self._has_line |= character == "\n"
        return indent + character
