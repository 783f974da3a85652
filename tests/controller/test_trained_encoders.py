"""Published encoders through the server, against transformers, and in TEI's dialect."""

import numpy as np
import pytest
import torch
import transformers
from servers import Server
from tiny_models import PROSE

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = ["Hi", "Crème brûlée, 東京 & naïve 3.14!", "Paris is the capital of France.", PROSE[:600]]
QUERY = "What is the capital of France?"


@pytest.fixture(scope="module")
def embedding():
    with Server(EMBEDDER) as server:
        yield server


@pytest.fixture(scope="module")
def reranking():
    with Server(RERANKER) as server:
        yield server


@torch.no_grad()
def theirs(name, kind, *texts):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), kind.from_pretrained(name)
    given = tokenizer(*texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    return model(**given), given.attention_mask[..., None]


def test_embeddings_follow_transformers(embedding):
    texts = [*TEXTS, PROSE * 9]
    output, mask = theirs(EMBEDDER, transformers.AutoModel, texts)
    expected = ((output.last_hidden_state * mask).sum(1) / mask.sum(1)).numpy()
    lengths = np.linalg.norm(expected, axis=1)
    ours = embedding.json("/embed", {"inputs": texts, "truncate": True})
    assert ((ours * expected).sum(1) / lengths).min() > 0.9999
    [raw] = embedding.json("/embed", {"inputs": TEXTS[2], "normalize": False})
    assert np.linalg.norm(raw) == pytest.approx(lengths[2], 0.01)
    reply = embedding.json("/v1/embeddings", {"input": TEXTS[2]})
    assert reply["data"][0]["embedding"] == ours[2]


def test_a_text_is_not_cut_unasked_to_the_length_that_the_model_was_trained_on(embedding):
    reply = embedding.json("/embed", {"inputs": "word " * 255}, expect=400)
    assert "256" in reply["error"]["message"]


def test_scores_follow_transformers(reranking):
    kind = transformers.AutoModelForSequenceClassification
    expected = theirs(RERANKER, kind, [QUERY] * len(TEXTS), TEXTS)[0].logits[:, 0]
    asked = {"query": QUERY, "texts": TEXTS, "raw_scores": True, "return_text": True}
    ranked = reranking.json("/rerank", asked)
    assert [one["index"] for one in ranked] == expected.argsort(descending=True).tolist()
    assert all(abs(one["score"] - expected[one["index"]]) < 0.05 for one in ranked)
    assert ranked[0]["text"] == TEXTS[2]
    reply = reranking.json("/v1/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 1})
    assert reply["results"][0]["relevance_score"] == pytest.approx(
        expected[2].sigmoid().item(), 0.001
    )


def test_a_long_document_is_cut_only_when_asked(reranking):
    asked = {"query": QUERY, "texts": ["Paris. " * 400]}
    assert "512" in reranking.json("/rerank", asked, expect=400)["error"]["message"]
    assert len(reranking.json("/rerank", asked | {"truncate": True})) == 1
