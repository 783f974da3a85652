"""The operations that models are made of. Each turns a row for every token into another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Generic, Literal, NamedTuple, TypeVar

from paddock.models.graph.weights import Matrix, Vector, Weight

_Rows = TypeVar("_Rows")


class Activation(NamedTuple):
    """`gelu` is the form with tanh. The last two are for gated layers, and hold gate and up within
    the limit. `clamped` is then gate * sigmoid(slope * gate) * (up + 1).
    """

    kind: Literal["none", "silu", "gelu", "exact_gelu", "squared_relu", "limited_silu", "clamped"]
    slope: float = 0.0
    limit: float = 0.0


NO_ACTIVATION, SILU, GELU = Activation("none"), Activation("silu"), Activation("gelu")
# With a constant c.
PointwiseKind = Literal[
    "add",  # (a + b) c
    "multiply",
    "sigmoid_gate",  # a sigmoid(b)
    "silu_gate",  # a silu(b)
    "gelu_gate",  # a gelu(b)
    "scale",  # a c
    "soft_cap",  # tanh(a / c) c
    "sigmoid",  # sigmoid(a) c
    "at_most",
    "at_least",
]


@dataclass(frozen=True)
class Input:
    """Rows from outside: one of an earlier stage's results, or an image's patches."""

    index: int = 0


@dataclass(frozen=True)
class Embed:
    """The table's row for each of the step's tokens."""

    table: Matrix


@dataclass(frozen=True)
class Lookup:
    """Likewise, from a small table of whole numbers."""

    table: Weight


@dataclass(frozen=True)
class EmbedPlaces:
    """The table's row for each token's position; or `by_text`, for which of a pair it is in."""

    table: Weight
    first: int = 0  # the row of position 0
    by_text: bool = False


@dataclass(frozen=True)
class Constant:
    """The same row for each, in an encoder."""

    values: Vector


@dataclass(frozen=True)
class Overlay:
    """Replaces the rows that a step is given, such as an image's. Those may have several parts."""

    part: int = 0


@dataclass(frozen=True)
class Linear:
    """A second input is added to the result."""

    matrix: Matrix
    activation: Activation = NO_ACTIVATION


@dataclass(frozen=True)
class GroupedLinear:
    """Each of the matrix's experts has its own columns, padded to whole slabs, in and out."""

    matrix: Matrix


class Routing(NamedTuple):
    """How a row's scores become its experts and their shares."""

    active: int
    renormalize: bool = True  # the active experts' shares add up to one
    scoring: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax"
    scales: Vector | None = None
    biases: Vector | None = None  # added to the shares, for choosing only
    # The experts are in equal groups, of which only those with the best two experts are open.
    groups: int = 1
    open_groups: int = 1
    is_given: bool = False  # the scores are followed by the numbers of the row's experts


@dataclass(frozen=True)
class Mixture:
    """Takes rows, perhaps a residual, and the rows' scores. It sums the chosen experts."""

    gate_up: Matrix  # which need not be gated
    down: Matrix
    routing: Routing
    activation: Activation = SILU
    up: Matrix | None = None  # if it differs from the gate in layout; `gate_up` is then the gate

    @property
    def active(self) -> int:
        return self.routing.active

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
    # LongRoPE has these in their place, at all positions of a sequence past the original context.
    long_divisors: tuple[float, ...] = ()
    # For each pair, which of a token's places in a picture turns it: its time, row or column.
    axes: tuple[int, ...] = ()

    @property
    def long_offset(self) -> int:
        """Where a long sequence's positions start in its table."""
        return self.original_context if self.long_divisors else 0

    def with_width(self, width: int, head_size: int) -> "Rope":
        """The half keeps the width from being rounded down."""
        return replace(self, share=(width + 0.5) / head_size)

    def width(self, head_size: int) -> int:
        """How many of a head's dimensions are paired up."""
        return head_size if self.kind == "proportional" else int(head_size * self.share)


@dataclass(frozen=True)
class Rotary:
    """Turns a row's first heads by its position. Without a rope, a second input has each row's
    cosines and sines.
    """

    rope: Rope | None
    heads: int
    head_size: int
    first: int = 0  # of the dimensions of a head that turn; the rope is for those from there on
    is_interleaved: bool = False  # neighbours turn together, and not the halves
    is_inverse: bool = False
    lag: int = 0  # it turns by an earlier position


@dataclass(frozen=True)
class PositionScale:
    """Multiplies the first columns by 1 + strength * log(1 + (position + lead) // period)."""

    columns: int
    strength: float
    period: int
    lead: int = 0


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
    """A row is queries, keys, then values; or to read another layer's, queries alone.

    It stores all rows' keys and values before it reads any.
    """

    cache: KvLayer
    scale: float
    slopes: tuple[float, ...] = ()  # ALiBi's, one for each query head
    sinks: Vector | None = None  # one more score in each head's softmax, with no value
    # `chunked` starts the window anew at each multiple of its size. With `pictures`, a picture's
    # tokens see each other both ways, and with `all`, those of a whole text do.
    mask: Literal["causal", "chunked", "pictures", "all"] = "causal"
    reach: int = 0  # with `all`: if not 0, it sees so many positions each way, its own included
    # T5's relative positions: for each bucket of distances, a bias for each head.
    distance_biases: Weight | None = None


