"""Models whose checkpoints have a tower or a name of their own around a known family."""

import numpy as np
import torch
import transformers
from engines import make_engine, prompt_logprobs
from filled_prompts import answer, image_prompt
from tiny_families import FAMILIES, fill
from tiny_models import copy_model, save_byte_level_tokenizer
from tiny_vision import noise

TOKENS = list(range(20, 170))
EXACT = {"weights": "f32", "kv_cache_dtype": "f32", "max_model_len": 512}


def test_mistral_3_is_served_as_its_text_model(tmp_path):
    kind, text = FAMILIES["ministral3"]
    tower = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    tower |= {"num_attention_heads": 2, "head_dim": 8}
    config = transformers.Mistral3Config(
        text_config=text | {"model_type": kind}, vision_config=tower
    )
    fill(config).save_pretrained(tmp_path)
    save_byte_level_tokenizer(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1)[range(149), TOKENS[1:]]
    ours = prompt_logprobs(make_engine(tmp_path, **EXACT), TOKENS)
    assert np.abs(ours - expected.numpy()).max() < 1e-3


def test_smolvlm_2_answers_as_idefics3_does(tiny_vision_model, tmp_path):
    names = {"model_type": "smolvlm", "architectures": ["SmolVLMForConditionalGeneration"]}
    renamed, original = (
        answer(make_engine(folder, **EXACT), [image_prompt(folder, "<image>?", [noise(0)])])[0]
        for folder in (copy_model(tiny_vision_model, tmp_path / "m", **names), tiny_vision_model)
    )
    assert renamed == original
    assert len(original[0].tokens) == 12
