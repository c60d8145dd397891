"""What a run takes on each GPU, from the model's config alone, and which settings would fit.

Where servers share the GPUs, there are two phases. While they sample, the trainer keeps its
weights, gradients and optimiser there. While it trains, they keep only their processes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import structs

from rollout.checkpoint import served_checkpoint
from rollout.checkpoint.served import served_spec
from rollout.cli import build_parser
from rollout.cli.config import take
from rollout.cli.flags import given_values
from rollout.errors import InvalidInput, flag_of
from rollout.models.footprint import fitting_plan, step_bytes
from rollout.models.tp_sizes import tp_sizes
from rollout.protocol.settings import Settings
from rollout.runtime.gpu_memory.dry_run import PROCESS_BYTES, Gpu, describe_server, table
from rollout.runtime.gpu_memory.plan import GIB, MemoryPlan
from trainer_bridge.policy.targets import GPU_LOGITS_AT_ONCE
from trainer_bridge.train.plan import Plan, zero_stage_for

FILLED = 0.9  # of a GPU. The rest is for fragments and for the servers' graphs.
BUCKET = 5 * 10**8  # elements: DeepSpeed's default for its reductions
LIVE_PARAMETERS = 10**9  # its default for what ZeRO-3 keeps gathered
RECOMPUTED = 4  # times what the engine holds inside a layer, since autograd keeps all of it
_KEPT = ("weights", "reference", "gradients", "optimiser")


def _trained_parameters(plan: Plan) -> int:
    """A pair of LoRA matrices has about 2 * rank * sqrt(n) elements for a matrix of n."""
    if not (rank := plan.options.lora_rank):
        return plan.parameters
    return min(2 * rank * plan.parameters // plan.spec.hidden_size, plan.parameters)


def trainer_parts(plan: Plan, tokens: int) -> dict[str, int]:
    """The bytes on each GPU while it trains on a micro-batch of so many tokens."""
    options, spec, zero = plan.options, plan.spec, plan.options.json_object("zero_options")
    size, trained = getattr(torch, plan.dtype).itemsize, _trained_parameters(plan)
    ranks = [
        plan.ranks if plan.zero_stage >= stage else 1 for stage in range(4)
    ]  # that share a part

    def is_offloaded(name: str) -> bool:
        return (zero.get(name) or {}).get("device", "none") != "none"

    weights = plan.parameters * size // ranks[3] * (not is_offloaded("offload_param"))
    # Two moments and float32 gradients, and float32 weights if the model's are narrower.
    optimiser = (
        trained * (12 + 4 * (size < 4)) // ranks[1] * (not is_offloaded("offload_optimizer"))
    )
    buckets = (
        min(int(zero.get("reduce_bucket_size", BUCKET)), trained) * size * bool(plan.zero_stage)
    )
    if ranks[3] > 1:
        buckets += (
            min(int(zero.get("stage3_max_live_parameters", LIVE_PARAMETERS)), plan.parameters)
            * size
        )
    one_rank = Settings(model_path=options.model_path, max_running_requests=1)
    layer = step_bytes(one_rank, structs.replace(spec, dtype=plan.dtype), tokens)
    depth = len(spec.layers) or plan.parameters // (12 * spec.hidden_size**2) + 1
    head = spec.vocab_size * spec.hidden_size
    logits = min(tokens * spec.vocab_size, GPU_LOGITS_AT_ONCE)
    logits = tokens * spec.vocab_size if spec.uses_transformers else logits
    # `Policy` packs a layer and the head, and sums the head's gradient in float32.
    copies = (plan.parameters // depth + head) * size + head * 4 * (not options.lora_rank)
    return {
        "weights": weights,
        "reference": weights * bool(options.kl_coef and not options.lora_rank),
        "gradients": trained * size // ranks[2],
        "optimiser": optimiser,
        "buffers": buckets + copies,
        "activations": tokens * spec.hidden_size * size * depth
        + max(RECOMPUTED * layer, 20 * logits),
    }


@dataclass(frozen=True)
class RunMemory:
    trainer: dict[str, int]
    longest_row: int  # that a micro-batch has room for
    server: MemoryPlan | None  # None for servers that the run does not start
    server_flags: list[str]  # with their share of a GPU, if they share it

    def describe(self, plan: Plan) -> str:
        title = f"The trainer, on each of its {plan.ranks} GPUs (ZeRO stage {plan.zero_stage}):"
        lines = [
            *table(title, self.trainer),
            f"It can train on rows of up to {self.longest_row:,} tokens.",
        ]
        if self.server:
            lines += ["", *describe_server(self.server)]
            lines += ["The two take turns on the same GPUs."] * plan.is_colocated
        return "\n".join(lines)


def _server_settings(plan: Plan, flags: list[str]) -> Settings:
    namespace = build_parser().parse_known_args(
        ["serve", "--model-path", plan.options.model_path, *flags]
    )[0]
    return take(given_values(namespace), Settings)


def _attempt(plan: Plan, gpu: Gpu) -> RunMemory:
    """Raises with the reason if it does not fit."""
    options, context = plan.options, plan.options.context_length or plan.spec.context_length
    limits = (own.length_limit or 0 for own in plan.inputs.values())
    tokens = max(options.micro_batch_tokens, min(max(limits), context))
    trainer, flags = trainer_parts(plan, tokens), plan.server_flags()
    room = gpu.capacity(1.0, plan.ranks) - PROCESS_BYTES * plan.is_colocated
    if sum(trainer.values()) > room:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in trainer.items() if size)
        raise InvalidInput(
            f"the trainer needs {sum(trainer.values()) / GIB:.1f} GiB on each GPU, which has "
            f"{room / GIB:.1f} (in GiB: {parts})"
        )
    lengths = (context * k // 32 for k in range(32, 0, -1))
    fitting = (n for n in lengths if sum(trainer_parts(plan, n).values()) <= room)
    longest = max(next(fitting, 0), min(tokens, context))
    if options.servers:
        return RunMemory(trainer, longest, None, flags)
    if plan.is_colocated:  # the servers start first, so their share must leave the trainer's free
        kept = sum(trainer[name] for name in _KEPT) + gpu.total - gpu.capacity(1.0, plan.ranks)
        share = max(int(100 * (FILLED - kept / gpu.total)) / 100, 0.01)
        flags = [f"--mem-fraction-static={share}", "--weight-staging=host", *flags]
    settings = _server_settings(plan, flags)
    spec = served_spec(settings, served_checkpoint(settings))
    try:
        server = fitting_plan(
            settings, spec, lambda x: gpu.capacity(x, settings.tp_size), advises=False
        )
    except InvalidInput as error:
        raise InvalidInput(
            f"a server does not fit{' beside the trainer' * plan.is_colocated}: {error}"
        ) from None
    return RunMemory(trainer, longest, server, flags)


def _alternatives(plan: Plan) -> Iterator[list[dict[str, Any]]]:
    """Each list has ever larger changes of one kind, of which the first that fits is advised."""
    options = plan.options
    sizes = [] if options.servers or plan.spec.uses_transformers else tp_sizes(plan.spec)
    wider: list[dict[str, Any]] = [
        {"tp_size": n} for n in sizes if options.tp_size < n <= plan.local_ranks
    ]
    if plan.zero_stage < 3 and plan.ranks > 1:
        yield [{"zero_stage": 3}]
    if options.micro_batch_tokens > 2048:
        yield [{"micro_batch_tokens": 2048}]
    yield wider
    if not options.lora_rank:
        yield [{"lora_rank": 16} | more for more in ({}, *wider)]
    layouts: list[dict[str, Any]] = [
        {},
        *({"tp_size": n} for n in sizes if options.tp_size < n <= 8),
    ]
    more_gpus = (plan.ranks * 2**k for k in range(1, 8))
    yield [{"nproc": n} | x for n in more_gpus for x in layouts if x.get("tp_size", 1) <= n]


def fitting_run(plan: Plan, gpu: Gpu) -> RunMemory:
    """Raises if the run does not fit, with the settings under which it would."""

    def fits(changes: dict[str, Any]) -> bool:
        options, ranks = structs.replace(plan.options, **changes), changes.get("nproc", plan.ranks)
        stage = zero_stage_for(options, plan.dtype, plan.parameters, ranks, gpu)
        try:
            _attempt(replace(plan, options=options, ranks=ranks, zero_stage=stage), gpu)
        except InvalidInput:
            return False
        return True

    def spelt(changes: dict[str, Any]) -> str:
        flags = (
            f"{x} GPUs" if name == "nproc" else f"{flag_of(name)} {x}"
            for name, x in changes.items()
        )
        return " and ".join(flags)

    try:
        return _attempt(plan, gpu)
    except InvalidInput as error:
        found = filter(None, (next(filter(fits, each), None) for each in _alternatives(plan)))
        advice = ", or with ".join(map(spelt, found))
        raise InvalidInput(
            f"{error}. It would fit with {advice}" if advice else str(error)
        ) from None
