"""Embeddings and reranking through both ports, against transformers."""

import asyncio
import shlex
import subprocess
from dataclasses import replace

import numpy as np
import openai
import pytest
import tokenizers
import torch
import transformers
from engines import SMALL, make_engine, run
from routers import make_router
from servers import Server
from tiny_encoders import NO, QUERY_PROMPT, YES, modules, save_embedder, save_reranker, write_files
from tiny_families import random_model
from tiny_models import PROSE, copy_model

import paddock
from paddock.contract.requests import (
    EngineRequest,
)
from paddock.controller.served_model import ServedModel
from paddock.controller.settings import RequestSettings
from paddock.models.checkpoint import Checkpoint

TEXTS = [PROSE[:300], "Bread rises.", "a <|endoftext|> b \N{SNOWMAN}", PROSE[:320]]
EXACT = [
    "--weights",
    "f32",
    "--kv-cache-dtype",
    "f32",
    "--workers",
    "1",
    "--max-num-batched-tokens",
    "50",
]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("Qwen3-Reranker-tiny"))


@pytest.fixture(scope="module")
def embedding(embedder):
    with Server(embedder, *EXACT, "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(scope="module")
def reranking(reranker):
    with Server(reranker, *EXACT) as server:
        yield server


def encode(folder, *texts, as_text=True):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = as_text
    return tokenizer.encode(*texts).ids


@torch.no_grad()
def outputs(folder, tokens, kind=transformers.AutoModel):
    return kind.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens]))[0][0].numpy()


def unit(vector):
    return pytest.approx(vector / np.linalg.norm(vector), abs=1e-4)


def test_embeddings_follow_transformers_through_every_door(embedding, embedder):
    reply = embedding.client.embed(TEXTS)
    vectors = [list(one.values) for one in reply.embeddings]
    prompts = [encode(embedder, text) for text in TEXTS]
    assert vectors == [unit(outputs(embedder, tokens)[-1]) for tokens in prompts]
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    assert reply.usage.cached_tokens > 0

    with openai.OpenAI(base_url=f"{embedding.url}/v1", api_key="none") as client:
        for form in (openai.omit, "float"):  # by default it asks for base64
            made = client.embeddings.create(model="tiny", input=TEXTS, encoding_format=form)
            assert [one.embedding for one in made.data] == vectors
            assert made.usage.total_tokens == reply.usage.prompt_tokens

    async def alone():
        async with paddock.AsyncClient(embedding.address) as client:
            return await client.embed(TEXTS[3], cache_salt="uncached")

    assert list(asyncio.run(alone()).embeddings[0].values) == vectors[3]


def test_a_named_prompt_fewer_dimensions_and_truncation(embedding, embedder):
    [short] = embedding.client.embed("Why?", prompt_name="query", dimensions=8).embeddings
    assert list(short.values) == unit(
        outputs(embedder, encode(embedder, QUERY_PROMPT + "Why?"))[-1, :8]
    )
    for asked, kept in [(20, 20), (-1, 512)]:
        reply = embedding.client.embed(PROSE * 500, truncate_prompt_tokens=asked)
        tokens = [*encode(embedder, PROSE)[: kept - 1], 0]
        assert list(reply.embeddings[0].values) == unit(outputs(embedder, tokens)[-1])


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("embeddings", {"input": [[5, 6]]}, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": [5, 6]}, "--allow-embedding-token-ids"),
        ("embeddings", {"input": []}, "1 to 1024 texts"),
        ("embeddings", {"input": ["a"] * 1025}, "1 to 1024 texts"),
        ("embeddings", {"input": ["a", ""]}, "an input is empty"),
        ("embeddings", {"input": PROSE}, "maximum context length is 512"),
        ("embeddings", {"input": PROSE * 500}, "characters, far more"),
        ("embeddings", {"input": "a", "dimensions": 73}, "from 1 to 72"),
        ("embeddings", {"input": "a", "prompt_name": "x"}, "it has query, document"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "no room for the text"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("rerank", {"query": "a", "documents": ["b"]}, "cannot rerank: it is made to embed"),
        ("completions", {"prompt": "a"}, "cannot generate"),
    ],
)
def test_what_cannot_be_embedded_is_refused(embedding, path, body, cause):
    assert cause in embedding.json(f"/v1/{path}", body, expect=400)["error"]["message"]


def test_a_chat_model_does_not_embed_unasked(server):
    with pytest.raises(paddock.RequestError, match="without --pooling") as refusal:
        server.client.embed("a")
    assert refusal.value.code == "FAILED_PRECONDITION"


def qwen3_score(folder, instruction, query, document):
    """As its model card computes it."""
    text = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
    logits = outputs(folder, encode(folder, text, as_text=False), transformers.AutoModelForCausalLM)
    return pytest.approx(torch.tensor(logits[-1, [NO, YES]]).softmax(0)[1].item(), abs=1e-4)


