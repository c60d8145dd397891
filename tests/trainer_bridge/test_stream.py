import asyncio
import json
import math
import threading

import pytest
import torch

from rollout import RolloutError
from tests.support.server import Server, wait_until
from tests.support.training import ROWS, SHORT, FinishedGroups, nudge, parity, trainer_logprobs
from trainer_bridge import RolloutClient, RolloutStream, RunLog, WeightSync


async def leave(*_):
    raise SystemExit


@pytest.fixture
def sync(client, policy):
    return WeightSync(client, policy, "tensor")


def test_a_synchronous_batch_lines_up_with_the_trainer(client, sync, policy):
    with RolloutStream(client, ROWS, parity, temperature=0.7, **SHORT) as stream:
        for version in range(3):
            batch = stream.next_batch(groups=4)
            assert batch.versions[batch.loss_mask].unique().tolist() == [version]
            assert (
                batch.loss_mask.sum(1).tolist() == [6] * 12
                and batch.finish_reasons == ["length"] * 12
            )
            assert batch.group_ids.tolist() == [4 * version + row // 3 for row in range(12)]
            assert batch.rewards.tolist() == (batch.input_ids[batch.loss_mask][::6] % 2).tolist()
            parts = batch.micro_batches(5)
            assert sorted(torch.cat([part.rows for part in parts]).tolist()) == list(range(12))
            assert max(part.compare(trainer_logprobs(policy, part, 0.7)) for part in parts) < 1e-3
            nudge(policy)
            assert batch.compare(trainer_logprobs(policy, batch, 0.7)) > 0.01
            sync.push()


def test_generation_runs_ahead_by_the_bound_and_no_further(server, client, sync):
    def made():
        return server.info()["totals"]["output_tokens"] - before

    before = server.info()["totals"]["output_tokens"]
    with RolloutStream(client, ROWS, parity, max_staleness=2, **SHORT) as stream:
        for step in range(5):
            batch = stream.next_batch(groups=2)
            wait_until(lambda step=step: made() >= (step + 3) * 2 * 18)
            assert stream.position()["issued"] == (step + 3) * 2 and made() == (step + 3) * 2 * 18
            assert batch.stats["staleness_max"] == min(step, 2)
            sync.push()


@pytest.mark.parametrize("drop_stale", [False, True])
def test_a_group_about_to_expire_is_awaited_or_dropped_and_counted(client, sync, drop_stale):
    gate = threading.Event()

    def slow_for_the_first(sample, row):
        return 1 if row["level"] else gate.wait()

    options = {"max_staleness": 1, "drop_stale": drop_stale, "shuffle": False}
    options["keep"] = finished = FinishedGroups()
    with RolloutStream(client, ROWS, slow_for_the_first, **options, **SHORT) as stream:
        assert 0 not in stream.next_batch(groups=2).group_ids
        sync.push()
        if not drop_stale:
            finished.wait_for(5)
            threading.Timer(0.2, gate.set).start()
        assert (0 in stream.next_batch(groups=2).group_ids) != drop_stale
        sync.push()
        last = stream.next_batch(groups=2)
        assert last.stats["groups_dropped"] == drop_stale and last.stats["staleness_max"] <= 1
        gate.set()


def test_extra_pushes_never_make_a_sample_too_stale_or_lose_a_prompt(client, sync):
    with RolloutStream(client, ROWS, parity, max_staleness=1, **SHORT) as stream:
        seen = []
        for _ in range(5):
            batch = stream.next_batch(groups=2)
            seen += [group.id for group in batch.groups]
            assert batch.stats["staleness_max"] <= 1
            for _ in range(3):
                sync.push()
        position = stream.position()
    assert sorted(seen + position["unconsumed"]) == list(range(position["issued"]))


def test_filtering_replaces_groups_and_raises_if_it_never_ends(client, sync):
    def varied(group):
        return len(set(group.rewards)) > 1

    with RolloutStream(
        client, ROWS, lambda s, row: parity(s, row) * (row["level"] % 2), keep=varied, **SHORT
    ) as stream:
        batch = stream.next_batch(groups=6)
        assert all(map(varied, batch.groups)) and batch.stats["groups_filtered"] >= 5
        assert batch.stats["equal_reward_groups"] > 0.4
    with (
        RolloutStream(client, ROWS, lambda *_: 0, keep=varied, max_filtered=20, **SHORT) as stream,
        pytest.raises(RolloutError, match="20 groups in a row"),
    ):
        stream.next_batch(groups=2)


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: threading.Event().wait(30), "took over 0.3 seconds"),
        (lambda *_: asyncio.sleep(30), "took over 0.3 seconds"),
        (leave, "SystemExit"),
        (lambda *_: None, "returned None"),
        (lambda *_: math.nan, "returned nan"),
    ],
)
def test_a_broken_reward_is_never_a_score(client, sync, reward, cause):
    with (
        RolloutStream(client, ROWS, reward, reward_timeout=0.3, **SHORT) as stream,
        pytest.raises(RolloutError, match=rf"{cause}.* on row \d"),
    ):
        stream.next_batch(groups=1)


