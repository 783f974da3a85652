"""GGUF files, against the checkpoints that they were made from."""

import contextlib
import functools
import re
import resource
from unittest.mock import patch

import gguf
import numpy as np
import psutil
import pytest
from engines import make_engine, prompt_logprobs
from gguf_files import GGUF_FAMILIES, convert, write_gguf
from hypothesis import given, settings
from hypothesis import strategies as st
from servers import Server
from tiny_families import YARN
from tiny_models import PROSE, VOCAB_SIZE, copy_model

from paddock.contract.errors import PaddockError
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.gguf.names import choose
from paddock.models.files.hub.locate import locate
from paddock.models.generation_defaults import read_generation_defaults
from paddock.models.graph.weights import Matrix
from paddock.models.pooling import Pooling
from paddock.text.conversation import Conversation
from paddock.text.tokenizer import Tokenizer

TOKENS = np.random.default_rng(0).integers(3, VOCAB_SIZE, size=150).tolist()


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp("original")
        return folder, *convert(folder, family)

    return make


def opened(model):
    return Checkpoint.open(locate(str(model)))


def scores(model, weights="f32", **more):
    engine = make_engine(locate(str(model)), weights=weights, kv_cache_dtype="f32", **more)
    return np.array(prompt_logprobs(engine, TOKENS))


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_each_family_is_the_model_that_it_was_made_from(converted, tmp_path, family):
    original, values, tensors = converted(family)
    file, expected = write_gguf(tmp_path / "model.gguf", values, tensors), scores(original)
    assert np.abs(scores(file) - expected).max() < 1e-3
    assert np.abs(scores(file, backend="torch") - expected).max() < 1e-3