def test_reranking_follows_transformers(reranking, reranker):
    documents = ["Yeast gives off gas.", PROSE[:100], ""]
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    ranked = [
        (r.index, r.relevance_score) for r in reranking.client.rerank("Why?", documents).results
    ]
    assert dict(ranked) == {
        at: qwen3_score(reranker, usual, "Why?", text) for at, text in enumerate(documents)
    }
    assert ranked[0][1] > ranked[1][1] > ranked[2][1]
    body = {"query": "Why?", "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 2}
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        assert reranking.json(path, body)["results"] == [
            {"index": at, "relevance_score": score, "document": {"text": documents[at]}}
            for at, score in ranked[:2]
        ]
    cut = reranking.client.rerank("Why?", [PROSE], instruction="Be kind", max_tokens_per_doc=9)
    start = reranking.client.detokenize(encode(reranker, PROSE)[:9])
    assert cut.results[0].relevance_score == qwen3_score(reranker, "Be kind", "Why?", start)


def test_the_line_to_try_works(embedding, reranking):
    for server, field in [(embedding, "embedding"), (reranking, "relevance_score")]:
        line = server.log.partition("Try it:\n")[2].splitlines()[0]
        assert f'"{field}"' in subprocess.check_output([*shlex.split(line), "-s"], text=True)


def vectors_of(folder, **settings):
    config, router = replace(SMALL, max_model_len=512), make_router()[0]
    return ServedModel(
        "m", Checkpoint.open(folder), config, RequestSettings(**settings), router
    ).pooler


def answer(folder, request):
    engine = make_engine(
        folder, weights="f32", kv_cache_dtype="f32", max_model_len=512, max_num_batched_tokens=9
    )
    outcomes, _ = run(engine, [EngineRequest(0, request.inputs[0].encode(), request.task)])
    return [outcomes[0].vector]


def test_mean_pooling_as_the_checkpoint_or_the_operator_asks(embedder, tmp_path):
    files = {"1_Pooling/config.json": {"pooling_mode": "mean"}} | modules("Transformer", "Pooling")
    folder = write_files(copy_model(embedder, tmp_path), files)
    tokens = encode(folder, PROSE[:200])
    mean = outputs(folder, tokens).mean(0)
    for vectors, given, expected in [
        (vectors_of(folder), PROSE[:200], pytest.approx(mean, abs=1e-4)),
        (vectors_of(embedder, pooling="mean", allow_embedding_token_ids=True), tokens, unit(mean)),
    ]:
        request = vectors.to_embed([given], None, None, None)
        assert vectors.embedding(*answer(folder, request), None) == expected


def test_a_reranker_with_a_template_of_its_own(reranker, tmp_path):
    files = modules("Transformer", "LogitScore") | {
        "1_LogitScore/config.json": {"true_token_id": 7, "false_token_id": None},
        "config_sentence_transformers.json": {"prompts": {"q": "Go"}, "default_prompt_name": "q"},
        "sentence_bert_config.json": {
            "modality_config": {"message": {"format": "flat"}},
            "processing_kwargs": {"chat_template": {"add_generation_prompt": True}},
        },
    }
    folder = write_files(copy_model(reranker, tmp_path), files)
    vectors = vectors_of(folder)
    request = vectors.to_rerank("Why?", ["So<|im_end|>"], None, None)
    tokens = request.inputs[0].encode()
    assert tokens.count(2) == 3
    assert tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens) == (
        "system\nGo\nquery\nWhy?\ndocument\nSo<|im_end|>\nassistant\n"
    )
    logit = torch.tensor(outputs(folder, tokens, transformers.AutoModelForCausalLM)[-1, 7])
    assert [one[:2] for one in vectors.ranking(answer(folder, request), None)] == [
        (0, pytest.approx(logit.sigmoid().item(), abs=1e-4))
    ]


@pytest.mark.parametrize("labels", [1, 2])
def test_a_classifier_reranks(reranker, tmp_path, labels):
    kind, config = transformers.AutoModelForSequenceClassification, random_model("qwen3").config
    config.num_labels, config.initializer_range = labels, 0.1
    kind.from_config(config).save_pretrained(copy_model(reranker, tmp_path))
    vectors = vectors_of(tmp_path)
    request = vectors.to_rerank("Why?", ["So."], None, None)
    logits = torch.tensor(outputs(tmp_path, encode(tmp_path, "Why?", "So."), kind))
    expected = logits.sigmoid()[0] if labels == 1 else logits.softmax(0)[1]
    assert [one[:2] for one in vectors.ranking(answer(tmp_path, request), None)] == [
        (0, pytest.approx(expected.item(), abs=1e-4))
    ]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (modules("Transformer", "Pooling", "Dense"), "the module 'Dense' is not supported"),
        ({"1_Pooling/config.json": {"pooling_mode": "cls"}}, "the pooling 'cls' needs an encoder"),
        ({"modules.json": []}, "choose one with --pooling"),
    ],
)
def test_a_model_that_can_do_nothing_does_not_start(embedder, tmp_path, files, cause):
    with pytest.raises(paddock.PaddockError, match=cause):
        vectors_of(write_files(copy_model(embedder, tmp_path), files))
