"""What each way of writing tool calls must offer."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from paddock.text.answers.lark import ANY_TEXT, Lark
from paddock.text.answers.parts import Writer
from paddock.text.answers.reader import Reader, Waiting
from paddock.text.conversation import Tool


class Form(ABC):
    # The markup that may be special tokens, which the detokenizer must then keep.
    markers: tuple[str, ...]

    @abstractmethod
    def parse(self, reader: Reader, out: Writer) -> Waiting[None]:
        """Reads to the end, or until no more calls are wanted."""

    @abstractmethod
    def calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        """A grammar for an answer that is calls alone."""

    @abstractmethod
    def text_or_calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        """A grammar for any answer whose calls, if it has any, fit their schemas."""

    def answer(self, lark: Lark, expression: str) -> str:
        """A grammar for an answer without calls."""
        return expression


class MarkedForm(Form):
    """Calls stand anywhere in the text, each after a marker."""

    opener: str
    separator: str

    @abstractmethod
    def parse_call(self, reader: Reader, out: Writer) -> Waiting[None]:
        """Reads what follows the opener."""

    @abstractmethod
    def call(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        """A grammar for what follows the opener."""

    def parse(self, reader: Reader, out: Writer) -> Waiting[None]:
        while out.wants_calls and (yield from reader.text_until([self.opener], out.text)):
            before = out.calls
            yield from self.parse_call(reader, out)
            if out.calls == before:
                out.text("".join(reader.markup))
            elif out.wants_calls:
                yield from reader.skip_space()

    def calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        one = lark.rule(f"{lark.markup(self.opener)} {self.call(lark, tools, parallel)}")
        return f"{one} ({lark.markup(self.separator)} {one})*" if parallel else one

    def text_or_calls(self, lark: Lark, tools: Collection[Tool], parallel: bool) -> str:
        return f"({lark.text_until(self.opener)} {self.call(lark, tools, parallel)})* {ANY_TEXT}"
