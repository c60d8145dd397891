import pytest
import torch

import rollout
from tests.support.device import DEVICE_SETTINGS
from tests.support.models import gap, logprobs_of, random_ids
from tests.support.server import ENDLESS, pairs, wait_until

PROMPT = random_ids(30)
FIXED = rollout.SamplingParams(max_new_tokens=12, ignore_eos=True, sampling_seed=4)


@pytest.fixture(scope="module")
def engine(a):
    with rollout.Engine(
        model_path=a.path, threads=1, max_total_tokens=262144, **DEVICE_SETTINGS
    ) as running:
        yield running
    with pytest.raises(rollout.RolloutError, match="closed"):
        running.generate("too late")


def test_the_engine_gives_what_the_server_gives(engine, server, a):
    engine.update_weights(a.path)
    (sample,) = engine.generate(torch.tensor(PROMPT), FIXED, score_prompt=True)
    reply = server.generate(PROMPT, max_new_tokens=12, ignore_eos=True, sampling_seed=4)
    assert (sample.output_ids, sample.logprobs, sample.text) == (*pairs(reply), reply["text"])
    assert gap(sample.prompt_logprobs, logprobs_of(a.model, PROMPT[:1], PROMPT[1:])) < 1e-3
    assert engine.weights_checksum() == server.checksum()
    prompts = ["text", [{"role": "user", "content": "hi"}], PROMPT]
    assert len(engine.generate(prompts, FIXED, n=2)) == 6


def test_interrupts_and_updates(engine, b):
    running = engine.submit(PROMPT, **ENDLESS)
    engine.generate([5], FIXED)
    assert engine.update_weights(b.model.state_dict(), weight_version="b", in_flight="keep") == "b"
    (after,) = engine.generate(PROMPT, FIXED)
    assert engine.interrupt() == 1
    (sample,) = running.result()
    assert sample.finish_reason == "abort" and sample.versions[0] != sample.versions[-1] == "b"
    assert gap(after.logprobs, logprobs_of(b.model, PROMPT, after.output_ids)) < 1e-3


def test_cancelling_ends_the_request(engine):
    running = engine.submit(PROMPT, **ENDLESS)
    engine.generate([5], FIXED)
    running.cancel()
    wait_until(lambda: not engine._frontend.requests)
    assert engine.interrupt() == 0


def test_bad_arguments_are_named(engine, tmp_path):
    with pytest.raises(ValueError, match="top_p"):
        engine.generate(PROMPT, rollout.SamplingParams(top_p=2))
    with pytest.raises(ValueError, match="missing"):
        engine.update_weights({"model.norm.weight": torch.ones(64)})
    with pytest.raises(ValueError, match="thread"):
        rollout.Engine(model_path="any", thread=1)
    with pytest.raises(ValueError, match=r"config\.json"):
        rollout.Engine(model_path=tmp_path)


@pytest.mark.parametrize("option", [{"sampling_defaults": "model"}, {"port": 1}, {"max_n": 2}])
def test_a_setting_that_only_a_server_reads_is_refused(a, option):
    (name,) = option
    with pytest.raises(ValueError, match=f"{name} has no effect"):
        rollout.Engine(model_path=a.path, **option)
    with pytest.raises(ValueError, match=f"{name} has no effect"):
        rollout.Engine(rollout.Settings(model_path=a.path, **option))
