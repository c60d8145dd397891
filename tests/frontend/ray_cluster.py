"""Run by test_hosts.py in a network of its own: `rollout train` on a fleet that loses a server."""

import json
import os
import subprocess
import sys
from pathlib import Path

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}

import httpx
import psutil
import pytest
import ray
import yaml
from transformers import AutoConfig

from rollout import RolloutError
from tests.support.launch import ROOT, finished, start_grpo
from tests.support.server import wait_until
from trainer_bridge import RayFleet

STEPS, GROUPS, N = 60, 4, 8
folder = Path(sys.argv[1])
config = yaml.safe_load((ROOT / "configs/grpo-tiny.yaml").read_text())
AutoConfig.for_model(**config["model"]).save_pretrained(folder / "model")


def servers():
    return [p for p in psutil.process_iter(["cmdline"]) if "serve" in (p.info["cmdline"] or ())]


def info(url):
    try:
        key = {"Authorization": f"Bearer {os.environ['ROLLOUT_API_KEY']}"}
        return httpx.get(f"{url}/server_info", headers=key).raise_for_status().json()
    except httpx.HTTPError:
        return None


subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
ray.init(
    num_cpus=2, include_dashboard=False, object_store_memory=10**8, _node_ip_address="127.0.0.1"
)
with pytest.raises(RolloutError, match="no room"):
    RayFleet(3, "any", gpus=0, timeout=1)
with pytest.raises(RolloutError, match=r"did not start.*config\.json"):
    RayFleet(1, folder, gpus=0)

flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--threads", "1"]
os.environ["ROLLOUT_API_KEY"] = "set-after-the-cluster-started"
with RayFleet(2, folder / "model", flags, gpus=0) as fleet:
    assert [httpx.get(f"{url}/server_info").status_code for url in fleet.urls] == [401, 401]
    for server in servers():
        assert server.environ().items() >= {"ROLLOUT_CPUS": "1", "CUDA_VISIBLE_DEVICES": ""}.items()
    changes = [f"--steps={STEPS}", f"--groups={GROUPS}", "--eval-input=", f"--save-every={STEPS}"]
    trainer = start_grpo(folder / "run", "--servers", *fleet.urls, *changes)
    wait_until((folder / "run/samples/000002.jsonl").exists)
    url, before = fleet.urls[0], info(fleet.urls[0])["server_id"]
    next(p for p in servers() if url.rpartition(":")[2] in p.cmdline()).kill()
    wait_until((folder / "run/samples/000008.jsonl").exists)
    ranks = psutil.Process(trainer.pid).children()
    for rank in ranks:  # so that the run cannot end before the replacement is up
        rank.suspend()
    assert wait_until(lambda: info(url))["server_id"] != before
    for rank in ranks:
        rank.resume()
    finished(trainer)
    assert [info(each)["weight_version"] for each in fleet.urls] == [str(STEPS)] * 2
    assert info(url)["totals"]["output_tokens"] > 0
wait_until(lambda: not servers())
ray.shutdown()

lines = [
    json.loads(x) for f in (folder / "run/samples").iterdir() for x in f.read_text().splitlines()
]
assert len({(line["index"], line["sample"]) for line in lines}) == len(lines) == STEPS * GROUPS * N
assert all(len(line["output_ids"]) == config["max_new_tokens"] for line in lines)
metrics = map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines())
assert not any(line["groups_dropped"] or line["staleness_max"] > 2 for line in metrics)
print("passed")
