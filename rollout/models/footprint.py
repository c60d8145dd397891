"""What a model takes on a GPU, from its config alone, and which settings would make it fit."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace as replace_field
from typing import Any

import torch
from msgspec.structs import replace

from rollout.errors import InvalidInput, flag_of
from rollout.kernels.interface import DELTA_CHUNK, Matrix
from rollout.kernels.reference import ReferenceKernels
from rollout.models.decoder import Decoder
from rollout.models.interface import Model
from rollout.models.shards import TensorParallel
from rollout.models.tp_sizes import tp_sizes
from rollout.protocol.constants import PAGE_SIZE, SCORING_ROWS
from rollout.protocol.model_spec import (
    AttentionSpec,
    DeltaSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    ModelSpec,
    TransformersSpec,
)
from rollout.protocol.settings import Settings
from rollout.runtime.gpu_memory.plan import GIB, Footprint, MemoryPlan, PoolRules, plan_memory

META = torch.device("meta")
MOST_SPLITS = 112  # of a decode's attention, at a context of 262,144
LOGIT_COPIES = 2.5  # the logits, a copy that a filter cuts, and its masks


class _GpuSizes(ReferenceKernels):
    """Allocates what the Triton kernels would, with no need for Triton."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(META)
        self.activation_dtype = self.operand_dtype = self.cache_dtype = dtype

    def new_matrix(self, rows: int, columns: int, dtype: torch.dtype) -> Matrix:
        return Matrix(torch.empty(rows, columns, dtype=dtype, device=META), rows, columns)


def _layer_features(layer: LayerSpec, hidden: int, ranks: int) -> tuple[float, float]:
    """The most features that a token has at once inside a layer, and attention's result's."""
    match mixer := layer.mixer:
        case AttentionSpec():
            mixed = mixer.num_attention_heads * mixer.head_dim / ranks
            keys = max(mixer.num_key_value_heads / ranks, 1) * mixer.head_dim
            inside = (3 + 5 * mixer.is_gated) * mixed + (2 + 2 * mixer.is_gated) * keys
        case LatentSpec():
            mixed = mixer.num_attention_heads * mixer.kv_lora_rank / ranks
            inside = 4.5 * mixed
        case DeltaSpec():
            keys = mixer.linear_num_key_heads * mixer.linear_key_head_dim / ranks
            values = mixer.linear_num_value_heads * mixer.linear_value_head_dim / ranks
            mixed, inside = 0, 4 * keys + 6 * values
    block = layer.feed_forward
    feed = 3 * block.intermediate_size / ranks  # an adapter keeps the activation apart
    if isinstance(block, ExpertsSpec):
        feed = block.per_token * (block.intermediate_size / ranks + hidden) + hidden
    return max(inside, feed) + (5 + 3 * (ranks > 2)) * hidden, mixed


def _piece_bytes(layer: LayerSpec, size: int) -> int:
    """What the delta rule's kernels pass on for a piece: keys, inputs, and small matrices."""
    if not isinstance(mixer := layer.mixer, DeltaSpec):
        return 0
    keys, heads = (
        mixer.linear_num_key_heads * mixer.linear_key_head_dim,
        mixer.linear_num_value_heads,
    )
    features = DELTA_CHUNK * keys + 3 * (2 * keys + heads * mixer.linear_value_head_dim)
    return features * size + heads * DELTA_CHUNK * (2 * DELTA_CHUNK + 3) * 4


