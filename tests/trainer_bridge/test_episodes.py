"""What an episode is worth must not depend on the load, and no ordinary event ends a run."""

import asyncio
import json
import logging
import math
import random
import threading
from types import SimpleNamespace

import pytest
import torch

from rollout import RolloutError
from tests.support.models import random_ids
from tests.support.server import ENDLESS, Server, background
from tests.support.training import ROWS, SHORT, FinishedGroups, nudge, parity, trainer_logprobs
from trainer_bridge import RolloutClient, RolloutStream, RunLog, WeightSync
from trainer_bridge.stream.pending import PendingGroups

ONE = SHORT | {"n": 1, "shuffle": False}


@pytest.fixture
def sync(client, policy):
    return WeightSync(client, policy, "tensor")


async def two_turns(conversation, row):
    await conversation.generate()
    await conversation.append("ok")
    await conversation.generate()
    return 1.0


def test_a_pause_between_turns_does_not_count(server, client, sync):
    async def episode(conversation, row):
        await conversation.generate()
        await asyncio.wrap_future(background.submit(server.ok, "/pause_generation"))
        threading.Timer(3, server.ok, ["/continue_generation"]).start()
        await conversation.generate()
        return 1.0

    with RolloutStream(client, ROWS, parity, episode=episode, episode_timeout=2, **ONE) as stream:
        batch = stream.next_batch(groups=1)
    assert batch.rewards.tolist() == [1] and batch.loss_mask.sum() == 12


def test_the_servers_queue_does_not_count(server, client, sync):
    server.ok("/set_internal_state", server_args={"max_running_requests": 1})
    try:
        blocker = server.start_endless([5])
        threading.Timer(3, server.ok, ["/abort_request"], {"abort_all": True}).start()
        options = {"episode": two_turns, "episode_timeout": 2}
        with RolloutStream(client, ROWS, lambda *_: 0, **options, **ONE) as stream:
            assert stream.evaluate(ROWS).stats["reward"] == 1 and blocker.done()
    finally:
        server.ok("/set_internal_state", server_args={"max_running_requests": 256})


@pytest.mark.parametrize("episode", [None, two_turns])
def test_a_timeout_inside_the_first_reply_keeps_its_tokens(client, sync, policy, episode):
    options = ONE | ENDLESS | {"episode": episode, "episode_timeout": 0.05}
    with RolloutStream(client, ROWS, lambda *_: -1, **options) as stream:
        batch = stream.next_batch(groups=2)
    assert batch.finish_reasons == ["timeout"] * 2 and batch.rewards.tolist() == [-1, -1]
    assert batch.loss_mask.any(1).all() and batch.compare(trainer_logprobs(policy, batch)) < 1e-3


def test_episodes_in_flight_are_capped(client, sync):
    running, most = set(), []

    async def episode(conversation, row):
        running.add(conversation)
        most.append(len(running))
        await conversation.generate()
        running.remove(conversation)
        return 0

    with RolloutStream(client, ROWS, episode=episode, max_episodes=4, **SHORT) as stream:
        stream.evaluate(ROWS, n=3)
    assert len(most) == 30 and max(most) == 4


def test_versions_come_from_the_servers(server, client, policy):
    with RolloutClient(server.url) as other:
        sync = WeightSync(other, policy, "tensor")
        finished = FinishedGroups()
        with RolloutStream(client, ROWS, parity, max_staleness=2, keep=finished, **SHORT) as stream:
            stream.next_batch(groups=2)
            finished.wait_for(6)
            sync.push()
            batch = stream.next_batch(groups=2)
            assert (batch.version, batch.stats["staleness_max"]) == (1, 1)
            for _ in range(3):
                nudge(policy)
                sync.push()
            batch = stream.next_batch(groups=2)
            assert batch.version == 4 and batch.versions[batch.loss_mask].unique().tolist() == [4]
            assert batch.compare(trainer_logprobs(policy, batch)) < 1e-3
            sync.push()
            assert stream.evaluate(ROWS[:2]).version == 5


def test_with_auto_truncate_a_sample_holds_what_the_server_saw(a):
    long, fitting = random_ids(100), random_ids(60)
    with (
        Server(a.path, "--allow-auto-truncate", "--context-length", "64") as server,
        RolloutClient(server.url) as client,
    ):
        cut, clipped = client.generate_many([long, fitting], max_new_tokens=9, ignore_eos=True)
        assert (cut.prompt_ids, len(cut.output_ids)) == (long[:63], 1)
        assert (clipped.finish_reason, len(clipped.output_ids)) == ("length", 4)
        with RolloutStream(client, [long, fitting], parity, **ONE) as stream:
            batch = stream.next_batch(groups=2)
    assert batch.input_ids[0, :63].tolist() == long[:63] and batch.input_ids.shape == (2, 64)
    assert batch.compare(trainer_logprobs(a.model, batch)) < 1e-3


def test_an_interrupt_that_is_called_a_length_is_resumed_without_a_limit_too(server, client, a):
    sampling = {"max_new_tokens": None, "ignore_eos": True, "resume": False}
    sample = background.submit(client.generate, [5], **sampling)
    server.await_tokens()
    server.ok("/update_weights_from_disk", model_path=a.path, allow_interrupt=True)
    assert sample.result().finish_reason == "abort"


