"""`Policy` equals a server in every family and layout, under every way to sample."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from transformers.initialization import no_init_weights

from checks.local import LocalEngine
from rollout import Sample, SamplingParams
from rollout.checkpoint.tensors import read_files
from rollout.models import families, shards
from rollout.protocol.commands import AdapterChanges
from rollout.protocol.messages import Logprobs, Placement
from rollout.protocol.replay import Draw, Support
from rollout.protocol.weight_commands import Files, LoadAdapter
from tests.support.device import cpu_only
from tests.support.launch import finished, torchrun
from tests.support.models import save_model
from tests.support.policy import ALL_FAMILIES, PROMPTS, draw_sampling, for_eight_ranks
from tests.support.training import adapted
from trainer_bridge import Policy, WeightSource
from trainer_bridge.origin import Origin
from trainer_bridge.policy import layers
from trainer_bridge.stream.batch import build_batch
from trainer_bridge.stream.group import Group
from trainer_bridge.weights.adapters import lora_matrices

PROJECTIONS = r"(?!.*vis[ui]).*\.(([qkvo]|q_[ab]|out|gate|up|down)_proj|in_proj_\w+|kv_a_proj\w+)"


def sampled_on_threads(folder, requests, adapter_file, tp_size, **settings):
    """Each rank is an engine on a thread, and they meet over gloo. Returns rank 0's samples."""

    def run(rank):
        placement = Placement(str(folder), rank=rank, ranks=tp_size, threads=1)
        options = settings | {"skip_tokenizer_init": False, "chunked_prefill_size": 29}
        engine = LocalEngine(folder, placement if tp_size > 1 else None, tp_size=tp_size, **options)
        if adapter_file:
            command = LoadAdapter(1, Files([adapter_file]), None, False, {}, None)
            engine.core.runner.load_adapter(command, read_files([adapter_file]))
            engine.core.runner.switch_weights(AdapterChanges(default=1))
        wanted, ends = Logprobs(replay=True), {"ignore_eos": False}
        keys = [engine.submit(prompt, wanted, **ends | own) for prompt, own in requests]
        engine.run()
        return engine.numerics, [engine.tokens[key] for key in keys]

    # A tower is built under transformers' global patch, which threads would restore out of order.
    with no_init_weights(), ThreadPoolExecutor(tp_size) as threads:
        numerics, outputs = next(threads.map(run, range(tp_size)))
    return numerics, [
        Sample(
            prompt_ids=prompt,
            output_ids=[token.id for token in tokens],
            logprobs=[token.logprob for token in tokens],
            versions=["0"] * len(tokens),
            text=None,
            finish_reason="stop",
            sampling_seed=0,
            weight_version="0",
            draws=[
                Draw(
                    0, len(tokens), SamplingParams(**own), [x.support or Support() for x in tokens]
                )
            ],
            numerics=[numerics] * len(tokens),
        )
        for (prompt, own), tokens in zip(requests, outputs, strict=True)
    ]


def test_the_cases_cover_every_family():
    assert set(ALL_FAMILIES) >= families.FAMILIES.keys()


@cpu_only
@pytest.mark.parametrize("tp_size", [1, 2, 4, 8])
@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_no_bit_differs(family, tp_size, tmp_path, monkeypatch):
    generator = random.Random(f"{family} {tp_size}")
    torch.manual_seed(generator.randrange(2**31))
    monkeypatch.setattr(shards, "LARGEST_GATHERED_BYTES", 4000)  # so that prefills scatter
    monkeypatch.setitem(layers.CHUNK_TOKENS, "cpu", generator.choice([37, 2048]))
    model = for_eight_ranks(family)
    save_model(model, tmp_path)
    adapter_file = None
    if has_adapter := generator.random() < 0.5:
        names = [n for n, x in model.named_modules() if isinstance(x, torch.nn.Linear)]
        model = adapted(model, target_modules=[n for n in names if re.fullmatch(PROJECTIONS, n)])
        matrices = lora_matrices(WeightSource(model).weights())
        adapter_file = str(tmp_path / "adapter.safetensors")
        save_file({x.name: x.base.detach() * scale for x, scale in matrices}, adapter_file)
    requests = [
        (prompt, draw_sampling(generator) | {"sampling_seed": seed})
        for prompt in PROMPTS
        for seed in range(3)
    ]
    settings = {
        "dtype": "bfloat16"
        if tp_size > 1
        else generator.choice(["float32", "float16", "bfloat16"]),
        "kv_cache_dtype": generator.choice(["auto", "bfloat16", "float16"]),
    }
    numerics, samples = sampled_on_threads(tmp_path, requests, adapter_file, tp_size, **settings)
    groups = [Group(0, 0, {}, samples, [0.0] * len(samples))]
    origin = Origin([numerics], 1.0, has_adapter, 1024, "", None)
    batch = build_batch(groups, groups, 0, {}, origin=origin)
    assert torch.equal(batch.exact, batch.loss_mask) and batch.exact.sum() > 40
    with torch.no_grad():
        assert torch.equal(Policy(model)(batch).logprobs, batch.logprobs)


@pytest.mark.slow
@cpu_only
def test_no_bit_differs_under_zero_3_and_fsdp2_against_real_servers():
    finished(torchrun("tests/trainer_bridge/exact_ranks.py"))
