"""The logic that a GPU needs, run on the CPU: static buffers, padding, and planning ahead."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from checks.driver import start_engine
from checks.shapes import TOY
from rollout.checkpoint.checksum import digest_term
from rollout.engine.execution.runner import Runner
from rollout.engine.process.startup import largest_step
from rollout.engine.scheduling.plan import Chunk, SamplingTask, ScoringTask, SlotBias, SlotHistory
from rollout.engine.weights.staging import Staging
from rollout.kernels import choose_kernels
from rollout.kernels.cpu import CpuKernels
from rollout.kernels.logits import likeliest
from rollout.kernels.triton.launch import Chip, recording
from rollout.models.config import read_spec
from rollout.models.decoder import Decoder
from rollout.protocol.messages import Logprobs
from rollout.protocol.sampling import SamplingParams
from rollout.runtime import cuda
from tests.support.local import Local, update
from tests.support.models import (
    gap,
    logprobs_of,
    make_model,
    random_ids,
    rounded,
    save_model,
    weights_of,
)
from tests.support.server import Server, pairs


def traffic(local):
    """Staggered requests that end by length or by a stop that no plan can foresee."""
    generator, keys = random.Random(0), []
    for seed in range(40):
        params = {"sampling_seed": seed, "max_new_tokens": generator.choice([0, 1, 2, 17, 60])}
        params |= {"ignore_eos": False, "stop_token_ids": list(range(10, 20)), "top_p": 0.9}
        params |= {
            "min_new_tokens": min(3, params["max_new_tokens"]),
            "presence_penalty": float(seed % 3 == 0),
            "frequency_penalty": -0.3 * (seed % 4 == 0),
        }
        wanted = Logprobs(prompt_start=0 if seed % 13 == 0 else None, top=2, kept=seed % 5 == 0)
        keys.append(
            local.submit(random_ids(generator.randrange(1, 50), seed % 3), wanted, **params)
        )
        local.run(steps=generator.randrange(3))
    local.run()
    assert local.core.status().pages.in_use == 0
    return [(local.tokens[key], local.scores[key], local.last[key].finish) for key in keys]


@pytest.mark.parametrize("settings", [{}, {"max_total_tokens": 144, "chunked_prefill_size": 11}])
def test_graphs_and_overlap_give_the_bits_of_the_plain_loop(a, like_a_gpu, settings):
    expected, local = traffic(Local(a.path)), like_a_gpu(a.path, **settings)
    runner, padded, ahead = local.core.runner, [], []
    launch, size_for = runner.launch, runner._graphs.size_for
    runner.launch = lambda plan: (
        ahead.extend(c.pending_row is not None for c in plan) or launch(plan)
    )
    runner._graphs.size_for = lambda tokens: padded.append(tokens == 3) or size_for(tokens)
    assert traffic(local) == expected
    assert any(padded) and sum(ahead) > 100
    assert sum(finish.type == "stop" for *_, finish in expected) > 5
    assert bool(settings) == (local.core.scheduler.totals.preemptions > 0)


def test_penalties_keep_the_overlap(a, like_a_gpu):
    params = {"frequency_penalty": -0.4, "repetition_penalty": 1.2, "sampling_seed": 1}
    local, chunks = like_a_gpu(a.path), []
    launch = local.core.runner.launch
    local.core.runner.launch = lambda plan: chunks.extend(plan) or launch(plan)
    assert local.generate([7], **params) == Local(a.path).generate([7], **params)
    assert [chunk.pending_row for chunk in chunks] == [None] + [0] * 23


def test_the_sampler_s_operations_do_not_grow_with_the_batch(a):
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    params = {"top_p": 0.9, "presence_penalty": 0.5, "logit_bias": {5: 1.0}, "min_new_tokens": 20}
    counts = []
    for batch in (2, 40):
        local = Local(a.path, speculative_algorithm="NONE")
        for _ in range(batch):
            local.submit([7], Logprobs(top=3, ids=[4, 5], replay=True), ignore_eos=False, **params)
        local.run(steps=5)
        with Counting() as counting:
            local.run(steps=1)
        counts.append(counting.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize(("vocabulary", "count"), [(5, 5), (300, 1), (1001, 7), (1001, 256)])
def test_the_likeliest_tokens_are_those_of_a_stable_sort(vocabulary, count):
    table = -torch.randint(40, (9, vocabulary), generator=torch.Generator().manual_seed(0)) - 1.0
    table[0, 3:] = -torch.inf
    expected = table.sort(descending=True, stable=True)
    for found, whole in zip(likeliest(table, count), expected, strict=True):
        assert torch.equal(found, whole[:, :count])


def test_a_stall_lasts_until_the_last_sample_goes_on_and_the_first_need_not_wait(a, b):
    local = Local(a.path, chunked_prefill_size=64, speculative_algorithm="NONE")
    for seed in range(4):
        local.submit(random_ids(100, seed), max_new_tokens=50)
    local.run(steps=12)
    sequences = list(local.core.scheduler.running)
    before, gone_on = [each.new_tokens for each in sequences], []
    update(local, b.weights, "recompute")
    while not local.core.stall.seconds.done():
        local.run(steps=1)
        gone_on.append(sum(x.new_tokens > n for x, n in zip(sequences, before, strict=True)))
    assert gone_on == [0, 1, 1, 2, 2, 3, 4]
    update(local, a.weights, "keep")
    assert local.core.stall.seconds.done()
    update(local, b.weights, "recompute")
    local.core.pause("in_place")
    assert local.core.stall.seconds.done()


def test_drafts_replay_graphs_and_follow_a_token_that_is_still_being_drawn(a, like_a_gpu):
    params = {"logit_bias": {7: 12.0, 8: 10.5}, "max_new_tokens": 200, "sampling_seed": 5}
    expected = Local(a.path, speculative_algorithm="NONE").generate(random_ids(9), **params)
    local = like_a_gpu(a.path, speculative_algorithm="NGRAM")
    runner, chunks, replays = local.core.runner, [], []
    launch, forward = runner.launch, runner._graphs.forward
    runner.launch = lambda plan: chunks.extend(plan) or launch(plan)
    runner._graphs.forward = lambda *step: replays.append(step) or forward(*step)
    assert local.generate(random_ids(9), **params) == expected
    assert len(replays) == len(chunks) < 150
    kinds = {(chunk.pending_row is not None, bool(chunk.drafts)) for chunk in chunks}
    assert kinds == {(False, False), (False, True), (True, False), (True, True)}


def test_a_plan_carries_only_the_pages_that_changed(a, like_a_gpu):
    local, chunks = like_a_gpu(a.path), []
    launch = local.core.runner.launch
    local.core.runner.launch = lambda plan: chunks.extend(plan) or launch(plan)
    local.generate(random_ids(500), max_new_tokens=40)
    assert sum(len(chunk.pages) for chunk in chunks) == -(-539 // 16)


def test_graphs_are_captured_again_when_the_page_table_grows(a, like_a_gpu):
    def story(local):
        """The short ones outnumber the table's first slots, and the long ones go on in graphs."""
        keys = [
            local.submit(
                random_ids(20, seed), sampling_seed=seed, max_new_tokens=3 + seed // 22 * 30
            )
            for seed in range(25)
        ]
        local.run()
        return [local.tokens[key] for key in keys]

    assert story(like_a_gpu(a.path)) == story(Local(a.path))