def test_a_saved_position_reissues_what_was_not_consumed(client, sync):
    def take(stream, batches):
        groups = [group for _ in range(batches) for group in stream.next_batch(groups=3).groups]
        return {g.id: (g.index, [s.output_ids for s in g.samples]) for g in groups}

    with RolloutStream(client, ROWS, parity, **SHORT) as stream:
        unbroken = take(stream, 7)
    assert (
        sorted(unbroken[n][0] for n in range(10))
        == list(range(10))
        != [unbroken[n][0] for n in range(10)]
    )
    assert len({str(samples) for _, samples in unbroken.values()}) == 21  # epochs differ in seeds
    with RolloutStream(client, ROWS, parity, max_staleness=3, **SHORT) as stream:
        first, saved = take(stream, 1), json.loads(json.dumps(stream.position()))
    assert len(saved["unconsumed"]) == 9 and saved["format_version"] == 1
    with RolloutStream(client, ROWS, parity, position=saved, **SHORT) as stream:
        assert first | take(stream, 6) == unbroken
    with pytest.raises(ValueError, match="rows 10, not 9"):
        RolloutStream(client, ROWS[1:], parity, position=saved)


def test_evaluation_is_on_one_version_and_repeats(client, sync):
    with RolloutStream(client, ROWS, parity, max_staleness=2, **SHORT) as stream:
        stream.next_batch(groups=2)
        sync.push()
        first, again = stream.evaluate(ROWS[:5]), stream.evaluate(ROWS[:5])
        assert len(first) == 5 and first.versions[first.loss_mask].unique().tolist() == [1]
        assert torch.equal(first.input_ids, again.input_ids)


def test_episodes_end_by_themselves_by_their_budget_or_by_their_timeout(client, sync, policy):
    async def episode(conversation, row):
        while True:
            await conversation.generate()
            await conversation.append([9, 9])
            if row["level"] == 0:
                return 5.0
            if row["level"] == 1:
                await asyncio.Event().wait()

    options = {"episode": episode, "max_episode_tokens": 20, "episode_timeout": 2, "shuffle": False}
    with RolloutStream(client, ROWS, lambda *_: -1, **options, **SHORT | {"n": 1}) as stream:
        batch = stream.next_batch(groups=3)
    assert batch.rewards.tolist() == [5, -1, -1]
    assert batch.finish_reasons == ["length", "timeout", "length"]
    assert batch.loss_mask.sum(1).tolist() == [6, 6, 16]
    assert batch.compare(trainer_logprobs(policy, batch)) < 1e-3