@dataclass(frozen=True)
class LatentLayer:
    """A layer that keeps whole entries, which can be read in any order: one for each head and every
    `rate` positions. A row that is to be stored has the heads' values, and then their keys.
    """

    name: str
    value_size: int
    key_size: int
    heads: int = 1
    rate: int = 1
    window: int = 0


@dataclass(frozen=True)
class LatentAttention:
    """A token sees its window, and then its summaries. If it `selects`, it sees only those
    summaries; or without summaries, only those runs of positions and the unfinished run.

    It takes those of LatentInputs that it needs, in that order.
    """

    cache: LatentLayer
    scale: float
    scores_values: bool = True  # as well as any keys
    summaries: LatentLayer | None = None
    selects: bool = False
    run: int = 1
    sinks: Vector | None = None

    def name(self, inputs: Sequence[_Rows]) -> "LatentInputs[_Rows]":
        needed = self.scores_values, self.cache.key_size, self.summaries, self.selects
        rest = iter(inputs[1:])
        return LatentInputs(inputs[0], *(next(rest) if one else None for one in needed))


class LatentInputs(NamedTuple, Generic[_Rows]):
    entries: _Rows
    value_queries: _Rows | None
    key_queries: _Rows | None
    summaries: _Rows | None
    selected: _Rows | None


@dataclass(frozen=True)
class Select:
    """Sparse attention's indexer. It takes keys, queries, and perhaps a weight for each head.

    An entry's rating is the weighted sum of its positive scores. It gives the indices of the best.
    """

    cache: LatentLayer


@dataclass(frozen=True)
class Summarize:
    """The last token of each run gets the mean of the run's values, weighted in each column by the
    softmax of their keys. If values are twice as wide as that, the run gives their second half,
    and the run before it the first.
    """

    cache: LatentLayer
    rate: int
    biases: Weight | None = None  # of the keys, for each place in a run


@dataclass(frozen=True)
class FullAttention:
    """Each row sees all the others, and nothing is kept."""

    heads: int
    head_size: int
    scale: float


@dataclass(frozen=True)
class Convolution:
    """silu of the weighted last values of each of the first columns."""

    taps: tuple[Weight, ...]  # for some columns each: by column, one, and tap, oldest first
    biases: Vector | None = None

    @property
    def channels(self) -> int:
        return sum(part.shape[0] for part in self.taps)

    @property
    def length(self) -> int:
        return self.taps[0].shape[-1]


class DeltaHeads(NamedTuple):
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    # Neighbouring value heads share a key head; or with this, they take the key heads in turn.
    in_turn: bool = False
    # If not 0, it is Kimi's form: each of a key's dimensions has a gate and a bias for its decay,
    # whose logarithm is this times a sigmoid.
    decay_floor: float = 0


@dataclass(frozen=True)
class DeltaRule:
    """Gated DeltaNet. It takes queries, keys and values; and gates for writing and decay."""

    heads: DeltaHeads
    decay_rates: Vector
    decay_biases: Vector


@dataclass(frozen=True)
class StateSpace:
    """Mamba-2. It takes values, keys and queries, which are its x, B and C; and time steps."""

    heads: DeltaHeads
    decay_rates: Vector
    step_biases: Vector
    skips: Vector
    step_limits: tuple[float, float]


@dataclass(frozen=True)
class Columns:
    """Ranges of columns side by side. Each is of the input with that number, or else zeros."""

    ranges: tuple[tuple[int | None, int, int], ...]


@dataclass(frozen=True)
class BestScore:
    """A row's largest value."""


@dataclass(frozen=True)
class StreamShares:
    """For hyper-connections, where the residual is several streams side by side.

    From scores to each stream's share in a layer's input. If there are more scores, those are
    followed by each new stream's shares of the old ones and of the layer's output.
    """

    streams: int
    turns: int  # of Sinkhorn's balancing
    epsilon: float
    scales: Vector
    biases: Vector


@dataclass(frozen=True)
class Blend:
    """Takes shares and streams. Each new stream is a sum of them all, by the next of the shares."""

    size: int  # of a stream
    outputs: int
    first: int = 0  # of the shares


@dataclass(frozen=True)
class Pointwise:
    """The second input is as wide as the first, or has one column."""

    kind: PointwiseKind
    constant: float | Vector = 1.0


Recurrent = Convolution | DeltaRule | StateSpace
Latent = LatentAttention | Select | Summarize
CachedLayer = KvLayer | LatentLayer
Source = Input | Embed | EmbedPlaces | Lookup | Constant | Overlay
RowWise = Columns | Pointwise | Norm | Rotary | PositionScale | BestScore | StreamShares | Blend
Op = (
    Source
    | RowWise
    | Linear
    | GroupedLinear
    | Mixture
    | Attention
    | FullAttention
    | Latent
    | Recurrent
)
