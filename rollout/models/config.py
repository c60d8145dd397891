"""Read a model's config into a spec, and refuse by name whatever we would not compute rightly."""

from typing import Any

import msgspec

from rollout.errors import InvalidInput
from rollout.models.families import FAMILIES, other
from rollout.models.families.common import parse_config, rotary, unsupported
from rollout.protocol.model_spec import DecoderSpec, ModelSpec, TransformersSpec
from rollout.protocol.validation import convert, without_nulls

DTYPES = ("bfloat16", "float16", "float32")

# Keys that change what a model computes, each with the values under which it does not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "compression_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "clip_qkv": (),
}
_CLASSIFIER = "ForSequenceClassification"
# transformers derives `layer_types` from these.
_SHAPE_LAYER_TYPES = {"num_hidden_layers", "use_sliding_window", "max_window_layers"}


def _override(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Merge, so that an override wins whichever of transformers' two spellings the file uses."""
    merged = raw | overrides
    if _SHAPE_LAYER_TYPES & overrides.keys() and "layer_types" not in overrides:
        merged.pop("layer_types", None)
    if "torch_dtype" in overrides:
        merged["dtype"] = overrides["torch_dtype"]

    def rotary_of(config: dict[str, Any]) -> dict[str, Any]:
        found = config.get("rope_scaling") or config.get("rope_parameters") or {}
        theta = without_nulls({"rope_theta": config.get("rope_theta")})
        return theta | convert(found, dict[str, Any], "rope_parameters")

    rotary = rotary_of(raw)
    if overrides.keys() & {"rope_scaling", "rope_parameters"}:
        rotary = without_nulls({"rope_theta": rotary.get("rope_theta")})
    merged.pop("rope_scaling", None)
    merged.pop("rope_theta", None)
    return merged | {"rope_parameters": rotary | rotary_of(overrides)}


def _refuse_unimplemented(raw: dict[str, Any]) -> None:
    for key, neutral in _NEUTRAL.items():
        if raw.get(key) is not None and raw[key] not in neutral:
            raise unsupported(key, raw[key])
    if not all(
        str(name).endswith(("ForCausalLM", "Model", _CLASSIFIER))
        for name in raw.get("architectures") or []
    ):
        raise unsupported("architectures", raw["architectures"], "; it needs a causal model")
    if "AutoModelForCausalLM" in (raw.get("auto_map") or {}):
        raise unsupported("auto_map", raw["auto_map"], "; a checkpoint's code is never run")
    for key in FAMILIES[raw["model_type"]].UNSUPPORTED:
        if raw.get(key):
            raise unsupported(key, raw[key], f" for {raw['model_type']}")


def _refuse_unknown(overrides: dict[str, Any], raw: dict[str, Any], family: str) -> None:
    known = {*raw, *_NEUTRAL, *parse_config({"model_type": family}).to_dict()}
    for key in overrides.keys() - known - {"head_dim", "rope_scaling", "rope_theta", "torch_dtype"}:
        raise InvalidInput(f"json_model_override_args: {family} has no config key {key!r}")


def _context_length(config: Any) -> int:
    scaling = rotary(config)
    context = config.max_position_embeddings
    if scaling.rope_type == "yarn":
        return max(context, int(scaling.original_max_position_embeddings * scaling.factor))
    return context


def _ids(value: Any) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]


def read_spec(
    raw: dict[str, Any], generation: dict[str, Any], overrides: dict[str, Any]
) -> ModelSpec:
    """Interpret config.json and generation_config.json, with transformers' defaults."""
    family: Any = (raw | overrides).get("model_type")
    is_ours = family in list(FAMILIES)  # it may be of any type
    merged = _override(raw, overrides) if is_ours else raw | overrides
    dtype = merged.pop("dtype", None) or merged.get("torch_dtype")
    merged.pop("torch_dtype", None)
    network: DecoderSpec | TransformersSpec
    if is_ours:
        _refuse_unimplemented(merged)
        _refuse_unknown(overrides, raw, family)
        text = config = parse_config(merged)
        layers = [FAMILIES[family].layer(config, i) for i in range(config.num_hidden_layers)]
        network = DecoderSpec(layers, config.rms_norm_eps, bool(config.tie_word_embeddings))
    else:
        config, network = other.read_network(merged)
        text = config.get_text_config()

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
        context_length=_context_length(config) if is_ours else other.context_length(text),
        eos_token_id=_ids(getattr(text, "eos_token_id", None))
        + _ids(generation.get("eos_token_id")),
        network=network,
        task="classify" if is_classifier else "generate",
        num_labels=config.num_labels if is_classifier else 0,
        pad_token_id=config.pad_token_id if is_classifier else None,
    )
    # The round trip validates every field, which a struct's constructor does not do.
    return convert(msgspec.to_builtins(spec), ModelSpec, "the model's config")
