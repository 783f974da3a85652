"""Each of GGUF's types is held at its own width, with the values that the gguf package gives."""

import functools

import gguf
import numpy as np
import pytest
from held_weights import exact_inputs, in_memory, pack

from paddock.models.files.gguf.layout import QUANTIZED_TYPES
from paddock.models.files.stored import GGUF, StoredTensor
from paddock.worker._kernels import (
    Activation,
    ActivationKind,
    Buffer,
    Program,
    Runtime,
    instruction_sets,
)

each_type = pytest.mark.parametrize("name", [name.upper() for name in QUANTIZED_TYPES])


@functools.cache
def sane_blocks(name):
    """The package cannot write most types, so these are random blocks whose scales are sane."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(2**19 // weights, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(-1)
    return blocks[(peaks > 1) & (peaks < 100)]


@functools.cache
def filled_block(name, byte):
    """Every byte is set that leaves the scales sane."""
    block = sane_blocks(name)[0].copy()
    for at, before in enumerate(block.copy()):
        block[at] = byte
        with np.errstate(all="ignore"):
            if (
                not 0.1
                < np.abs(gguf.dequantize(block, gguf.GGMLQuantizationType[name])).max()
                < 1e4
            ):
                block[at] = before
    return block


def random_gguf(folder, name, outputs=21, inputs=768):
    kind, blocks = gguf.GGMLQuantizationType[name], sane_blocks(name)
    weights = gguf.GGML_QUANT_SIZES[kind][0]
    chosen = np.random.default_rng(outputs).integers(len(blocks), size=(outputs, inputs // weights))
    data, file = blocks[chosen].reshape(outputs, -1), folder / f"{name} {outputs}"
    file.write_bytes(data.tobytes())
    shape = outputs, inputs // weights * weights
    return StoredTensor(file, 0, data.size, GGUF + name.lower(), shape), gguf.dequantize(data, kind)


def assert_same(held, expected):
    """An offset and its product are added in another order, which can cost one rounding."""
    peaks = np.abs(expected).max(-1, keepdims=True)
    assert (np.abs(held - expected) <= peaks * 2.0**-22).all()


@each_type
def test_the_values_are_the_files(tmp_path, name):
    tensor, expected = random_gguf(tmp_path, name, inputs=736)
    assert_same(held := in_memory(tensor), expected)
    assert np.array_equal(in_memory(tensor, "f32"), held)
    for isa in instruction_sets():
        assert np.array_equal(in_memory(tensor, isa=isa), held)


@each_type
@pytest.mark.parametrize("inputs", [576, 2048])
def test_the_size_is_the_files_and_the_plans(tmp_path, name, inputs):
    tensor, _ = random_gguf(tmp_path, name, 64, inputs)
    runtime = Runtime("portable", [[]])
    pack(runtime, tensor)
    held = runtime.allocated[0]
    assert held == 64 * tensor.own_layout.row_bytes(tensor.shape[1])
    assert held <= (1.04 if inputs == 2048 else 1.08) * tensor.length


@each_type
@pytest.mark.parametrize("isa", instruction_sets())
def test_products_are_right_and_the_same_in_any_batch(tmp_path, name, isa):
    tensor, weights = random_gguf(tmp_path, name, 83, 864)
    runtime, inputs = Runtime(isa, [[]] * 3), tensor.shape[1]
    x, y, program = Buffer(runtime, 70, inputs), Buffer(runtime, 70, 83), Program(runtime, 70)
    program.linear(x, pack(runtime, tensor), Activation(ActivationKind.none, 0, 0), None, y)
    x.view()[:] = rows = exact_inputs(70, inputs, np.random.default_rng(0)).astype(float)
    program.run(range(70), [])
    whole = y.view().copy()
    most = (2.0**-7 if isa == "amx" else 1e-6) * np.abs(rows) @ np.abs(weights).T
    assert (np.abs(whole - rows @ weights.T) <= most).all()
    for count in [*range(1, 9), 16, 47]:
        y.view()[:] = np.nan
        program.run(range(count), [])
        assert np.array_equal(y.view()[:count], whole[:count])


@each_type
@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_no_sum_of_the_largest_levels_overflows(tmp_path, name, isa, byte):
    kind = gguf.GGMLQuantizationType[name]
    weights, block = gguf.GGML_QUANT_SIZES[kind][0], filled_block(name, byte)
    (file := tmp_path / "weights").write_bytes(block.tobytes())
    matrix = gguf.dequantize(block, kind).astype(float)
    tensor = StoredTensor(file, 0, block.size, GGUF + name.lower(), (1, weights))
    # Runs of 1 to 32 inputs, with the signs of their weights or all with one.
    runs = np.arange(weights) % 32 < np.arange(1, 33)[:, None]
    rows = np.concatenate([runs * np.sign(matrix), runs, -1.0 * runs])
    runtime = Runtime(isa, [[]])
    x, y, program = Buffer(runtime, 96, weights), Buffer(runtime, 96, 1), Program(runtime, 96)
    program.linear(x, pack(runtime, tensor), Activation(ActivationKind.none, 0, 0), None, y)
    x.view()[:] = rows
    program.run(range(96), [])
    # At its coarsest, an input becomes 15 levels.
    assert (
        np.abs(y.view()[:, 0] - rows @ matrix) <= np.abs(rows) @ np.abs(matrix) / 30 + 1e-2
    ).all()


@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "IQ2_S"])
def test_matrices_of_one_type_that_meet_inside_a_panel(tmp_path, name):
    tensors, expected = zip(*(random_gguf(tmp_path, name, n) for n in (21, 3, 30)), strict=True)
    assert_same(in_memory(tensors), np.concatenate(expected))


@pytest.mark.parametrize(
    ("names", "weights"),
    [(["Q5_K", "IQ3_S", "Q8_0"], "int8"), (["Q4_K", "TQ1_0"], "int8"), (["Q8_0", "NVFP4"], "f32")],
)
def test_matrices_of_several_types_are_converted_together(tmp_path, names, weights):
    sizes = zip(names, (21, 3, 30), strict=False)
    tensors, expected = zip(*(random_gguf(tmp_path, *size) for size in sizes), strict=True)
    errors = np.abs(in_memory(tensors, weights) - np.concatenate(expected))
    assert (errors.max(-1) <= np.abs(np.concatenate(expected)).max(-1) / 120).all()
