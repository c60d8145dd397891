"""A PEFT model's LoRA adapter, for pushes that send it alone."""

from torch import Tensor

from rollout.errors import InvalidInput
from trainer_bridge.sync.parameters import Weight


def adapter_parts(weights: list[Weight]) -> list[Weight]:
    for weight in weights:
        if weight.base.requires_grad or len(weight.adapters) > 1:
            raise InvalidInput(f"adapter_only: {weight.name} trains too, or has several adapters")
    if not (parts := [Weight(w.name, part) for w in weights for part in w.parts[1:]]):
        raise InvalidInput("adapter_only needs a PEFT model with an active LoRA adapter")
    return parts


def copy_adapter(weights: list[Weight]) -> dict[str, Tensor]:
    """Call it while the parts are gathered. The scale goes into B."""
    tensors = {}
    for weight in weights:
        for lora in weight.adapters:
            module = weight.name.removesuffix(".weight")
            tensors[f"{module}.lora_A.weight"] = lora.down.detach().float().cpu().clone()
            tensors[f"{module}.lora_B.weight"] = lora.up.detach().float().cpu() * lora.scale
    return tensors
