"""Each kernel against its torch twin, on every instruction set that this CPU has."""

import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from engines import SMALL
from held_weights import exact_inputs
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock.contract.engine_config import WEIGHT_FORMATS
from paddock.models.files.held import HeldPath
from paddock.models.files.stored import StoredTensor
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph import layers, ops
from paddock.models.graph.cache import CacheSpec
from paddock.models.graph.formats import choose_formats
from paddock.models.graph.graph import Graph, Node, Stage
from paddock.models.graph.ops import GELU, SILU, Activation, Rope
from paddock.models.graph.weights import Vector, Weight
from paddock.worker import _kernels
from paddock.worker.backends.interface import Segment
from paddock.worker.backends.native import Lowering
from paddock.worker.backends.twin.attention import Batch
from paddock.worker.backends.twin.backend import TorchBackend
from paddock.worker.backends.weights import WeightReader
from paddock.worker.cache.kv_store import KvStore

each_instruction_set = pytest.mark.parametrize("isa", _kernels.instruction_sets())
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
NAMES = itertools.count()
F32_EPSILON, BF16_EPSILON = 2.0**-24, 2.0**-8
BF16_ATTENTION = {"amx", "avx512-bf16", "sve-bf16-i8mm"}  # over either cache of 16 bits


@dataclass(frozen=True)
class MemoryTensor(StoredTensor):
    values: torch.Tensor = None


class MemoryReader(WeightReader):
    def raw(self, tensor):
        return tensor.values.view(torch.uint8).numpy().ravel()


@dataclass(frozen=True)
class Stored(Weight):
    values: torch.Tensor = field(default=None, compare=False)


def stored(values, stored_as="f32"):
    return Stored(
        f"{stored_as} {next(NAMES)}", tuple(values.shape), values=values.to(DTYPES[stored_as])
    )


def vector(values):
    return Vector(stored(values), len(values))


class Twins:
    """One layer, lowered to both back ends."""

    def __init__(self, isa, build, width, threads=2, **changes):
        config = replace(SMALL, **changes)
        stage = Stage((build(Node(ops.Input(), width)),), 700)
        graph = Graph(stage, Stage(()), None)
        tensors = {
            one.name: MemoryTensor(
                None, 0, one.values.nbytes, one.name.split()[0], one.shape, values=one.values
            )
            for one in graph.find(Weight)
        }
        reader = MemoryReader(TensorIndex(tensors, HeldPath(Path("m"), {})), 1, lambda _: None)
        graph = choose_formats(graph, reader.tensors, config.weights, False)
        runtime = _kernels.Runtime(isa, [[]] * threads)
        spec = CacheSpec.of(graph, config.kv_format, config.block_size)
        lowering = Lowering(
            runtime, reader, KvStore(spec, config.blocks, runtime.allocate_cache), config
        )
        self.source = _kernels.Buffer(runtime, 700, width)
        self.program, [self.output] = lowering.lower(graph.body, [self.source])
        self.torch = TorchBackend(graph, reader, config, 1)

    def native(self, rows, segments=()):
        self.source.view()[: len(rows)] = rows.numpy()
        self.program.run(range(len(rows)), segments)
        return torch.tensor(self.output.view()[: len(rows)])

    def reference(self, rows, segments=()):
        if segments:
            self.torch.batch = Batch([0] * len(rows), segments, (), self.torch.store.spec, "cpu")
        return self.torch.run(self.torch.graph.body, [rows])[0]


def random(*shape):
    """Exact in bf16, so that a kernel has nothing to round."""
    return torch.randint(-127, 128, shape) / 64


