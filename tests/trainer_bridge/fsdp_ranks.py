"""Run by torchrun from test_fsdp.py: `fsdp_ranks.py CHECK [ARGUMENTS]`. Every rank checks."""

import contextlib
import copy
import itertools
import statistics
import sys
import tempfile
import weakref

import httpx
import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

from rollout import RolloutError
from tests.support.policy import flat, random_batch, tiny, total_logprob
from tests.support.training import ROWS, SHORT, adapted, gap_to, parity
from trainer_bridge import (
    LocalFleet,
    Policy,
    RolloutClient,
    RolloutStream,
    WeightSource,
    WeightSync,
)

BUCKET = 80000  # bytes, a little more than the embedding
MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.bfloat16)


def body_of(model):
    return (model.get_base_model() if isinstance(model, peft.PeftModel) else model).model


def sharded(model, mesh=None, wrap=None, **options):
    """A copy in which each layer is a unit of FSDP2, and so is the root."""
    model = copy.deepcopy(model) if mesh is None else model
    mesh, layers = mesh or init_device_mesh("cpu", (dist.get_world_size(),)), body_of(model).layers
    for index, layer in enumerate(layers):
        layers[index] = fully_shard(wrap(layer) if wrap else layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def tensor_parallel(model, mesh):
    plan = {"up_proj": ColwiseParallel(), "gate_proj": ColwiseParallel()}
    for layer in body_of(model := copy.deepcopy(model)).layers:
        parallelize_module(layer.mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    return model


def assert_reads(model, plain):
    """PEFT's own merge of the unsharded model is the oracle."""
    if isinstance(plain, peft.PeftModel):
        plain = copy.deepcopy(plain).merge_and_unload()
    found = dict(WeightSource(model).tensors())
    torch.testing.assert_close(found, dict(plain.named_parameters()), rtol=0, atol=1e-6)


def layouts():
    """On four ranks. The vocabulary of 300 and LoRA's rank of 3 give uneven and empty shards."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    base, tied = tiny("llama"), tiny("qwen3")
    lora = adapted(base, r=3, target_modules=["q_proj", "o_proj"], modules_to_save=["lm_head"])
    for plain in (base, tied, lora):
        split = tensor_parallel(plain, mesh["inner"])
        both = sharded(tensor_parallel(plain, mesh["inner"]), mesh["outer"])
        hybrid = sharded(copy.deepcopy(plain), mesh)
        compiled = torch.compile(sharded(plain, wrap=checkpoint_wrapper))
        for model in (split, both, hybrid, compiled, DistributedDataParallel(plain)):
            assert_reads(model, plain)
            if plain is not lora:
                assert_reads(model.state_dict(), plain)
    for plain in (adapted(tiny("qwen3_moe")), adapted(tied, trainable_token_indices=[4, 5])):
        assert_reads(sharded(plain), plain)

    model = sharded(lora, wrap=checkpoint_wrapper)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict=WeightSource(model).adapter_state_dict())
        assert_reads(peft.PeftModel.from_pretrained(copy.deepcopy(base), folder), lora)


class PeakBytes(TorchDispatchMode):
    """Counts the memory that torch allocates inside the block and has not yet freed."""

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), options=None):
        if any(kind is not torch.Tensor and issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # we then see its operations on local tensors
        result = function(*args, **options or {})
        if type(result) is torch.Tensor and not any(x.alias_info for x in function._schema.returns):
            inputs = [x.untyped_storage() for x in args if type(x) is torch.Tensor]
            if result.untyped_storage() not in inputs:
                self._alive.add(result.untyped_storage())
                self.peak = max(self.peak, sum(each.nbytes() for each in self._alive))
        return result


def train_and_push(client, plain, transport, **options):
    model = sharded(plain, reshard_after_forward=False)
    sync = WeightSync(client, model, transport, bucket_bytes=BUCKET, **options)
    policy, checksums = Policy(model), set()
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.01)
    with RolloutStream(client, ROWS, parity, temperature=0.7, **SHORT) as stream:
        for _ in range(2):
            batch = stream.next_batch(groups=2)
            logprobs = policy(batch).logprobs
            gap = batch.compare(logprobs)
            assert gap < 1e-3 if "adapter_only" in options else gap == 0
            logprobs.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            checksums.add(sync.push().checksum)
    assert len(checksums) == 2
    return sync


def pushes(path, url):
    base = AutoModelForCausalLM.from_pretrained(path)
    lora = adapted(base)
    with RolloutClient(url) as client:
        for transport in ("distributed", "tensor", "disk", "shared"):
            sync = train_and_push(client, base, transport)
        train_and_push(client, lora, "distributed")
        sync = train_and_push(client, base, "distributed", delta=True)
        assert sync.push().changed_share == 0

        sync = train_and_push(client, lora, "tensor", adapter_only=True)
        info = lambda: httpx.get(f"{url}/server_info", trust_env=False).json()  # noqa: E731
        switches = info()["totals"]["switches"]
        assert sync.push() and info()["totals"]["switches"] == switches  # the base stayed

        # A forward pass leaves bfloat16 copies in the modules. The float32 shards must be sent.
        model = sharded(base, mp_policy=MIXED, reshard_after_forward=False)
        with torch.no_grad():
            model(random_batch().input_ids)
        assert model.lm_head.weight.dtype == torch.bfloat16
        sync = WeightSync(client, model, "distributed", bucket_bytes=BUCKET)
        assert gap_to(base, client) < 1e-3
        with PeakBytes() as counted:
            sync.push()
        assert sum(x.nbytes for x in base.parameters()) > 4 * BUCKET
        assert BUCKET / 2 < counted.peak <= 2 * BUCKET, counted.peak

        with pytest.raises(RolloutError, match="no parameters"):
            WeightSync(client, {} if dist.get_rank() else base.state_dict())


def gradient_error(plain, model):
    """The relative error of two steps of SGD in which the ranks' trees differ."""
    batch, expected, policy = random_batch(), copy.deepcopy(plain), Policy(model)
    own = batch.micro_batches(7, keep_groups=True)[dist.get_rank()]
    optimizers = [torch.optim.SGD(each.parameters(), 1e-4) for each in (expected, model)]
    assert torch.equal(policy(own).logprobs, Policy(plain)(own).logprobs)
    for _ in range(2):
        logprobs = policy(own).logprobs
        with torch.no_grad():  # these reshard the model between its forward and backward passes
            with getattr(model, "disable_adapter", contextlib.nullcontext)():
                policy(own)
            assert torch.equal(logprobs, policy(own).logprobs)
        (2 * logprobs.sum()).backward()  # the ranks' gradients are averaged
        total_logprob(expected, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    before, wanted, found = (
        flat(dict(WeightSource(each).tensors()).values()) for each in (plain, expected, model)
    )
    return float((found - wanted).norm() / (wanted - before).norm())


def gradients():
    tied, hybrid, lora = tiny("qwen3"), tiny("qwen3_5_moe_text"), adapted(tiny("llama"))
    checkpointed = copy.deepcopy(hybrid).train()
    checkpointed.activation_checkpointing_enable()
    grouped = copy.deepcopy(tied)  # as accelerate shards a tied head
    ends = [grouped.model.norm, grouped.model.embed_tokens, grouped.lm_head]
    fully_shard(ends, mesh=(mesh := init_device_mesh("cpu", (2,))))
    for name, plain, model in [
        ("tied", tied, sharded(tied)),
        ("resharded", tied, sharded(tied, reshard_after_forward=True)),
        ("not resharded", tied, sharded(tied, reshard_after_forward=False)),
        ("grouped", tied, sharded(grouped, mesh)),
        ("LoRA", lora, sharded(lora, wrap=checkpoint_wrapper)),
        ("LoRA, not resharded", lora, sharded(lora, reshard_after_forward=False)),
        ("wrapped", hybrid, torch.compile(sharded(hybrid, wrap=checkpoint_wrapper))),
        ("checkpointed", hybrid, sharded(checkpointed)),
    ]:
        assert (error := gradient_error(plain, model)) < 1e-3, (name, error)
    parallelize_module((split := copy.deepcopy(hybrid)).lm_head, mesh, ColwiseParallel())
    with pytest.raises(RolloutError, match="tensor parallelism"):
        Policy(split)(random_batch())
    assert 1e-3 < (error := gradient_error(tied, sharded(tied, mp_policy=MIXED))) < 0.1, error


def successor():
    """GRPO in mixed precision. The task is to repeat the token after the prompt's first one."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    sizes |= {"vocab_size": 8, "num_hidden_layers": 1, "initializer_range": 0.05}
    config = AutoConfig.for_model("llama", max_position_embeddings=64, **sizes)
    model = sharded(AutoModelForCausalLM.from_config(config), mp_policy=MIXED)
    rows = [{"input_ids": list(ids)} for ids in itertools.product(range(8), repeat=3)]
    options = {"n": 8, "max_new_tokens": 3, "temperature": 0.9, "ignore_eos": True}

    def reward(sample, row):
        return sample.output_ids.count((sample.prompt_ids[0] + 1) % 8) / 3

    flags = ["--load-format=dummy", "--dtype=bfloat16", "--skip-tokenizer-init", "--threads=1"]
    policy, optimizer, rewards = Policy(model), torch.optim.Adam(model.parameters(), 2e-3), []
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        with LocalFleet(1, folder, flags) as fleet, RolloutClient(fleet.urls) as client:
            sync = WeightSync(client, model)
            with RolloutStream(client, rows, reward, max_staleness=0, **options) as stream:
                for _ in range(80):
                    batch = stream.next_batch(groups=16)
                    logprobs = policy(batch).logprobs
                    assert batch.compare(logprobs) == 0
                    (-(logprobs * batch.advantages[:, None]).mean()).backward()
                    optimizer.step()
                    optimizer.zero_grad()
                    sync.push()
                    rewards.append(batch.stats["reward"])
    assert statistics.fmean(rewards[:3]) < 0.3 and statistics.fmean(rewards[-5:]) > 0.8, rewards


dist.init_process_group("gloo")
torch.manual_seed(0)
check, *arguments = sys.argv[1:]
{each.__name__: each for each in (layouts, pushes, gradients, successor)}[check](*arguments)
print(f"rank {dist.get_rank()} passed")
dist.destroy_process_group()
