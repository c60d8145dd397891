"""`Policy` against the engine for its bits, and against transformers for its gradients."""

import copy
import dataclasses
import functools
import json
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations.neftune import activate_neftune

from rollout import RolloutError
from tests.support.device import DEVICE, cpu_only
from tests.support.families import WITH_TOWERS, tiny_with_tower
from tests.support.images import PLACEHOLDERS
from tests.support.launch import finished, torchrun
from tests.support.local import Local, ids, values
from tests.support.models import make_model, random_ids, save_model
from tests.support.policy import CONFIGS, PROMPTS, batch_of, flat, random_batch, tiny, total_logprob
from tests.support.server import Server
from tests.support.training import adapted, enable_checkpointing, nudge, parity
from trainer_bridge import Policy, RolloutClient, RolloutStream, WeightSync
from trainer_bridge.policy import attention, layers, targets
from trainer_bridge.policy.tree import pack
from trainer_bridge.stream.micro_batches import packed_tokens

NO_GRAPHS = (
    {"disable_cuda_graph": True} if DEVICE.type == "cuda" else {}
)  # a replay calls no Python
FAMILIES = [*CONFIGS, "qwen3_5_moe_text", "deepseek_v3", "gpt_oss", "gemma3_text"]


@given(
    st.lists(
        st.tuples(st.integers(0, 60), st.lists(st.integers(0, 1), max_size=40)),
        min_size=1,
        max_size=6,
    )
)
def test_a_tree_holds_every_row_and_each_shared_page_once(shapes):
    rows = [[0] * (1 + shared) + rest for shared, rest in shapes]
    padded = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True)
    tree = pack(padded, list(map(len, rows)))
    paths = {tuple(tree.indices_of(segment).tolist()) for segment in tree.segments}
    for row, places in zip(rows, tree.places, strict=True):
        own = places[: len(row)]
        assert tree.tokens[own].tolist() == row and tuple(own.tolist()) in paths
        assert tree.positions[own].tolist() == list(range(len(row)))
    pages = {
        tuple(row[: k + 16]): len(row[k : k + 16]) for row in rows for k in range(0, len(row), 16)
    }
    assert len(tree.tokens) == sum(pages.values())


def add_terms(terms, dtype):
    """The sum of a split-K GEMM's terms, which only the GPU's kernels return."""
    from rollout.kernels.triton import sums

    return sums.add_terms(terms, dtype)


def recorded(kernels, monkeypatch):
    """Collect the rows that each kernel returns, as bytes."""
    rows = {}
    names = ("add_norm", "linear", "rotate_and_cache", "attend", "attend_to_latents", "gated_delta")
    for name in (*names, "activate", "mix_experts", "logits"):
        original = getattr(kernels, name)

        def call(*args, name=name, kernel=original, **options):
            result = kernel(*args, **options)
            is_terms = name in ("linear", "mix_experts") and result.ndim == 3
            summed = add_terms(result, args[0].dtype) if is_terms else result
            own = summed.flatten(1).float().cpu().numpy()
            rows.setdefault(name, set()).update(row.tobytes() for row in own)
            return result

        monkeypatch.setattr(kernels, name, call, raising=False)
    return rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_each_kernel_the_logits_and_the_log_probabilities_are_equal(
    family, dtype, tmp_path, monkeypatch
):
    model = tiny(family).to(dtype)
    model.set_experts_implementation("eager")  # the grouped GEMM needs rounder sizes
    local = Local(save_model(model, tmp_path), chunked_prefill_size=29, **NO_GRAPHS)
    decoder, policy = local.core.runner.model, Policy(model)
    decoder._fused = None
    policy(random_batch())
    (own,) = policy._passes.values()
    theirs, ours = (recorded(each, monkeypatch) for each in (decoder.kernels, own._kernels))
    keys = [
        [local.submit(p, max_new_tokens=n, temperature=0.8, sampling_seed=n) for n in (1, 9, 30)]
        for p in PROMPTS
    ]
    local.run()
    batch = batch_of([[(ids(local.tokens[k]), values(local.tokens[k])) for k in x] for x in keys])
    out = policy(dataclasses.replace(batch, logprobs=batch.logprobs * 0), 0.8)

    last = own._layers[decoder.spec.layers[-1]].weights[0]
    for name in last.blocks:
        served = name.replace("layer", f"model.layers.{len(decoder.spec.layers) - 1}", 1)
        assert torch.equal(last.read(name, slice(None)), decoder.weights.read(served, slice(None)))
    assert {"add_norm", "linear", "logits"} <= ours.keys()
    for kernel, rows in ours.items():
        assert rows <= theirs[kernel], kernel
    assert torch.equal(out.logprobs, batch.logprobs) and out.logprobs.requires_grad


