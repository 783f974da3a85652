"""A small random model of each family that sees, with transformers as its oracle."""

import copy
import json

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_families import FAMILIES, SHAPE, fill
from tiny_models import END, VOCAB_SIZE, save_byte_level_tokenizer

from paddock.models.images.decoding import decode

SPECIAL = [
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<pad>"),
    *("<start_of_image>", "<end_of_image>", "<|image>", "<image|>", "<|image|>"),
]
FIRST = VOCAB_SIZE - 3
IDS = {name: FIRST + number for number, name in enumerate(SPECIAL)}
SOFT = FIRST + len(SPECIAL)  # Gemma 3's own placeholder
TOWER = {"hidden_size": 32, "intermediate_size": 44, "patch_size": 4}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "num_position_embeddings": 25}
GEMMA_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA4_TOWER = GEMMA_TOWER | {"head_dim": 16, "num_key_value_heads": 2}
THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
QWEN_TEXT = {"head_dim": 24, "rope_parameters": THREE_AXES | {"mrope_section": [6, 3, 3]}}
HYBRID_ROPE = THREE_AXES | {"mrope_section": [2, 2, 2], "partial_rotary_factor": 0.5}
BOTH_WAYS = {"use_bidirectional_attention": "vision"}
# The model's type, the settings of its text, and those of its tower.
SEEING = {
    "qwen3-vl": (
        "qwen3_vl",
        SHAPE | QWEN_TEXT | {"num_hidden_layers": 3},
        QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]},
    ),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        FAMILIES["qwen3-moe"][1] | QWEN_TEXT,
        QWEN_TOWER | {"deepstack_visual_indexes": [1]},
    ),
    "qwen3.5": (
        "qwen3_5",
        FAMILIES["qwen3.5"][1] | {"head_dim": 24, "rope_parameters": HYBRID_ROPE},
        QWEN_TOWER,
    ),
    "gemma3": ("gemma3", FAMILIES["gemma3"][1], GEMMA_TOWER | {"image_size": 96}),
    "gemma4-edge": (
        "gemma4",
        FAMILIES["gemma4-edge"][1] | {"vocab_size_per_layer_input": SOFT + 1},
        GEMMA4_TOWER | {"use_clipped_linears": True},
    ),
    "gemma4-moe": (
        "gemma4",
        FAMILIES["gemma4-moe"][1] | BOTH_WAYS,
        GEMMA4_TOWER | {"standardize": True},
    ),
}
PREPROCESSORS = {
    "qwen3_": (
        transformers.Qwen2VLImageProcessorPil,
        {"patch_size": 4, "size": {"shortest_edge": 24**2, "longest_edge": 72**2}},
    ),
    "gemma3": (
        transformers.Gemma3ImageProcessorPil,
        {"size": {"height": 96, "width": 96}, "image_seq_length": 36},
    ),
    "gemma4": (transformers.Gemma4ImageProcessorPil, {"patch_size": 4, "max_soft_tokens": 70}),
}
MARKS = {
    "qwen3_": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for part in m.content %}{% if part.type == 'image' %}MARK{% else %}"
    "{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_seeing_family(folder, family, preprocessing=(), tower_changes=(), outer=(), **changes):
    model_type, text, tower = copy.deepcopy(SEEING[family])
    text |= changes | {"vocab_size": SOFT + 1, "eos_token_id": END, "pad_token_id": IDS["<pad>"]}
    kind = model_type[:6]
    own = {
        "qwen3_": {
            "image_token_id": IDS["<|image_pad|>"],
            "vision_start_token_id": IDS["<|vision_start|>"],
        },
        "gemma3": {"image_token_index": SOFT, "mm_tokens_per_image": 36},
        "gemma4": {"image_token_id": IDS["<|image|>"]},
    }[kind]
    tower |= {"out_hidden_size": text["hidden_size"]} if kind == "qwen3_" else {}
    tower |= {"position_embedding_size": 840} if kind == "gemma4" else {}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=tower | dict(tower_changes), **own | dict(outer)
    )
    model = fill(config)
    for name, limit in model.named_buffers():
        if name.endswith(("_min", "_max")):
            limit.uniform_(0.5, 1.5).mul_(-1 if name.endswith("_min") else 1)
    model.save_pretrained(folder)
    tensors = load_file(file := folder / "model.safetensors")
    save_file(dict(as_published(model_type, *one) for one in tensors.items()), file)
    processor, settings = PREPROCESSORS[kind]
    processor(**settings | dict(preprocessing)).save_pretrained(folder)
    save_byte_level_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(SPECIAL)
    assert tokenizer.token_to_id(SPECIAL[0]) == FIRST
    tokenizer.save(str(folder / "tokenizer.json"))
    template = TEMPLATE.replace("MARK", MARKS[kind])
    stored = {"chat_template": template, "eos_token": "<|im_end|>"}
    stored["tokenizer_class"] = "PreTrainedTokenizerFast"
    (folder / "tokenizer_config.json").write_text(json.dumps(stored))
    return folder


def as_published(model_type, name, tensor):
    if model_type == "gemma3":
        name = name.replace("tower.", "tower.vision_model.")
    if model_type == "qwen3_vl_moe" and ".experts." in name:
        tensor = tensor.mT
    return name, tensor.contiguous().clone()


def kind_of(folder):
    return json.loads((folder / "config.json").read_text())["model_type"][:6]


def preprocess(folder, images):
    return PREPROCESSORS[kind_of(folder)][0].from_pretrained(folder)(images, return_tensors="pt")


def seen_logprobs(folder, tokens, files, model=None):
    """Of each token but the first, and where the next one is no image's."""
    kind = transformers.AutoModelForImageTextToText
    model = model or kind.from_pretrained(folder, dtype=torch.float32)
    given = preprocess(folder, list(map(decode, files)))
    inputs = {name: one for name, one in given.items() if not name.startswith("num_")}
    tokens = torch.tensor([tokens])
    is_image = (tokens == IDS["<pad>"]) | (tokens == IDS["<|image_pad|>"])
    types = "token_type_ids" if kind_of(folder) == "gemma3" else "mm_token_type_ids"
    theirs = tokens.masked_fill(is_image, model.config.image_token_id)
    with torch.no_grad():
        logits = model(input_ids=theirs, **inputs, **{types: is_image.long()}).logits[0, :-1]
    scores = logits.log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
    return np.asarray(scores)
