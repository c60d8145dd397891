"""Read a model's config into a spec, and refuse by name whatever we would not compute rightly."""

import logging
from typing import Any

import msgspec
from msgspec.structs import replace

from rollout.errors import InvalidInput
from rollout.models import families
from rollout.models.families import FAMILIES, other
from rollout.models.families.common import parse_config, shaping_keys, unsupported
from rollout.models.families.towers import tower
from rollout.protocol.model_spec import DecoderSpec, ModelSpec, Rotary, TransformersSpec
from rollout.protocol.validation import convert, without_nulls

log = logging.getLogger(__name__)

DTYPES = ("bfloat16", "float16", "float32")

# Keys that change what a model computes, each with the values under which it does not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "per_layer_config": ({},),
}
_QUANTISED = ("quantization_config", "compression_config")
# Keys that matter in some families. In one of ours whose config class lacks them, transformers
# does not read them, so a trainer's model is the same without them.
_STRAY = (
    *("sliding_window", "layer_types", "attention_chunk_size", "dual_chunk_attention_config"),
    *("attention_bias", "mlp_bias", "num_experts", "num_local_experts", "clip_qkv"),
    *("add_cross_attention", "use_bidirectional_attention", "rope_interleaved", "use_mrope"),
    *("attn_logit_softcapping", "final_logit_softcapping", "partial_rotary_factor"),
)
_CLASSIFIER = "ForSequenceClassification"
_ROTARY_KEYS = {"rope_scaling", "rope_parameters", "rope_theta"}
_THETA_OF = {"rope_theta": "full_attention", "rope_local_base_freq": "sliding_attention"}
_GRID_KEYS = ("mrope_section", "mrope_interleaved")
_NOT_OF_THE_SCALING = ("rope_theta", "partial_rotary_factor", *_GRID_KEYS)
# transformers derives `layer_types` from these.
_SHAPE_LAYER_TYPES = {"num_hidden_layers", "use_sliding_window", "max_window_layers"}


def _rotary_of(config: dict[str, Any]) -> dict[str, Any]:
    found = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = without_nulls({"rope_theta": config.get("rope_theta")})
    return theta | convert(found, dict[str, Any], "rope_parameters")


def _with_thetas(merged: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Gemma 3 has RoPE parameters per layer type, which transformers prefers to the old keys."""
    kinds = convert(merged.get("rope_parameters") or {}, dict[str, Any], "rope_parameters")
    for key, kind in _THETA_OF.items():
        if key in overrides and isinstance(kinds.get(kind), dict):
            kinds = kinds | {kind: kinds[kind] | {"rope_theta": overrides[key]}}
    return merged | {"rope_parameters": kinds or None}


def _override(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge, so that an override wins whichever of transformers' two spellings the file uses."""
    merged = raw | overrides
    if isinstance(text := raw.get("text_config"), dict):
        inner = convert(overrides.get("text_config", {}), dict[str, Any], "text_config")
        return merged | {"text_config": _override(text, inner) if inner else text}
    if _SHAPE_LAYER_TYPES & overrides.keys() and "layer_types" not in overrides:
        merged.pop("layer_types", None)
    if "torch_dtype" in overrides:
        merged["dtype"] = overrides["torch_dtype"]
    rotary, family = _rotary_of(raw), raw.get("model_type")
    if "partial_rotary_factor" in overrides and "partial_rotary_factor" in rotary:
        rotary = rotary | {"partial_rotary_factor": overrides["partial_rotary_factor"]}
    elif family == "gemma3_text":
        return _with_thetas(merged, overrides)
    elif not overrides.keys() & _ROTARY_KEYS:
        return merged  # some families have default RoPE parameters of their own
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:
        rotary = {key: value for key, value in rotary.items() if key in _NOT_OF_THE_SCALING}
    merged.pop("rope_scaling", None)
    merged.pop("rope_theta", None)
    return merged | {"rope_parameters": rotary | _rotary_of(overrides)}


def _refuse_unimplemented(raw: dict[str, Any]) -> None:
    for key in (key for key in _QUANTISED if raw.get(key) is not None):
        raise InvalidInput(
            f"the checkpoint is quantised ({key} = {raw[key]!r:.100}), which is not supported. "
            "Use a bfloat16 one: load it in transformers with dequantize=True in its "
            "quantization config, and call save_pretrained"
        )
    for key, neutral in _NEUTRAL.items():
        if raw.get(key) is not None and raw[key] not in neutral:
            raise unsupported(key, raw[key])
    kinds = ("ForCausalLM", "ForConditionalGeneration", "Model", _CLASSIFIER)
    if not all(str(name).endswith(kinds) for name in raw.get("architectures") or []):
        raise unsupported("architectures", raw["architectures"], "; it needs a causal model")


def _check_unread(merged: dict[str, Any], raw: dict[str, Any], overrides: dict[str, Any]) -> None:
    """A key without effect is an error in an override, and earns a warning in the file."""
    family = merged["model_type"]
    defaults = parse_config({"model_type": family})
    known = {*raw, *_NEUTRAL, *_QUANTISED, *defaults.to_dict(), "torch_dtype"}
    if "text_config" in merged and family in families.VISION_FAMILIES:
        for key in overrides.keys() - known:
            raise InvalidInput(f"json_model_override_args: put {key!r} under text_config")
        return _check_unread(
            {"model_type": defaults.text_config.model_type} | merged["text_config"],
            raw.get("text_config") or {},
            overrides.get("text_config", {}),
        )
    defaults = defaults.get_text_config()
    known |= {*_STRAY, *_ROTARY_KEYS, *defaults.to_dict(), "hidden_act", "head_dim"}
    known |= {key for key, kind in _THETA_OF.items() if kind in (defaults.rope_parameters or {})}
    for key in overrides.keys() - known:
        raise InvalidInput(f"json_model_override_args: {family} has no config key {key!r}")
    unread = [key for key in _STRAY if merged.get(key) and not hasattr(defaults, key)]
    is_partial = "partial_rotary_factor" in (defaults.rope_parameters or {})
    if "partial_rotary_factor" in unread and (is_partial or merged["partial_rotary_factor"] == 1):
        unread.remove("partial_rotary_factor")
    if "long_factor" not in (rotary := _rotary_of(merged)):  # longrope has keys of its own
        read = {"type", *_GRID_KEYS, *Rotary.__struct_fields__}
        unread += [key for key in rotary.keys() - read if not key.endswith("_attention")]
    for key in unread:
        if key in overrides or key in _rotary_of(overrides):
            raise InvalidInput(f"json_model_override_args: {key!r} has no effect on {family}")
        log.warning("the config's %s has no effect on %s, as in transformers", key, family)


def _lacks_activation(config: Any) -> str | None:
    return None if config.hidden_act in ("silu", "swish") else "hidden_act"


def _fits_our_decoder(family: str, config: Any) -> bool:
    key = getattr(FAMILIES[family], "lacks", _lacks_activation)(config)
    rotaries = [config.rope_parameters, *config.rope_parameters.values()]  # or by kind of layer
    if any(isinstance(x, dict) and x.get("rope_type") in ("dynamic", "longrope") for x in rotaries):
        key = "rope_parameters"
    if key and family not in families.WITH_A_FALLBACK:
        raise unsupported(key, getattr(config, key), f" for {family}")
    if key:
        log.warning("our decoder lacks %s %s, so transformers runs it", key, getattr(config, key))
    return key is None


def decoder_spec(
    family: str, text: Any, with_tower: dict[str, Any] | None, is_tied: bool = False
) -> DecoderSpec:
    """`text` is the decoder's config. `with_tower` is the whole model's, if it has vision."""
    module = FAMILIES[family]
    layers = [module.layer(text, index) for index in range(text.num_hidden_layers)]
    options = module.whole_model(text) if hasattr(module, "whole_model") else {}
    if with_tower is not None:
        options["tower"] = tower(with_tower, text, layers)
    return DecoderSpec(layers, text.rms_norm_eps, is_tied, **options)


def _decoder(family: str, raw: dict[str, Any], config: Any) -> DecoderSpec:
    text, with_tower = config.get_text_config(), raw if family in families.VISION_FAMILIES else None
    spec = decoder_spec(family, text, with_tower, bool(config.tie_word_embeddings))
    return replace(spec, shaping_keys=shaping_keys(text))


def _context_length(config: Any) -> int:
    context: Any = getattr(config, "max_position_embeddings", None)
    if context in (None, -1):  # it has no limit of its own
        context = 2048
    rotary = without_nulls(getattr(config, "rope_parameters", None) or {})
    original = rotary.get("original_max_position_embeddings", context)
    match rotary.get("rope_type"):
        case "longrope":  # past this, a position's RoPE frequencies depend on the batch
            return original
        # A config that states its original length has lengthened the other already.
        case "linear" if "original_max_position_embeddings" in rotary:
            return context
        case "linear" | "yarn":
            return max(context, int(original * rotary.get("factor", 1)))
    return context


def _ids(value: Any) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]


