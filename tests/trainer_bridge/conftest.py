import copy

import pytest


@pytest.fixture
def policy(b):
    return copy.deepcopy(b.model)
