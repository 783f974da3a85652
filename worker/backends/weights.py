"""Reads tensors from a checkpoint's files, in the forms that the kernels pack."""

import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddock.contract.errors import PaddockError
from paddock.models.files.floats import widen
from paddock.models.files.layouts import Layout
from paddock.models.files.stored import (
    EXPONENT_FORMATS,
    FOUR_BIT_FLOATS,
    GGUF,
    VALUE_BITS,
    StoredTensor,
)
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph.cache import padded
from paddock.models.graph.ops import Convolution
from paddock.models.graph.weights import Matrix, Vector, Weight
from paddock.worker import _kernels
from paddock.worker._kernels import Encoding, Runtime, WordLayout, arrange_words
from paddock.worker.backends import headers, integers

Floats = NDArray[np.float32]
Order = NDArray[np.int32]
NO_FLOATS: Floats = np.empty(0, np.float32)
NO_ORDER: Order = np.empty(0, np.int32)
_NO_HEADERS = np.empty((0, 0), np.uint32)
_LANES = 16
# Small matrices are packed together, so that each thread has a huge page of its own to fill.
_WEIGHTS_A_THREAD = 1 << 22


class Part(NamedTuple):
    """The fields of the kernels' StoredMatrix."""

    data: NDArray[np.uint8]
    encoding: Encoding
    outputs: int
    rows: NDArray[np.int32]
    grid: NDArray[np.uint16]
    factor: float
    layout: _kernels.Layout
    headers: NDArray[np.uint32] = _NO_HEADERS
    is_in_panels: bool = False


class Source(NamedTuple):
    """The fields of the kernels' MatrixSource."""

    parts: list[Part]
    inputs: int
    layout: _kernels.Layout
    is_gated: bool
    biases: Floats
    order: Order


