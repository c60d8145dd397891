"""Several hosts as network namespaces, and a Ray cluster inside one. Skipped without the right."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.launch import ENVIRONMENT, ROOT

pytestmark = pytest.mark.slow


def in_own_network(script, *arguments):
    """Nothing that the script starts can reach or be reached from this machine's network."""
    isolate = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if (
        not all(map(shutil.which, ("ip", "unshare")))
        or subprocess.run([*isolate, "true"]).returncode
    ):
        pytest.skip("cannot create namespaces here")
    environment = {
        k: v
        for k, v in os.environ.items()
        if k != "GLOO_SOCKET_IFNAME" and "proxy" not in k.lower()
    }
    command = [*isolate, sys.executable, "-m", f"tests.frontend.{script}", *map(str, arguments)]
    result = subprocess.run(
        command, cwd=ROOT, env=environment | ENVIRONMENT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]
    assert "passed" in result.stdout


def test_two_nodes_and_a_trainer_on_a_third_host(a, b):
    in_own_network("three_hosts", a.path, b.path)


def test_grpo_on_ray_survives_a_killed_server(tmp_path):
    in_own_network("ray_cluster", tmp_path)
