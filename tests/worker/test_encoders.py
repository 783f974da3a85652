"""Encoders on random weights, against float32 transformers."""

import functools

import numpy as np
import pytest
import torch
import transformers
from engines import make_engine, run
from tiny_models import VOCAB_SIZE, save_byte_level_tokenizer

from paddock.contract.requests import EngineRequest, Pool

SHAPE = {"vocab_size": VOCAB_SIZE, "hidden_size": 72, "intermediate_size": 100}
SHAPE |= {"num_hidden_layers": 2, "num_attention_heads": 3, "max_position_embeddings": 322}
IDS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
MODERN = IDS | {"cls_token_id": 0, "sep_token_id": 0, "local_attention": 40}
FAMILIES = {
    "bert": ("bert", {}),
    "roberta": ("roberta", {"type_vocab_size": 1, "hidden_act": "gelu_new"}),
    "xlm-roberta": ("xlm-roberta", {"type_vocab_size": 1}),
    "mpnet": ("mpnet", {}),
    "modernbert": ("modernbert", MODERN),
    "modernbert-biased": (
        "modernbert",
        MODERN
        | {"classifier_pooling": "mean"}
        | dict.fromkeys(["norm_bias", "mlp_bias", "attention_bias", "classifier_bias"], True),
    ),
}
TEXTS = [
    np.random.default_rng(n).integers(3, VOCAB_SIZE, n).tolist() for n in (320, 1, 7, 16, 150, 33)
]
EXACT = {"weights": "f32", "kv_cache_dtype": "f32"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        model_type, settings = FAMILIES[family]
        config = transformers.AutoConfig.for_model(model_type, num_labels=2, **SHAPE | settings)
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
        for weight in model.requires_grad_(False).parameters():
            weight.normal_(0, 0.15) if weight.dim() > 1 else weight.add_(
                torch.rand_like(weight) - 0.5
            )
        model.save_pretrained(folder := tmp_path_factory.mktemp("encoder"))
        save_byte_level_tokenizer(folder)
        return folder, model

    return save


def vectors(engine, tasks, texts):
    requests = [EngineRequest(n, *pair) for n, pair in enumerate(zip(texts, tasks, strict=True))]
    outcomes, _ = run(engine, requests)
    assert not any(outcome.cached_tokens for outcome in outcomes.values())
    return [outcomes[n].vector for n in range(len(texts))]


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_texts_that_are_packed_together_follow_transformers(saved, family, backend):
    folder, model = saved(family)
    engine = make_engine(folder, backend=backend, max_model_len=320, **EXACT)
    pairs = [Pool("logits", (0, 1), len(text) // 2 * (family == "bert")) for text in TEXTS]
    means, firsts = (vectors(engine, [Pool(kind)] * 6, TEXTS) for kind in ("mean", "cls"))
    for n, scores in enumerate(vectors(engine, pairs, TEXTS)):
        ids, second = torch.tensor([TEXTS[n]]), pairs[n].second_text
        hidden = model.base_model(ids).last_hidden_state[0].numpy()
        assert np.abs(hidden.mean(0) - means[n]).max() < 1e-4
        assert np.abs(hidden[0] - firsts[n]).max() < 1e-4
        types = (
            {"token_type_ids": (torch.arange(ids.shape[1]) >= second)[None].long()}
            if second
            else {}
        )
        assert np.abs(model(ids, **types).logits[0].numpy() - scores).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "weights"), [("bert", "int8"), ("mpnet", "bf16"), ("modernbert-biased", "f32")]
)
def test_a_vector_has_the_same_bits_in_any_batch(saved, family, weights):
    shared = {"folder": saved(family)[0], "weights": weights, "max_model_len": 320}
    tasks = [Pool("mean"), Pool("cls"), Pool("logits", (1,), 5)] * 4
    texts, alone = TEXTS + TEXTS[::-1], make_engine(**shared)
    expected = [vectors(alone, [task], [text])[0] for task, text in zip(tasks, texts, strict=True)]
    crowded = make_engine(threads=[1, 2], blocks=24, max_num_batched_tokens=330, **shared)
    assert vectors(crowded, tasks, texts) == expected