def test_one_graph_serves_adapters_that_come_and_go(monkeypatch):
    prompts, results = [random_ids(5, seed) for seed in range(3)], []
    config = TOY | {"vocab_size": 300, "dtype": "float32"}
    for has_graphs in (False, True):
        monkeypatch.setattr(CpuKernels, "is_asynchronous", has_graphs)
        driver = start_engine(
            config, kernels="cpu", max_total_tokens=256, cuda_graph_max_bs=4, threads=1
        )
        samples, older = [], driver.load_adapter(rank=4, seed=0)
        for seed in range(1, 4):
            newer = driver.load_adapter(rank=4, seed=seed)
            samples += driver.generate(prompts, 5, [older, None, newer])
            driver.runner.drop_adapter(older.key)
            older = newer
        results.append(samples)
    assert results[0] == results[1] and len(set(map(str, samples))) == 7
    assert sum(bool(ranks) for _, ranks in driver.runner._graphs._graphs) == 1


@pytest.mark.parametrize("in_flight", ["abort", "recompute", "keep", "wait"])
def test_aborts_and_updates_that_land_in_flight(a, b, like_a_gpu, in_flight):
    def story(local):
        keys = [local.submit(random_ids(20 + seed), sampling_seed=seed) for seed in range(4)]
        local.run(steps=5)
        local.core.abort(keys[:1])
        local.run(steps=6)
        update(local, b.weights, in_flight)
        keys.append(local.submit(random_ids(20), sampling_seed=9))
        local.run()
        return [(local.tokens[key], local.last[key].spans, local.last[key].finish) for key in keys]

    assert story(like_a_gpu(a.path)) == story(Local(a.path))


