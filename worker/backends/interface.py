"""What the engine needs of a back end."""

from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from paddock.affinity.placement import ThreadCpus
from paddock.models.graph import ops
from paddock.models.graph.graph import Graph, Stage
from paddock.worker.cache.kv_store import KvStore

Floats = NDArray[np.float32]
# A back end's own form of a LoRA adapter. It is freed with its last reference.
Adapter = Any


class Picture(NamedTuple):
    """Some positions of a sequence that show an image, row by row."""

    first: int
    tokens: int
    columns: int


class Segment(NamedTuple):
    """Consecutive tokens of one sequence, and for each group of layers, its table of pages.

    Recurrent layers keep its state in the slot `state`, which starts as zeros at position 0 and
    otherwise as a copy of the slot `restore`, if there is one. Each snapshot is a position and the
    slot that gets a copy of the state before that position. Segments take effect in their order.
    """

    first_position: int
    tokens: int
    tables: Sequence[Sequence[int]]
    state: int = -1
    restore: int = -1
    snapshots: Sequence[tuple[int, int]] = ()
    pictures: Sequence[Picture] = ()  # all of the sequence's, in order
    rope_offset: int = 0  # where its positions start in the tables of the ropes
    second_text: int = 0  # where that of a pair starts


class Given(NamedTuple):
    """Rows that a step reads in place of its tokens' embeddings."""

    first_row: int
    rows: Floats


class Backend(Protocol):
    instruction_set: str
    graph: Graph
    store: KvStore

    def forward(
        self,
        tokens: Sequence[int],
        segments: Sequence[Segment],
        given: Sequence[Given] = (),
        adapters: Sequence[Adapter | None] = (),
    ) -> None:
        """If there are any `adapters`, there is one for each row."""

    def logits(self, rows: Sequence[int]) -> Floats:
        """For up to `max_logit_rows` of the last forward pass; valid until the next call."""

    def features(self, rows: Sequence[int]) -> Floats:
        """Likewise, the final hidden states of up to MAX_FEATURE_ROWS."""

    def handed_on(self) -> Floats:
        """What a draft head takes, for each row of the last forward pass."""

    def forward_head(
        self, tokens: Sequence[int], segments: Sequence[Segment], rows: Floats
    ) -> None:
        """A position's token is the one that follows it."""

    def guesses(self, rows: Sequence[int]) -> list[Floats]:
        """For up to MAX_GUESS_ROWS of the head's last pass: logits, and what it hands on."""

    def encode(
        self, stage: Stage, inputs: Sequence[Floats], adapter: Adapter | None = None
    ) -> Generator[None, None, list[Floats]]:
        """Runs a stage of the encoder, and pauses between pieces of the work."""

    def new_adapter(self) -> Adapter: ...

    def add_pair(
        self,
        adapter: Adapter,
        op: ops.Linear | ops.Embed,
        first_output: int,
        down: Floats,
        up: Floats,
        scale: float,
    ) -> None: ...

    def set_threads(self, teams: Sequence[ThreadCpus]) -> None:
        """Call it between steps, on the thread that steps."""

    def progress(self) -> int:
        """Grows while work gets done. Any thread may ask."""
