"""Matches stop strings across chunks of text."""

from collections.abc import Sequence


class Stops:
    """Passes text through until a stop string is complete, holding back what may begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        if self.matched is not None:
            return ""
        text, self._held = self._held + text, ""
        # The one that ends first wins, as it would if the text came a character at a time.
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            _, at, self.matched = min(found)
            return text[:at]
        at = min((beginning(text, stop) for stop in self._stops), default=len(text))
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def beginning(text: str, stop: str) -> int:
    """Returns the offset of the longest suffix of `text` that is a prefix of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop)))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
