"""What a model may use, and what the engine gets in return."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from paddock.checkpoint.tensors import StoredTensor

# A row of activations for each token in the step. Models only pass these from layer to layer.
Rows = TypeVar("Rows")

# Logits are taken this many rows at a time, which bounds their memory whatever the prompt.
MAX_LOGIT_ROWS = 64


class Segment(NamedTuple):
    """Consecutive tokens of one sequence, and the blocks that hold all its keys and values."""

    first_position: int
    tokens: int
    blocks: Sequence[int]


class Linear(Protocol[Rows]):
    def __call__(self, rows: Rows, residual: Rows | None = None) -> Rows: ...

    def embed(self) -> Rows:
        """The weights' row for each of the step's tokens."""


class Ops(Protocol[Rows]):
    """Each method loads or allocates what a layer needs, and returns the layer."""

    def linear(self, *parts: StoredTensor) -> Linear[Rows]:
        """One product whose outputs are those of the parts, side by side."""

    def vocabulary(self, table: StoredTensor) -> Linear[Rows]:
        """An embedding or output layer. These suffer most from rounding, so they keep 8 bits."""

    def gated_linear(self, gate: StoredTensor, up: StoredTensor) -> Callable[[Rows], Rows]:
        """silu(gate x) * (up x)"""

    def rms_norm(self, gain: StoredTensor, epsilon: float) -> Callable[[Rows], Rows]: ...

    def rotary(self, table: NDArray[np.float32], heads: int) -> Callable[[Rows], Rows]:
        """Turns a row's first `heads` heads. `table` has each position's cosines, then sines."""

    def attention(
        self,
        kv_heads: int,
        head_size: int,
        scale: float,
        window: int = 0,
        slopes: Sequence[float] = (),
    ) -> Callable[[Rows], Rows]:
        """Causal attention over a paged cache of its own; a row is queries, keys, then values.

        It stores all rows' keys and values before it reads any. With a window, a token sees that
        many positions, its own included. `slopes` are ALiBi's, one for each query head.
        """


class Model(Protocol[Rows]):
    def body(self) -> tuple[Rows, ...]:
        """What must be computed for every token: all up to the last layer's attention."""

    def head(self, *rows: Rows) -> Rows:
        """Logits, from the body's results for just the tokens that need them."""


class Backend(Protocol):
    instruction_set: str

    def forward(self, tokens: Sequence[int], segments: Sequence[Segment]) -> None: ...

    def logits(self, rows: Sequence[int]) -> NDArray[np.float32]:
        """For up to MAX_LOGIT_ROWS rows of the last forward pass; valid until the next call."""

    def set_threads(self, thread_cpus: Sequence[Sequence[int]]) -> None:
        """Call it between steps, on the thread that steps."""

    def progress(self) -> int:
        """Grows while work gets done. Any thread may ask."""
