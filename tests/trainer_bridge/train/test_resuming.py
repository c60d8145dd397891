"""However a run ends, the same command goes on from it."""

import functools
import os
import signal

import psutil
import pytest

from tests.support import user_code
from tests.support.server import has_ended, wait_until

pytestmark = pytest.mark.slow

USER = user_code.__name__


def assert_same_run(one, other):
    for figure in ("reward", "loss", "eval/reward"):
        assert one.curve(figure) == other.curve(figure)
    assert one.weights() == other.weights()


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_first_and_no_process_is_left(start, toy, number, ranks):
    flags = [
        *toy.flags,
        "--steps",
        30,
        "--save-every",
        0,
        "--nproc",
        ranks,
        "--zero-stage",
        ranks + 1,
    ]
    flags += ["--server-flags=--threads 1 --max-total-tokens 4096"]
    run = start(*flags)
    wait_until(lambda: (run.output / "samples/000002.jsonl").exists() or run.process.exitcode)
    processes = psutil.Process(run.process.pid).children(recursive=True)
    os.kill(run.process.pid, number)
    steps = len(run.ended(128 + number).lines())
    assert (run.output / "checkpoints/latest").read_text() == f"step-{steps}" and steps < 30
    assert len(processes) >= 2 and wait_until(lambda: all(map(has_ended, processes)))
    assert_same_run(start(*flags).ended(), start(*flags, name="unbroken").ended())


def test_a_kill_in_a_save_leaves_the_checkpoint_before_and_a_curriculum_goes_on(train):
    flags = ["--input", f"{USER}:curriculum", "--steps", 8, "--save-every", 2]
    killed = train(*flags, before=user_code.kill_in_the_next_save, status=-signal.SIGKILL)
    assert (killed.output / "checkpoints/latest").read_text() == "step-2"
    resumed, unbroken = train(*flags), train(*flags, name="unbroken")
    assert_same_run(resumed, unbroken)
    assert (
        resumed.samples(7) == unbroken.samples(7) and resumed.samples(7)[-1]["data"]["level"] == 64
    )
    assert (resumed.output / "dropped/1/samples/000003.jsonl").exists()
    assert sorted(path.name for path in resumed.output.glob("checkpoints/step-*")) == [
        "step-6",
        "step-8",
    ]


def test_changed_settings_are_named_and_those_of_the_past_refused(train):
    first = (run := train("--steps", 2)).weights()
    (card := run.output / "model/README.md").write_text("Mine")
    assert "has ended after 2 steps" in train("--steps", 2).text
    text = train("--steps", 3, "--seed", 1, "--lora-rank", 2, status=2).text
    assert "seed was 0 and is now 1" in text and "--lora-rank was None and is now 2" in text
    assert "steps is 1" in train("--steps", 1, status=2).text
    run = train("--steps", 3, "--learning-rate", 0.001)
    assert "Changed: learning_rate was 0.003 and is now 0.001" in run.text
    assert run.curve("learning_rate") == [0.0015, 0.003, 0.001] and run.weights() != first
    assert card.read_text() == "Mine"


def test_a_folder_may_have_the_algorithm_s_name(train, tmp_path):
    beside = functools.partial(os.chdir, tmp_path)
    train("--steps", 1, name="grpo")
    assert "Going on after step 1" in train("--steps", 2, name="grpo", before=beside).text


def test_a_bad_row_is_named_before_the_model_loads(train, tmp_path):
    (path := tmp_path / "long.jsonl").write_text('{"input_ids": [1]}\n{"input_ids": [9]}')
    run = train("--eval-input", path, status=2)
    assert "row 1: token ids must be from 0 to 7" in run.text
    assert not (run.output / "metrics.jsonl").exists()


@pytest.mark.parametrize("name", ["model/notes.txt", "checkpoints/step-1/weights.pt"])
def test_files_that_the_run_did_not_write_are_never_overwritten(train, tmp_path, name):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text("Mine")
    assert "another --output" in train("--steps", 1, status=2).text and path.read_text() == "Mine"


def test_the_starting_model_is_never_overwritten(train):
    model = train("--steps", 1).output / "model"
    assert "would overwrite" in train("--steps", 2, "--model-path", model, status=2).text


def test_a_slow_curriculum_does_not_hold_up_the_save(start, toy, toy_server):
    flags = ["--servers", toy_server.url, "--input", f"{USER}:stalling_curriculum"]
    run = start(*toy.flags, *flags, "--max-staleness", 1)
    wait_until(lambda: (run.output / "samples/000000.jsonl").exists() or run.process.exitcode)
    run.process.terminate()
    assert "Saved after 1 steps" in run.ended(128 + signal.SIGTERM).text
