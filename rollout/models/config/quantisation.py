"""Read a `quantization_config`, and refuse the schemes whose weights we cannot widen."""

from typing import Any

from rollout.errors import InvalidInput
from rollout.protocol.model_spec import Quantisation
from rollout.protocol.validation import convert

_KEYS = ("quantization_config", "compression_config")  # the second is the older name
_FORMATS = {
    ("float", 8): ("float-quantized", "naive-quantized"),
    ("int", 4): ("pack-quantized",),
}
_STRATEGIES = ("tensor", "channel", "group", "block")


def _refused(key: str, value: Any) -> InvalidInput:
    return InvalidInput(
        f"the checkpoint's quantization_config has {key} = {value!r:.100}, which is not supported. "
        "These are: fp8, mxfp4, and compressed-tensors with FP8 or packed INT4 weights"
    )


def _weight_schemes(config: dict[str, Any]) -> list[dict[str, Any]]:
    """compressed-tensors' `weights` of each group. A group may quantise only activations."""
    sparsity = convert(config.get("sparsity_config") or {}, dict[str, Any], "sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        raise _refused("sparsity_config.format", sparsity["format"])
    if config.get("transform_config"):
        raise _refused("transform_config", config["transform_config"])
    groups = convert(config.get("config_groups") or {}, dict[str, dict[str, Any]], "config_groups")
    schemes = []
    for group in (each for each in groups.values() if each.get("weights")):
        weights = convert(group["weights"], dict[str, Any], "config_groups.weights")
        kind = str(weights.get("type", "int")), weights.get("num_bits", 8)
        if kind not in list(_FORMATS):
            raise _refused("weights", f"{kind[0]}{kind[1]}")
        if (stored := group.get("format") or config.get("format")) not in _FORMATS[kind]:
            raise _refused("format", stored)
        if weights.get("strategy") not in (None, *_STRATEGIES):
            raise _refused("strategy", weights["strategy"])
        if weights.get("actorder") in (True, "group", "dynamic"):  # it stores an order of columns
            raise _refused("actorder", weights["actorder"])
        schemes.append(weights)
    return schemes


def pop_quantisation(raw: dict[str, Any]) -> Quantisation | None:
    """Take the scheme out of a config, which then describes the widened model."""
    found = [raw.pop(key, None) for key in _KEYS]
    if not any(found):
        return None
    config = convert(found[0] or found[1], dict[str, Any], _KEYS[0])
    fields = {"method": config.get("quant_method")}
    match fields["method"]:
        case "fp8":
            if config.get("fmt", "e4m3") != "e4m3":
                raise _refused("fmt", config["fmt"])
            fields["block"] = config.get("weight_block_size", (128, 128))
        case "compressed-tensors":
            fields["schemes"] = _weight_schemes(config)
        case "mxfp4":
            pass
        case other:
            raise _refused("quant_method", other)
    return convert(fields, Quantisation, _KEYS[0])
