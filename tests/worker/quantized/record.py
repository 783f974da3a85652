"""Records random layers as AutoAWQ and AutoGPTQ pack them, with those libraries' dequantization.

Both pin an old transformers, so the tests use these files in their place. To make them again:

    pip install --no-deps --target FOLDER autoawq==0.2.9 auto-gptq==0.7.1
    python record.py FOLDER
"""

import importlib
import sys
import types
from pathlib import Path

import torch
from safetensors.torch import save_file

SHAPES = {"inward": (128, 64), "outward": (64, 128)}
# Bits, the size of a group, whether it is symmetric, and whether it is in activation order.
GPTQ = {
    "gptq4": (4, 32, True, False),
    "gptq4-zeros": (4, 64, False, False),
    "gptq4-shuffled": (4, 32, False, True),
    "gptq8-whole-rows": (8, -1, True, False),
}


def import_alone(folder, name):
    """Without running its packages' __init__.py."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), types.ModuleType("bare"))
        package.__path__ = [str(Path(folder, *parts[:depth]))]
    return importlib.import_module(name)


def random_layer(outputs, inputs, bits, groups, is_symmetric):
    """Its weights lie on their grid."""
    shape = outputs, int(groups.max()) + 1
    scales = ((1 + torch.rand(shape)) * 0.2 / 2**bits).half()
    zeros = torch.full(shape, 2 ** (bits - 1))
    zeros += 0 if is_symmetric else torch.randint(-3, 4, shape)
    layer = torch.nn.Linear(inputs, outputs, bias=False)
    levels = torch.randint(2**bits, (outputs, inputs))
    layer.weight.data = (levels - zeros[:, groups]) * scales[:, groups].float()
    return layer, scales, zeros


def record_awq(folder, outputs, inputs):
    sys.modules["accelerate"] = types.ModuleType("unused")
    gemm = import_alone(folder, "awq.modules.linear.gemm")
    layer, scales, zeros = random_layer(outputs, inputs, 4, torch.arange(inputs) // 64, False)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 64, False, scales.T.float(), zeros.T)
    weights = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 64)
    return packed.state_dict() | {"expected": weights.T}


def record_gptq(folder, outputs, inputs, bits, size, is_symmetric, is_shuffled):
    library = import_alone(folder, "auto_gptq.nn_modules.qlinear.qlinear_cuda")
    order = torch.randperm(inputs) if is_shuffled else torch.arange(inputs)
    groups = order // (size if size > 0 else inputs)
    layer, scales, zeros = random_layer(outputs, inputs, bits, groups, is_symmetric)
    packed = library.QuantLinear(bits, size, inputs, outputs, bias=False)
    packed.pack(layer, scales.float(), zeros.float(), groups.int())
    return packed.half().state_dict() | {"expected": packed(torch.eye(inputs).half()).T}


def main(folder):
    import transformers.pytorch_utils  # noqa: F401  (before accelerate is faked)

    torch.manual_seed(0)
    for name in [*GPTQ, "awq"]:
        tensors = {}
        for role, shape in SHAPES.items():
            layer = (
                record_gptq(folder, *shape, *GPTQ[name])
                if name in GPTQ
                else record_awq(folder, *shape)
            )
            tensors |= {f"{role}.{part}": one.contiguous() for part, one in layer.items()}
        save_file(tensors, Path(__file__).with_name(f"{name}.safetensors"))


if __name__ == "__main__":
    main(sys.argv[1])
