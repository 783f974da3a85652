"""What to send, and when."""

import random
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

# Most vocabularies keep their special tokens at one end or the other.
_SKIPPED_SHARE = 0.02


class Lengths(NamedTuple):
    low: int
    high: int


class Task(NamedTuple):
    prompt: str | list[int] | list[dict[str, str]]
    output_tokens: int


@dataclass(frozen=True)
class Workload:
    requests: int
    concurrency: int
    prompt_tokens: Lengths
    output_tokens: Lengths
    prefixes: int = 0
    prefix_tokens: int = 0

    def tasks(self, vocab_size: int, seed: int) -> list[Task]:
        """The seed picks the tokens. Lengths never change, so that any two runs are comparable."""
        shapes, contents = random.Random(0), random.Random(seed)
        skipped = int(vocab_size * _SKIPPED_SHARE)

        def tokens(count: int) -> list[int]:
            return contents.choices(range(skipped, vocab_size - skipped), k=count)

        prefixes = [tokens(self.prefix_tokens) for _ in range(self.prefixes or 1)]
        return [
            Task(
                shapes.choice(prefixes) + tokens(shapes.randint(*self.prompt_tokens)),
                shapes.randint(*self.output_tokens),
            )
            for _ in range(self.requests)
        ]


WORKLOADS = {
    "single": Workload(3, 1, Lengths(128, 128), Lengths(96, 96)),
    "chat": Workload(32, 16, Lengths(32, 224), Lengths(32, 224)),
    "prefix": Workload(32, 8, Lengths(32, 32), Lengths(32, 32), prefixes=4, prefix_tokens=768),
    "random": Workload(64, 16, Lengths(16, 512), Lengths(16, 256)),
}


def arrival_times(count: int, rate: float | None, cv: float, seed: int) -> list[float]:
    """Seconds from the start. Gaps are gamma with the given variation; 1 is Poisson, 0 is even."""
    if rate is None:
        return [0.0] * count
    chance = random.Random(seed)
    gaps = (
        chance.gammavariate(cv**-2, cv**2 / rate) if cv > 1e-3 else 1 / rate
        for _ in range(count - 1)
    )
    return list(accumulate(gaps, initial=0.0))
