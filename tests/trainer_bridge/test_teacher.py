"""A second model's log-probabilities, and an evaluation's own figures."""

import copy

import pytest

from tests.support.models import gap, logprobs_of, random_ids, save_model, tokenizer
from tests.support.server import Server
from tests.support.training import ROWS, SHORT, parity, trainer_logprobs
from trainer_bridge import RolloutClient, RolloutStream, WeightSync


@pytest.fixture
def client(client, a):
    WeightSync(client, a.model, "tensor")
    return client


def test_a_batch_has_the_teacher_s_values(client, server_b, b):
    async def episode(conversation, row):
        await conversation.generate()
        await conversation.append([7, 8])
        await conversation.generate()

    options = SHORT | {"teacher": server_b.url, "episode": episode, "temperature": 0.7}
    with RolloutStream(client, ROWS, **options) as stream:
        batch = stream.next_batch(2)
    for each in (batch, *batch.micro_batches(2)):
        expected = trainer_logprobs(b.model, each, 0.7) * each.loss_mask
        assert (each.teacher_logprobs - expected).abs().max() < 1e-3
    kl = (batch.logprobs - batch.teacher_logprobs).sum() / batch.loss_mask.sum()
    assert batch.stats["teacher_kl"] == pytest.approx(float(kl), abs=1e-4)


def test_scores_reach_the_context_s_last_token_and_another_teacher_is_refused(client, a, tmp_path):
    save_model(a.model, tmp_path)
    (other := copy.deepcopy(tokenizer())).add_tokens(["<think>"])
    other.save_pretrained(tmp_path)
    with Server(tmp_path, "--context-length", "32") as server, RolloutClient(server.url) as teacher:
        for length in (5, 22):
            prompt, output = random_ids(10), random_ids(length, 1)
            expected = logprobs_of(a.model, prompt, output, 0.5)
            assert gap(teacher.score(prompt, output, temperature=0.5), expected) < 1e-3
        with (
            RolloutStream(client, ROWS, teacher=teacher) as stream,
            pytest.raises(ValueError, match="another vocabulary"),
        ):
            stream.check()


def test_an_evaluation_has_pass_at_k_and_a_reward_of_its_own(client):
    with RolloutStream(client, ROWS, parity, **SHORT) as stream:
        batch = stream.evaluate(ROWS, n=4)
        assert batch.stats["pass@1"] == pytest.approx(batch.stats["reward"])
        assert batch.stats["pass@4"] == batch.rewards.view(-1, 4).amax(1).double().mean()
        own = stream.evaluate(ROWS, reward=lambda sample, row: row["level"])
        assert own.rewards.tolist() == list(range(10))
