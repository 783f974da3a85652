"""Puts a small random model of each family through llama.cpp's own converter, and keeps the file
beside float32 transformers' log-probabilities. It needs benchmarks/install-peers.

    python tests/models/converted/record.py [FAMILY | seeing/FAMILY | drafting/FAMILY]...
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path += [str(HERE.parents[1] / "support"), str(HERE.parents[2] / "benchmarks")]

from draft_heads import head_logits, save_with_head  # noqa: E402
from filled_prompts import image_prompt  # noqa: E402
from peer_files import PEERS  # noqa: E402
from seeing_families import save_seeing_family, seen_logprobs  # noqa: E402
from test_converted import PICTURE, QUESTION, SCORED  # noqa: E402
from tiny_families import LONG_ROPE, YARN, random_model  # noqa: E402
from tiny_models import oracle_logprobs, save_byte_level_tokenizer  # noqa: E402

TOKENS = [3 + 37 * n * n % 411 for n in range(150)]
NARROW = {"hidden_size": 24, "intermediate_size": 20, "moe_intermediate_size": 8}
# What llama.cpp takes for granted, or GGUF cannot say.
GRANITE = {"head_dim": 4}
MAMBA = GRANITE | {"mamba_n_heads": 3, "mamba_d_head": 16}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 16}
FAMILIES = {
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "head_dim": 8},
    "phi3": {
        "head_dim": 4,
        "rope_parameters": LONG_ROPE | {"short_factor": [1.2], "long_factor": [3.0]},
    },
    "ministral3": {},
    "granite": GRANITE,
    "granite-moe": GRANITE,
    "granite-hybrid": MAMBA,
    "deepseek-v3": {},
    "deepseek-v3.2": {"index_head_dim": 12},
    "glm4-moe": {},
    "glm4-lite": {"rope_interleave": True, "rms_norm_eps": 1e-6},
    "glm5": {"index_head_dim": 12, "rms_norm_eps": 1e-6},
    "gpt-oss": {"swiglu_limit": 7.0, "rope_parameters": YARN | {"truncate": False}},
    "qwen3-next": {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "minimax-m2": {},
    "llama4": {"num_hidden_layers": 4, "no_rope_layer_interval": 4, "head_dim": 8}
    | {"attention_chunk_size": 8192, "floor_scale": 8192, "intermediate_size_mlp": 16},
    "nemotron-h": NEMOTRON | {"hybrid_override_pattern": "M*-M"},
    "nemotron-3": NEMOTRON | {"time_step_limit": (0.0, float("inf"))},
    "gemma3": {
        "num_hidden_layers": 6,
        "layer_types": None,
        "head_dim": 8,
        "query_pre_attn_scalar": 8,
    },
    "gemma4-edge": {"head_dim": 8, "global_head_dim": 16},
    "gemma4-moe": {"head_dim": 8, "global_head_dim": 16},
}
DRAFTING = {
    **{family: FAMILIES[family] for family in ("deepseek-v3.2", "glm4-moe", "nemotron-3")},
    "qwen3.5-moe": FAMILIES["qwen3-next"],
}
SEEING = {
    "qwen3-vl": {},
    "qwen3-vl-moe": {},
    "qwen3.5": {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    **{family: FAMILIES[family] for family in ("gemma3", "gemma4-edge", "gemma4-moe")},
}
# An mmproj file does not hold the preprocessor's limits, so these are the published ones.
PREPROCESSING = {
    "qwen3": {"patch_size": 8, "size": {"shortest_edge": 256**2, "longest_edge": 4096**2}},
    "gemma4": {"max_soft_tokens": 280},
}
CONVERT = """
import sys, convert_hf_to_gguf, conversion
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
conversion.load_all_models()
for kind in conversion.base.ModelBase._model_classes[conversion.base.ModelType.TEXT].values():
    kind.set_vocab = conversion.base.TextModel._set_vocab_gpt2
for folder, file in zip(sys.argv[1::2], sys.argv[2::2]):
    lacks_head = ("next" in file or "3.5" in file) and "drafting" not in file
    options = ["--mmproj"] if "mmproj" in file else ["--no-mtp"] * lacks_head
    sys.argv = ["", folder, "--outfile", file, "--outtype", "f16", *options]
    convert_hf_to_gguf.main()
"""


def as_published(stored, heads=0):
    """The converter knows configs as their makers wrote them."""
    names = {"linear_attention": "mamba", "full_attention": "attention"}
    if stored["model_type"] == "granitemoehybrid":
        stored["layer_types"] = [names[kind] for kind in stored["layer_types"]]
    stored.pop("attn_logit_softcapping", None)
    if "index_topk" in stored:
        del stored["layer_types"]
    if listed := stored.pop("layers_block_type", None):
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        stored["hybrid_override_pattern"] = "".join(letters[kind] for kind in listed)
        stored["num_hidden_layers"] = len(listed)
        if "moe" not in listed:
            stored = {key: value for key, value in stored.items() if "expert" not in key}
    return stored | {"num_nextn_predict_layers": heads, "mtp_num_hidden_layers": heads}


def record_text(folder, family):
    random_model(family, **NARROW | FAMILIES[family]).save_pretrained(folder)
    save_byte_level_tokenizer(folder)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    scores = oracle_logprobs(folder, TOKENS)[range(len(TOKENS) - 1), TOKENS[1:]]
    return scores[::4], [HERE / f"{family}.gguf"]


def record_seeing(folder, family):
    steps = next((one for start, one in PREPROCESSING.items() if family.startswith(start)), {})
    tower = {"hidden_size": 16, "intermediate_size": 20, "patch_size": steps.get("patch_size", 4)}
    tower |= {"head_dim": 8} if "gemma4" in family else {}
    save_seeing_family(folder, family, steps, tower, **NARROW | SEEING[family])
    prompt = image_prompt(folder, QUESTION, [PICTURE])
    (own := HERE / "seeing" / family).mkdir(parents=True, exist_ok=True)
    scores = seen_logprobs(folder, prompt.tokens, [PICTURE])[-SCORED:]
    return scores, [own / "model.gguf", own / "mmproj.gguf"]


def record_drafting(folder, family):
    save_with_head(folder, family, **NARROW | DRAFTING[family])
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (HERE / "drafting").mkdir(exist_ok=True)
    return head_logits(folder, family, TOKENS)[-1, :SCORED], [HERE / f"drafting/{family}.gguf"]


def main():
    kinds = {"": record_text, "seeing": record_seeing, "drafting": record_drafting}
    names = [*FAMILIES, *map("seeing/{}".format, SEEING), *map("drafting/{}".format, DRAFTING)]
    file, jobs = HERE / "expected.json", []
    expected = json.loads(file.read_text()) if file.exists() else {"tokens": TOKENS}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or names:
            (folder := Path(scratch, name)).mkdir(parents=True)
            scores, files = kinds[kind := name.rpartition("/")[0]](folder, folder.name)
            expected[name] = [round(score, 5) for score in scores.tolist()]
            config = folder / "config.json"
            stored = json.loads(config.read_text())
            if kind == "seeing":
                stored["text_config"] = as_published(stored["text_config"])
            config.write_text(json.dumps(as_published(stored, int(kind == "drafting"))))
            jobs += [path for one in files for path in (folder, one)]
        command = [PEERS / "venv/bin/python", "-c", CONVERT, *jobs]
        subprocess.run(command, cwd=PEERS / "llama.cpp", check=True)
    file.write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
