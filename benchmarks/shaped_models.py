"""GGUF files with a few random layers of a large model's shapes.

Quantizing is slow, so llama.cpp's tools make two layers with few experts, and those are repeated.
A copy has its own place in memory, and costs as much to read as any other weights.
"""

import itertools
import json
import string
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
from peer_files import convert, made, models_folder, quantized
from random_checkpoints import write_safetensors

from paddock.doctor.random_models import LLAMA_3_8B, QWEN3_30B_A3B

SHAPES: dict[str, dict[str, Any]] = {
    "8b": LLAMA_3_8B | {"architectures": ["LlamaForCausalLM"]},
    "30b-a3b": QWEN3_30B_A3B | {"architectures": ["Qwen3MoeForCausalLM"]},
}
# Small, so that the output layer has no greater share of the weights than in the whole model.
VOCAB_SIZE = 8192
# Of two layers, the _M mixtures give one more bits: half, as in the whole model.
_SAMPLE_LAYERS = 2
# Not 8, for which llama-quantize has rules of its own.
_SAMPLE_EXPERTS = 16
_END = "<|endoftext|>"
_FIRST_WORD = 257


def following(token: int) -> int:
    """A shaped model's greedy answer counts upwards, so that it keeps changing its experts."""
    return token + 1 if _FIRST_WORD <= token < VOCAB_SIZE - 1 else _FIRST_WORD


def shaped_gguf(name: str, kind: str, layers: int) -> Path:
    folder, shape = models_folder(f"{name}-shapes"), SHAPES[name]
    whole = made(folder / "sample/f16.gguf", lambda new: _write_sample(shape, new))
    file = folder / f"{layers}-layers/{kind.lower()}.gguf"
    experts = shape.get("num_experts", 0)
    return made(file, lambda new: _repeat(quantized(whole, kind), new, layers, experts))


def _write_sample(shape: dict[str, Any], file: Path) -> None:
    config = shape | {"num_hidden_layers": _SAMPLE_LAYERS, "vocab_size": VOCAB_SIZE}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "bos_token_id": 0, "eos_token_id": 0}
    if "num_experts" in shape:
        config["num_experts"] = _SAMPLE_EXPERTS
    # With small embeddings, attention would make all rows alike, and so their experts too.
    size = VOCAB_SIZE, shape["hidden_size"]
    table = np.random.default_rng(0).standard_normal(size, np.float32).astype(np.float16)
    head = 0.02 * np.roll(table, 1, axis=0)
    head[_FIRST_WORD], head[:_FIRST_WORD] = head[0], 0
    given = {"model.embed_tokens.weight": table, "lm_head.weight": head}
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        _write_tokenizer(write_safetensors(Path(scratch), config, given=given))
        convert(Path(scratch), file, "--outtype", "f16", is_random=True)


def _write_tokenizer(folder: Path) -> None:
    """After the bytes come only letters, so that each token of an answer is streamed at once."""
    spellings = (itertools.product(string.ascii_lowercase, repeat=size) for size in (2, 3))
    words = list(map("".join, itertools.chain(*spellings)))[: VOCAB_SIZE - _FIRST_WORD]
    pieces = [_END, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *words]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    merges = [(word[:-1], word[-1]) for word in words]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "GPT2Tokenizer", "bos_token": _END, "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _repeat(sample: Path, file: Path, layers: int, experts: int) -> None:
    reader, chance = gguf.GGUFReader(sample), np.random.default_rng(0)
    family = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(file, family)
    changes = {f"{family}.block_count": layers, f"{family}.expert_count": experts}
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, changes.get(key, field.contents()), *field.types[:2])
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk."):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for layer, tensor in itertools.product(range(layers), reader.tensors):
        part = tensor.name.removeprefix(f"blk.{layer % _SAMPLE_LAYERS}.")
        if part == tensor.name:
            continue
        data = tensor.data
        if "_exps" in part:
            data = np.tile(data, (experts // _SAMPLE_EXPERTS, 1, 1))
        elif "gate_inp" in part:
            data = 0.02 * chance.standard_normal((experts, data.shape[1]), np.float32)
        writer.add_tensor(f"blk.{layer}.{part}", data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
