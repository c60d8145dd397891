"""A LoRA adapter's folder, as PEFT saves it."""

import os

from msgspec import Struct

from rollout.checkpoint import Checkpoint
from rollout.errors import InvalidInput, name_some
from rollout.protocol.validation import convert, without_nulls
from rollout.protocol.weight_commands import Files

_CHANGE_THE_FUNCTION = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
)


class PeftConfig(Struct):
    lora_alpha: float = 0  # 0: as the rank, so that nothing is scaled
    use_rslora: bool = False
    alpha_pattern: dict[str, float] = {}


def read_peft(location: str) -> tuple[Files, PeftConfig]:
    checkpoint = Checkpoint(location, download=False)
    config = checkpoint.read_json("adapter_config.json")
    file = checkpoint.find("adapter_model.safetensors")
    if config is None or file is None:
        raise InvalidInput(
            f"lora_path: {location!r} needs adapter_config.json and adapter_model.safetensors"
        )
    unsupported = [key for key in _CHANGE_THE_FUNCTION if config.get(key)]
    unsupported += [] if config.get("peft_type", "LORA") == "LORA" else ["peft_type"]
    checked = convert(without_nulls(config), PeftConfig, "adapter_config.json")
    if unsupported := unsupported + [
        key for key in checked.alpha_pattern if set(key) & set("*^$([|\\")
    ]:
        raise InvalidInput(
            f"the adapter's config sets {name_some(unsupported)}, which is not supported"
        )
    return Files([os.fspath(file.absolute())]), checked
