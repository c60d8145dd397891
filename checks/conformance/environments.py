"""Train SmolLM2 on public verifiers environments, and open the runs in the viewer.

Runs where verifiers is installed: `python checks/conformance/environments.py [FOLDER]`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
from common import check, serving

from trainer_bridge import Policy, RolloutClient, RolloutStream, VerifiersEnv, WeightSync

ROLLOUT = str(Path(sys.executable).with_name("rollout"))
AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}


def train(folder):
    command = [ROLLOUT, "train", "--config", "configs/env.yaml", "--output", folder, "--steps", "2"]
    subprocess.run([*command, "--env-held-out", "2"], check=True)
    lines = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    steps = [line for line in lines if "logprob_gap" in line]
    check([line["logprob_gap"] for line in steps] == [0, 0], "two steps, each with a gap of 0")
    check(
        all(line["reward"] == line["reward/isolated"] for line in steps), "the rubric is the reward"
    )
    view = [ROLLOUT, "view", folder, "--port", "0"]
    with subprocess.Popen(view, stdout=subprocess.PIPE, text=True) as viewer:
        try:
            url = viewer.stdout.readline().split()[-1]
            shown = httpx.get(f"{url}/api/group?run=0&step=0", trust_env=False).text
            check("scratchpad_roundtrip" in shown, "the viewer shows the episodes")
        finally:
            viewer.terminate()


def several_agents(folder):
    """Each of two attempts is a row with a reward of its own."""
    from vllm_clients import checkpoint

    model = checkpoint(1, folder)
    with serving(ROLLOUT, ["--model-path", folder]) as url, RolloutClient(url) as client:
        WeightSync(client, model, "tensor")
        environment = VerifiersEnv("code-golf", {"golfer": AGENT})
        with RolloutStream(client, environment, n=2, max_new_tokens=8) as stream:
            batch = stream.next_batch(1)
    check(batch.groups[0].episodes == [0, 0, 1, 1], "each agent has its own row")
    check(batch.compare(Policy(model)(batch).logprobs) == 0, "their gap is 0")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        several_agents(f"{name}/model")
        train(sys.argv[1] if sys.argv[1:] else f"{name}/run")
