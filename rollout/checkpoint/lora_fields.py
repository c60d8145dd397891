"""The fields of PEFT's `LoraConfig`, by what it takes to compute what PEFT computes.

An adapter is either served beside the base, as A and B matrices of linear layers, or merged into
the weights by the trainer's side. A field that is set and not listed here is refused by name, so
that a method which PEFT adds later is never served as plain LoRA.
"""

from collections.abc import Mapping
from typing import Any

from rollout.errors import InvalidInput, name_some

_SCALES = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_TARGETS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
# These describe the adapter, shape only its training, or act only with a field that is refused.
_INERT = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path"),
    *("revision", "inference_mode", "runtime_config", "lora_dropout", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
# Some values of these two need a merge. `rollout.checkpoint.peft` checks them.
_SERVED = _SCALES | _TARGETS | _INERT | {"init_lora_weights", "bias"}
_MERGED = _SERVED | {
    *("modules_to_save", "trainable_token_indices", "target_parameters", "lora_bias"),
    *("modules_to_tie", "target_modules_to_tie", "velora_config"),
}

MERGE_ADVICE = "merge the adapter into the weights, as WeightSync does without adapter_only"
MOVED_TARGETS = "On some models with experts, PEFT itself turns MLP targets into target_parameters"


def _is_set(value: Any) -> bool:
    return not (value is None or value is False or value in ("", [], {}, set()))


def check_fields(config: Mapping[str, Any], can_merge: bool) -> None:
    kind = config.get("peft_type") or "LORA"
    if kind != "LORA":
        name = getattr(kind, "value", kind)
        raise InvalidInput(f"peft_type: of PEFT's methods only LoRA is supported, not {name!r}")
    known = _MERGED if can_merge else _SERVED
    if refused := [key for key, value in config.items() if key not in known and _is_set(value)]:
        advice = f": {MERGE_ADVICE}" if _MERGED.issuperset(refused) else ""
        if "target_parameters" in refused:
            advice += f". {MOVED_TARGETS}"
        raise InvalidInput(
            f"the adapter's config sets {name_some(refused)}, which is not supported{advice}"
        )