@pytest.mark.parametrize("graph_rows", [0, 4])
def test_a_step_reads_no_value_back(graph_rows):
    """Meta tensors have no values, so any read of one raises."""
    kernels = choose_kernels("triton", torch.device("meta"), torch.float16)
    params = SamplingParams(top_p=0.5, top_k=5, presence_penalty=1)
    task = SamplingTask(
        params, 1, frozenset([2]), 9, SlotHistory(0, 1, [3]), bias=SlotBias(0, bytes(8))
    )
    wanted = Logprobs(top=2, ids=(1,), kept=True)
    with recording(Chip()) as launches:
        runner = Runner(Decoder(read_spec(TOY, {}, {}), kernels), None, 4, graph_rows)
        runner.launch([Chunk([1, 2], 0, 0, [0], 0, 0, wanted, task, scoring=ScoringTask(0, [2]))])
        launched = runner.launch(
            [Chunk([5], 2, 0, [0], 0, 0, wanted, task, row) for row in (0, None, None)]
        )
    assert "fold_kernel" in {launch.kernel.__name__ for launch in launches}
    with pytest.raises(NotImplementedError, match="meta"):
        runner.collect(launched)


class Allocations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not (op.is_view or op._schema.is_mutable)
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("params", [{}, {"top_p": 0.9, "top_k": 50}], ids=str)
@pytest.mark.parametrize("unmasked", [False, True])
def test_a_step_waits_once_and_allocates_no_more_for_more_rows(params, unmasked, monkeypatch):
    kernels, counts, fences = choose_kernels("triton", torch.device("meta"), torch.float16), [], []
    monkeypatch.setattr(cuda, "fence", fences.append)
    task, wanted = SamplingTask(SamplingParams(**params)), Logprobs(replay=True, unmasked=unmasked)
    with recording(Chip()):
        runner = Runner(Decoder(read_spec(TOY, {}, {}), kernels), None, 64)
        for rows in (64, 4, 64):  # the first one grows the page table
            with Allocations() as allocations:
                runner.launch([Chunk([5], 2, k, [k], 0, 0, wanted, task) for k in range(rows)])
            counts.append(allocations.count)
    assert counts[1] == counts[2] < 80 and len(fences) == 3


def test_a_bucket_reads_nothing_back_before_its_end():
    kernels = choose_kernels("triton", torch.device("meta"), torch.float16)
    live = Decoder(read_spec(TOY, {}, {}), kernels).weights
    staging, terms = Staging(live, "device"), []
    staging.apply()
    staging.reserve()
    staging.open(1)
    with pytest.raises(NotImplementedError, match="meta"), staging.bucket(1) as put:
        for name, shape in live.full_shapes.items():
            put(name, tensor := torch.empty(shape, device="meta"))
            terms.append(digest_term(name, tensor))  # as the trainer makes them
    assert len(terms) == len(staging._staged_digests) == len(live.blocks)


@pytest.mark.parametrize(
    ("budget", "sequences", "context"), [(512, 256, 4096), (512, 8, 100), (5, 256, 100)]
)
def test_the_step_that_sizes_the_pool_is_the_largest_and_runs(a, budget, sequences, context):
    plan, runner = largest_step(budget, sequences, context), Local(a.path).core.runner
    assert sum(len(chunk.tokens) for chunk in plan) == budget
    results = runner.collect(runner.launch(plan))
    assert sum(len(result.sampled) for result in results) == min(budget, sequences)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float16", 3e-2)])
@pytest.mark.slow
def test_the_whole_server_on_triton_matches_transformers(tmp_path, dtype, tolerance):
    windowed = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    old, new = (
        rounded(make_model("qwen3", seed, head_dim=16, **windowed), torch.float16)
        for seed in (1, 2)
    )
    flags = [
        "--kernels",
        "triton",
        "--dtype",
        dtype,
        "--context-length",
        "64",
        "--cuda-graph-max-bs",
        "4",
    ]
    with Server(save_model(old, tmp_path), *flags) as server:
        prompts = [random_ids(length) for length in (3, 17, 40)]
        for model in (old, new):
            server.upload(weights_of(model))
            replies = server.generate(
                prompts, max_new_tokens=4, ignore_eos=True, top_p=0.9, sampling_seed=1
            )
            for prompt, (tokens, logprobs) in zip(prompts, map(pairs, replies), strict=True):
                assert (
                    len(tokens) == 4
                    and gap(logprobs, logprobs_of(model, prompt, tokens)) < tolerance
                )
