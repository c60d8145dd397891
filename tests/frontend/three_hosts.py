"""Run by test_hosts.py in a network of its own. This process is the trainer's host."""

import os
import subprocess
import sys
import tempfile
import time

import psutil
import pytest
from transformers import AutoModelForCausalLM

from rollout import RolloutError
from tests.support.server import ENDLESS, background
from tests.support.training import gap_to, nudge
from trainer_bridge import RolloutClient, WeightSync

old, new = sys.argv[1:]


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


def start_node(rank):
    ip(f"netns add node{rank}")
    ip(f"link add wire{rank} type veth peer name eth0 netns node{rank}")
    ip(f"link set wire{rank} master switch up")
    for line in (
        f"address add 10.0.0.{10 + rank}/24 dev eth0",
        "link set eth0 up",
        "link set lo up",
    ):
        ip(f"-netns node{rank} {line}")
    command = [sys.executable, "-m", "rollout", "serve", "--model-path", old, "--threads", "1"]
    command += ["--tp-size", "2", "--nnodes", "2", "--node-rank", str(rank), "--host", "10.0.0.10"]
    command += ["--allow-unauthenticated"]
    command += ["--dist-init-addr", "10.0.0.10:5000"]
    # Each node has a temporary folder that the other cannot see.
    own = tempfile.mkdtemp(dir=scratch)
    hide = ["sh", "-c", f'mount -t tmpfs none {own} && exec "$@"', "sh"]
    command = ["ip", "netns", "exec", f"node{rank}", *hide, *command]
    return subprocess.Popen(command, env=os.environ | {"TMPDIR": own}, stdout=subprocess.PIPE)


subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)  # for the namespaces' names
for line in (
    "link set lo up",
    "link add switch type bridge",
    "address add 10.0.0.1/24 dev switch",
    "link set switch up",
):
    ip(line)
with tempfile.TemporaryDirectory(dir="/run") as scratch:
    nodes = [start_node(rank) for rank in (0, 1)]
    assert nodes[0].stdout.readline()
    with RolloutClient("10.0.0.10:30000", max_retries=0) as client:
        assert gap_to(AutoModelForCausalLM.from_pretrained(old), client) < 1e-3
        policy = AutoModelForCausalLM.from_pretrained(new)
        for transport in ("distributed", "tensor", "disk"):
            nudge(policy)
            WeightSync(client, policy, transport, bucket_bytes=100000, folder=scratch).close()
            assert gap_to(policy, client) < 1e-3

        running = background.submit(client.generate, [5], **ENDLESS)
        assert gap_to(policy, client) < 1e-3
        ip("link set wire1 down")  # the node vanishes without closing a connection
        began = time.monotonic()
        with pytest.raises(RolloutError, match="exited"):
            running.result()
        assert time.monotonic() - began < 5
    assert [node.wait(30) for node in nodes] == [1, 1]
    # This is the namespace's first process, so it inherits the ranks' relays as they exit.
    children = psutil.Process().children(recursive=True)
    assert not psutil.wait_procs(children, timeout=30)[1]
print("passed")