@each_instruction_set
@settings(max_examples=40)
@given(
    rows=st.integers(1, 70),
    inputs=st.integers(1, 300),
    parts=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    stored_as=st.sampled_from(list(DTYPES)),
    weights=st.sampled_from(WEIGHT_FORMATS),
)
def test_linear(isa, rows, inputs, parts, stored_as, weights):
    torch.manual_seed(rows)
    matrices = [stored(torch.randn(outputs, inputs), stored_as) for outputs in parts]
    twins = Twins(isa, lambda x: layers.linear(x, *matrices), inputs, weights=weights)
    x = torch.tensor(exact_inputs(rows, inputs, np.random.default_rng(rows)))
    # Each side's sum of n terms errs by at most n roundings of the terms' total size.
    sizes = x.abs() @ torch.cat([matrix.values.float() for matrix in matrices]).abs().T
    most = (3 * inputs + 8) * F32_EPSILON * sizes
    if isa == "amx" and weights not in ("bf16", "f32"):  # it takes each weight to a near bf16
        most += 1.3 * BF16_EPSILON * x.abs() @ twins.reference(torch.eye(inputs)).abs()
    assert ((twins.native(x) - twins.reference(x)).abs() <= most).all()


@each_instruction_set
@pytest.mark.parametrize("width", [1, 33, 64, 131])
@pytest.mark.parametrize("activation", [SILU, GELU, Activation("clamped", 1.7, 7)])
def test_gated_linear_bias_and_residual(isa, width, activation):
    torch.manual_seed(width)
    gate, up = stored(torch.randn(width, width) * 3), stored(torch.randn(width, width))
    up, x = replace(up, bias=stored(torch.randn(width))), random(13, width) * 4
    gated = Twins(isa, lambda x: layers.gated_linear(x, gate, up, activation), width)
    torch.testing.assert_close(gated.native(x), gated.reference(x), rtol=1e-4, atol=1e-2)

    added = Twins(isa, lambda x: layers.linear(x, up, residual=x), width)
    torch.testing.assert_close(added.native(x), added.reference(x), rtol=1e-5, atol=1e-4)


@each_instruction_set
@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
def test_a_row_of_a_linear_layer_has_the_same_bits_in_any_batch(isa, weights):
    torch.manual_seed(0)
    matrix, x = stored(torch.randn(70, 1500)), torch.randn(130, 1500)
    alone = Twins(isa, lambda x: layers.linear(x, matrix), 1500, threads=1, weights=weights)
    expected = torch.cat([alone.native(row[None]) for row in x])
    together = Twins(isa, lambda x: layers.linear(x, matrix), 1500, threads=3, weights=weights)
    for rows in [*range(2, 20), 130]:
        assert torch.equal(together.native(x[:rows]), expected[:rows])


@pytest.mark.parametrize(
    ("weights", "levels"), [("int8", 128), ("int6", 32), ("int5", 16), ("int4", 8)]
)
def test_quantized_weights_beat_or_match_plain_rounding(weights, levels):
    torch.manual_seed(0)
    original = torch.randn(70, 320) * torch.logspace(-2, 2, 70)[:, None]
    original[3] = 0
    layer = Twins(
        "auto", lambda x: layers.linear(x, stored(original)), 320, weights=weights
    ).reference
    groups = original.reshape(-1, 32)
    steps = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -levels
    plain = ((groups / steps).round().clamp(-levels, levels - 1) * steps).nan_to_num()
    ours = (layer(torch.eye(320)).T - original).norm(dim=1)
    theirs = (plain.reshape(70, 320) - original).norm(dim=1)
    assert (ours <= 1.1 * theirs).all()
    assert (ours / theirs).nanmean() < (1.01 if weights == "int8" else 0.88)


@each_instruction_set
@pytest.mark.parametrize("weights", WEIGHT_FORMATS)
def test_outliers_zeros_and_nan_stay_in_their_own_row_and_group(isa, weights):
    torch.manual_seed(0)
    matrix, x = stored(torch.randn(20, 96)), torch.randn(4, 96)
    matrix.values[:, :32] = 0
    x[0, 5], x[1], x[2, 40] = 1e30, 0, torch.nan
    twins = Twins(isa, lambda x: layers.linear(x, matrix), 96, weights=weights)
    torch.testing.assert_close(
        twins.native(x), twins.reference(x), rtol=0, atol=0.2, equal_nan=True
    )


