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

from converted_shapes import DRAFTING, FAMILIES, NARROW, SEEING, save_seeing  # noqa: E402
from draft_heads import head_logits, save_with_head  # noqa: E402
from filled_prompts import image_prompt  # noqa: E402
from peer_files import PEERS  # noqa: E402
from seeing_families import seen_logprobs  # noqa: E402
from test_converted import PICTURE, QUESTION, SCORED  # noqa: E402
from tiny_families import random_model  # noqa: E402
from tiny_models import oracle_logprobs, save_byte_level_tokenizer  # noqa: E402

TOKENS = [3 + 37 * n * n % 411 for n in range(150)]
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
    save_seeing(folder, family)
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
