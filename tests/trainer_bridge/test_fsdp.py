"""FSDP2 and other DTensor layouts on CPU ranks. fsdp_ranks.py has the assertions."""

import pytest

from tests.support.device import cpu_only
from tests.support.launch import finished, torchrun

pytestmark = [pytest.mark.slow, cpu_only]


def check(*arguments, ranks=2):
    script = "tests/trainer_bridge/fsdp_ranks.py"
    assert (
        finished(torchrun("--nproc-per-node", ranks, script, *arguments)).count("passed") == ranks
    )


def test_every_layout_gives_the_unsharded_model_s_tensors():
    check("layouts", ranks=4)


def test_every_transport_deltas_and_adapters_within_two_buckets_of_memory(server, b):
    check("pushes", b.path, server.url)


def test_policy_has_the_gradients_of_transformers():
    check("gradients")


def test_two_ranks_learn_the_toy_task_with_a_gap_of_zero():
    check("successor")
