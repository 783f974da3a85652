"""Nodes, the stages that they form, and the order in which they run."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from paddock.models.graph.ops import Attention, Input, LatentAttention, Op, Recurrent, Rotary
from paddock.models.graph.weights import Weight

_Part = TypeVar("_Part")
_NEEDS_POSITIONS = Attention | LatentAttention | Recurrent | Rotary

# Final hidden states are taken this many rows at a time.
MAX_FEATURE_ROWS = 64
TOKENS_PER_LOGIT_ROW = 8
# A draft head seldom pays for more sequences at once.
MAX_GUESS_ROWS = 16


def max_logit_rows(token_budget: int) -> int:
    """Logits are taken this many rows at a time, which bounds their memory whatever the prompt.

    Each turn reads the whole output layer, so a large worker takes a full batch in one.
    """
    return min(max(64, token_budget // TOKENS_PER_LOGIT_ROW), 256)


@dataclass(frozen=True, eq=False)
class Node:
    op: Op
    width: int
    inputs: tuple["Node", ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Stage:
    """What one call computes."""

    results: tuple[Node, ...]
    rows: int = 0  # the most that it takes; 0 follows from a step's token budget

    @cached_property
    def nodes(self) -> list[Node]:
        """In running order. Without recursion, since a deep model is a chain of a thousand."""
        done: dict[Node, None] = {}
        path = list(self.results)
        while path:
            missing = next((source for source in path[-1].inputs if source not in done), None)
            if missing is None:
                done[path.pop()] = None
            else:
                path.append(missing)
        return list(done)

    @property
    def inputs(self) -> list[Node]:
        found = {node.op.index: node for node in self.nodes if isinstance(node.op, Input)}
        return [found[index] for index in sorted(found)]

    def buffers(self) -> dict[Node, Node]:
        """For each node, the one whose buffer it writes: itself, or one that is no longer read."""
        last_reader = {source: node for node in self.nodes for source in node.inputs}
        owners: dict[Node, Node] = {}
        unused = defaultdict[int, list[Node]](list)
        for node in self.nodes:
            owners[node] = spare.pop() if (spare := unused[node.width]) else node
            for source in dict.fromkeys(node.inputs):
                if last_reader[source] is node and source not in self.results:
                    unused[source.width].append(owners[source])
        return owners

    def rewrite(self, change: Callable[[Node, tuple[Node, ...]], Node]) -> "Stage":
        """`change` gets each node, and what its inputs have become."""
        new: dict[Node, Node] = {}
        for node in self.nodes:
            new[node] = change(node, tuple(new[source] for source in node.inputs))
        return Stage(tuple(new[result] for result in self.results), self.rows)


class Encoder(NamedTuple):
    """A tower over the patches of an image's tile, whose squares a connector turns into tokens.

    The tower takes pixels, position embeddings, and perhaps a rope's cosines and sines, for one
    square after another. The connector takes each of its results, a square's rows side by side.
    """

    tower: Stage
    connector: Stage
    patch_size: int  # in pixels a side
    merge: int  # a square of this many patches a side makes one token
    # A square grid, which is stretched over the tile; or a table for columns and one for rows.
    positions: Weight
    rope_theta: float = 0  # half of a head turns by the patch's row, and half by its column
    has_colours_last: bool = False  # within a patch


class DraftHead(NamedTuple):
    """A layer that guesses the token after the next. Its keys and values lie with the model's.

    Its body embeds the next tokens, and is given the first result of the model's body.
    """

    body: Stage
    guesses: Stage  # logits, and the rows to give it for a further guess

    @classmethod
    def of(cls, logits: Node, handed_on: Node) -> "DraftHead":
        body, results = _cut((logits, handed_on))
        return cls(body, Stage(results, MAX_GUESS_ROWS))


@dataclass(frozen=True)
class Graph:
    body: Stage  # for every token
    # From the body's results, for just the tokens that need them.
    features: Stage  # the final hidden states
    logits: Stage | None
    encoder: Encoder | None = None
    head: DraftHead | None = None

    @classmethod
    def of(
        cls, features: Node, logits: Node | None, encoder: Encoder | None, end: Node | None = None
    ) -> "Graph":
        """The body goes on to `end`, if a draft head needs that for every token."""
        body, (last, *scores) = _cut((features, logits) if logits else (features,), end)
        tail = Stage((last,), MAX_FEATURE_ROWS)
        return cls(body, tail, Stage(tuple(scores)) if scores else None, encoder)

    @property
    def encoder_stages(self) -> list[Stage]:
        return [self.encoder.tower, self.encoder.connector] if self.encoder else []

    @property
    def stages(self) -> list[Stage]:
        text = [stage for stage in (self.body, self.features, self.logits) if stage]
        text += self.head or ()
        return text + self.encoder_stages

    @property
    def picture_tokens(self) -> int:
        """The most that a step must take together, since they see each other both ways."""
        is_both_ways = any(op.mask == "pictures" for op in self.find(Attention))
        return self.encoder.connector.rows if self.encoder and is_both_ways else 0

    @cached_property
    def is_bidirectional(self) -> bool:
        """If so, a step takes whole texts, and nothing of them can be reused."""
        return any(op.mask == "all" for op in self.find(Attention))

    def find(self, kind: type[_Part]) -> list[_Part]:
        """Every operation, matrix or weight of this type, once."""
        return [part for part in self._all_parts if isinstance(part, kind)]

    @cached_property
    def _all_parts(self) -> list[object]:
        ops = (node.op for stage in self.stages for node in stage.nodes)
        wholes = [*ops, *([self.encoder.positions] if self.encoder else [])]
        return list(dict.fromkeys(part for whole in wholes for part in _parts(whole)))


def _cut(results: tuple[Node, ...], end: Node | None = None) -> tuple[Stage, tuple[Node, ...]]:
    """Cuts after `end`, or else after the last node that looks at other tokens or its position.

    Returns what lies before, and the results as they follow from that.
    """
    nodes = Stage(results).nodes
    end = end or [node for node in nodes if isinstance(node.op, _NEEDS_POSITIONS)][-1]
    after: dict[Node, Node] = {}
    carried: dict[Node, Node] = {}

    def later(node: Node) -> Node:
        return after.get(node) or carried.setdefault(node, Node(Input(len(carried)), node.width))

    for node in nodes:
        if any(source is end or source in after for source in node.inputs):
            after[node] = Node(node.op, node.width, tuple(map(later, node.inputs)))
    results = tuple(map(later, results))
    return Stage(tuple(carried)), results


def _parts(whole: object) -> Iterator[object]:
    inner: Sequence[object] = ()
    if is_dataclass(whole):
        yield whole
        inner = [whole.bias] if isinstance(whole, Weight) else list(vars(whole).values())
    elif isinstance(whole, tuple):
        inner = whole
    for part in inner:
        if not isinstance(part, int | float | str | None):
            yield from _parts(part)
