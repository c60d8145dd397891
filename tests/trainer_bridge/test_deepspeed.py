"""Two DeepSpeed ranks under torchrun: the bridge by itself, and `rollout train`."""

import json
from pathlib import Path

import psutil
import pytest

from rollout.cli import main
from tests.support.launch import finished, reward, start_grpo, torchrun
from tests.support.server import wait_until

pytestmark = pytest.mark.slow


def grpo(folder, *flags, **options):
    finished(start_grpo(folder, *flags, **options))
    return lines_of(folder, "reward")


def lines_of(folder, figure):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if figure in line]


def test_every_zero_stage_lora_and_errors_on_every_rank(server, b):
    output = finished(torchrun("tests/trainer_bridge/zero_ranks.py", b.path, server.url))
    assert "rank 0 passed" in output and "rank 1 passed" in output


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    config = ["--config", "configs/grpo-tiny.yaml", "--output", folder]
    finished(torchrun("-m", "trainer_bridge.train", *config, launcher=["torch.distributed.run"]))
    return folder, lines_of(folder, "reward")


def test_the_tiny_policy_learns_at_staleness_two(learned):
    folder, lines = learned
    assert reward(lines[:3]) < 0.3 and reward(lines[-5:]) > 0.8
    before, after = lines_of(folder, "eval/reward")
    assert before["eval/reward"] < 0.3 and after["eval/reward"] > 0.8
    assert max(line["staleness_max"] for line in lines) == 2


def test_at_staleness_zero_there_is_no_gap_and_the_transport_changes_no_bit(tmp_path):
    def run(name, *changes):
        lines = grpo(tmp_path / name, "--max-staleness=0", "--steps=4", *changes)
        assert [(x["version"], x["logprob_gap"]) for x in lines] == [(k, 0) for k in range(4)]
        return (tmp_path / name / "samples/000003.jsonl").read_bytes(), lines[-1]

    assert run("whole")[0] == run("colocated", "--transport=shared", "--colocated")[0]
    slow = "--dtype=bfloat16", "--learning-rate=0.00002"
    (samples, whole), (again, delta) = run("half", *slow), run("delta", *slow, "--delta")
    assert samples == again and delta["push_bytes"] < whole["push_bytes"] / 2


@pytest.mark.exhaustive
def test_without_pushes_it_does_not(tmp_path):
    assert reward(grpo(tmp_path, "--no-push")[-5:]) < 0.3


def test_its_model_can_be_served(learned, tmp_path):
    model = learned[0] / "model"
    (tmp_path / "in.jsonl").write_text("".join(f'{{"input_ids": [{i}, 3, 5]}}\n' for i in range(8)))
    flags = [
        "--input",
        tmp_path / "in.jsonl",
        "--output",
        tmp_path / "out.jsonl",
        "--model-path",
        model,
    ]
    flags += ["--skip-tokenizer-init", "--n", 1, "--max-new-tokens", 1, "--temperature", 0]
    assert main(["run", *map(str, flags)]) == 0
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert sum(line["output_ids"] == [(line["index"] + 1) % 8] for line in lines) >= 7


def test_a_killed_run_resumes_to_the_same_result(tmp_path):
    flags = ["--max-staleness=0", "--steps=9", "--save-every=3"]
    unbroken, broken = grpo(tmp_path / "unbroken", *flags), tmp_path / "broken"
    assert all(line["logprob_gap"] < 1e-3 for line in unbroken)

    with start_grpo(broken, *flags) as process:
        wait_until((broken / "samples" / "000004.jsonl").exists)
        launcher = psutil.Process(process.pid)
        for doomed in (*launcher.children(), launcher):
            doomed.kill()
    assert not (broken / "samples" / "000008.jsonl").exists()
    resumed = grpo(broken, *flags)
    for key in ("step", "version", "reward", "loss", "logprob_mean"):
        assert [line[key] for line in resumed] == [line[key] for line in unbroken]
    last = Path("samples", "000008.jsonl")
    assert (broken / last).read_bytes() == (tmp_path / "unbroken" / last).read_bytes()
