"""Updates over NCCL. The server shares the GPU with this process, which is the trainer."""

import copy
import os
import subprocess
import sys

import pytest
import torch

from rollout.checkpoint.checksum import format_checksum, tensor_digest
from tests.support.device import gpu_only
from tests.support.group import Trainer
from tests.support.models import gap, logprobs_of, weights_of
from tests.support.server import Server, pairs
from tests.support.updates import PROBE, PROMPT
from trainer_bridge import RolloutClient, WeightSync

pytestmark = gpu_only


def assert_serves(server, model):
    digests = (tensor_digest(*item) for item in weights_of(model).items())
    assert server.checksum() == format_checksum(digests)
    ids, logprobs = pairs(server.generate(PROMPT, **PROBE))
    assert gap(logprobs, logprobs_of(model, PROMPT, ids)) < 1e-3


@pytest.mark.parametrize(("ranks", "staging"), [(1, "device"), (1, "host"), (2, "device")])
def test_broadcasts_as_areal_and_slime_send_them(a, b, ranks, staging, request):
    with Server(a.path, "--tp-size", str(ranks), "--weight-staging", staging) as server:
        trainer = Trainer(server.post, ranks=ranks, backend="nccl")
        request.addfinalizer(trainer.group.abort)
        running = server.start_endless(PROMPT)
        for sent, form in ((b, {}), (a, {"load_format": "flattened_bucket"})):
            weights = {name: weight.cuda() for name, weight in sent.weights.items()}
            assert trainer.send(weights, in_flight="recompute", **form).status_code == 200
            assert_serves(server, sent.model)
        weights = {name: weight.cuda() for name, weight in b.weights.items()}
        weights["model.norm.weight"][3] = torch.nan
        assert "not finite" in trainer.send(weights).json()["message"]
        assert_serves(server, a.model)
        server.ok("/interrupt")
        assert len(running.result()["meta_info"]["weight_versions"]) == 3


@pytest.mark.parametrize(("step", "backend"), [("0", "nccl"), ("1", "gloo")])
def test_the_bridge_takes_nccl_only_where_it_would_work(a, b, step, backend):
    with Server(a.path, "--gpu-id-step", step) as server, RolloutClient(server.url) as client:
        sync = WeightSync(client, copy.deepcopy(b.model).cuda(), bucket_bytes=50000)
        assert sync._sender.transport.group._backend[0].name() == backend
        sync.close()
        assert_serves(server, b.model)


def test_a_trainer_outlives_a_server_that_dies_in_a_broadcast(a):
    with Server(a.path) as server:
        command = [sys.executable, "-m", "tests.server.weights.lose_a_server", a.path, server.url]
        hasty = os.environ | {"TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": "2"}
        command.append(str(server.worker.pid))
        result = subprocess.run(command, env=hasty, capture_output=True, text=True, timeout=110)
    assert result.returncode == 0 and "dump signal" not in result.stderr, result.stderr[-3000:]
