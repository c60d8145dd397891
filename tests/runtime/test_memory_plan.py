"""The memory plan for published shapes, against transformers and the engine on the meta device."""

import json
import re
import weakref
from functools import partial

import pytest
import torch
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from checks.collectives import NoPeers
from checks.shapes import LATER_FAMILIES, PUBLISHED
from rollout import Settings
from rollout.engine.execution.runner import Runner
from rollout.engine.process import startup
from rollout.errors import InvalidInput
from rollout.kernels import choose_kernels
from rollout.kernels.triton.launch import Chip, recording
from rollout.models.config import read_spec
from rollout.models.decoder import Decoder
from rollout.models.footprint import META, fitting_plan, plan_for
from rollout.models.shards import TensorParallel
from rollout.protocol.commands import Start
from rollout.protocol.messages import Logprobs, Placement
from rollout.protocol.sampling import SamplingParams
from rollout.runtime import cuda
from rollout.runtime.gpu_memory.dry_run import Gpu
from rollout.runtime.gpu_memory.plan import GIB
from tests.support.families import tiny_with_tower
from tests.support.launch import rollout
from tests.support.models import make_model
from trainer_bridge.train.__main__ import main as train

# The fewest GPUs of 24, 80 and 141 GB that hold each.
LEAST_RANKS = {
    "Qwen3-0.6B": (1, 1, 1),
    "Llama-3.1-8B": (1, 1, 1),
    "Qwen3.5-9B": (1, 1, 1),
    "Qwen3-14B": (2, 1, 1),
    "Qwen3-30B-A3B": (4, 1, 1),
    "Qwen3-32B": (4, 1, 1),
    "Qwen3-235B-A22B": (32, 8, 4),
}


def planned(name, size, **changes):
    settings = Settings(model_path=name, **changes)
    capacity = partial(Gpu.named(size).capacity, ranks=settings.tp_size)
    return fitting_plan(settings, read_spec(PUBLISHED[name], {}, {}), capacity)


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def _free(self, size):
        self.now -= size

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for each in () if op.is_view or op._schema.is_mutable else tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.is_meta and "view" not in str(op):
                self.now += (size := (storage := each.untyped_storage()).nbytes())
                weakref.finalize(storage, self._free, size)
        self.peak = max(self.peak, self.now)
        return result


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_shape_fits_on_as_few_gpus_as_it_should(name):
    with META:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**PUBLISHED[name]))
    for size, ranks in zip(("24GB", "80GB", "141GB"), LEAST_RANKS[name], strict=True):
        if ranks > 1:
            with pytest.raises(InvalidInput, match=f"would fit with .*--tp-size {ranks}$"):
                planned(name, size, tp_size=ranks // 2)
        plan = planned(name, size, tp_size=ranks)
        assert (
            0.85 * Gpu.named(size).total - 1.5 * GIB
            < sum(plan.parts().values())
            < 0.9 * Gpu.named(size).total
        )
        # Norms, routers and KV heads are copied to several ranks.
        assert (
            0.999
            < plan.parts()["weights"] * ranks / (2 * model.num_parameters())
            < 1.03 + 0.004 * ranks
        )


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    "config", [*PUBLISHED.values(), *LATER_FAMILIES], ids=lambda x: x["model_type"]
)
def test_the_plan_covers_what_the_gpu_s_kernels_allocate(config, ranks):
    if "text" not in config["model_type"] or config.get("num_hidden_layers", 0) > 4:
        config = config | {"num_hidden_layers": min(config["num_hidden_layers"], 4)}
    spec, settings = read_spec(config, {}, {}), Settings(model_path="x", tp_size=ranks)
    plan = plan_for(settings, spec, 70 * GIB)
    step = startup.largest_step(8192, 256, spec.context_length)
    for chunk in step:
        chunk.sampling = replace(chunk.sampling, params=SamplingParams(top_p=0.9))
        chunk.logprobs = Logprobs(replay=True)
    with recording(Chip(90, 132)) as launches:
        kernels = choose_kernels("triton", META, torch.bfloat16, is_exact=True)
        with LiveBytes() as weights:
            model = Decoder(spec, kernels, TensorParallel(0, ranks, NoPeers()))
        with LiveBytes() as pools:
            runner = Runner(model, None, plan.pools.pages, side_rows=plan.pools.side_rows)
        # A launch that was kept would keep its tensors alive.
        with pytest.MonkeyPatch.context() as patch, LiveBytes() as activations:
            patch.setattr("rollout.kernels.triton.launch.Launch", lambda *_: None)
            runner.launch(step)
    parts = plan.parts()
    assert (
        launches and sum(x.nbytes for x in model.weights.tensors) == parts["weights"] <= weights.now
    )
    assert pools.now == pytest.approx(parts["KV"] + parts["recurrent state"], rel=0.02)
    assert activations.peak <= parts["activations"] <= 2.5 * activations.peak