@pytest.mark.parametrize("processes", [0, 1])
def test_users_code_changes_only_its_own_copy_of_a_row(client, sync, processes):
    rows = [{"input_ids": [5], "tests": [1, 2], "deep": ({"x": torch.zeros(1)},)}]

    async def episode(conversation, row):
        await conversation.generate()
        row["tests"].clear()

    def reward(sample, row):
        sample.output_ids.pop()
        return row["tests"].pop() + row["deep"][0]["x"].add_(1).item()

    options = {"episode": episode, "reward_processes": processes}
    with RolloutStream(client, rows, reward, **options, **SHORT) as stream:
        batch = stream.next_batch(groups=2)
    assert batch.rewards.tolist() == [3] * 6 and batch.loss_mask.sum() == 36
    assert rows[0]["tests"] == batch.groups[0].data["tests"] == [1, 2]


async def samples_nothing(conversation, row):
    return 1.0


async def samples_no_token(conversation, row):
    await conversation.generate(max_new_tokens=0)


async def generates_twice(conversation, row):
    await asyncio.gather(conversation.generate(), conversation.generate())


async def appends_into_a_reply(conversation, row):
    await asyncio.gather(conversation.generate(), conversation.append([5]))


@pytest.mark.parametrize(
    ("episode", "cause"),
    [
        (samples_nothing, "row 0, sample 0 before it had sampled any token"),
        (samples_no_token, "before it had sampled any token"),
        (generates_twice, "cannot generate while"),
        (appends_into_a_reply, "cannot append while"),
    ],
)
def test_an_episode_without_one_sequence_to_train_on_is_an_error(client, sync, episode, cause):
    with (
        RolloutStream(client, ROWS, parity, episode=episode, **ONE) as stream,
        pytest.raises(RolloutError, match=cause),
    ):
        stream.next_batch(groups=1)


def test_settings_that_would_empty_the_loss_mask_are_refused(server, client, policy):
    with pytest.raises(ValueError, match="max_new_tokens"):
        RolloutStream(client, ROWS, parity, max_new_tokens=0)
    with pytest.raises(ValueError, match="version must be at least 0"):
        WeightSync(client, policy, version=-1)
    server.ok("/update_weight_version", new_version="-1")
    with RolloutStream(client, ROWS, parity, **SHORT) as stream:
        with pytest.raises(ValueError, match="max_new_tokens"):
            stream.evaluate(ROWS, max_new_tokens=0)
        with pytest.raises(ValueError, match="'-1'"):
            stream.next_batch(groups=1)
        server.ok("/update_weight_version", new_version="3")
        assert stream.next_batch(groups=1).version == 3


def test_an_async_keep_filters(client, sync):
    async def keep(group):
        return group.index % 2

    with RolloutStream(client, ROWS, parity, keep=keep, **ONE) as stream:
        assert [group.index for group in stream.next_batch(groups=3).groups] == [1, 3, 5]


def test_after_an_error_the_stream_goes_on_and_has_lost_nothing(client, sync):
    def ids(stream):
        return [stream.next_batch(groups=4).input_ids.tolist() for _ in range(2)]

    with RolloutStream(client, ROWS, parity, **SHORT) as stream:
        unbroken = ids(stream)
    is_down = True
    with RolloutStream(client, ROWS, lambda *_: 1 / (not is_down), **SHORT) as stream:
        with pytest.raises(RolloutError, match="ZeroDivisionError"):
            stream.next_batch(groups=4)
        is_down = False
        assert ids(stream) == unbroken


def test_an_unusable_row_is_raised_once_and_the_stream_goes_on(client, sync):
    rows = iter([[5] * 70000, [6], [8]])
    with RolloutStream(client, rows, parity, **ONE) as stream:
        with pytest.raises(ValueError, match=r'row 0: its 70000 tokens.*on_error="drop"'):
            stream.next_batch(groups=2)
        assert [group.index for group in stream.next_batch(groups=2).groups] == [1, 2]
        assert stream.position()["unconsumed"] == []


def test_unusable_rows_are_dropped_up_to_their_share_of_a_large_batch(client, sync, caplog):
    async def episode(conversation, row):
        await conversation.append(row["document"])
        await conversation.generate()

    rows = [{"input_ids": [5], "document": [6] * (1 if k % 12 else 99)} for k in range(12)]
    options = {"episode": episode, "max_episode_tokens": 20, "on_error": "drop"}
    with RolloutStream(client, rows, parity, **options, **ONE) as stream:
        assert stream.next_batch(groups=143).stats["groups_failed"] == 13
    assert "row 0: what its episode appends" in caplog.text


