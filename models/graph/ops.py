"""The operations that models are made of. Each turns a row for every token into another."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from paddock.models.graph.weights import Matrix, Vector, Weight


class Activation(NamedTuple):
    """`gelu` is the form with tanh. `clamped` is for gated layers: with gate and up held within
    the limit, it is gate * sigmoid(slope * gate) * (up + 1).
    """

    kind: Literal["none", "silu", "gelu", "clamped"]
    slope: float = 0.0
    limit: float = 0.0


NO_ACTIVATION, SILU, GELU = Activation("none"), Activation("silu"), Activation("gelu")
# With a constant c, these are: (a + b) c; a b; a sigmoid(b); a silu(b); a c; and tanh(a / c) c.
PointwiseKind = Literal["add", "multiply", "sigmoid_gate", "silu_gate", "scale", "soft_cap"]


@dataclass(frozen=True)
class Input:
    """Rows from outside: one of an earlier stage's results, or an image's patches."""

    index: int = 0


@dataclass(frozen=True)
class Embed:
    """The table's row for each of the step's tokens."""

    table: Matrix


@dataclass(frozen=True)
class Constant:
    """A tensor's rows, in a stage that always has as many."""

    values: Weight


@dataclass(frozen=True)
class Overlay:
    """Replaces the rows that a step is given, such as an image's. A model does this once."""


@dataclass(frozen=True)
class Linear:
    """A second input is added to the result."""

    matrix: Matrix
    activation: Activation = NO_ACTIVATION


@dataclass(frozen=True)
class Mixture:
    """Takes rows, their scores, and perhaps a residual. It sums the experts with the best scores,
    by the softmax of those and by `scales`.
    """

    gate_up: Matrix
    down: Matrix
    active: int
    activation: Activation = SILU
    renormalize: bool = True  # the active experts' shares add up to one
    scales: Vector | None = None
    up: Matrix | None = None  # if it differs from the gate in layout; `gate_up` is then the gate

    @property
    def experts(self) -> int:
        return self.down.parts[0].experts


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or with shifts a layer norm, of as many columns as there are gains.

    It takes `size` at a time. Further columns pass unchanged.
    """

    gains: tuple[Vector, ...]
    epsilon: float
    size: int
    shifts: Vector | None = None


@dataclass(frozen=True)
class Rope:
    theta: float
    kind: str = "default"
    factor: float = 1.0
    # Llama 3 and YaRN stretch only waves that turn few times over the original context.
    original_context: int = 0
    low_turns: float = 0.0
    high_turns: float = 0.0
    # YaRN lengthens queries and keys, and may round the ends of its ramp to whole dimensions.
    gain: float = 1.0
    whole_ramp: bool = True
    # The part of a head that turns.
    share: float = 1.0
    # GGUF stores Llama 3's scaling as a divisor for each wave.
    divisors: tuple[float, ...] = ()

    def width(self, head_size: int) -> int:
        """How many of a head's dimensions are paired up."""
        return head_size if self.kind == "proportional" else int(head_size * self.share)


@dataclass(frozen=True)
class Rotary:
    """Turns a row's first heads by its position."""

    rope: Rope
    heads: int
    head_size: int


@dataclass(frozen=True)
class KvLayer:
    """The keys and values that one layer keeps. With a window, a token sees that many positions,
    its own included.
    """

    name: str
    heads: int
    head_size: int
    window: int = 0


@dataclass(frozen=True)
class Attention:
    """Causal. A row is queries, keys, then values; or to read another layer's, queries alone.

    It stores all rows' keys and values before it reads any.
    """

    cache: KvLayer
    scale: float
    slopes: tuple[float, ...] = ()  # ALiBi's, one for each query head
    sinks: Vector | None = None  # one more score in each head's softmax, with no value


@dataclass(frozen=True)
class FullAttention:
    """Each row sees all the others, and nothing is kept."""

    heads: int
    head_size: int
    scale: float


@dataclass(frozen=True)
class Convolution:
    """silu of each column's weighted last values."""

    taps: Weight  # by column, one, and tap, oldest first


class DeltaHeads(NamedTuple):
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    # Neighbouring value heads share a key head; or with this, they take the key heads in turn.
    in_turn: bool = False


@dataclass(frozen=True)
class DeltaRule:
    """Gated DeltaNet. It takes queries, keys and values; and gates for writing and decay."""

    heads: DeltaHeads
    decay_rates: Vector
    decay_biases: Vector


@dataclass(frozen=True)
class Columns:
    """A range of each input's columns, side by side."""

    ranges: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Pointwise:
    """The second input is as wide as the first, or has one column."""

    kind: PointwiseKind
    constant: float | Vector = 1.0


Recurrent = Convolution | DeltaRule
Op = (Input | Embed | Constant | Overlay | Columns | Pointwise) | (
    Linear | Mixture | Norm | Rotary | Attention | FullAttention | Recurrent
)