@pytest.mark.slow
def test_with_no_current_server_next_batch_pushes_again_or_raises(a, policy):
    with Server(a.path) as first, RolloutClient(first.url, timeout=3) as client:
        WeightSync(client, policy)
        with RolloutStream(client, ROWS, parity, **SHORT) as stream:
            stream.next_batch(groups=2)
            first.kill()
            with Server(a.path, port=first.port):  # unnoticed, and also labelled "0"
                batch = stream.next_batch(groups=2)
                assert batch.version == 0 and batch.compare(trainer_logprobs(policy, batch)) < 1e-3
            with pytest.raises(RolloutError, match="no server was usable"):
                stream.next_batch(groups=2)


def test_the_log_holds_figures_and_samples_also_in_wandb(client, sync, policy, tmp_path):
    with (
        RolloutStream(client, ROWS, parity, **SHORT) as stream,
        RunLog(tmp_path, wandb={"project": "test"}) as log,
    ):
        for step in range(3):
            batch = stream.next_batch(groups=2)
            if step:
                batch.compare(trainer_logprobs(policy, batch))
            log.step(step, batch, sync.push(), my_loss=0.5)
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    samples = [
        json.loads(line) for line in (tmp_path / "samples/000002.jsonl").read_text().splitlines()
    ]
    assert lines[0]["logprob_gap"] is None and lines[2]["logprob_gap"] < 1e-3
    assert lines[2]["reward"] == sum(sample["reward"] for sample in samples) / 6
    assert lines[2]["logprob_mean"] == pytest.approx(sum(sum(s["logprobs"]) for s in samples) / 36)
    assert all(s["data"] == {"level": s["index"]} and s["weight_version"] == "2" for s in samples)
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert all(
        key.encode() in stored.read_bytes() for key in ("my_loss", "stall_seconds", "samples")
    )

    with pytest.raises(ValueError, match="another run"):
        RunLog(tmp_path)
    RunLog(tmp_path, resume_at=1)
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 1
    assert [path.name for path in (tmp_path / "samples").iterdir()] == ["000000.jsonl"]


def test_an_episode_that_the_servers_starved_is_not_scored(server, client, sync):
    server.ok("/pause_generation")
    threading.Timer(1.5, server.ok, ["/continue_generation"]).start()
    with RolloutStream(client, ROWS, lambda *_: 1, episode_timeout=1, **SHORT) as stream:
        assert stream.next_batch(groups=1).finish_reasons == ["length"] * 3


def test_bad_rows_are_named_at_once(client):
    with pytest.raises(ValueError, match=r"row 10: .* is empty"):
        RolloutStream(client, [*ROWS, {"prompt": ""}], parity)


def test_by_default_a_reply_may_run_to_the_end_of_the_context(a):
    with (
        Server(a.path, "--context-length", "300") as server,
        RolloutClient(server.url) as client,
        RolloutStream(client, [[5]], parity, n=1, ignore_eos=True) as stream,
    ):
        assert stream.next_batch(groups=1).loss_mask.sum() == 299


def test_a_log_never_destroys_what_it_holds(client, sync, tmp_path):
    def held():
        files = [path for path in tmp_path.rglob("*.jsonl")]
        return sorted(line for path in files for line in path.read_bytes().splitlines())

    with RolloutStream(client, ROWS, parity, **SHORT) as stream, RunLog(tmp_path) as log:
        for step in range(2):
            log.step(step, batch := stream.next_batch(groups=1))
        scored = stream.evaluate(ROWS)
        assert log.evaluation(1, scored)["eval/reward"] == scored.stats["reward"]
        before = held()
        with pytest.raises(ValueError, match=r"step 0 already.*log.evaluation"):
            log.step(0, scored)
        with pytest.raises(ValueError, match="own 'reward'"):
            log.step(2, batch, reward=9)
    assert len((tmp_path / "evaluations/eval/000001.jsonl").read_text().splitlines()) == len(ROWS)
    for resume_at, lines in ((1, 1), (0, 0)):
        RunLog(tmp_path, resume_at=resume_at)
        assert held() == before
        assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == lines
    assert (tmp_path / "dropped/2/samples/000000.jsonl").exists()
