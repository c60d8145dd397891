"""A reward's timeout counts its own time, and really ends the reward."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from rollout import RolloutError, Sample
from rollout.data.scoring import Scorer
from tests.support.server import has_ended, wait_until

SAMPLE = Sample(
    prompt_ids=[1],
    output_ids=[2],
    logprobs=[0.0],
    versions=["0"],
    text="",
    finish_reason="stop",
    sampling_seed=0,
    weight_version="0",
)


def scores(reward, rows, timeout=60, processes=0, until=lambda: True):
    """Each row's score, or its error."""

    async def main():
        async def score(row):
            return scorer.total(await scorer.score_sample(SAMPLE, row, "row 7"), "row 7").reward

        scorer = Scorer(reward, timeout, processes)
        try:
            found = await asyncio.gather(*map(score, rows), return_exceptions=True)
            await asyncio.to_thread(wait_until, until)  # while the loop and the scorer still run
            return found
        finally:
            scorer.close()

    return asyncio.run(main())


def computes(*_):
    began = time.thread_time()
    while time.thread_time() - began < 0.06:
        pass
    return 1


def test_waiting_for_the_interpreter_does_not_count():
    assert scores(computes, [{}] * 32, timeout=1) == [1] * 32


def test_waiting_for_other_rewards_does_not_count():
    judge = asyncio.Lock()

    async def asks_the_judge(*_):
        async with judge:
            return await asyncio.sleep(0.05, 1)

    assert scores(asks_the_judge, [{}] * 32, timeout=0.8) == [1] * 32


def test_a_reward_that_hangs_among_others_still_times_out():
    gate = threading.Event()
    found = scores(
        lambda _, row: row["hangs"] and gate.wait(), [{"hangs": i == 3} for i in range(9)], 1
    )
    gate.set()
    assert str(found.pop(3)) == "the reward took over 1 seconds on row 7" and found == [0] * 8


def uses_an_alarm(*_):
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.alarm(0)
    print("noise on stdout")
    return os.getpid()


def test_signals_work_in_processes_and_their_number_is_bounded():
    assert "use reward_processes" in str(scores(uses_an_alarm, [{}])[0])
    pids = set(scores(uses_an_alarm, [{}] * 8, processes=2))
    assert len(pids) == 2 and not any(psutil.pid_exists(int(pid)) for pid in pids)


def test_a_timeout_ends_a_runaway_process_with_its_children(tmp_path):
    def reward(_, row):
        if row["kind"] == "runaway":
            (tmp_path / "pids").write_text(
                f"{os.getpid()} {subprocess.Popen(['sleep', '600']).pid}"
            )
            re.match("(a+)+$", "a" * 99 + "b")
        if row["kind"] == "crash":
            os._exit(1)
        return asyncio.sleep(0, 1 / row.get("divisor", 1))

    rows = [{"kind": "runaway"}, {"kind": "crash"}, {"kind": "", "divisor": 0}, {"kind": ""}]
    *errors, score = scores(reward, rows, timeout=2, processes=1)
    causes = ["took over 2 seconds", "ended its process", "raised ZeroDivisionError"]
    assert all(cause in str(error) for cause, error in zip(causes, errors, strict=True))
    assert score == 1 and all(isinstance(error, RolloutError) for error in errors)
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        wait_until(lambda pid=pid: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)))


def test_a_reward_that_cannot_reach_a_process_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"reward_processes.*pickle"):
        Scorer(lambda *_: lock, 1, processes=1)


def test_a_reward_s_programs_waiting_for_a_core_do_not_count():
    busy = "import time\nwhile time.process_time() < 0.15: pass"

    def reward(*_):
        return subprocess.run([sys.executable, "-S", "-c", busy]).returncode

    assert scores(reward, [{}] * 32, timeout=1) == [0] * 32


def spins(started):
    started.append(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    with contextlib.suppress(BaseException):  # it survives the first attempt to end it
        while True:
            pass
    while True:
        with contextlib.suppress(Exception):
            time.sleep(0.01)


def waits_for_a_program(started):
    program = subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE)
    started += [program.pid, int(program.stdout.readline())]
    program.communicate()


async def awaits_programs(started):
    with contextlib.suppress(BaseException):
        await asyncio.to_thread(waits_for_a_program, started)
    await asyncio.gather(*(asyncio.to_thread(waits_for_a_program, started) for _ in range(2)))


async def holds_the_loop(started):
    spins(started)


@pytest.mark.parametrize("hang", [spins, waits_for_a_program, awaits_programs, holds_the_loop])
def test_by_default_a_timeout_ends_the_reward_and_its_programs(hang):
    started, ended = [], threading.Event()
    bystander = subprocess.Popen(["sleep", "600"])

    def plain(_, row):
        try:
            return hang(started) if row else 1
        finally:
            row and ended.set()

    async def awaited(_, row):
        try:
            return await (hang(started) if row else asyncio.sleep(0.1, 1))
        finally:
            row and ended.set()

    reward = awaited if asyncio.iscoroutinefunction(hang) else plain
    error, other = scores(reward, [{"hangs": True}, {}], timeout=1, until=ended.is_set)
    assert "took over 1 seconds" in str(error) and other == 1
    assert started and bystander.poll() is None
    bystander.kill()
    bystander.wait()
    for pid in started:
        wait_until(lambda pid=pid: not psutil.pid_exists(pid) or has_ended(psutil.Process(pid)))
