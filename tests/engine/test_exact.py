"""The same bits, whatever else happens. One equality per cause, so that a failure names it."""

import os

import pytest

from rollout.kernels.cpu.vector import MULTIPLIES_PAIRS
from rollout.protocol.messages import Logprobs
from tests.support.device import ON_GPU, cpu_only
from tests.support.local import Local, ids
from tests.support.models import make_model, random_ids, save_model

PROMPTS = [random_ids(70) + random_ids(length, seed=length) for length in (0, 1, 10, 26, 58, 131)]
WANTED = Logprobs(top=3, ids=(4, 9))
PARAMS = [
    {"temperature": 0},
    {"temperature": 0.7, "top_p": 0.9},
    {"top_k": 20, "min_p": 0.05},
    {"frequency_penalty": 0.5, "presence_penalty": 0.3, "repetition_penalty": 1.2},
    {"logit_bias": {7: 2.0}},
    {},
]
LENGTH = 150


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    windowed = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
    model = make_model("qwen3", head_dim=24, **windowed).bfloat16()
    return save_model(model, tmp_path_factory.mktemp("exact"))


def submit(local, index, earlier=(), logprobs=WANTED):
    params = PARAMS[index] | {"sampling_seed": index, "max_new_tokens": LENGTH - len(earlier)}
    return local.submit(PROMPTS[index] + ids(earlier), logprobs, len(earlier), **params)


def together(local):
    keys = [submit(local, index) for index in range(len(PROMPTS))]
    local.run()
    return [local.tokens[key] for key in keys]


@pytest.fixture(scope="module")
def alone(path):
    local, samples = Local(path, disable_radix_cache=True, speculative_algorithm="NONE"), []
    for index in range(len(PROMPTS)):
        key = submit(local, index)
        local.run()
        samples.append(local.tokens[key])
    assert all(len(sample) == LENGTH for sample in samples)
    return samples


def test_batched(path, alone):
    assert together(Local(path, disable_radix_cache=True, threads=1)) == alone


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_two_threads(path, alone):
    assert together(Local(path, disable_radix_cache=True, threads=2)) == alone


def test_cached(path, alone):
    local = Local(path)
    assert together(local) == alone
    local.last.clear()
    assert together(local) == alone
    assert all(output.cached_tokens >= 64 for output in local.last.values())


@pytest.mark.parametrize("budget", [1, 7, 33])
def test_chunked(path, alone, budget):
    assert together(Local(path, chunked_prefill_size=budget)) == alone


@pytest.mark.parametrize("without_cache", [False, True])
def test_preempted(path, alone, without_cache):
    local = Local(path, max_total_tokens=400, disable_radix_cache=without_cache)
    assert together(local) == alone
    assert local.core.scheduler.totals.preemptions > 0


def test_interrupted_and_resumed_elsewhere(path, alone):
    engines, samples, rounds = [Local(path), Local(path)], [[] for _ in PROMPTS], 0
    while unfinished := [index for index, made in enumerate(samples) if len(made) < LENGTH]:
        local, rounds = engines[rounds % 2], rounds + 1
        keys = {index: submit(local, index, samples[index]) for index in unfinished}
        local.run(steps=23)
        local.core.interrupt()
        local.run()
        for index, key in keys.items():
            samples[index] += local.tokens[key]
    assert rounds > 5
    assert samples == alone


def test_prompt_scores(path):
    results = []
    for local in (Local(path), Local(path, chunked_prefill_size=5)):
        for _ in range(2):  # the second time, the prompt's pages are in the cache
            key = local.submit(PROMPTS[-1], Logprobs(prompt_start=40), max_new_tokens=0)
            local.run()
            results.append(local.scores[key])
    assert len(results[0]) == len(PROMPTS[-1]) - 41
    assert all(scores == results[0] for scores in results)


def test_a_group_that_arrives_at_once_computes_its_prompt_once(a):
    local, prompt = Local(a.path), random_ids(16 * 6 + 3)
    for seed in range(8):
        local.submit(prompt, max_new_tokens=1, sampling_seed=seed)
    local.run(steps=2)  # the second collects the first on a GPU, and copies its last page on a CPU
    assert len(local.last) == 8
    assert local.core.scheduler.totals.computed_tokens == 16 * 6 + 3 + 7 * (3 if ON_GPU else 1)


def test_scoring_never_holds_logits_for_a_whole_prompt(path):
    local, heights = Local(path, chunked_prefill_size=-1), []
    model = local.core.runner.model
    logits = model.logits
    model.logits = lambda hidden: heights.append(len(hidden)) or logits(hidden)
    local.generate(random_ids(2000), logprobs=Logprobs(prompt_start=0), max_new_tokens=0)
    assert sum(heights) == 1999
    assert max(heights) <= 64


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@cpu_only
def test_fused_layers_give_the_bits_of_separate_calls(path, a, family):
    fused, separate = (Local(a.path if family == "llama" else path) for _ in range(2))
    assert fused.core.runner.model._fused
    separate.core.runner.model._fused = None
    assert together(fused) == together(separate)


def test_dtype_bfloat16_is_exact_in_its_own_arithmetic(path, alone):
    """A CPU without the instructions keeps float32, and so the same bits as by default."""
    plain = Local(path, dtype="bfloat16", disable_radix_cache=True, speculative_algorithm="NONE")
    own = []
    for index in range(len(PROMPTS)):
        key = submit(plain, index)
        plain.run()
        own.append(plain.tokens[key])
    assert together(Local(path, dtype="bfloat16", chunked_prefill_size=33)) == own
    assert (own != alone) == (MULTIPLIES_PAIRS and not ON_GPU)
    assert abs(own[0][0].logprob - alone[0][0].logprob) < 0.05
