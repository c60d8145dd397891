import copy

import pytest

from tests.support.server import Server
from trainer_bridge import RolloutClient


@pytest.fixture
def client(server):
    with RolloutClient(server.url) as made:
        yield made


@pytest.fixture(scope="package")
def _second(a):
    with Server(a.path) as running:
        yield running


@pytest.fixture
def second(_second, a):
    _second.reset(a.path)
    return _second


@pytest.fixture
def policy(b):
    return copy.deepcopy(b.model)
