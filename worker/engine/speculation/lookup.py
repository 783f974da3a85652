"""Prompt lookup: guesses that a text goes on as it did where its last tokens came before."""

from paddock.worker.engine.speculation.estimates import Guess, Odds

# The kinds of guess are by the length of the match: 1 token, 2 or 3, 4 to 7, and so on.
FIRST_CHANCES = (0.2, 0.4, 0.6, 0.8, 0.9, 0.95)
_LONGEST_MATCH = 2 ** (len(FIRST_CHANCES) - 1)
_HOPELESS = 0.03
_CHARACTERS = 0x110000
# After steps without guesses, more new tokens than this get one search, not one each.
_MOST_FOLLOWED = 64


class Lookup:
    """For one sequence. Each token shows whether a guess would have been right, checked or not."""

    def __init__(self, tokens: list[int], odds: Odds) -> None:
        self._tokens = tokens
        self._odds = odds
        # A character for each token, since a string is searched at the speed of C.
        self._text = _as_text(tokens)
        self._source = 0  # the position after the earlier match
        self._match = 0
        self._search()

    def guess(self, most: int) -> list[Guess]:
        self._catch_up()
        if not self._match:
            return []
        tokens, chances = self._tokens, self._odds.chances
        period = len(tokens) - self._source  # a match that runs up to the end repeats itself
        guesses, reach = list[Guess](), 1.0
        while (ahead := len(guesses)) < most and reach > _HOPELESS:
            reach *= (chance := chances[_kind(self._match + ahead)])
            guesses.append(Guess(tokens[self._source + ahead % period], chance))
        return guesses

    def _catch_up(self) -> None:
        if len(self._tokens) - len(self._text) > _MOST_FOLLOWED:
            self._text += _as_text(self._tokens[len(self._text) :])
            self._search()
        for character in _as_text(self._tokens[len(self._text) :]):
            is_right = self._match > 0 and self._text[self._source] == character
            if self._match:
                self._odds.observe(_kind(self._match), is_right)
            self._text += character
            if is_right:
                self._source += 1
                self._match += 1
            else:
                self._search()

    def _search(self) -> None:
        """For the longest match. After an edit, a copy often resumes just past where it was."""
        text, end, left_off = self._text, len(self._text) - 1, self._source
        self._match = 0
        while self._match < min(_LONGEST_MATCH, end):
            wanted = text[-self._match - 1 :]
            start = text.find(wanted, max(0, left_off - self._match), end)
            if start < 0 and (start := text.rfind(wanted, 0, left_off)) < 0:
                return
            self._source, self._match = start + len(wanted), len(wanted)
            while self._match < min(self._source, _LONGEST_MATCH):
                if text[self._source - self._match - 1] != text[-self._match - 1]:
                    break
                self._match += 1


def _kind(match: int) -> int:
    return min(match, _LONGEST_MATCH).bit_length() - 1


def _as_text(tokens: list[int]) -> str:
    return "".join([chr(token % _CHARACTERS) for token in tokens])
