"""Decides how many guesses a step checks: those whose chance is worth the time that they add."""

import time
from itertools import accumulate
from operator import mul

from paddock.contract.engine_config import EngineConfig
from paddock.models.checkpoint import Checkpoint
from paddock.worker.engine.sequence import Generation
from paddock.worker.engine.speculation.drafter import Drafter
from paddock.worker.engine.speculation.estimates import Experts, Guess, Odds, StepTime
from paddock.worker.engine.speculation.lookup import FIRST_CHANCES, Lookup

# A guess must promise this many times what it costs, since both are only estimates.
_MARGIN = 1.2
# Where lookup is this sure, a draft model has nothing to add.
_SURE = 0.75
# A draft model may lose this share of a busy spell, and beyond that only what it has gained.
_ALLOWANCE = 0.02
_MOST_SAVED_STEPS = 500
# With more rows than this for each sequence, a pass was reading, and says little about guessing.
_MOST_ROWS_UNREAD = 3
# The most tokens that a sequence is expected to go on for, if a draft model must first read it.
_HORIZON = 256


class Speculator:
    def __init__(
        self, config: EngineConfig, model: Drafter | None, served: Checkpoint, rewinds: bool
    ) -> None:
        """Unless the cache `rewinds`, a draft that fails part-way is computed a second time."""
        self.model = model
        self.step_time = StepTime(Experts.of(served.graph))
        self._most = config.max_draft_tokens
        self._vocab_size = served.config.vocab_size
        self._rewinds = rewinds
        self._lookup_odds = Odds(FIRST_CHANCES) if config.prompt_lookup else None
        self._lookups: dict[Generation, Lookup] = {}
        self._saved_seconds = self._allowed_seconds = 0.0
        self._modelled: set[Generation] = set()
        self._streams = 0

    def forget(self, sequence: Generation) -> None:
        self._lookups.pop(sequence, None)
        if self.model:
            self.model.forget(sequence)

    def end_spell(self) -> None:
        """The engine is idle. Its allowance pays off a loss, but is not kept for the next spell."""
        if self._saved_seconds < 0:
            self._saved_seconds = min(0, self._saved_seconds + self._allowed_seconds)
        self._allowed_seconds = 0.0

    def propose(
        self, sequences: list[Generation], rows: int, room: int
    ) -> dict[Generation, list[int]]:
        """Drafts for sequences that generate in a step with so many rows, and room for more."""
        self._streams = len(sequences)
        if not (sequences and (self.model or self._can_pay(rows))):
            return {}
        limits = {
            one: min(self._most, room, one.max_length - len(one.tokens) - 1) for one in sequences
        }
        limits = {sequence: most for sequence, most in limits.items() if most > 0}
        guesses = {sequence: self._look_up(sequence, most) for sequence, most in limits.items()}
        if self.model:
            unsure = {
                sequence: min(most, self.model.context - len(sequence.tokens))
                for sequence, most in limits.items()
                if not (guesses[sequence] and guesses[sequence][0].chance >= _SURE)
            }
            modelled = self._ask(self.model, unsure, rows)
            guesses |= modelled
            self._modelled = set(modelled)
        return self._choose(guesses, rows, room)

    def observe(
        self, rows: int, seconds: float, outcomes: dict[Generation, tuple[int, int]]
    ) -> None:
        """After every step. An outcome is how many tokens were drafted, and how many accepted."""
        if modelled := [outcomes[one] for one in self._modelled if one in outcomes]:
            drafted, accepted = map(sum, zip(*modelled, strict=True))
            added = self.step_time(rows) - self.step_time(rows - drafted)
            self._saved_seconds += accepted * self._token_time() - added
        self._modelled.clear()
        self.step_time.observe(rows, seconds)
        most = _MOST_SAVED_STEPS * self.step_time(1)
        allowed = _ALLOWANCE * seconds
        if self._allowed_seconds < most:
            self._allowed_seconds += allowed
        else:
            self._saved_seconds += allowed
        self._saved_seconds = min(self._saved_seconds, most)

    def _token_time(self) -> float:
        return self.step_time(self._streams) / self._streams

    def _can_pay(self, rows: int) -> bool:
        """Whether even sure guesses would. If not, as in a full batch, no text is searched."""
        worth, unchanged = self._token_time() / _MARGIN, self.step_time(rows)
        counts = range(1, self._most + 1)
        return any(self.step_time(rows + count) - unchanged < count * worth for count in counts)

    def _look_up(self, sequence: Generation, most: int) -> list[Guess]:
        if self._lookup_odds is None:
            return []
        if sequence not in self._lookups:
            self._lookups[sequence] = Lookup(sequence.tokens, self._lookup_odds.for_sequence())
        return self._lookups[sequence].guess(most)

    def _choose(
        self, guesses: dict[Generation, list[Guess]], rows: int, room: int
    ) -> dict[Generation, list[int]]:
        """The likeliest, and as many as make tokens come fastest."""
        candidates = [
            (reach, sequence, guess.token)
            for sequence, own in guesses.items()
            for reach, guess in zip(accumulate((one.chance for one in own), mul), own, strict=True)
        ]
        candidates.sort(key=lambda candidate: -candidate[0])  # stable, so drafts stay in order
        drafts: dict[Generation, list[int]] = {}
        if not candidates:
            return drafts
        step_time, tokens = self.step_time, float(self._streams)
        plain, unchanged = step_time(self._streams), step_time(rows)
        best_count, best_rate = 0, tokens / plain
        drafting = set[Generation]()
        for count, (reach, sequence, _) in enumerate(candidates[:room], 1):
            tokens += reach
            drafting.add(sequence)
            added = max(0, step_time(rows + count) - unchanged)
            if not self._rewinds:  # each further guess may cost the one before it a second row
                added *= 2 - len(drafting) / count
            rate = tokens / (plain + _MARGIN * added)
            if rate > best_rate:
                best_count, best_rate = count, rate
        for _, sequence, token in candidates[:best_count]:
            # Models that share a tokenizer may pad their vocabularies differently.
            drafts.setdefault(sequence, []).append(token if token < self._vocab_size else 0)
        return drafts

    def _ask(
        self, model: Drafter, limits: dict[Generation, int], rows: int
    ) -> dict[Generation, list[Guess]]:
        wanted = self._worth_reading(model, limits, rows)
        if not wanted:
            model.rest()
            return {}
        step_time, count = self.step_time, len(wanted)
        seconds = step_time(self._streams + count) + model.relative_time * step_time(count)
        tokens = self._streams + sum(map(model.chance, wanted))
        rows += count

        def is_worth(more: int, gain: float) -> bool:
            nonlocal seconds, tokens, rows
            added = step_time(rows + more) - step_time(rows) + model.relative_time * step_time(more)
            pays = gain * seconds / tokens >= added
            seconds, tokens, rows = seconds + added, tokens + gain, rows + more
            return pays

        started = time.perf_counter()
        guesses, passes = model.guess(wanted, is_worth)
        spent = time.perf_counter() - started
        self._saved_seconds -= spent
        if passes and passes[0] <= _MOST_ROWS_UNREAD * count:
            model.observe_time(spent / sum(map(step_time, passes)))
        return {sequence: own for sequence, own in guesses.items() if own}

    def _worth_reading(
        self, model: Drafter, limits: dict[Generation, int], rows: int
    ) -> dict[Generation, int]:
        """The sequences whose remaining tokens would repay the draft model's catching up."""
        limits = {sequence: most for sequence, most in limits.items() if most > 0}
        if not limits:
            return {}
        step_time, count, token_time = self.step_time, len(limits), self._token_time()
        added = step_time(rows + count) - step_time(rows) + model.relative_time * step_time(count)
        cost = _MARGIN * added / count
        left = {one: min(_HORIZON, one.max_length - len(one.tokens)) for one in limits}
        to_come = _ALLOWANCE * token_time * sum(left.values())
        funds = self._saved_seconds + self._allowed_seconds + to_come
        wanted = {}
        for sequence, most in limits.items():
            chance = model.chance(sequence)
            gain = (chance * token_time - cost) * left[sequence] / (1 + chance)
            if gain > 0 and (reading := model.reading_time(sequence, step_time)) < min(gain, funds):
                wanted[sequence] = most
                funds -= reading
        return wanted
