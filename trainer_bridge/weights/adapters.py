"""A PEFT model's LoRA adapter, for pushes that send it without the base."""

import re

from rollout.errors import InvalidInput
from trainer_bridge.weights.peft_layers import LowRank
from trainer_bridge.weights.source import Weight

_PROJECTION = re.compile(r"(_proj\w*|shared_expert_gate)\.weight$")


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


def lora_matrices(weights: list[Weight]) -> list[tuple[Weight, float]]:
    """Each A and B under the servers' name for it, with its factor. The scale goes into B."""
    matrices = []
    for weight in weights:
        if obstacle := _obstacle(weight):
            raise InvalidInput(f"adapter_only: {weight.name} {obstacle}; push without adapter_only")
        module = weight.name.removesuffix(".weight")
        for lora in weight.changes:
            matrices.append((Weight(f"{module}.lora_A.weight", lora.tensors[0]), 1.0))
            matrices.append((Weight(f"{module}.lora_B.weight", lora.tensors[1]), lora.scale))
    if not matrices:
        raise InvalidInput("adapter_only needs a PEFT model with an active, unmerged LoRA adapter")
    return matrices
