import gc
import os
from types import SimpleNamespace

import pytest
from hypothesis import settings

from rollout.runtime.system import collect_rarely

collect_rarely()
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # Many processes share the cores, so spare threads, and threads that spin, only slow them.
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",
    "TOKENIZERS_PARALLELISM": "false",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of 200 processes would compile our source
import torch  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """While one process compiles the CPU kernels, the other has tests that need none."""
    items.sort(key=lambda item: item.path.name != "test_triton.py")
    gc.freeze()  # torch and transformers are loaded, and need not be walked at every collection


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def _checkpoint(factory, seed):
    from tests.support.models import make_model, save_model, weights_of

    model = make_model("llama", seed, attention_bias=True)
    path = save_model(model, factory.mktemp("model"))
    return SimpleNamespace(model=model, path=path, weights=weights_of(model))


@pytest.fixture(scope="session")
def a(tmp_path_factory):
    return _checkpoint(tmp_path_factory, seed=1)


@pytest.fixture(scope="session")
def b(tmp_path_factory):
    return _checkpoint(tmp_path_factory, seed=2)


@pytest.fixture(scope="session")
def _shared_server(a):
    from tests.support.server import Server

    with Server(a.path) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def server(_shared_server, a):
    """The shared server, idle and serving checkpoint A as version "a"."""
    _shared_server.reset(a.path)
    yield _shared_server
    _shared_server.ok("/abort_request", abort_all=True)
    assert _shared_server.info()["kv_pages"]["in_use"] == 0


@pytest.fixture(scope="session")
def server_b(b):
    """A server that started on checkpoint B. Tests leave it as it is."""
    from tests.support.server import Server

    with Server(b.path) as running:
        yield running


@pytest.fixture
def client(server):
    from trainer_bridge import RolloutClient

    with RolloutClient(server.url) as made:
        yield made


@pytest.fixture(scope="session")
def _second_server(a):
    from tests.support.server import Server

    with Server(a.path) as running:
        yield running


@pytest.fixture
def second(_second_server, a):
    """Another server like `server`."""
    _second_server.reset(a.path)
    return _second_server