@pytest.mark.parametrize("family", ["llama-biased", "qwen3.5-moe"])
def test_matrices_that_the_converter_joined_are_taken_apart(converted, tmp_path, family):
    _, values, tensors = converted(family)
    joined = dict(tensors)
    for layer in range(3):
        for whole, parts in [
            ("attn_qkv_gate", ["attn_qkv", "attn_gate"]),
            ("attn_qkv", ["attn_q", "attn_k", "attn_v"]),
            ("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
            ("ffn_gate_up_exps", ["ffn_gate_exps", "ffn_up_exps"]),
        ]:
            for name in (f"blk.{layer}.{{}}.weight", f"blk.{layer}.{{}}.bias"):
                if name.format(parts[0]) in joined:
                    pieces = [joined.pop(name.format(part)) for part in parts]
                    joined[name.format(whole)] = np.concatenate(pieces, int("exps" in whole))
    assert len(joined) < len(tensors)
    one, other = (
        scores(write_gguf(tmp_path / f"{len(each)}.gguf", values, each, lambda _: "Q8_0"), "int8")
        for each in (tensors, joined)
    )
    assert np.array_equal(one, other)


def mixed(name):
    return "Q5_1" if "attn_v" in name else "Q8_0" if "embd" in name or "down" in name else "Q4_0"


def test_a_split_file_of_mixed_types_is_served_as_stored(converted, tmp_path):
    original, values, tensors = converted("llama3")
    values = values | {"general.sampling.temp": 0.6}
    write_gguf(tmp_path / "tiny-Q4_0.gguf", values, tensors, mixed, split_max_tensors=8)
    [_, second, _] = sorted(tmp_path.iterdir())
    assert len({opened(name).digest for name in (second, tmp_path, f"{tmp_path}:q4_0")}) == 1
    assert read_generation_defaults(opened(second).folder).sampling.temperature == 0.6
    assert np.abs(scores(second, "int4") - scores(second)).mean() < 0.05

    chat = [{"role": "user", "content": PROSE[:200] + "<|im_end|> 123 \N{SNOWMAN}"}]
    with Server(second, "--workers", "1") as server:
        assert "int4 weights" in server.log
        assert "widened" not in server.log
        assert server.client.tokenize(chat) == Tokenizer(original).encode_chat(Conversation(chat))
        assert (
            server.client.generate(chat, max_tokens=5, ignore_eos=True).usage.completion_tokens == 5
        )
    second.unlink()
    with pytest.raises(PaddockError, match=f"cannot read {second}: No such file"):
        opened(tmp_path)


@pytest.mark.parametrize("family", ["llama3", "qwen3-moe"])
@pytest.mark.parametrize("up", ["Q5_1", "BF16"])
def test_a_gate_and_its_partner_keep_their_own_types(converted, tmp_path, family, up):
    def types(name):
        return up if "ffn_up" in name else "MXFP4" if "ffn_gate" in name else "F16"

    file = write_gguf(tmp_path / "model.gguf", *converted(family)[1:], types)
    own, exact = opened(file).stored_format, scores(file)
    held = {one.layout.encoding for one in opened(file).graph_in(own).find(Matrix)}
    assert held - {"f32"} == {up.lower(), "mxfp4", "f16"}
    assert np.abs(scores(file, own) - exact).mean() < 0.03
    assert np.abs(scores(file, own, backend="torch") - exact).max() < 0.01


@pytest.mark.parametrize("family", ["llama3", "qwen3-moe"])
def test_nvfp4_is_multiplied_by_its_factors(converted, tmp_path, family):
    _, values, tensors = converted(family)
    kind, random = gguf.GGMLQuantizationType.NVFP4, np.random.default_rng(0)
    packed, plain = dict(tensors), dict(tensors)
    for name in [name for name in tensors if re.search(r"ffn_(gate|up)(_exps)?\.", name)]:
        *stack, outputs, inputs = tensors[name].shape
        blocks = random.integers(96, size=(*stack, outputs, inputs // 64 * 36), dtype=np.uint8)
        factors = random.uniform(0.001, 0.002, stack or 1).astype(np.float32)
        plain[name] = gguf.dequantize(blocks, kind) * factors.reshape(*stack, 1, 1)
        stem = name.removesuffix("weight")
        packed |= {name: blocks, f"{stem}scale": factors, f"{stem}input_scale": factors}
    file = write_gguf(tmp_path / "packed.gguf", values, packed)
    expected = scores(write_gguf(tmp_path / "plain.gguf", values, plain))
    assert np.abs(scores(file) - expected).max() < 1e-3
    assert np.abs(scores(file, "int4") - expected).mean() < 0.03
    packed[f"{stem}scale"] = np.ones(99, np.float32)
    with pytest.raises(PaddockError, match="is not one f32 for each matrix"):
        opened(write_gguf(tmp_path / "wrong.gguf", values, packed))


def test_a_replaced_file_is_read_again(converted, tmp_path):
    for family, name in [("qwen2", "Qwen2ForCausalLM"), ("qwen3", "Qwen3ForCausalLM")]:
        file = write_gguf(tmp_path / "model", *converted(family)[1:])
        assert opened(file).config.architecture == name


def test_pooling_is_the_one_that_the_file_names(converted, tmp_path):
    _, values, tensors = converted("qwen3")
    classifier = {"cls.output.weight": np.ones((2, 64), np.float32)}
    for kind, more, expected in [
        (1, {}, Pooling("mean", normalize=True)),
        (3, {}, Pooling("last", normalize=True)),
        (4, classifier, Pooling("logits", outputs=(0, 1))),
    ]:
        named = values | {"qwen3.pooling_type": kind}
        file = write_gguf(tmp_path / f"{kind}.gguf", named, tensors | more)
        assert opened(file).pooling == expected


LISTED = [
    *(f"M-{tag}.gguf" for tag in ("Q4_K_M", "UD-Q4_K_M", "Q2_K", "Q2_K_L", "F16", "BF16")),
    *("mmproj-M-F16.gguf", "README.md", "m.q5_0.gguf", "m.q5_0-00001-of-00002.gguf"),
    *(f"Q8_0/M-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)),
]


@pytest.mark.parametrize(
    ("tag", "chosen"),
    [
        ("Q4_K_M", ["M-Q4_K_M.gguf"]),
        ("ud-q4_k_m", ["M-UD-Q4_K_M.gguf"]),
        ("Q2_K", ["M-Q2_K.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("Q5_0", ["m.q5_0.gguf"]),
        ("Q8_0", LISTED[-2:]),
        ("M-Q2_K_L.gguf", ["M-Q2_K_L.gguf"]),
    ],
)
def test_a_tag_chooses_one_model(tag, chosen):
    assert choose(LISTED, tag, "owner/name") == chosen


@pytest.mark.parametrize(
    ("changes", "more", "cause"),
    [
        (
            {"general.architecture": "falcon"},
            {},
            "the architecture 'falcon' is not supported in GGUF",
        ),
        ({"general.type": "adapter"}, {}, "not a model, but of the type 'adapter'"),
        ({"llama.attention.sliding_window": 8}, {}, "'llama.attention.sliding_window' is not"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "long_factor is missing"),
        ({}, {"blk.0.ffn_gate_inp.weight": np.ones((8, 64), "f")}, "ffn_gate_inp.weight' is not"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.attention.head_count": [4, 4]}, {}, "head_count should be a valid integer"),
        ({"llama.block_count": 1}, {}, "but only 1 layers"),
        ({"llama.block_count": 3}, {}, "has 2 layers, but the header calls for 3"),
        ({"llama.feed_forward_length": 2**30}, {}, "but the header calls for [1073741824, 64]"),
        ({"llama.embedding_length": 128}, {}, "has the shape [421, 64], but"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "the pre-tokenizer 'falcon' is not supported"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, "its tokenizer is corrupt"),
        ({"tokenizer.ggml.token_type": [1]}, {}, "token_type is missing or does not fit"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4, "f")}, "'blk.0.attn_sinks.weight' is not"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(32, "f")}, "'blk.0.attn_q_norm.weight' is not"),
        ({}, {"blk.1.ffn_up.bias": np.ones(96, "f")}, "'blk.1.ffn_up.bias' is not supported"),
    ],
)
def test_what_is_unknown_or_inconsistent_is_refused_by_name(
    converted, tmp_path, changes, more, cause
):
    _, values, tensors = converted("llama3")
    file = write_gguf(tmp_path / "model.gguf", values | changes, tensors | more)
    with pytest.raises(PaddockError, match=re.escape(cause)) as refusal:
        opened(file)
    assert str(file) in str(refusal.value)


def test_a_type_that_no_kernel_decodes_is_refused_by_name(converted, tmp_path):
    _, values, tensors = converted("llama3")
    for name in ("Q1_0", "Q8_K", "I32"):
        kind = gguf.GGMLQuantizationType[name]
        blocks = np.zeros(gguf.quant_shape_to_byte_shape((4, 256), kind), np.uint8)
        types = (dict.fromkeys(tensors, "F32") | {"blk.1.ffn_up.weight": name}).get
        with patch("gguf.quantize", lambda one, to, b=blocks: b if to.name != "F32" else one):
            file = write_gguf(tmp_path / f"{name}.gguf", values, tensors, types)
        with pytest.raises(PaddockError, match=f"is of the type {name}, which is not supported"):
            opened(file)


def test_damage_gets_one_line_and_no_large_allocation(converted, tmp_path):
    file = write_gguf(tmp_path / "model.gguf", *converted("qwen3.5-moe")[1:], lambda _: "Q4_0")
    good, reader = file.read_bytes(), gguf.GGUFReader(file)
    # The first bytes of each setting's value and of each tensor's shape, where the counts are.
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:12])]
    starts = [field.offset + 8 + len(field.name) for field in fields]
    places = st.builds(int.__add__, st.sampled_from([0, 12, *starts]), st.integers(0, 24))
    names = (tmp_path / f"{number}.gguf" for number in range(10_000))

    def load(data):
        damaged = next(names)
        damaged.write_bytes(data)
        try:
            make_engine(locate(str(damaged)), weights="int4", max_model_len=64, blocks=4)
        except PaddockError as error:
            assert "\n" not in str(error) and str(damaged.name) in str(error)
            return str(error)
        finally:
            damaged.unlink()

    @settings(max_examples=150)
    @given(places, st.sampled_from([b"\0", b"\1", b"\x09", b"\x7f", b"\xff", b"\xff" * 8]))
    def check(place, patch):
        load(good[:place] + patch + good[place + len(patch) :])

    with bounded_memory():
        check()
        for kept in (0, 3, 10, 100, 3000, reader.data_offset, -100):
            assert "is truncated or corrupt" in load(good[:kept])
    assert "git lfs pull" in load(b"version https://git-lfs.github.com/spec/v1\n")


@contextlib.contextmanager
def bounded_memory():
    """A large allocation then fails, where it might otherwise never be touched."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    ("stored", "meant"),
    [
        ({"scaling.yarn_attn_factor": 0.878, "scaling.yarn_ext_factor": 0.5}, {}),
        ({"scaling.yarn_beta_fast": 4.0, "scaling.yarn_beta_slow": 2.0}, {}),
        ({"scaling.attn_factor": 0.878}, {"attention_factor": 0.878 * (1 + 0.1 * np.log(4))}),
        (
            {"scaling.type": None, "scaling.factor": None, "scale_linear": 4.0},
            {"rope_type": "linear"},
        ),
        (
            {"scaling.type": "none", "scaling.attn_factor": 0.878},
            {"factor": 1.0, "attention_factor": 0.878},
        ),
    ],
)
def test_a_rope_means_what_it_means_to_llama_cpp(converted, tmp_path, stored, meant):
    original, values, tensors = converted("qwen3")
    values = values | {f"qwen3.rope.{key}": value for key, value in stored.items()}
    file = write_gguf(tmp_path / "model.gguf", values, tensors)
    same = copy_model(original, tmp_path / "same", rope_parameters=YARN | meant)
    assert np.abs(scores(file) - scores(same)).max() < 1e-3