def gradients(model, logprobs, entropy, batch):
    factors = torch.randn(batch.loss_mask.shape, generator=torch.Generator().manual_seed(0)).to(
        DEVICE
    )
    model.zero_grad()
    ((logprobs + entropy * factors.flip(1)) * factors * batch.loss_mask).sum().backward()
    return {n: x.grad.clone() for n, x in model.named_parameters() if x.grad is not None}


def assert_gradients_match(model, policy):
    batch = random_batch()
    logits = model(batch.input_ids, use_cache=False).logits.roll(1, 1)
    logits[..., PLACEHOLDERS if hasattr(model.config, "vision_config") else []] = -1e9
    table = (logits / 0.8).log_softmax(-1)
    logprobs = table.gather(2, batch.input_ids[..., None])[..., 0]
    entropy = -(table.exp() * table).sum(-1)
    expected = gradients(model, logprobs, entropy, batch)
    out = policy(batch, 0.8, entropy=True)
    assert ((out.entropy - entropy).abs() + (out.logprobs - logprobs).abs())[
        batch.loss_mask
    ].max() < 1e-3
    found = gradients(model, out.logprobs, out.entropy, batch)
    assert found.keys() == expected.keys()
    floor = 1e-4 * max(each.norm() for each in expected.values())  # a key's bias has none
    for name, each in expected.items():
        assert (found[name] - each).norm() <= 1e-3 * max(each.norm(), floor), name


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_those_of_transformers_also_with_checkpointing(family, monkeypatch):
    monkeypatch.setattr(targets, "LOGITS_AT_ONCE", 300 * 17)
    monkeypatch.setattr(targets, "GPU_LOGITS_AT_ONCE", 300 * 17)
    monkeypatch.setattr(attention, "BLOCK", 12)
    monkeypatch.setitem(layers.CHUNK_TOKENS, DEVICE.type, 37)
    policy = Policy(model := tiny(family).train())
    assert_gradients_match(model, policy)
    enable_checkpointing(model)
    assert_gradients_match(model, policy)
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", list(CheckpointImpl), ids=lambda kind: kind.name)
@pytest.mark.parametrize("whole_layers", [True, False])
def test_torch_s_checkpoint_wrapper_with_several_calls_before_one_backward(kind, whole_layers):
    plain = tiny("qwen3_5_moe_text")
    own = (model := copy.deepcopy(plain)).model.layers
    for index, layer in enumerate(own):
        if whole_layers:
            own[index] = checkpoint_wrapper(layer, kind)
        else:
            layer.mlp = checkpoint_wrapper(layer.mlp, kind)
    policy, batch = Policy(model), random_batch()
    first, second, third = batch.micro_batches(3, keep_groups=True)
    total = policy(first).logprobs.sum() + total_logprob(model, second)
    (total + policy(third).logprobs.sum()).backward()
    total_logprob(plain, batch).backward()
    found, expected = (flat(x.grad for x in each.parameters()) for each in (model, plain))
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("family", WITH_TOWERS)
def test_text_through_a_model_with_a_vision_tower(family):
    model = tiny_with_tower(family).to(DEVICE)
    assert_gradients_match(model, Policy(model))


def test_ddp_with_device_ids_and_torch_compile():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        wrapped = DistributedDataParallel(model := tiny("qwen3_moe"))
        wrapped.device_ids = [0]  # as on a GPU. The constructor refuses it for a CPU.
        assert_gradients_match(model, Policy(wrapped))
        assert_gradients_match(model, Policy(torch.compile(wrapped)))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["sdpa", "eager"])
