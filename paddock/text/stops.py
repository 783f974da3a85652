"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Lets text through only once it cannot be the start of a stop string.

    The string that is completed first wins, and the longest of those that end together, so the
    outcome does not depend on how the text is cut into pieces.
    """

    def __init__(self, stops: Sequence[str], keep_stop: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._keep_stop = keep_stop
        self._held = ""
        self.stopped: str | None = None

    def feed(self, piece: str, armed: bool = True) -> str:
        """A string that is completed in a piece that is not `armed` is ordinary text."""
        if self.stopped:
            return ""
        if not self._stops:
            return piece
        text, seen = self._held + piece, len(self._held)
        found = [
            (at + len(stop), at)
            for stop in self._stops
            if armed and (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0
        ]
        if found:
            end, start = min(found)
            self.stopped, self._held = text[start:end], ""
            return text[: end if self._keep_stop else start]
        safe = min(start_of_partial_match(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What was held back for a stop string that never came."""
        held, self._held = self._held, ""
        return held


def start_of_partial_match(text: str, wanted: str) -> int:
    """Where the longest end of `text` starts that could still become `wanted`."""
    at = text.find(wanted[0], max(0, len(text) - len(wanted) + 1))
    while at >= 0 and not wanted.startswith(text[at:]):
        at = text.find(wanted[0], at + 1)
    return at if at >= 0 else len(text)
