"""Several rewards, group rewards, failures, and the gap of a batch whose tokens are all stale."""

import json
import statistics
from collections import Counter
from functools import partial

import pytest

import rollout
from tests.support.server import ENDLESS, Server, background, wait_until
from tests.support.training import ROWS, SHORT, FinishedGroups, nudge, parity, trainer_logprobs
from trainer_bridge import RolloutStream, RunLog, WeightSync

DROP = {"on_error": "drop", "error_retries": 1, "shuffle": False}


@pytest.fixture
def sync(client, policy):
    return WeightSync(client, policy, "tensor")


@rollout.group_reward
async def rank(samples, row):
    firsts = [sample.output_ids[0] for sample in samples]
    return [{"score": sorted(firsts).index(each), "judge": "me", "first": each} for each in firsts]


def only_even_rows(sample, row):
    return None if row["level"] % 2 else 10


@pytest.mark.parametrize("processes", [0, 1])
def test_parts_weights_groups_and_figures(client, sync, tmp_path, processes):
    rewards = {"odd": parity, "even": only_even_rows, "rank": rank}
    options = {"reward_weights": {"even": 0.2}, "reward_processes": processes, "shuffle": False}
    with (
        RolloutStream(client, ROWS, rewards, **options, **SHORT) as stream,
        RunLog(tmp_path) as log,
    ):
        line = log.step(0, batch := stream.next_batch(4))
    firsts = batch.input_ids[batch.loss_mask][::6].view(4, 3).tolist()
    expected = [
        first % 2 + 2 * (1 - row % 2) + sorted(own).index(first)
        for row, own in enumerate(firsts)
        for first in own
    ]
    assert batch.rewards.tolist() == expected and line["reward/even"] == 10
    assert line["reward/rank/first"] == pytest.approx(
        statistics.fmean(map(statistics.fmean, firsts))
    )
    last = json.loads((tmp_path / "samples/000000.jsonl").read_text().splitlines()[-1])
    assert last["reward_parts"]["even"] is None and last["reward"] == expected[-1]
    assert last["reward_figures"] == {"rank/judge": "me", "rank/first": firsts[3][2]}


@pytest.mark.parametrize(
    ("reward", "options", "cause"),
    [
        ({"a": lambda *_: None}, {}, "none of them applies"),
        ({"a": parity, "b": lambda *_: "1"}, {}, "'b' returned '1'"),
        (lambda *_: {"right": 1}, {}, "the dict's `reward`"),
        (rollout.group_reward(lambda *_: [1]), {}, "each of its 3 samples"),
        ({"a": parity}, {"reward_weights": {"b": 1}}, "no reward is named 'b'"),
        ([parity], {}, "several go into a dict"),
        (parity, {"on_error": "zero"}, "on_error"),
    ],
)
def test_mistakes_are_named(client, sync, reward, options, cause):
    with (
        pytest.raises(rollout.RolloutError, match=cause),
        RolloutStream(client, ROWS, reward, **options, **SHORT) as stream,
    ):
        stream.next_batch(1)


def test_failures_are_retried_and_then_dropped_and_counted(client, sync):
    tries = Counter()

    def fails(kind, row, seed):
        tries[kind, seed] += 1
        level = row["level"] - 2 * (kind == "episode")
        return level == 1 or (level == 0 and tries[kind, seed] == 1)

    async def episode(conversation, row):
        reply = await conversation.generate()
        assert not fails("episode", row, reply.sampling_seed)

    def reward(sample, row):
        return 1 / (not fails("reward", row, sample.sampling_seed))

    rows = [*ROWS[:4], {"input_ids": [10**6]}, {"prompt": ""}, *ROWS[6:]]
    with RolloutStream(client, rows, reward, episode=episode, **DROP, **SHORT) as stream:
        batch = stream.next_batch(4)
        assert [group.index for group in batch.groups] == [0, 2, 6, 7]
        assert batch.stats["groups_failed"] == 4 and batch.rewards.tolist() == [1] * 12
        assert stream.position()["unconsumed"] == [] and max(tries.values()) == 2
        assert stream.evaluate(rows[4:8]).stats["groups_failed"] == 2


def test_too_many_failures_end_the_run(client, sync):
    options = DROP | {"error_retries": 0, "max_error_share": 0.05}
    with (
        RolloutStream(client, ROWS, lambda *_: 1 / 0, **options, **SHORT) as stream,
        pytest.raises(rollout.RolloutError, match=r"6 of the last .*max_error_share.*ZeroDivision"),
    ):
        stream.next_batch(2)


def test_every_step_of_an_asynchronous_run_has_a_gap(client, sync, policy):
    options = {"max_staleness": 2, "temperature": 0.7, "keep": (finished := FinishedGroups())}
    with RolloutStream(client, ROWS, parity, **options, **SHORT) as stream:
        for step in range(4):
            batch = stream.next_batch(2)
            assert not step or batch.versions.max() < batch.version
            gaps = [
                part.compare(trainer_logprobs(policy, part, 0.7)) for part in batch.micro_batches(2)
            ]
            assert max(gap for gap in gaps if gap is not None) < 1e-3
            finished.wait_for(2 * step + 6)
            nudge(policy)
            assert batch.compare(trainer_logprobs(policy, batch, 0.7)) > 0.01
            sync.push()


def test_the_gap_is_taken_past_what_an_episode_appends(client, sync, policy):
    async def episode(conversation, row):
        await conversation.append([5] * 300)
        await conversation.generate()
        return 1

    options = SHORT | {"max_staleness": 1, "logit_bias": {"7": 1}, "episode": episode}
    options["keep"] = finished = FinishedGroups()
    with RolloutStream(client, ROWS, {"odd": parity}, **options) as stream:
        with pytest.warns(UserWarning, match="replaces all"):
            stream.next_batch(2)
            finished.wait_for(4)
        sync.push()
        batch = stream.next_batch(2)
        assert batch.versions.max() < batch.version
        with pytest.warns(UserWarning, match="unmasked_logprobs"):
            assert batch.compare(trainer_logprobs(policy, batch, 1.0)) < 1e-3


class Judge:
    @rollout.group_reward
    async def by_method(self, samples, row, value=1):
        return [value] * len(samples)

    @rollout.group_reward
    def __call__(self, samples, row):
        return [2] * len(samples)


@pytest.mark.parametrize("processes", [0, 1])
def test_a_group_reward_may_be_a_method_or_a_partial(client, sync, processes):
    rewards = {"a": Judge().by_method, "b": Judge(), "c": partial(Judge().by_method, value=4)}
    with RolloutStream(client, ROWS, rewards, reward_processes=processes, **SHORT) as stream:
        assert set(stream.next_batch(1).rewards.tolist()) == {7}


@pytest.mark.slow
def test_scoring_skips_the_queue_and_sampling_may_not(a):
    with Server(a.path, "--max-running-requests", "1") as server:
        for count, rid in enumerate("ab", 1):
            background.submit(
                server.post, "/generate", input_ids=[5], rid=rid, sampling_params=ENDLESS
            )
            wait_until(lambda count=count: server.info()["num_reqs"] == count)
        body = {"input_ids": [5, 6], "skip_queue": True}
        assert "skip_queue" in server.post("/generate", **body).text
        scored = background.submit(
            server.ok, "/generate", **body, sampling_params={"max_new_tokens": 0}
        )
        wait_until(lambda: server.info()["num_reqs"] == 3)
        server.ok("/abort_request", rid="a")
        scored.result()
        assert server.info()["num_reqs"] == 1
        server.ok("/abort_request", abort_all=True)
