"""GGUF files with a few random layers of a large model's shapes.

Quantizing is slow, so llama.cpp's tools make a few layers with few experts, and those are repeated.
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
from random_checkpoints import random_floats
from shapes import SHAPES, Shape

# Small, so that the output layer has no greater share of the weights than in the whole model.
VOCAB_SIZE = 8192
# Not 8, for which llama-quantize has rules of its own.
_SAMPLE_EXPERTS = 4
# What a sample has less of: the name in GGUF, those in config.json, and the sample's value.
_ROUTING = {
    "expert_count": (("num_experts", "n_routed_experts", "num_local_experts"), _SAMPLE_EXPERTS),
    "expert_used_count": (("num_experts_per_tok",), 2),
    "expert_group_count": (("n_group",), 1),
    "expert_group_used_count": (("topk_group",), 1),
}
_END = "<|endoftext|>"
_FIRST_WORD = 257


def following(token: int) -> int:
    """A shaped model's greedy answer counts upwards, so that it keeps changing its experts."""
    return token + 1 if _FIRST_WORD <= token < VOCAB_SIZE - 1 else _FIRST_WORD


def shaped_gguf(name: str, kind: str, layers: int) -> Path:
    folder, shape = models_folder(f"{name}-shapes"), SHAPES[name]
    whole = made(folder / "sample/f16.gguf", lambda new: _write_sample(shape, new))
    file = folder / f"{layers}-layers/{kind.lower()}.gguf"
    return made(file, lambda new: _repeat(quantized(whole, kind), new, shape, layers))


def _write_sample(shape: Shape, file: Path) -> None:
    config = shape.config | {"num_hidden_layers": shape.sample_layers, "vocab_size": VOCAB_SIZE}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": False}
    config |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config |= {key: few for keys, few in _ROUTING.values() for key in keys if key in config}
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        _write_model(config, Path(scratch))
        _write_tokenizer(Path(scratch))
        flags = ["--no-mtp"] if str(config["model_type"]).startswith("qwen3_5") else []
        convert(Path(scratch), file, "--outtype", "f16", *flags, is_random=True)


def _write_model(config: dict[str, Any], folder: Path) -> None:
    import torch
    import transformers

    (stored := folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
            transformers.AutoConfig.from_pretrained(folder), dtype=torch.float16
        )
    for name, weight in model.to_empty(device="cpu").state_dict().items():
        is_gain = "norm" in name and name.endswith("weight")
        weight.copy_(torch.tensor(1) if is_gain else torch.from_numpy(random_floats(*weight.shape)))
    # With small embeddings, attention would make all rows alike, and so their experts too.
    table = model.get_input_embeddings().weight.data.normal_(generator=torch.manual_seed(0))
    head = model.lm_head.weight.data.copy_(0.02 * table.roll(1, 0))
    head[_FIRST_WORD], head[:_FIRST_WORD] = head[0].clone(), 0
    model.save_pretrained(folder)
    # The converter knows configs as their makers wrote them.
    stored.write_text(json.dumps(config | {"architectures": [type(model).__name__]}))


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


def _repeat(sample: Path, file: Path, shape: Shape, layers: int) -> None:
    reader, chance = gguf.GGUFReader(sample), np.random.default_rng(0)
    family = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(file, family)
    changes = {f"{family}.block_count": layers} | {
        f"{family}.{name}": shape.config[key]
        for name, (keys, _) in _ROUTING.items()
        for key in shape.config.keys() & keys
    }
    experts = changes.get(f"{family}.expert_count", 0)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, changes.get(key, field.contents()), *field.types[:2])
    for tensor in reader.tensors:
        if not tensor.name.startswith("blk."):
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for layer, tensor in itertools.product(range(layers), reader.tensors):
        part = tensor.name.removeprefix(f"blk.{layer % shape.sample_layers}.")
        if part == tensor.name:
            continue
        data = tensor.data
        if "_exps" in part:
            data = np.concatenate([data] * (experts // len(data)))
        elif part.startswith(("ffn_gate_inp.", "exp_probs_b.")):
            spread = 0.02 if part.endswith("weight") else 0.001
            data = spread * chance.standard_normal((experts, *data.shape[1:]), np.float32)
        writer.add_tensor(f"blk.{layer}.{part}", data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
