"""What a short pool wastes, the order of admission, and the copy of a prompt's partial page."""

import pytest

from benchmarks import scheduling
from rollout.engine.scheduling.core import EngineCore
from rollout.engine.scheduling.kv.snapshots import Snapshots
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.protocol.messages import Request
from rollout.protocol.sampling import SamplingParams
from tests.support.fake_runner import FakeRunner
from tests.support.families import EXPERT_FAMILIES
from tests.support.local import Local, ids, values
from tests.support.models import gap, logprobs_of, make_model, random_ids, save_model


@pytest.mark.parametrize("share", [2, 4])
def test_a_short_pool_wastes_little_without_reserving_the_longest_output(share):
    lengths = scheduling.output_lengths(32, 400, seed=2)
    pages = scheduling.run(lengths).pages // share
    waste, steps, _ = scheduling.run(lengths, pages)
    assert waste < 1.35
    groups_if_reserved = pages * 16 // (1024 + 8 * 2048)
    assert steps < sum(lengths) / (8 * groups_if_reserved) / 2


@pytest.mark.parametrize("side", [None, Snapshots(64)])
def test_a_shortage_of_slots_never_computes_a_prompt_twice(side):
    lengths = scheduling.output_lengths(48, 200, seed=0)
    assert scheduling.run(lengths, 3000, slots=16, side=side).waste < 1.05


def test_a_short_group_is_not_starved_by_long_ones_that_keep_coming():
    core = EngineCore(FakeRunner(2000), Scheduler(2000, 200, max_running=2))
    ended, keys = set(), iter(range(10**6))

    def submit(prompt, length):
        own = [next(keys) for _ in range(4)]
        core.submit([Request(key, [prompt], SamplingParams(), key, length) for key in own])
        return own

    submit(1, 9)
    short = submit(2, 1)
    core.abort([short.pop()])
    for step in range(200):
        submit(3 + step % 50, 9)
        core.step()
        ended |= {output.key for output in core.take_outputs()}
    assert ended >= set(short)


def test_a_group_starts_together_but_a_stream_of_one_prompt_starves_no_other():
    core = EngineCore(FakeRunner(200), Scheduler(100, 200, max_running=1))
    prompts = [[5], [6]] * 2 + [[5]] * 30
    core.submit([Request(key, own, SamplingParams(), key, 1) for key, own in enumerate(prompts)])
    while core.can_step:
        core.step()
    order = [prompts[output.key][0] for output in core.take_outputs()]
    assert order == [5] * 16 + [6] * 2 + [5] * 16


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_group_computes_its_prompt_s_partial_page_once(family, tmp_path):
    path = save_model(make_model(family, **EXPERT_FAMILIES.get(family, {})), tmp_path)
    prompt, local = random_ids(45), Local(path, speculative_algorithm="NONE")
    keys = [local.submit(prompt, sampling_seed=seed, max_new_tokens=5) for seed in range(4)]
    local.run()
    assert local.core.scheduler.totals.computed_tokens == 44 + 4 * 5
    alone = Local(path, disable_radix_cache=True)
    for seed, key in enumerate(keys):
        assert local.tokens[key] == alone.generate(prompt, sampling_seed=seed, max_new_tokens=5)


@pytest.mark.slow
def test_bfloat16_kv_is_exact_across_batching_caching_and_resuming(a):
    prompt, local = random_ids(77), Local(a.path, kv_cache_dtype="bfloat16", chunked_prefill_size=9)
    keys = [local.submit(prompt, sampling_seed=seed) for seed in range(5)]
    local.run()
    alone = Local(a.path, kv_cache_dtype="bfloat16", disable_radix_cache=True)
    for seed, key in enumerate(keys):
        tokens = local.tokens[key]
        assert tokens == alone.generate(prompt, sampling_seed=seed)
        options = {"resumed": 10, "sampling_seed": seed, "max_new_tokens": 14}
        assert tokens[10:] == alone.generate(prompt + ids(tokens[:10]), **options)
        assert 1e-5 < gap(values(tokens), logprobs_of(a.model, prompt, ids(tokens))) < 0.1