def step_bytes(settings: Settings, spec: ModelSpec, tokens: int) -> int:
    """An upper estimate for a step of so many tokens, with logits for every sequence."""
    size, sequences = (
        getattr(torch, spec.dtype).itemsize,
        min(settings.max_running_requests, tokens),
    )
    layers = [_layer_features(x, spec.hidden_size, settings.tp_size) for x in set(spec.layers)]
    features, mixed = map(
        max, zip(*layers or [(24 * spec.hidden_size, spec.hidden_size)], strict=True)
    )
    splits = min(-(-spec.context_length // 256), MOST_SPLITS)
    in_layers = tokens * features * size + sequences * splits * mixed * 4
    piece = max((_piece_bytes(x, size) for x in set(spec.layers)), default=0) / settings.tp_size
    in_layers += min(tokens // DELTA_CHUNK + 2 * sequences, tokens) * piece
    copies = LOGIT_COPIES + (settings.tp_size > 1)
    logits = (sequences * copies + SCORING_ROWS) * spec.vocab_size * 4
    return int(max(in_layers, logits + tokens * spec.hidden_size * size))


def footprint_of(model: Model, step: int) -> Footprint:
    side_row, weights = model.side_row_bytes, model.weights
    page = model.cache_bytes_per_token * PAGE_SIZE - bool(model.spec.window) * side_row
    return Footprint(
        sum(x.nbytes for x in weights.tensors), weights.own_bytes, step, page, side_row
    )


def _footprint_on_a_gpu(settings: Settings, spec: ModelSpec, step: int) -> Footprint:
    """It builds rank 0, which has the largest shards, on the meta device."""
    kernels: Any = _GpuSizes(getattr(torch, spec.dtype))
    if not isinstance(spec.network, TransformersSpec):
        decoder = Decoder(spec, kernels, TensorParallel(0, settings.tp_size))
        if spec.has_vision:
            from rollout.models.vision import add_tower  # importing it takes seconds

            add_tower(spec, kernels, decoder.weights)
        return footprint_of(decoder, step)
    from rollout.models.families.common import parse_config
    from rollout.models.transformers_backend import TransformersModel

    text = parse_config(json.loads(spec.network.config)).get_text_config()
    heads = spec.network.num_attention_heads
    size = getattr(text, "head_dim", None) or spec.hidden_size // heads
    keys = text.num_hidden_layers * (getattr(text, "num_key_value_heads", None) or heads) * size
    page = 2 * keys * PAGE_SIZE * kernels.cache_dtype.itemsize
    return replace_field(footprint_of(TransformersModel(spec, kernels), step), page=page)


def plan_for(settings: Settings, spec: ModelSpec, capacity: int) -> MemoryPlan:
    budget = settings.token_budget(spec.context_length, is_gpu=True)
    footprint = _footprint_on_a_gpu(settings, spec, step_bytes(settings, spec, budget))
    return plan_memory(PoolRules(settings, spec, footprint, budget), capacity)


def _alternatives(settings: Settings, spec: ModelSpec) -> Iterator[list[dict[str, Any]]]:
    """Each list has ever larger changes of one kind, of which the first that fits is advised."""
    if settings.weight_staging == "device":
        yield [{"weight_staging": "host"}]
    if settings.max_total_tokens:
        yield [{"max_total_tokens": max(settings.max_total_tokens >> k, 16)} for k in range(1, 7)]
    if settings.max_mamba_cache_size:
        yield [
            {"max_mamba_cache_size": max(settings.max_mamba_cache_size >> k, 2)}
            for k in range(1, 7)
        ]
    if spec.dtype == "float32":
        yield [{"dtype": "bfloat16"}]
    if settings.mem_fraction_static < 0.95:
        shares = [x for x in (0.9, 0.95) if x > settings.mem_fraction_static]
        changes: list[dict[str, Any]] = [{"mem_fraction_static": x} for x in shares]
        yield [*changes, changes[-1] | {"chunked_prefill_size": 2048}]
    if not spec.uses_transformers:
        yield [{"tp_size": size} for size in tp_sizes(spec) if size > settings.tp_size]


def fitting_plan(
    settings: Settings, spec: ModelSpec, capacity_at: Callable[[float], int], advises: bool = True
) -> MemoryPlan:
    """Raises if it does not fit. `capacity_at` gives the bytes under a `mem_fraction_static`."""
    capacity = capacity_at(settings.mem_fraction_static)
    if (plan := plan_for(settings, spec, capacity)).fits:
        return plan

    def fits(changes: dict[str, Any]) -> bool:
        own, served = (
            replace(settings, **changes),
            replace(spec, dtype=changes.get("dtype", spec.dtype)),
        )
        return plan_for(own, served, capacity_at(own.mem_fraction_static)).fits

    alternatives = _alternatives(settings, spec) if advises else ()
    found = filter(None, (next(filter(fits, each), None) for each in alternatives))
    advice = [" ".join(f"{flag_of(name)} {x}" for name, x in changes.items()) for changes in found]
    parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in plan.parts().items() if size)
    hint = f". It would fit with {', or with '.join(advice)}" if advice else ""
    raise InvalidInput(
        f"a rank may fill {max(capacity, 0) / GIB:.1f} GiB of its GPU, too little for a KV pool "
        f"beside the rest (in GiB: {parts}){hint}"
    )
