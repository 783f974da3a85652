"""Random models with a layer for multi-token prediction, named as their makers publish it.

transformers writes a model with more layers, and the last then become the head.
"""

import json
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from tiny_families import random_model
from tiny_models import load_oracle, save_byte_level_tokenizer

FULL = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 2 + ["full_attention"] * 2}
DEEPSEEK = {
    "layers": ["model.layers.{}."],
    "joining": ["model.layers.{}." + name for name in ("enorm", "hnorm", "eh_proj")],
    "end": {"model.norm.": "model.layers.{}.shared_head.norm."},
}
QWEN = {
    "layers": ["mtp.layers.0."],
    "joining": ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"],
    "end": {"model.norm.": "mtp.norm."},
}
QWEN4 = QWEN | {
    "joining": [*QWEN["joining"][:2], "mtp.fc_embedding", "mtp.fc_hidden"],
    "end": {"model.hyper_connection_mixer.": "mtp.hyper_connection_mixer."},
}


class Head(NamedTuple):
    longer: dict  # the settings with the head's layers
    layers: list
    joining: list
    end: dict  # the model's last tensors, and the head's like them


HEADS = {
    "deepseek-v3": Head({"num_hidden_layers": 3}, **DEEPSEEK),
    "deepseek-v3.2": Head({"num_hidden_layers": 3}, **DEEPSEEK),
    "glm4-moe": Head({"num_hidden_layers": 3}, **DEEPSEEK),
    "glm4-lite": Head({"num_hidden_layers": 3}, **DEEPSEEK),
    "glm5": Head(
        {"num_hidden_layers": 4, "indexer_types": ["full", "full", "shared", "full"]}, **DEEPSEEK
    ),
    "qwen3.5": Head(FULL, **QWEN),
    "qwen3.5-moe": Head(FULL, **QWEN),
    "qwen3-next": Head(FULL, **QWEN),
    "qwen4-moe": Head(FULL, **QWEN4),
    "nemotron-3": Head(
        {"hybrid_override_pattern": "ME*M*E", "num_hidden_layers": 6},
        ["mtp.layers.0.", "mtp.layers.1."],
        ["mtp.layers.0." + name for name in ("enorm", "hnorm", "eh_proj")],
        {"backbone.norm_f.": "mtp.layers.1.final_layernorm."},
    ),
    "deepseek-v4": Head(
        {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 0]},
        ["mtp.0."],
        ["mtp.0." + name for name in ("enorm", "hnorm", "e_proj", "h_proj")],
        {"norm.": "mtp.0.norm.", "hc_head.": "mtp.0.hc_head."},
    ),
}


def save_with_head(folder, family, echoes=False, **changes):
    """If it `echoes`, the last token nearly decides the next, so the head is often right."""
    head = HEADS[family]
    longer = random_model(family, **changes | head.longer)
    if echoes:
        longer.get_input_embeddings().weight.data *= 40
    longer.save_pretrained(folder / "longer")
    config = json.loads((folder / "longer/config.json").read_text())
    total, size = longer.config.num_hidden_layers, config["hidden_size"]
    count, tensors = total - len(head.layers), {}
    for name, tensor in load_file(folder / "longer/model.safetensors").items():
        index, _, inner = name.partition("layers.")[2].partition(".")
        if index and int(index) >= count:
            name = head.layers[int(index) - count].format(count) + inner
        for old, new in head.end.items():
            if (own := name.removeprefix("model.") if old[0] in "nh" else name).startswith(old):
                tensors[new.format(count) + own.removeprefix(old)] = tensor
                tensor = tensor.clone() if echoes else tensor.flip(-1)
        tensors[name] = tensor

    streams = size * config.get("hc_count", 1)
    shapes = [
        size,
        streams,
        *([(size, 2 * size)] if len(head.joining) == 3 else [(size, size)] * 2),
    ]
    made = [
        0.12 * torch.randn(one) if n > 1 else 0.5 + torch.rand(one) for n, one in enumerate(shapes)
    ]
    if echoes:
        made[0] = torch.ones(size)
        made[2] = 0.2 * made[2] + 5 * torch.eye(*shapes[2])
    for name, tensor in zip(head.joining, made, strict=True):
        tensors[f"{name.format(count)}.weight"] = tensor.bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config = {
        key: value[:count] if isinstance(value, list) and len(value) == total else value
        for key, value in config.items()
    }
    config |= {"num_nextn_predict_layers": 1} | (
        {"num_hidden_layers": count} if "num_hidden_layers" in config else {}
    )
    (folder / "config.json").write_text(json.dumps(config))
    save_byte_level_tokenizer(folder)
    return folder


@torch.no_grad()
def head_logits(folder, family, tokens):
    """For the token after each of these but the first, by float32 transformers' own layers."""
    model, longer, names = (
        load_oracle(folder),
        load_oracle(folder / "longer"),
        HEADS[family].joining,
    )
    count, size = model.config.num_hidden_layers, model.config.hidden_size
    stored = load_file(folder / "model.safetensors")
    token_gains, gains, *matrices = (stored[f"{one.format(count)}.weight"].float() for one in names)

    def norm(rows, gains):
        epsilon = getattr(model.config, "rms_norm_eps", 1e-5)
        normed = torch.nn.functional.rms_norm(rows, [size], eps=epsilon)
        return normed * (gains.view(-1, size) + family.startswith("qwen"))

    streams = []
    model.model.layers[-1].register_forward_hook(lambda _, __, output: streams.append(output))
    hidden = model.model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    token = norm(model.get_input_embeddings()(following := torch.tensor([tokens[1:]])), token_gains)
    if len(matrices) == 1:
        joined = torch.cat([token, norm(hidden, gains)], -1) @ matrices[0].T
    else:
        each = norm(streams[0].view(*hidden.shape[:2], -1, size), gains) @ matrices[1].T
        joined = (each + (token @ matrices[0].T)[:, :, None]).view(streams[0].shape)
    longer.model.layers[count].register_forward_pre_hook(lambda _, given: (joined, *given[1:]))
    return longer(following, use_cache=False).logits[0].numpy()
