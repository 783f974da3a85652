import numpy as np
import pytest

from paddock.contract.engine_config import EngineConfig
from paddock.doctor.random_models import LLAMA_3_8B, QWEN3_30B_A3B, random_backend, random_model
from paddock.models.graph.measure import measure, parameters
from paddock.worker._kernels import Runtime
from paddock.worker.backends.interface import Segment


@pytest.mark.parametrize(("shapes", "billions"), [(LLAMA_3_8B, 8.03), (QWEN3_30B_A3B, 30.53)])
def test_the_shapes_have_the_published_number_of_parameters(shapes, billions):
    assert parameters(random_model(shapes).graph) / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("weights", ["bf16", "int4"])
@pytest.mark.parametrize("shapes", [LLAMA_3_8B, QWEN3_30B_A3B | {"num_experts": 16}])
def test_a_layer_gives_each_row_its_own_sane_logits(shapes, weights):
    shapes = shapes | {"num_hidden_layers": 1, "vocab_size": 2048, "intermediate_size": 2048}
    config = EngineConfig(weights=weights, blocks=1, max_model_len=16, max_num_batched_tokens=16)
    backend = random_backend(shapes, config, Runtime("auto", [[], []]))
    assert backend.runtime.allocated[0] == pytest.approx(measure(backend.graph).weights, rel=0.01)
    backend.forward(list(range(16)), [Segment(0, 16, [[0]])])
    logits = backend.logits(list(range(16)))
    assert 0.5 < logits.std() < 2
    assert np.corrcoef(logits)[np.triu_indices(16, 1)].mean() < 0.5
