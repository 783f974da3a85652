"""Splits an answer, as it arrives, into thinking, text and tool calls."""

from typing import NamedTuple

from paddock.text.answers.form import Form
from paddock.text.answers.parts import Parts, Writer
from paddock.text.answers.reader import Reader, Waiting


class Thinking(NamedTuple):
    opener: str  # empty if the prompt has opened it
    closer: str


class AnswerParser:
    def __init__(self, thinking: Thinking | None, form: Form | None, out: Writer) -> None:
        # Set when it has the one call that was wanted, or has been fed the end.
        self.is_done = False
        self._reader = Reader()
        self._out = out
        self._steps = self._parse(thinking, form)

    @property
    def has_calls(self) -> bool:
        return self._out.calls > 0

    def feed(self, text: str, parts: Parts, is_last: bool = False) -> None:
        """Adds to `parts` whatever can be told by now."""
        self._reader.unread += text
        self._reader.has_ended = is_last
        self._out.parts = parts
        self.is_done = next(self._steps, True) is True

    def _parse(self, thinking: Thinking | None, form: Form | None) -> Waiting[None]:
        reader, out = self._reader, self._out
        if thinking and (not thinking.opener or (yield from reader.take(thinking.opener))):
            yield from reader.skip_space()
            yield from reader.text_until([thinking.closer], out.reasoning)
            yield from reader.skip_space()
        yield from form.parse(reader, out) if form else reader.until((), out.text)
