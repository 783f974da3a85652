"""The code for GPUs, without one: its arithmetic on torch's CPU, and its tensors on `meta`."""

import numpy as np
import pytest
import torch
from engines import make_engine, make_request, run, spec_of
from tiny_families import save_family
from tiny_models import VOCAB_SIZE
from tiny_vision import TILE
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from paddock.contract.errors import PaddockError
from paddock.worker.backends.interface import Given, Segment
from paddock.worker.backends.twin import attention as torch_attention

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=200).tolist()
FAMILIES = ["mistral", "bloom", "qwen3.5-moe", "gemma4-edge", "gpt-oss"]


class OneDevice(TorchFunctionMode):
    """Like CUDA, it refuses tensors from two devices. What comes back to the host is zeros."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cpu:
            return torch.zeros_like(args[0], device="cpu")
        tensors = [leaf for leaf in tree_leaves([args, kwargs]) if isinstance(leaf, torch.Tensor)]
        assert len({tensor.device for tensor in tensors}) <= 1, function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tensor_is_on_the_device(tmp_path, family):
    folder = save_family(tmp_path, family)
    engine = make_engine(
        folder, backend="torch", device="meta", kv_cache_dtype="int4", max_model_len=64
    )
    groups = len(engine.backend.store.spec.windows)
    segments = [
        Segment(0, 20, [[0, 1]] * groups, 0, -1, [(16, 1)]),
        Segment(16, 1, [[0, 2]] * groups, 2, 1),
    ]
    with OneDevice():
        engine.backend.forward(TOKENS[:21], segments, [Given(3, np.ones((2, 72), np.float32))])
        assert engine.backend.logits([19, 20]).shape == (2, VOCAB_SIZE)
    assert engine.backend._results[0].is_meta


def test_the_encoder_is_on_the_device_too(tiny_vision_model):
    engine = make_engine(tiny_vision_model, backend="torch", device="meta", max_model_len=64)
    with OneDevice():
        assert len(list(engine._inserts._vision.encode(np.zeros((TILE, TILE, 3), np.uint8))))


def scores(engine):
    """Of a crowd's prompts, so that all engines score the same tokens."""
    crowd = [
        make_request(n, TOKENS[n : n + length], 0, prompt_logprobs=0)
        for n, length in enumerate([2, 30, 31, 17, 150, 70, 3])
    ]
    outcomes, _ = run(engine, crowd)
    return np.array([score.logprob for n in range(7) for score in outcomes[n].prompt_scores])


@pytest.mark.parametrize("family", FAMILIES)
def test_its_arithmetic_is_near_the_kernels(tmp_path, family, monkeypatch):
    folder, changes = (
        save_family(tmp_path, family),
        {"max_model_len": 512, "max_num_batched_tokens": 200},
    )
    expected = scores(
        make_engine(folder, kv_cache_dtype="f32", instruction_set="portable", **changes)
    )
    narrow = scores(make_engine(folder, backend="torch", device="cpu:0", **changes))
    assert 0 < np.abs(narrow - expected).mean() < 0.04
    monkeypatch.setattr(torch_attention, "_MOST_SLOTS", 64)
    monkeypatch.setattr(torch_attention, "_MOST_PAIRS", 2000)
    in_pieces = scores(make_engine(folder, backend="torch", kv_cache_dtype="f32", **changes))
    assert np.abs(in_pieces - expected).mean() < 0.004


def test_streams_of_like_length_share_one_call_of_attention():
    segments = [Segment(130 + n, 1, [range(16 * n, 16 * n + 16)]) for n in range(50)]
    batch = torch_attention.Batch([0] * 50, segments, (), spec_of(), torch.device("cpu"))
    assert [bucket.slots.shape for bucket in batch.buckets] == [(50, 180, 1)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this PyTorch has CUDA")
def test_a_torch_without_cuda_is_named(tiny_model):
    with pytest.raises(PaddockError, match="built without CUDA"):
        make_engine(tiny_model, backend="torch", device="cuda")
