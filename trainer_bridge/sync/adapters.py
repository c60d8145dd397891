"""A PEFT model's LoRA adapter, for pushes that send it alone."""

import re

import torch
from torch import Tensor

from rollout.errors import InvalidInput
from trainer_bridge.sync.parameters import Weight
from trainer_bridge.sync.peft_layers import LowRank

_CHUNK = 2**24  # elements that are summed at once, which bounds the temporary memory
_PROJECTION = re.compile(r"(_proj\w*|shared_expert_gate)\.weight$")
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def _obstacle(weight: Weight) -> str | None:
    if weight.base.requires_grad:
        return "trains too (see modules_to_save and bias)"
    if not all(isinstance(change, LowRank) for change in weight.changes):
        return "is changed by target_parameters, trainable_token_indices or lora_bias"
    if len(weight.changes) > 1:
        return "has several active adapters"
    if weight.changes and not _PROJECTION.search(weight.name):
        return "is in target_modules, but is no attention or MLP projection"
    return None


def adapter_parts(weights: list[Weight]) -> list[Weight]:
    for weight in weights:
        if obstacle := _obstacle(weight):
            raise InvalidInput(f"adapter_only: {weight.name} {obstacle}; push without adapter_only")
    if not (parts := [Weight(w.name, part) for w in weights for part in w.parts[1:]]):
        raise InvalidInput("adapter_only needs a PEFT model with an active, unmerged LoRA adapter")
    return parts


def copy_adapter(weights: list[Weight]) -> dict[str, Tensor]:
    """Call it while the parts are gathered. The scale goes into B."""
    tensors = {}
    for weight in weights:
        for lora in weight.changes:
            assert isinstance(lora, LowRank)
            module = weight.name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = lora.down.detach().float().cpu().clone()
            tensors[f"{module}.lora_B.weight"] = lora.up.detach().float().cpu() * lora.scale
    return tensors


def base_digest(weights: list[Weight]) -> int:
    """A number that changes with the frozen base, as when an adapter is merged into it.

    It sums the bits on their device, because PEFT writes through `.data`, which torch's version
    counters miss. Under ZeRO-3 it reads only this rank's shards, and gathers nothing.
    """
    sums = []
    for weight in weights:
        own = getattr(weight.base, "ds_tensor", weight.base).detach().flatten()
        chunks = own.view(_BITS[own.itemsize]).split(_CHUNK)
        sums += torch.stack([chunk.sum() for chunk in chunks]).tolist()
    return hash(tuple(sums))
