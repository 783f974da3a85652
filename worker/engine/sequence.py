"""One request's state inside the engine."""

from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from paddock.contract.outputs import Logprobs
from paddock.contract.requests import EngineRequest, Generate, Pool
from paddock.worker._kernels import Sampling
from paddock.worker.backends.interface import Adapter, Picture
from paddock.worker.engine.guidance.guide import Guide


class Sequence:
    """It has tokens that are known and tokens that are computed; the scheduler closes the gap."""

    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self.tokens = [*request.prompt, *request.output]
        self.prompt_length = self.max_length = len(request.prompt)
        self.priority = request.priority
        self.caller = 0  # which of the controllers it is for
        self.adapter: Adapter | None = None
        # By position, the rows that the model reads in place of some of the prompt's tokens.
        self.inserts: dict[int, NDArray[np.float32]] = {}
        self.pictures = [
            Picture(one.position, one.tokens, one.columns) for one in request.inserts if one.columns
        ]

        self.computed = 0
        # Once it is admitted, for each group of layers: its pages, and the first that is its own.
        self.tables: list[list[int]] = []
        self.first_held: list[int] = []
        self.hashes: list[bytes] = []
        self.landmarks: set[int] = set()  # counts of blocks from which others may want to go on
        # How much of the prompt came from the cache when it was first admitted.
        self.cached_tokens: int | None = None
        self.has_reported = False
        # With LongRoPE, all its positions turn otherwise once it is longer than this.
        self.short_context = 0
        self.second_text = 0

    @property
    def rope_offset(self) -> int:
        return self.short_context if len(self.tokens) > self.short_context else 0

    @property
    def cache_salt(self) -> bytes:
        """It is the short that differ, so that the controller knows the names of long prompts."""
        salt, is_short = self.request.namespace, len(self.tokens) <= self.short_context
        return b"short" + sha256(salt).digest() if is_short else salt

    def first_needed_position(self) -> int:
        """The cache keeps no logits, so from here on, tokens must be computed in any case."""
        return len(self.tokens) - 1


class Generation(Sequence):
    def __init__(self, request: EngineRequest, task: Generate) -> None:
        super().__init__(request)
        self.task = task
        self.max_length += task.max_tokens
        self.sampling = Sampling(task.sampling)
        self.stop_tokens = frozenset(task.stop_tokens)
        self.guide: Guide | None = None
        self.prompt_logprobs = None if task.prompt_logprobs is None else Logprobs()

    def unscored_positions(self) -> range:
        """Positions whose logits are still needed, to score the prompt's next token."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), self.prompt_length - 1)

    def first_needed_position(self) -> int:
        unscored = self.unscored_positions()
        return unscored.start if unscored else len(self.tokens) - 1


class Pooling(Sequence):
    def __init__(self, request: EngineRequest, task: Pool) -> None:
        super().__init__(request)
        self.task = task
        self.second_text = task.second_text
        # The sum of the rows that count among the first `summed`, once there is one.
        self.total: NDArray[np.float64] = np.zeros((0, 0))
        self.summed = 0

    def first_needed_position(self) -> int:
        is_last = self.task.kind in ("last", "logits")
        return len(self.tokens) - 1 if is_last else self.summed
