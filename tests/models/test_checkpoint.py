import copy
import json
import re

import numpy as np
import pytest
import transformers
from engines import make_engine
from huggingface_hub.errors import StrictDataclassError
from tiny_families import FAMILIES
from tiny_models import copy_model, save_tiny_model

from paddock.contract.errors import PaddockError
from paddock.models.checkpoint import Checkpoint
from paddock.models.files.hub.locate import locate
from paddock.models.generation_defaults import read_generation_defaults
from paddock.models.graph.ops import Rope, Rotary
from paddock.models.model import Model


def read_config(folder):
    """All that it means, in a form that can be compared."""
    model = Model.from_config(folder)
    numbers = {}
    for node in (node for stage in model.graph.stages for node in stage.nodes):
        numbers.setdefault(node, len(numbers))
    nodes = [(one.op, one.width, list(map(numbers.get, one.inputs))) for one in numbers]
    return nodes, model.context_length, model.stored_format


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_config_is_read_however_it_was_saved(tiny_model, tmp_path, encoding):
    text = (tiny_model / "config.json").read_text().replace("\n", "\r\n").replace("72", "72.0")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert read_config(tmp_path) == read_config(tiny_model)


def test_an_older_config_names_its_rope_differently(tiny_model, tmp_path):
    older = {"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2}}
    folder = copy_model(tiny_model, tmp_path, rope_theta=1234, **older)
    [rotary] = Model.from_config(folder).graph.find(Rotary)
    assert rotary.rope == Rope(1234, "linear", 2)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel' is not supported"),
        ({"architectures": None, "model_type": "t5"}, "'t5' is not supported"),
        ({"attn_logit_softcapping": 50}, "attn_logit_softcapping is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is not supported"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "'dynamic' is not supported"),
        ({"rope_scaling": 3}, "rope_scaling should be an object"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "wide"}, "hidden_size should be a valid integer"),
        ({"hidden_size": 0}, "hidden_size should be greater than 0"),
        ({"num_key_value_heads": 4}, "cannot share"),
    ],
)
def test_what_cannot_run_exactly_is_refused_by_name(tiny_model, tmp_path, changes, cause):
    with pytest.raises(PaddockError, match=re.escape(cause)):
        read_config(copy_model(tiny_model, tmp_path, **changes))


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(tiny_model, tmp_path, kept):
    file = copy_model(tiny_model, tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(PaddockError, match=r"model\.safetensors is truncated"):
        Checkpoint.open(tmp_path)


def test_a_git_lfs_pointer_is_recognised(tiny_model, tmp_path):
    file = copy_model(tiny_model, tmp_path) / "model.safetensors"
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    with pytest.raises(PaddockError, match="git lfs pull"):
        Checkpoint.open(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"vocab_size": 2**30}, "embed_tokens.weight has the shape [421, 72]"),
        ({"num_hidden_layers": 1}, "has 2 layers, but config.json calls for 1"),
        ({"intermediate_size": 2**30}, "but config.json calls for [1073741824, 72]"),
        ({"intermediate_size": 151}, "gate_proj.weight has the shape [150, 72]"),
        ({"attention_bias": True}, "has no tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_config_that_is_not_the_weights_own_is_named(tiny_model, tmp_path, changes, cause):
    with pytest.raises(PaddockError, match=re.escape(cause)):
        make_engine(copy_model(tiny_model, tmp_path, **changes))


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(save_tiny_model(tmp_path, shard_size="40KB").glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(PaddockError, match=f"has no {shard.name}"):
        Checkpoint.open(tmp_path)


def test_generation_defaults(tiny_model, tmp_path):
    settings = {"temperature": 0.6, "top_p": 0.9, "eos_token_id": [7, 8], "repetition_penalty": 1.1}
    settings["suppress_tokens"] = [5, 6]
    (copy_model(tiny_model, tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    defaults = read_generation_defaults(tmp_path)
    assert (defaults.sampling.temperature, defaults.sampling.top_k, defaults.sampling.top_p) == (
        0.6,
        0,
        0.9,
    )
    assert (defaults.end_tokens, defaults.sampling.repetition_penalty) == ({2, 7, 8}, 1.1)
    assert defaults.suppressed == {5, 6}


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ({}, {"eos_token_id": 7, "temperature": 0.6, "do_sample": True}),
        ({"eos_token_id": [7, 8], "top_k": 5}, {"eos_token_id": 7, "top_k": 9, "top_p": 0.5}),
        ({"do_sample": False, "temperature": 0.6, "eos_token_id": 7}, {}),
    ],
)
def test_without_a_generation_config_the_config_has_the_defaults(tmp_path, outer, inner):
    stored = outer | {"text_config": inner}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    ours = read_generation_defaults(tmp_path)
    theirs = transformers.GenerationConfig.from_model_config(stored)
    assert ours.end_tokens == set(np.atleast_1d(theirs.eos_token_id))
    assert ours.sampling.temperature == (
        0 if theirs.do_sample is False else theirs.temperature or 1
    )
    assert (ours.sampling.top_k, ours.sampling.top_p) == (theirs.top_k or 0, theirs.top_p or 1)

    (tmp_path / "generation_config.json").write_text("{}")
    beside = read_generation_defaults(tmp_path)
    assert (beside.sampling.temperature, beside.sampling.top_k, beside.end_tokens) == (
        1,
        0,
        ours.end_tokens,
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_what_a_config_leaves_out_is_what_transformers_fills_in(tmp_path, family):
    def read(stored):
        (tmp_path / "config.json").write_text(json.dumps(stored))
        return read_config(tmp_path)

    def filled(stored):
        config = transformers.CONFIG_MAPPING[kind].from_dict(copy.deepcopy(stored))
        return json.loads(json.dumps(config.to_dict()))

    kind, settings = FAMILIES[family]
    is_tied_to_heads = family in ("phi3", "glm5-next")
    usual = {} if is_tied_to_heads else {"num_attention_heads": 32, "hidden_size": 64}
    whole, compared = filled(settings | usual), 0
    for key in whole:
        less = {name: value for name, value in whole.items() if name != key}
        try:
            ours, theirs = read(less), read(filled(less))
        except (PaddockError, StrictDataclassError):  # a refusal misreads nothing
            continue
        assert ours == theirs, key
        compared += 1
    assert compared > len(whole) / 2


@pytest.mark.parametrize(
    ("name", "cause"),
    [("./nowhere", "no model folder"), ("", "no model folder"), (__file__, "is a file")],
)
def test_a_wrong_path_is_not_looked_up_on_the_hub(name, cause):
    with pytest.raises(PaddockError, match=cause):
        Checkpoint.open(locate(name))
