"""What a decode step reads and computes, from a model's graph."""

from collections import Counter

from paddock.affinity.speed import StepWork
from paddock.contract.engine_config import EngineConfig
from paddock.models.graph import ops
from paddock.models.graph.cache import CacheSpec, entry_bytes
from paddock.models.graph.graph import Graph, Node
from paddock.models.graph.measure import matrix_bytes, used_matrices

# Threads wait for each other this often in a layer, and once more if it has experts.
_BARRIERS_A_LAYER = 6
_MIXERS = ops.Attention | ops.LatentAttention | ops.DeltaRule | ops.StateSpace
# A recurrent state is decayed, read, updated and read again.
_PRODUCTS_A_STATE_VALUE = 4


def decode_work(
    graph: Graph, spec: CacheSpec, config: EngineConfig, context: int, held_bytes: int
) -> StepWork:
    """For streams of `context` tokens, each of which holds so many bytes of the cache."""
    expert_bytes, products = Counter[float](), Counter[str]()
    dense_bytes = input_bytes = barriers = 0
    cache_bytes = 2 * 4 * spec.state_floats  # read and written
    cache_products = _PRODUCTS_A_STATE_VALUE * spec.state_floats
    for node in graph.body.nodes + (graph.logits or graph.features).nodes:
        op = node.op
        for matrix, times in used_matrices(node):
            products[matrix.layout.computes_like] += matrix.size * times
            if isinstance(op, ops.Mixture):
                input_bytes += 4 * matrix.inputs * (times if matrix is op.down else 1)
                expert_bytes[op.active / op.experts] += matrix_bytes(matrix) * op.experts
            else:
                input_bytes += 4 * matrix.inputs * times
                dense_bytes += matrix_bytes(matrix) * times
        if isinstance(op, ops.Attention):
            seen, place = min(context, op.cache.window or context), spec.places[op.cache]
            cache_bytes += seen * (place.end - place.start) // spec.block_size
            cache_products += 2 * seen * node.width
        if isinstance(op, ops.LatentAttention | ops.Select):
            entries, each = _entries_read(node, op, context)
            cache_bytes += entries * op.cache.heads * entry_bytes(op.cache, spec.format)
            cache_products += entries * each
        barriers += _BARRIERS_A_LAYER * isinstance(op, _MIXERS)
        barriers += isinstance(op, ops.Mixture)
    return StepWork(
        dense_bytes=dense_bytes,
        expert_bytes=dict(expert_bytes),
        products=dict(products),
        input_bytes=input_bytes,
        cache_bytes=cache_bytes,
        cache_products=cache_products,
        held_bytes=held_bytes,
        barriers=barriers,
        most_streams=config.max_num_seqs,
        instruction_set=config.instruction_set,
    )


def _entries_read(
    node: Node, op: ops.LatentAttention | ops.Select, context: int
) -> tuple[int, int]:
    """And the products with each."""
    if isinstance(op, ops.Select):
        entries = context // op.cache.rate
        return entries * (entries > node.width), node.inputs[1].width
    given = op.name(node.inputs)
    most = given.selected.width if given.selected else context
    entries = min(context, op.cache.window or context)
    if op.summaries:
        entries += min(most, context // op.summaries.rate)
    else:
        entries = min(entries, most * op.run)
    queries = filter(None, (given.value_queries, given.key_queries))
    return entries, node.width + sum(one.width for one in queries)
