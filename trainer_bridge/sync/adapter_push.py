"""Push only a LoRA adapter. Each version is a new adapter, so no server has to switch anything."""

import time
import uuid

import safetensors.torch
from torch import Tensor

from rollout.checkpoint.checksum import format_checksum, tensor_digest
from rollout.client.fleet import Fleet, gather_or_cancel
from rollout.client.server import Weights
from rollout.client.transaction import Push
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


async def load_adapter(
    fleet: Fleet, tensors: dict[str, Tensor], version: int
) -> tuple[str, Push | None]:
    """Returns the adapter's name, and the push unless some server still needs the base."""
    began = time.monotonic()
    servers = await fleet.survey()
    name = f"v{version}-{uuid.uuid4().hex[:8]}"
    content = safetensors.torch.save(tensors)
    checksum = format_checksum(tensor_digest(*item) for item in tensors.items())
    query = {"lora_name": name, "weight_version": str(version), "checksum": checksum}
    await gather_or_cancel(
        s.call("POST", "/load_lora_adapter_from_tensors", content, **query) for s in servers
    )
    before = fleet.expected
    have_base = all(s.is_current and s.id == info["server_id"] for s, info in servers.items())
    if before is None or before.adapter is None or not have_base:
        return name, None
    fleet.expect(Weights(str(version), before.checksum, name), list(servers))
    return name, Push(
        str(version), checksum, [s.url for s in servers], time.monotonic() - began, 0.0
    )