def test_the_model_and_its_copies_stay_ordinary_ones(kind):
    (model := tiny("qwen3_5_moe_text")).set_attn_implementation(kind)
    batch = random_batch()
    before = model(batch.input_ids, batch.attention_mask).logits
    for _ in range(2):  # a second policy must not apply its hooks twice
        assert_gradients_match(model, Policy(model))
    assert_gradients_match(twin := copy.deepcopy(model), Policy(twin))
    assert torch.equal(model(batch.input_ids, batch.attention_mask).logits, before)


def test_plain_tensors_with_padding_on_either_side():
    policy, batch = Policy(tiny("llama")), random_batch()
    expected = policy(batch, entropy=True)
    found = policy(input_ids=batch.input_ids, loss_mask=batch.loss_mask.long(), entropy=True)
    assert torch.equal(found.logprobs, expected.logprobs)
    assert torch.equal(found.entropy, expected.entropy)
    rounded = Policy(tiny("llama"), dtype=torch.bfloat16)(batch).logprobs
    narrow = Policy(tiny("llama").bfloat16(), dtype=torch.bfloat16)
    assert torch.equal(rounded, narrow(batch).logprobs)
    order = batch.attention_mask.argsort(dim=1, stable=True)
    names = ("input_ids", "loss_mask", "attention_mask")
    padded_left = {name: getattr(batch, name).gather(1, order) for name in names}
    assert torch.equal(policy(**padded_left).logprobs, expected.logprobs.gather(1, order))
    for changes, named in [
        ({"loss_mask": None}, "loss_mask"),
        ({"loss_mask": batch.loss_mask[:, 1:]}, "loss_mask"),
        ({"loss_mask": padded_left["attention_mask"]}, "first token"),
        ({"attention_mask": batch.attention_mask * 0}, "padding"),
        ({"input_ids": padded_left["input_ids"] + 300}, "from 0 to 299"),
        ({"batch": batch}, "either a batch"),
        ({"lossmask": None}, "did you mean 'loss_mask'"),
    ]:
        with pytest.raises(RolloutError, match=named):
            policy(**padded_left | changes)


def test_dropout_is_off():
    policy, batch = Policy(model := adapted(tiny("llama"), lora_dropout=0.5)), random_batch()
    found = [
        gradients(model.train(trains), policy(batch).logprobs, 0, batch) for trains in (True, False)
    ]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("prepare", [lambda x: x, enable_checkpointing])
def test_router_jitter_and_neftune_are_off(prepare):
    model, batch = prepare(tiny("mixtral").to(DEVICE).train()), random_batch()
    expected = gradients(model, Policy(model)(batch).logprobs, 0, batch)
    for layer in model.model.layers:
        layer.mlp.jitter_noise = 0.2
    activate_neftune(model, 5.0)
    torch.testing.assert_close(gradients(model, Policy(model)(batch).logprobs, 0, batch), expected)
    assert all(each.training for each in model.modules())


def test_a_first_call_in_inference_mode_does_not_spoil_the_next():
    policy, batch = Policy(tiny("llama").to(DEVICE)), random_batch()
    with torch.inference_mode():
        first = policy(batch).logprobs
    assert torch.equal(first, policy(batch).logprobs)


def test_lora_has_its_gradients_and_a_reference_has_none():
    base = tiny("llama")
    policy = Policy(model := adapted(base, modules_to_save=["lm_head"]))
    assert_gradients_match(model, policy)
    with torch.no_grad(), model.disable_adapter():
        reference = policy(random_batch()).logprobs
    assert torch.equal(reference, Policy(base.requires_grad_(False))(random_batch()).logprobs)
    assert not reference.requires_grad


@pytest.mark.parametrize("with_lora", [False, True])
def test_a_stream_s_gap_is_zero_after_every_change_of_the_weights(client, b, with_lora, caplog):
    model = (adapted(b.model) if with_lora else copy.deepcopy(b.model)).to(DEVICE)
    sync, policy = WeightSync(client, model, "tensor"), Policy(model)
    options = {"n": 4, "max_new_tokens": 9, "temperature": 0.7, "top_p": 0.9}
    with RolloutStream(client, PROMPTS, parity, **options) as stream:
        for _ in range(2):
            micro_batches = (batch := stream.next_batch(3).to(DEVICE)).micro_batches(tokens=150)
            assert {micro.compare(policy(micro).logprobs) for micro in micro_batches} == {0}
            assert sorted(torch.cat([micro.rows for micro in micro_batches]).tolist()) == list(
                range(12)
            )
            assert len(micro_batches) == 2 and all(len(micro) % 4 == 0 for micro in micro_batches)
            nudge(model)
            assert batch.compare(policy(batch).logprobs) > 0
            sync.push()
    for micro in batch.micro_batches(tokens=80):
        lengths = micro.attention_mask.sum(1).tolist()
        assert len(pack(micro.input_ids, lengths).tokens) <= 80
    assert packed_tokens([PROMPTS[0]] * 2) == 52 and "bit for bit" not in caplog.text