@each_instruction_set
@pytest.mark.parametrize("width", [1, 17, 960])
@pytest.mark.parametrize("shifted", [False, True])
def test_norm(isa, width, shifted):
    torch.manual_seed(width)
    gains, shifts = map(vector, torch.randn(2, 2 * width))
    norm = ops.Norm((gains,), 1e-5, width, shifts if shifted else None)
    twins = Twins(isa, lambda x: Node(norm, x.width, (x,)), 3 * width)
    x = torch.cat([torch.randn(20, 3 * width) * 100 + 30, torch.zeros(1, 3 * width)])
    torch.testing.assert_close(twins.native(x), twins.reference(x), rtol=1e-5, atol=1e-5)


@each_instruction_set
@pytest.mark.parametrize(("head_size", "turning"), [(2, 2), (24, 24), (128, 128), (24, 6)])
def test_rotary(isa, head_size, turning):
    torch.manual_seed(head_size)
    rotary = ops.Rotary(Rope(50, share=turning / head_size, gain=1.5), 3, head_size)
    twins = Twins(isa, lambda x: Node(rotary, x.width, (x,)), 4 * head_size, max_model_len=48)
    x, segments = (
        torch.randn(12, 4 * head_size),
        [Segment(0, 9, [[0]]), Segment(45, 3, [[1, 2, 3]])],
    )
    torch.testing.assert_close(twins.native(x, segments), twins.reference(x, segments))


