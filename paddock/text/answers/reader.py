"""Lets a parser be written as plain steps, though its text arrives in pieces.

Each step is a generator that yields when it needs more. What it consumes and returns never
depends on where the pieces were cut.
"""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from paddock.text.stops import start_of_partial_match

_Result = TypeVar("_Result")
Waiting = Generator[None, None, _Result]
Sink = Callable[[str], object]


class Reader:
    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False
        # Markup that was read since the last text. If it comes to nothing, it was text after all.
        self.markup: list[str] = []

    def peek(self) -> Waiting[str]:
        """The next character that is not white space, or none at the end."""
        while not (rest := self.unread.lstrip()) and not self.has_ended:
            yield
        return rest[:1]

    def skip_space(self) -> Waiting[None]:
        yield from self.peek()
        self._consume(len(self.unread) - len(self.unread.lstrip()))

    def sees(self, *options: str, after_space: bool = True) -> Waiting[str | None]:
        """Which of the options comes next. None may be the start of another."""
        while True:
            rest = self.unread.lstrip() if after_space else self.unread
            if found := next((one for one in options if rest.startswith(one)), None):
                return found
            if self.has_ended or not any(one.startswith(rest) for one in options):
                return None
            yield

    def take(self, *options: str, after_space: bool = True) -> Waiting[str | None]:
        if found := (yield from self.sees(*options, after_space=after_space)):
            self._consume(self.unread.index(found) + len(found))
        return found

    def text_until(self, markers: Sequence[str], sink: Sink) -> Waiting[str | None]:
        """Like `until`, but the white space before the marker counts as markup."""
        return self.until(markers, sink, trim=True)

    def until(self, markers: Sequence[str], sink: Sink, trim: bool = False) -> Waiting[str | None]:
        """Passes on all before the first marker, and returns that marker, or None at the end."""
        while True:
            text = self.unread
            start, marker = min(
                ((at, one) for one in markers if (at := text.find(one)) >= 0),
                default=(len(text), None),
            )
            is_last = marker is not None or self.has_ended
            safe = start
            if not is_last:
                safe = min((start_of_partial_match(text, one) for one in markers), default=safe)
            if trim and markers and (marker or not is_last):
                safe = len(text[:safe].rstrip())
            if safe:
                sink(self._consume(safe))
            if trim:
                self.markup.clear()
            if is_last:
                self._consume(start - safe + len(marker or ""))
                return marker
            yield

    def json_value(self, sink: Sink) -> Waiting[None]:
        """Passes on one value, without checking it. Markup outside its strings cuts it short."""
        yield from self.skip_space()
        depth, in_string, is_escaped = 0, False, False
        while True:
            for at, letter in enumerate(self.unread):
                if in_string:
                    in_string = is_escaped or letter != '"'
                    is_escaped = letter == "\\" and not is_escaped
                elif letter == "<" or (not depth and letter in ",]} \n"):
                    sink(self._consume(at))
                    return
                else:
                    in_string = letter == '"'
                    depth += (letter in "[{") - (letter in "]}")
                if not (depth or in_string) and letter in '"]}':
                    sink(self._consume(at + 1))
                    return
            sink(self._consume(len(self.unread)))
            if self.has_ended:
                return
            yield

    def _consume(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if taken:
            self.markup.append(taken)
        return taken