def counted_flops(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_under_checkpointing_the_model_computes_only_in_the_backward_pass():
    policy, batch = Policy(model := tiny("llama", num_hidden_layers=8)), random_batch()
    whole = counted_flops(lambda: policy(batch))
    enable_checkpointing(model)
    assert counted_flops(lambda: policy(batch)) < whole / 7  # one layer runs, for its shapes
    enable_checkpointing(model, use_reentrant=True)
    assert_gradients_match(model, policy)
    keeps_gemms = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.mm.default]
    )
    enable_checkpointing(model, context_fn=keeps_gemms)
    assert_gradients_match(model, policy)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "deepseek_v3"])
def test_what_the_backward_pass_keeps_is_linear_in_the_length(family):
    policy = Policy(tiny(family, max_position_embeddings=8192))

    def kept_bytes(length):
        ids, storages = torch.tensor([random_ids(length, k) for k in range(4)]), {}
        ids[:, : length // 2] = ids[0, : length // 2]

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            mask = (torch.arange(length) >= length // 2).expand_as(ids)
            policy(input_ids=ids, loss_mask=mask)
        return sum(storages.values())

    assert kept_bytes(8192) < 4.4 * kept_bytes(2048)


def test_autocast_holds_for_every_gemm_of_both_directions():
    model, batch, dtypes = enable_checkpointing(tiny("qwen3")), random_batch(), set()

    class Gemms(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if re.search(r"aten\.(addmm|mm|_scaled_dot)", str(op)):
                dtypes.add(args[1].dtype)
            return op(*args, **kwargs or {})

    total_logprob(model, batch).backward()
    expected = flat(x.grad for x in model.parameters())
    model.zero_grad()
    with Gemms():
        with torch.autocast(DEVICE.type, torch.bfloat16):
            out = Policy(model)(batch)
        out.logprobs.sum().backward()
    assert dtypes == {torch.bfloat16}
    assert torch.equal(out.logprobs, Policy(model)(batch).logprobs)
    assert (flat(x.grad for x in model.parameters()) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.slow
@cpu_only
def test_the_gap_is_zero_on_the_triton_kernels_too(tmp_path, monkeypatch):
    """The interpreter leaves a GEMM's order of sums to BLAS, so only one shape can be compared."""
    model = make_model("qwen3", num_hidden_layers=1, head_dim=16)
    flags = ["--kernels", "triton", "--disable-cuda-graph"]
    with (
        Server(save_model(model, tmp_path), *flags, "--max-total-tokens", "64") as server,
        RolloutClient(server.url) as client,
        RolloutStream(client, [random_ids(20)], parity, n=1, max_new_tokens=1) as stream,
    ):
        batch = stream.next_batch(1)
    policy = Policy(model)
    assert batch.compare(policy(batch).logprobs) == 0
    assert [each._kernels.name for each in policy._passes.values()] == ["triton"]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: make_model("olmo2", pad_token_id=None), "olmo2"),
        (lambda: torch.nn.Linear(2, 2), "Linear"),
        (lambda: adapted(make_model("llama"), target_modules=["lm_head"]), "lm_head"),
    ],
)
def test_an_unsupported_model_is_refused_by_name(make, named):
    with pytest.raises(RolloutError, match=named):
        Policy(make())


@pytest.mark.slow
@cpu_only
def test_every_zero_stage_on_two_ranks_whose_trees_differ(tmp_path):
    finished(torchrun("tests/trainer_bridge/policy_ranks.py", tmp_path / "out.json"))
    errors = json.loads((tmp_path / "out.json").read_text())
    assert len(errors) == 7 and max(errors.values()) < 1e-3, errors