@pytest.mark.parametrize(
    ("addition", "turns"),
    [
        ("", 2),
        ([], 2),
        ("half a pair: \ud83d", 2),
        ([{"role": "tool", "content": None}], 2),
        ([{"role": "tool", "content": {"rows": 3}}], 2),
        ([{"role": "tool", "content": "\udc80"}], 2),
        ([{"role": "tool", "content": [{"\udc80": 1, "type": "hit"}, 2]}], 2),
        ([{"role": "tool", "content": "x" * 70000}], 1),
        ([{"role": "tool", "content": "x" * (2**22 + 1)}], 1),
        ("x" * (2**26 + 1), 1),
    ],
    ids=range(10),
)
def test_odd_tool_results_are_ordinary(client, sync, policy, addition, turns):
    async def episode(conversation, row):
        await conversation.generate()
        await conversation.append(addition)
        await conversation.generate()

    with RolloutStream(client, ROWS, parity, episode=episode, **ONE) as stream:
        batch = stream.next_batch(groups=1)
    assert batch.loss_mask.sum() == 6 * turns
    assert batch.compare(trainer_logprobs(policy, batch)) < 1e-3


@pytest.mark.parametrize("route", ["/pause_generation", "/release_memory_occupation"])
def test_a_new_trainer_takes_over_what_a_dead_one_left(server, client, policy, a, route):
    server.ok(route)
    if route == "/pause_generation":  # and half an update, which continuing would have switched to
        half = dict(list(a.weights.items())[:2])
        assert server.upload(half, "/update_weights_from_tensor").is_success
    held = server.start_held([5], max_new_tokens=2)
    WeightSync(client, policy, "tensor", version=9)
    assert server.info()["state"] == "serving" and held.result()
    assert client.generate([5]).weight_version == "9"


def test_a_trainer_s_own_pause_stays(server, client, policy):
    with client.paused():
        WeightSync(client, policy, "tensor")
        assert server.info()["state"] == "paused"


def test_a_long_wait_says_what_it_waits_for(server, policy, caplog, monkeypatch):
    for module in ("trainer_bridge.stream.stream", "rollout.client.monitor"):
        monkeypatch.setattr(f"{module}.LONG_WAIT_SECONDS", 0.1)
    with RolloutClient(server.url, timeout=2) as client:
        WeightSync(client, policy, "tensor")
        server.ok("/pause_generation")
        with (
            RolloutStream(client, ROWS, parity, batch_timeout=1.5, **ONE) as stream,
            caplog.at_level(logging.WARNING),
            pytest.raises(RolloutError, match=r"batch_timeout.*row is 0.* is paused"),
        ):
            stream.next_batch(groups=2)
    assert f"oldest unfinished row is 0; {server.url} is paused" in caplog.text
    assert f"no reply for 0.1 seconds: {server.url} is paused" in caplog.text


def test_a_figure_that_is_not_finite_shows_in_the_log(client, sync, tmp_path):
    with RolloutStream(client, ROWS, parity, **SHORT) as stream, RunLog(tmp_path) as log:
        batch = stream.next_batch(groups=1)
        batch.compare(batch.logprobs)
        batch.compare(batch.logprobs * torch.nan)
        assert math.isnan(log.step(0, batch, loss=math.inf)["logprob_gap"])
    line = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert line["not_finite"] == {"logprob_gap": "nan", "loss": "inf"}


@pytest.mark.slow
def test_wandb_does_not_keep_a_killed_run_s_steps(client, sync, tmp_path):
    with RolloutStream(client, ROWS, parity, **SHORT) as stream:
        batch = stream.next_batch(groups=1)

    import wandb

    def train(steps, resume_at, figure):
        board = {"project": "test", "id": "mine", "resume": "allow"}
        with RunLog(tmp_path, resume_at=resume_at, wandb=board) as log:
            for step in steps:
                log.step(step, batch, **{f"{figure}_{step}": 1})
            return wandb.run.id

    assert train(range(3), None, "first") == "mine"
    second = train(range(2, 4), 2, "second")
    assert second != "mine" and train(range(4, 5), 4, "third") == second
    stored = b"".join(
        path.read_bytes() for path in tmp_path.glob(f"wandb/offline*/*{second}.wandb")
    )
    assert b"first_1" in stored and b"second_2" in stored and b"first_2" not in stored


def test_a_batch_is_offered_exactly_when_no_other_group_must_expire():
    generator = random.Random(0)
    offered = 0
    for _ in range(2000):
        size, pending, entries = generator.randint(1, 3), PendingGroups(), []
        for number in range(generator.randint(1, 3 * size)):
            oldest, is_finished = generator.randint(3, 5), generator.random() < 0.7
            entries.append((oldest, not is_finished, number))
            pending.add(number, oldest, None)
            if is_finished:
                pending.finish(SimpleNamespace(id=number), oldest)
        chosen = sorted(each for each in entries if not each[1])[:size]
        rest = sorted(set(entries) - set(chosen))
        # At version 5 with a staleness of 2, later batches come at versions 6, 7 and so on.
        is_safe = all(6 + place // size - oldest <= 2 for place, (oldest, *_) in enumerate(rest))
        is_best = [each[0] for each in chosen] == [each[0] for each in sorted(entries)[:size]]
        assert pending.has_batch(size, 3) == (len(chosen) == size and (is_safe or is_best))
        if pending.has_batch(size, 3):
            offered += 1
            assert [group.id for group in pending.take(size)] == sorted(x[2] for x in chosen)
    assert 500 < offered < 1500