def attention_twins(
    isa,
    kv_heads,
    group,
    head_size,
    block_size=16,
    blocks=100,
    kv="f16",
    window=0,
    slopes=(),
    sinks=(),
):
    cache = ops.KvLayer("", kv_heads, head_size, window)
    scale = 0.5 ** (head_size.bit_length() // 2)  # it leaves a query exact in bf16
    op = ops.Attention(cache, scale, tuple(slopes), vector(torch.tensor(sinks)) if sinks else None)
    return Twins(
        isa,
        lambda x: Node(op, kv_heads * group * head_size, (x,)),
        kv_heads * (group + 2) * head_size,
        block_size=block_size,
        blocks=blocks,
        kv_cache_dtype=kv,
    )


@each_instruction_set
@pytest.mark.parametrize("kv", list(_kernels.KvFormat.__members__))
@settings(max_examples=20)
@given(
    kv_heads=st.integers(1, 2),
    group=st.sampled_from([1, 3, 4, 7]),
    head_size=st.sampled_from([2, 16, 24, 64, 80, 128]),
    block_size=st.sampled_from([16, 48, 128]),
    lengths=st.lists(st.sampled_from([1, 15, 16, 17, 255, 256, 257, 530]), min_size=1, max_size=2),
    chunk=st.sampled_from([5, 100, 300]),
    window=st.sampled_from([0, 0, 1, 20, 300]),
    extra=st.sampled_from([None, "slopes", "sinks"]),
)
def test_attention(isa, kv, kv_heads, group, head_size, block_size, lengths, chunk, window, extra):
    torch.manual_seed(chunk)
    by_head = torch.rand(kv_heads * group) * (8 if extra == "sinks" else 1 / 8)
    options = {extra: by_head.tolist()} if extra else {}
    twins = attention_twins(
        isa, kv_heads, group, head_size, block_size, kv=kv, window=window, **options
    )
    tables = torch.randperm(100).reshape(2, 50).tolist()
    for start in range(0, max(lengths), chunk):
        segments = [
            Segment(start, min(chunk, length - start), [table])
            for length, table in zip(lengths, tables, strict=False)
            if length > start
        ]
        x = torch.randn(sum(segment.tokens for segment in segments), twins.source.width) * 2
        most = 1e-4
        if isa in BF16_ATTENTION and kv in ("bf16", "f16"):
            x, most = x.bfloat16().float(), 0.02  # the softmax is still rounded
        if kv in ("int8", "int4"):
            # Their rotation is then exact, so both back ends choose the same levels. The kernels
            # still round queries, and softmax weights.
            x, most = (x * 32).round() / 64, 0.04
        torch.testing.assert_close(
            twins.native(x, segments), twins.reference(x, segments), rtol=most, atol=most
        )


@each_instruction_set
@pytest.mark.parametrize(("kv", "most"), [("int8", 0.015), ("int4", 0.25)])
def test_one_large_dimension_does_not_drown_the_others(isa, kv, most):
    torch.manual_seed(0)
    x = torch.randn(200, 3, 128)
    x[:, 2, 5] = 20
    # A token that sees only itself gets its own value back.
    twins = attention_twins(isa, 1, 1, 128, kv=kv, window=1)
    seen = twins.native(x.flatten(1), [Segment(0, 200, [list(range(13))])])
    assert (seen - x[:, 2]).square().mean().sqrt() < most


@each_instruction_set
@pytest.mark.parametrize("kv", list(_kernels.KvFormat.__members__))
@pytest.mark.parametrize("window", [0, 21])
def test_attention_has_the_same_bits_in_prefill_and_decode_over_any_leftovers(isa, kv, window):
    torch.manual_seed(0)
    whole, stepwise = (
        attention_twins(isa, 1, 3, 32, size, kv=kv, window=window) for size in (128, 16)
    )
    x, table = torch.randn(280, whole.source.width), list(range(40, 0, -1))
    stepwise.native(torch.full((640, x.shape[1]), torch.nan), [Segment(0, 640, [table])])
    decoded = torch.cat(
        [stepwise.native(x[i : i + 1], [Segment(i, 1, [table])]) for i in range(280)]
    )
    assert torch.equal(decoded, whole.native(x, [Segment(0, 280, [table])]))


@each_instruction_set
def test_the_cache_rounds_like_torch_and_saturates(isa):
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    values = np.concatenate([exact, -ties, np.nextafter(ties, 0), [1e9, -np.inf]], dtype=np.float32)
    values = torch.from_numpy(np.resize(values, (200, 512)))
    # A token that sees only itself gets its own value back.
    twins = attention_twins(isa, 1, 1, 512, blocks=200)
    x = torch.cat([torch.zeros(200, 1024), values], dim=1)
    seen = twins.native(x, [Segment(0, 1, [[block]]) for block in range(200)])
    kept = values.bfloat16() if isa in BF16_ATTENTION else values.clamp(-65504, 65504).half()
    assert torch.equal(seen, kept.float())


@pytest.mark.parametrize(
    ("indices", "segments", "complaint"),
    [
        ([], [], "no rows"),
        ([0] * 701, [], "too many"),
        ([700], [(0, 1, [[0]])], "row is out of range"),
        ([-1], [(0, 1, [[0]])], "row is out of range"),
        ([0], [(0, 1, [[100]])], "block number"),
        ([0], [(0, 1, [[-1]])], "block number"),
        ([0], [(16, 1, [[0]])], "too short"),
        ([0], [(-1, 1, [[0]])], "position"),
        ([0], [(2**31 - 1, 1, [[0]])], "position"),
        ([0, 0], [(0, 1, [[0]])], "do not cover"),
        ([0], [], "do not cover"),
        ([0], [(0, 1, [])], "table is missing"),
    ],
)
def test_a_wrong_index_raises(indices, segments, complaint):
    with pytest.raises(ValueError, match=complaint):
        attention_twins("auto", 1, 1, 16).program.run(indices, [Segment(*one) for one in segments])


def test_a_wrong_shape_raises():
    matrix = stored(torch.randn(4, 8))
    with pytest.raises(ValueError, match="does not fit"):
        Twins("auto", lambda x: layers.linear(x, matrix), 9)
    matrix = replace(matrix, shape=(5, 8))
    with pytest.raises(ValueError, match="do not match"):
        Twins("auto", lambda x: layers.linear(x, matrix), 8)
    with pytest.raises(ValueError, match="multiple of 16"):
        attention_twins("auto", 1, 1, 16, block_size=24)
    with pytest.raises(ValueError, match=r"it offers .*portable"):
        _kernels.Runtime("z80", [[]])
