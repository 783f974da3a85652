"""Reads tensors from a checkpoint's files, in the forms that the kernels pack."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paddock.contract.errors import PaddockError
from paddock.models.files.stored import GGUF, INTEGER_BITS, StoredTensor
from paddock.models.files.tensors import TensorIndex
from paddock.models.graph.cache import padded
from paddock.models.graph.weights import Matrix, Vector
from paddock.worker import _kernels
from paddock.worker._kernels import Encoding, Format, Runtime, WordLayout, arrange_words
from paddock.worker.backends import integers

Floats = NDArray[np.float32]
Order = NDArray[np.int32]
NO_FLOATS: Floats = np.empty(0, np.float32)
NO_ORDER: Order = np.empty(0, np.int32)
_LANES = 16
# Small matrices are packed together, so that each thread has a huge page of its own to fill.
_WEIGHTS_A_THREAD = 1 << 22


class Part(NamedTuple):
    """The fields of the kernels' StoredMatrix."""

    data: NDArray[np.uint8]
    encoding: Encoding
    outputs: int
    rows: NDArray[np.int32]
    grid: NDArray[np.uint32] = integers.NO_GRID
    group_size: int = 0
    scales: Floats = NO_FLOATS
    offsets: Floats = NO_FLOATS
    scales_are_turned: bool = False
    is_in_panels: bool = False


class Source(NamedTuple):
    """The fields of the kernels' MatrixSource."""

    parts: list[Part]
    inputs: int
    format: Format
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

    def pack_all(self, runtime: Runtime, matrix: Matrix) -> list[_kernels.Matrix]:
        """One for each expert, or just one. They live as long as the runtime."""
        count = matrix.parts[0].experts or 1
        at_once = max(1, _WEIGHTS_A_THREAD * runtime.threads // matrix.size)
        packed: list[_kernels.Matrix] = []
        for first in range(0, count, at_once):
            experts = range(count)[first : first + at_once]
            packed += runtime.pack([self._source(runtime, matrix, one) for one in experts])
        return packed

    def pack(self, runtime: Runtime, matrix: Matrix, expert: int) -> _kernels.Matrix:
        return _kernels.Matrix(runtime, self._source(runtime, matrix, expert))

    def vector(self, *runs: Vector) -> Floats:
        """One after another."""
        parts = []
        for run in runs:
            values = np.zeros(run.size, np.float32)
            if run.weight:
                values = self.floats(self.tensors[run.weight.name])
            if run.is_exponent:
                values = np.exp(values, dtype=np.float64).astype(np.float32)
            parts.append(np.tile(values * run.scale + run.offset, run.repeats))
        return np.concatenate(parts)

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
        raw = self.raw(tensor)
        if tensor.format == "bf16":
            values = (raw.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = raw.view("<f2" if tensor.format == "f16" else "<f4").astype(np.float32)
        values = values.reshape(tensor.shape)
        return values[list(tensor.rows)] if tensor.rows else values

    def biases(self, matrix: StoredTensor) -> Floats:
        if matrix.bias is None:
            return np.zeros(matrix.outputs, np.float32)
        return self.floats(replace(matrix.bias, rows=matrix.rows))

    def _source(self, runtime: Runtime, matrix: Matrix, expert: int) -> Source:
        parts = [self.tensors.matrix(part, expert) for part in matrix.parts]
        has_biases = any(part.bias for part in parts)
        biases = np.concatenate(list(map(self.biases, parts))) if has_biases else NO_FLOATS
        order = self._order(parts, matrix.format)
        stored = [self._part(part, order, runtime) for part in parts]
        return Source(stored, matrix.inputs, Format[matrix.format], matrix.is_gated, biases, order)

    def _order(self, parts: Sequence[StoredTensor], form: str) -> Order:
        """The inputs, sorted by their group, if that lets all the parts keep their integers."""
        first = parts[0]
        if first.groups is None or not all(
            part.keeps_integers and part.own_format == form and part.order_key == first.order_key
            for part in parts
        ):
            return NO_ORDER
        return np.argsort(self.raw(first.groups).view("<i4"), kind="stable").astype(np.int32)

    def _part(self, matrix: StoredTensor, order: Order, runtime: Runtime) -> Part:
        self._count(matrix.outputs * matrix.shape[1])
        raw, name = self.raw(matrix), matrix.format.removeprefix(GGUF)
        part = Part(raw, Encoding.f32, matrix.outputs, np.array(matrix.rows, np.int32))
        if matrix.format in INTEGER_BITS:
            return self._integers(matrix, part, order, runtime)
        if matrix.is_transposed:
            stored = raw.view(f"u{matrix.length // matrix.size}").reshape(matrix.shape[::-1])
            part = part._replace(data=_as_bytes(stored.T))
        return part._replace(encoding=Encoding[name], grid=integers.gguf_grid(name))

    def _integers(self, matrix: StoredTensor, part: Part, order: Order, runtime: Runtime) -> Part:
        assert matrix.scales is not None
        if matrix.format == "mxfp4":
            scales = integers.FP4_SCALES[self.raw(matrix.scales)]
            return part._replace(encoding=Encoding.fp4, group_size=matrix.group_size, scales=scales)
        scales = integers.by_output(matrix, self.floats(matrix.scales))
        zeros = integers.zero_points(matrix, self.raw(matrix.zeros)) if matrix.zeros else None
        if not matrix.keeps_integers or (matrix.groups and not len(order)):
            groups = self.raw(matrix.groups).view("<i4") if matrix.groups else None
            weights = integers.dequantize(matrix, part.data, scales, zeros, groups)
            return part._replace(data=_as_bytes(weights))
        bits = INTEGER_BITS[matrix.format]
        if integers.has_outputs_last(matrix) or len(order):
            layout = WordLayout.__members__.get(matrix.format.rstrip("48"), WordLayout.by_output)
            outputs, inputs = matrix.shape
            arranged = np.empty(padded(outputs, _LANES) * inputs * bits // 8, np.uint8)
            arrange_words(runtime, part.data, layout, outputs, inputs, bits, order, arranged)
            part = part._replace(data=arranged, is_in_panels=True)
        eight_bits = Encoding.signed_bytes if matrix.format == "scaled8" else Encoding.bytes
        # They stay in the order of the file, since turning them would take longer than packing.
        are_turned = integers.has_outputs_last(matrix)
        layout_of_scales: Literal["C", "F"] = "F" if are_turned else "C"
        return part._replace(
            encoding=Encoding.nibbles if bits == 4 else eight_bits,
            group_size=matrix.group_size,
            scales=scales.ravel(layout_of_scales),
            offsets=NO_FLOATS if zeros is None else (-zeros * scales).ravel(layout_of_scales),
            scales_are_turned=are_turned,
        )

    def _count(self, parameters: int) -> None:
        percent = min(100, 100 * self._read // self._parameters)
        if percent > self._percent:
            self._percent = percent
            self._report(percent / 100)
        self._read += parameters


def _as_bytes(values: NDArray[np.generic]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).ravel().view(np.uint8)
