import pytest

from tests.soak.run import soak

pytestmark = pytest.mark.slow

HAPPENINGS = """
    disconnects, slow readers, refused requests, refused updates, killed trainers, interrupts,
    pauses, releases, tokens rescored, replies over several versions, replies ended by abort,
    preemptions
"""


def test_a_short_soak(tmp_path):
    figures = soak(tmp_path, requests=3000, updates=60, rounds=3, seed=0)
    assert all(figures[name.strip()] for name in HAPPENINGS.split(","))