def test_the_staging_copy_is_on_the_device_only_where_that_costs_little():
    places = {name: planned(name, "80GB").staging for name in list(LEAST_RANKS)[:5]}
    assert list(places.values()) == ["device", "device", "device", "host", "host"], places
    tokens = [
        planned("Qwen3-14B", "80GB", weight_staging=x).pools.pages * 16 for x in ("auto", "device")
    ]
    assert tokens == pytest.approx([276_000, 96_000], rel=0.08)
    with pytest.raises(InvalidInput, match="would fit with --weight-staging host"):
        planned("Qwen3-30B-A3B", "80GB", weight_staging="device")
    with pytest.raises(InvalidInput, match="would fit with --max-total-tokens 250000"):
        planned("Qwen3-14B", "80GB", max_total_tokens=10**6)


def test_a_tower_and_a_model_that_transformers_runs_are_counted():
    for model in (tiny_with_tower("qwen3_vl"), make_model("olmo2", pad_token_id=None)):
        spec = read_spec(model.config.to_dict(), {}, {})
        footprint = plan_for(Settings(model_path="x"), spec, GIB).rules.footprint
        assert footprint.weights == 4 * model.num_parameters()
        assert footprint.page == 16 * 2 * 2 * 2 * 16 * 4


def test_a_real_start_refuses_by_the_plan_before_it_reads_a_weight(monkeypatch):
    monkeypatch.setattr(startup, "_device", lambda *_: torch.device("cuda", 0))
    monkeypatch.setattr(startup, "choose_kernels", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (40 * GIB, 80 * GIB))
    start = Start(
        Settings(model_path="x"), read_spec(PUBLISHED["Qwen3-32B"], {}, {}), ["none"], None
    )
    assert cuda.capacity(None, 0.9) == pytest.approx(32 * GIB)
    with pytest.raises(InvalidInput, match=r"may fill 32.0 GiB.* weights 61.0.* --tp-size 2"):
        startup.build_runner(start, Placement())


def folder_of(name, folder):
    (folder / "config.json").write_text(json.dumps(PUBLISHED[name]))
    return str(folder)


def test_a_server_s_dry_run_needs_only_the_config(tmp_path):
    serve = "serve", "--model-path", folder_of("Qwen3.5-9B", tmp_path)
    output = rollout(*serve, "--dry-run", "--gpu-memory", "80GB").stdout
    assert re.search(r"weights +16.7 GiB", output) and "recurrent state" in output
    counts = [int(n) for n in re.findall(r"(\d+) samples of", output)]
    assert counts[0] == 256 and counts == sorted(counts, reverse=True) and counts[-1] >= 1
    assert "such as 80GB, not 'lots'" in rollout(*serve, "--dry-run", "--gpu-memory", "lots").stderr
    assert "needs --dry-run" in rollout(*serve, "--gpu-memory", "80GB").stderr


def test_a_training_run_s_advice_holds(tmp_path, capsys):
    def dry_run(*flags):
        status = train(
            [
                "--model-path",
                folder_of("Llama-3.1-8B", tmp_path),
                "--dry-run",
                "--gpu-memory=80GB",
                *flags,
            ]
        )
        return status, "".join(capsys.readouterr())

    status, refusal = dry_run()
    assert status and "It would fit with --lora-rank 16, or with 4 GPUs" in refusal, refusal
    assert dry_run("--lora-rank=16")[0] == 0 != dry_run("--nproc=2")[0]
    status, output = dry_run("--nproc=8")
    assert status == 0 and re.search(r"ZeRO stage 3.*weights +1.9 .*optimiser +15.0 ", output, re.S)
    assert "samples of 4,096 tokens" in output and "take turns" in output
