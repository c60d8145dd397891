import contextlib
import io
import subprocess
import sys

import httpx
import psutil
import pytest
import torch

from rollout import RolloutError
from tests.support.server import has_ended, wait_until
from trainer_bridge import LocalFleet, RolloutClient, WeightSync
from trainer_bridge.fleets import gpus, local_fleet

FLAGS = ["--threads", "1", "--max-total-tokens", "4096"]


def test_a_failed_start_has_the_server_s_last_words(a):
    with pytest.raises(RolloutError, match=r"did not start.*unrecognized arguments: --nonsense"):
        LocalFleet(2, a.path, ["--nonsense"])
    with pytest.raises(RolloutError, match="not --config"):
        LocalFleet(1, a.path, ["--config", "s.yaml"])


@pytest.fixture
def node(tmp_path, monkeypatch):
    """The GPUs 2 to 7 of eight are visible, and another program fills number 4."""
    lines = "".join(f"GPU-u{k}, {70000 if k == 4 else 3}\n" for k in range(8))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{lines}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,4,5,6,7")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpus, "visible_uuids", lambda: [f"u{k}" for k in range(2, 8)])
    return lambda servers, *flags, shares=None: local_fleet.place_servers(
        servers, list(flags), {"u2", "u3"}, shares
    )


@pytest.mark.parametrize(
    ("servers", "tp_size", "shares", "expected", "is_shared"),
    [
        (3, 1, None, ["5", "6", "7"], False),
        (1, 2, False, ["5,6"], False),
        (2, 2, None, ["2,3", "5,6"], True),
        (2, 1, True, ["2", "3"], True),
    ],
)
def test_servers_take_free_gpus_if_there_are_enough(
    node, capsys, servers, tp_size, shares, expected, is_shared
):
    launches = node(servers, f"--tp-size={tp_size}", shares=shares)
    for (flags, variables), own in zip(launches, expected, strict=True):
        seen = variables["CUDA_VISIBLE_DEVICES"]
        assert seen.startswith(own + ",") and sorted(seen.split(",")) == list("234567")
        assert ("--weight-staging=host" in flags) == is_shared
    assert ("which they share" if is_shared else "their own") in capsys.readouterr().out


def test_a_placement_that_cannot_be_is_refused_and_a_given_one_is_kept(node):
    with pytest.raises(ValueError, match=r"3 of the 6 visible ones are free.*\[2\] are in use"):
        node(2, "--tp-size=2", shares=False)
    with pytest.raises(ValueError, match="need 8, but 6 are visible"):
        node(2, "--tp-size=4")
    launches = node(2, "--base-gpu-id=2", "--tp-size=2")
    assert [(flags[-1], names) for flags, names in launches] == [
        ("--base-gpu-id=2", {}),
        ("--base-gpu-id=4", {}),
    ]


@pytest.mark.slow
def test_a_dead_server_returns_at_its_address(a):
    before = set(psutil.Process().children(True))
    with LocalFleet(1, a.path, FLAGS) as fleet, RolloutClient(fleet.urls) as client:
        first = client.generate([5], sampling_seed=1)
        for process in set(psutil.Process().children()) - before:
            process.kill()
        assert client.generate([5], sampling_seed=1) == first
    assert set(psutil.Process().children(True)) <= before


@pytest.mark.slow
def test_no_process_outlasts_a_killed_trainer(a):
    code = f"import trainer_bridge as t; t.LocalFleet(1, {a.path!r}, {FLAGS}); input('up\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as trainer:
        assert "up\n" in trainer.stdout
        children = psutil.Process(trainer.pid).children(True)
        trainer.kill()
    assert len(children) == 2 and wait_until(lambda: all(map(has_ended, children)))


@pytest.mark.slow
def test_a_restart_is_released_and_catches_up_with_no_request(a, b, monkeypatch):
    def info(url):
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(
                f"{url}/server_info", headers={"x-api-key": fleet.api_key}, trust_env=False
            ).json()
        return {}

    monkeypatch.setattr(sys, "stdout", io.StringIO())
    sys.stdout.close()  # as behind `| head`
    with LocalFleet(2, a.path, FLAGS) as fleet, RolloutClient(fleet.urls) as client:
        WeightSync(client, b.model, "shared", version=7)
        old = info(url := fleet.urls[1])["server_id"]
        with client.released():
            port = url.rpartition(":")[2]
            next(each for each in psutil.Process().children() if port in each.cmdline()).kill()
            wait_until(lambda: info(url).get("server_id", old) != old)
            wait_until(lambda: info(url)["state"] == "released")
        wait_until(lambda: info(url)["weight_version"] == "7")
        assert info(url)["state"] == "serving"


def test_a_fleet_makes_its_own_key_and_shows_it_nowhere(a):
    with LocalFleet(1, a.path, FLAGS) as fleet, RolloutClient(fleet.urls) as client:
        assert httpx.get(f"{fleet.urls[0]}/server_info", trust_env=False).status_code == 401
        assert client.generate([5], max_new_tokens=1).output_ids
        commands = [each.cmdline() for each in psutil.Process().children()]
        assert fleet.api_key not in repr([fleet.urls, commands])
        with RolloutClient(f"{fleet.urls[0]}", api_key=fleet.api_key) as elsewhere:
            assert elsewhere.generate([5], max_new_tokens=1).output_ids
