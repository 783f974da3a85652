import gc
import os
import signal

os.environ |= {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_WAIT_POLICY": "passive",  # or torch's idle threads spin on the cores that others need
    "DO_NOT_TRACK": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "NO_PROXY": "127.0.0.1,localhost,::1",
}

import hypothesis
import pytest
from servers import Server

from paddock.models.files.hub.locate import locate

# A shell starts background jobs with SIGINT ignored, and our programs would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import lives to the end, and is slow to look through for garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000, 10, 10)
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_claims(tmp_path_factory):
    """The tests' servers must not take cores from a real one, or see its claims."""
    os.environ["PADDOCK_CLAIMS_FILE"] = str(tmp_path_factory.mktemp("claims") / "cpus")


@pytest.fixture
def free_cores(tmp_path_factory, monkeypatch):
    """For --cores, which would find them all held by a server that other tests share."""
    monkeypatch.setenv("PADDOCK_CLAIMS_FILE", str(tmp_path_factory.mktemp("claims") / "cpus"))


# Fixtures import what needs torch, so that xdist's own process starts without it.
@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tiny_models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_vision_model(tmp_path_factory):
    from tiny_vision import save_tiny_vision_model

    return save_tiny_vision_model(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="session")
def slow_model(tmp_path_factory):
    """An answer takes seconds, so that a test can do something in the middle of it."""
    from tiny_models import save_tiny_model

    sizes = {"hidden_size": 504, "intermediate_size": 8192, "initializer_range": 0.05}
    return save_tiny_model(tmp_path_factory.mktemp("slow"), **sizes)


@pytest.fixture(scope="session")
def versions(tmp_path_factory):
    """Two models that answer differently."""
    from tiny_families import save_family

    return [save_family(tmp_path_factory.mktemp("model"), one) for one in ("llama3", "qwen3")]


@pytest.fixture(scope="session")
def answers(versions):
    from changing import answer_of

    return list(map(answer_of, versions))


@pytest.fixture(scope="session")
def real_model():
    from tiny_models import REAL_MODEL

    return locate(REAL_MODEL)


@pytest.fixture(scope="session")
def server(tiny_model):
    with Server(tiny_model, "--served-model-name", "tiny") as running:
        yield running


@pytest.fixture(scope="session")
def thinker(tiny_model, tmp_path_factory):
    from tooling import save_thinking_model

    folder = save_thinking_model(tiny_model, tmp_path_factory.mktemp("thinker"))
    with Server(folder, "--served-model-name", "tiny", "--workers", 1) as running:
        yield running


@pytest.fixture(scope="session")
def real_server(real_model):
    from tiny_models import REAL_MODEL

    with Server(REAL_MODEL, "--kv-cache-size", "256MiB", "--workers", "1") as running:
        yield running


@pytest.fixture
def two_cores():
    from paddock.affinity import read_topology

    allowed = os.sched_getaffinity(0)
    cores = [core.cpus for core in read_topology().cores if allowed.issuperset(core.cpus)]
    if len(cores) < 2:
        pytest.skip("needs two cores")
    return cores[:2]