class WeightReader:
    """Maps a few tensors at a time, so that loading never holds a second copy of the model."""

    def __init__(
        self, tensors: TensorIndex, parameters: int, report: Callable[[float], None]
    ) -> None:
        self.tensors = tensors
        self._parameters = parameters
        self._report = report
        self._read = self._percent = 0
        self._whole: tuple[str, Floats] = "", NO_FLOATS  # the last that was unpacked

    def pack_all(self, runtime: Runtime, matrix: Matrix) -> list[_kernels.Matrix]:
        """One for each expert, or just one. They live as long as the runtime."""
        count = matrix.parts[0].experts or 1
        at_once = max(1, _WEIGHTS_A_THREAD * runtime.threads // matrix.size)
        packed: list[_kernels.Matrix] = []
        for first in range(0, count, at_once):
            experts = range(count)[first : first + at_once]
            packed += runtime.pack([self._source(runtime, matrix, one) for one in experts])
        self._whole = "", NO_FLOATS
        return packed

    def pack(self, runtime: Runtime, matrix: Matrix, expert: int) -> _kernels.Matrix:
        return _kernels.Matrix(runtime, self._source(runtime, matrix, expert))

    def vector(self, *runs: Vector) -> Floats:
        """One after another."""
        parts = []
        for run in runs:
            values = np.zeros(run.size, np.float32)
            if run.weight:
                values = self.tensor(run.weight).ravel()
            if run.is_exponent:
                values = np.exp(values, dtype=np.float64).astype(np.float32)
            parts.append(np.tile(values * run.scale + run.offset, run.repeats))
        return np.concatenate(parts)

    def tensor(self, weight: Weight) -> Floats:
        """For one that is small."""
        return self.floats(self.tensors[weight.name])

    def taps(self, op: Convolution) -> Floats:
        """A row for each, and one of biases."""
        taps = np.concatenate([self.tensor(part)[:, 0] for part in op.taps]).T
        return np.vstack([taps, self.vector(op.biases or Vector(None, op.channels))])

    def scalar(self, value: float | Vector) -> float:
        return self.vector(value).item() if isinstance(value, Vector) else value

    def raw(self, tensor: StoredTensor) -> NDArray[np.uint8]:
        start = tensor.offset - tensor.offset % mmap.ALLOCATIONGRANULARITY
        length = tensor.offset - start + tensor.length
        try:
            with tensor.file.open("rb") as file:
                mapped = mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ, offset=start)
        except (OSError, ValueError) as error:
            raise PaddockError(f"cannot read the weights in {tensor.file}: {error}") from None
        return np.frombuffer(mapped, np.uint8, offset=tensor.offset - start)

    def floats(self, tensor: StoredTensor) -> Floats:
        """For a tensor that is not quantized."""
        values = widen(self.raw(tensor), tensor.format).reshape(tensor.shape)
        return values[list(tensor.rows)] if tensor.rows else values

    def biases(self, matrix: StoredTensor) -> Floats:
        if matrix.bias is None:
            return np.zeros(matrix.outputs, np.float32)
        return self.floats(replace(matrix.bias, rows=matrix.rows))

    def _source(self, runtime: Runtime, matrix: Matrix, expert: int) -> Source:
        parts = [self.tensors.matrix(part, expert) for part in matrix.parts]
        if (first := matrix.parts[0]).is_cut and (first.is_transposed or parts[0].groups):
            return self._unpacked_source(runtime, matrix, expert)
        has_biases = any(part.bias for part in parts)
        biases = np.concatenate(list(map(self.biases, parts))) if has_biases else NO_FLOATS
        order = self._order(parts, matrix.layout)
        stored = [self._part(part, matrix.layout, order, runtime) for part in parts]
        return Source(
            stored, matrix.inputs, native_layout(matrix.layout), matrix.is_gated, biases, order
        )

    def _unpacked_source(self, runtime: Runtime, matrix: Matrix, expert: int) -> Source:
        [weight] = matrix.parts
        if self._whole[0] != weight.name:
            stored, read = self.tensors[weight.name], self._read
            whole = Matrix((Weight(weight.name, weight.shape),), layout=stored.own_layout)
            values = np.empty(weight.shape, np.float32)
            self.pack(Runtime(runtime.instruction_set, [[]]), whole, 0).unpack(values)
            self._whole, self._read = (weight.name, values), read
        values = self._whole[1][list(weight.run(expert))]
        data, floats = _as_bytes(values.T if weight.is_transposed else values), Layout("f32")
        grid = integers.gguf_grid("f32")
        part = Part(data, Encoding.f32, weight.outputs, NO_ORDER, grid, 1, native_layout(floats))
        self._count(values.size)
        return Source(
            [part], weight.inputs, native_layout(matrix.layout), False, NO_FLOATS, NO_ORDER
        )

    def _order(self, parts: Sequence[StoredTensor], layout: Layout) -> Order:
        """The inputs, sorted by their group, if that lets all the parts keep their integers."""
        first = parts[0]
        if first.groups is None or not all(
            not part.is_widened and _fits(part, layout) and part.order_key == first.order_key
            for part in parts
        ):
            return NO_ORDER
        return np.argsort(self.raw(first.groups).view("<i4"), kind="stable").astype(np.int32)

    def _part(self, matrix: StoredTensor, target: Layout, order: Order, runtime: Runtime) -> Part:
        self._count(matrix.outputs * matrix.shape[1])
        raw, name = self.raw(matrix), matrix.format.removeprefix(GGUF)
        layout = target if _fits(matrix, target) else matrix.own_layout
        factor = self.floats(matrix.factor).item() if matrix.factor else 1.0
        if matrix.factor_divides:
            factor = 1 / factor if factor else math.inf
        rows, grid = np.array(matrix.rows, np.int32), integers.gguf_grid(name)
        part = Part(
            raw, Encoding.nibbles, matrix.outputs, rows, grid, factor, native_layout(layout)
        )
        if matrix.scales and matrix.format in FOUR_BIT_FLOATS:
            scales = self.raw(matrix.scales)
            return part._replace(headers=headers.of_four_bit_floats(matrix, scales, factor))
        if matrix.scales:
            return self._with_scales(matrix, layout, part, order, runtime)
        if matrix.is_transposed:
            stored = raw.view(f"u{matrix.length // matrix.size}").reshape(matrix.shape[::-1])
            part = part._replace(data=_as_bytes(stored.T))
        return part._replace(encoding=Encoding[name])

    def _with_scales(
        self, matrix: StoredTensor, layout: Layout, part: Part, order: Order, runtime: Runtime
    ) -> Part:
        scales = matrix.scales
        assert scales is not None
        zeros = integers.zero_points(matrix, self.raw(matrix.zeros)) if matrix.zeros else None
        if matrix.is_widened or (matrix.groups and not len(order)):
            groups = self.raw(matrix.groups).view("<i4") if matrix.groups else None
            steps = integers.by_output(matrix, self.floats(scales))
            weights = _as_bytes(integers.dequantize(matrix, part.data, steps, zeros, groups))
            return part._replace(
                data=weights, encoding=Encoding.f32, layout=native_layout(Layout("f32"))
            )
        if integers.has_outputs_last(matrix) or len(order):
            words = WordLayout.__members__.get(matrix.format.rstrip("48"), WordLayout.by_output)
            (outputs, inputs), bits = matrix.shape, VALUE_BITS[matrix.format]
            arranged = np.empty(padded(outputs, _LANES) * inputs * bits // 8, np.uint8)
            arrange_words(runtime, part.data, words, outputs, inputs, bits, order, arranged)
            part = part._replace(data=arranged, is_in_panels=True)
        stored = self.raw(scales).view(f"u{scales.length // scales.size}").reshape(scales.shape)
        if scales.format in EXPONENT_FORMATS:
            stored = stored.astype(np.uint16) << 7  # as bf16
        return part._replace(
            encoding=Encoding["signed_bytes" if matrix.format == "scaled8" else layout.encoding],
            headers=headers.listed(matrix, layout, integers.by_output(matrix, stored), zeros),
        )

    def _count(self, parameters: int) -> None:
        percent = min(100, 100 * self._read // self._parameters)
        if percent > self._percent:
            self._percent = percent
            self._report(percent / 100)
        self._read += parameters


def _fits(matrix: StoredTensor, layout: Layout) -> bool:
    own = matrix.own_layout
    return layout in (own, own._replace(has_zero_points=True))


def native_layout(layout: Layout) -> _kernels.Layout:
    return _kernels.Layout(
        Encoding[layout.encoding],
        Encoding[layout.scale_encoding],
        layout.scales,
        layout.has_zero_points,
    )


def _as_bytes(values: NDArray[np.generic]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).ravel().view(np.uint8)