def read_spec(
    raw: dict[str, Any], generation: dict[str, Any], overrides: dict[str, Any]
) -> ModelSpec:
    """Interpret config.json and generation_config.json, with transformers' defaults."""
    if str(raw.get("model_type")) in families.ALIASES:
        raw = raw | {"model_type": families.ALIASES[raw["model_type"]]}
    family: Any = (raw | overrides).get("model_type")
    is_ours = family in list(FAMILIES)  # it may be of any type
    merged = _override(raw, overrides) if is_ours else raw | overrides
    if family == "mistral" and merged.get("layer_types"):
        # transformers loads this as Ministral, and so a trainer's checkpoints bear that name.
        family = merged["model_type"] = "ministral"
        is_ours = False
    dtype = merged.pop("dtype", None) or merged.get("torch_dtype")
    merged.pop("torch_dtype", None)
    if is_ours and not dtype and family not in families.WITH_A_FALLBACK:
        dtype = convert(merged.get("text_config") or {}, dict[str, Any], "text_config").get("dtype")
    if is_ours:
        _refuse_unimplemented(merged)
        _check_unread(merged, raw, overrides)
        config = parse_config(merged)
        is_ours = _fits_our_decoder(family, config.get_text_config())
    network: DecoderSpec | TransformersSpec
    if is_ours:
        network = _decoder(family, merged, config)
    else:
        config, network = other.read_network(merged)
    text = config.get_text_config()

    if "AutoModelForCausalLM" in (merged.get("auto_map") or {}):
        log.warning("the code in the config's auto_map is never run: this is a plain %s", family)

    architectures = config.architectures or []
    is_classifier = any(name.endswith(_CLASSIFIER) for name in architectures)
    if is_classifier and not is_ours:
        raise unsupported("architectures", architectures, f"; use {', '.join(FAMILIES)}")
    spec = ModelSpec(
        model_type=family,
        architectures=architectures,
        dtype=dtype if dtype in DTYPES else "float32",
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        context_length=_context_length(text),
        eos_token_id=_ids(getattr(text, "eos_token_id", None))
        + _ids(generation.get("eos_token_id")),
        network=network,
        task="classify" if is_classifier else "generate",
        num_labels=config.num_labels if is_classifier else 0,
        pad_token_id=text.pad_token_id if is_classifier else None,
    )
    # The round trip validates every field, which a struct's constructor does not do.
    return convert(msgspec.to_builtins(spec), ModelSpec, "the model's config")
