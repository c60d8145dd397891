"""What our decoder needs to know of a model, read from a config that it fully implements."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollout.errors import InvalidInput
from rollout.models.transformers_spec import foreign_fields
from rollout.protocol.validation import convert, without_nulls

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral")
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
_SHAPE_LAYER_TYPES = {"num_hidden_layers", "use_sliding_window", "max_window_layers"}

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0)]


class Rotary(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`rope_parameters`, under transformers' names."""

    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: Positive
    factor: Positive = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] = 1.0


class ExpertSpec(msgspec.Struct, frozen=True):
    count: Size
    per_token: Size
    intermediate_size: Size
    normalises: bool
    layers: list[int]


class ModelSpec(msgspec.Struct, frozen=True):
    model_type: str
    architectures: list[str]
    dtype: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, Meta(ge=2, multiple_of=2)]
    sliding_window: Annotated[list[Size | None], Meta(min_length=1)]  # one entry per layer
    rms_norm_eps: float
    rope_parameters: Rotary
    context_length: Size
    tie_word_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norm: bool
    eos_token_id: list[int]
    experts: ExpertSpec | None = None
    task: Literal["generate", "embed", "classify"] = "generate"
    num_labels: int = 0
    # For a model that transformers runs. Of the fields above, only the front end's mean anything.
    foreign_config: str | None = None
    foreign_function: dict[str, Any] = {}  # the part of it that an update may not change
    has_vision: bool = False


def _unsupported(key: str, value: Any, hint: str = "") -> InvalidInput:
    return InvalidInput(f"the model's config sets {key} = {value!r}, which is not supported{hint}")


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
            raise _unsupported(key, raw[key])
    if not all(
        str(name).endswith(("ForCausalLM", "Model", _CLASSIFIER))
        for name in raw.get("architectures") or []
    ):
        raise _unsupported("architectures", raw["architectures"], "; it needs a causal model")
    if "AutoModelForCausalLM" in (raw.get("auto_map") or {}):
        raise _unsupported("auto_map", raw["auto_map"], "; a checkpoint's code is never run")
    if raw["model_type"] not in ("qwen3_moe", "mixtral") and (
        count := raw.get("num_experts") or raw.get("num_local_experts")
    ):
        raise _unsupported("num_experts", count, f" for {raw['model_type']}")
    foreign = {
        "llama": ("sliding_window", "layer_types"),
        "mistral": ("layer_types", "attention_bias", "mlp_bias"),
    }
    for key in foreign.get(raw["model_type"], ("mlp_bias",)):
        if raw.get(key):
            raise _unsupported(key, raw[key], f" for {raw['model_type']}")


def _windows(config: Any) -> list[int | None]:
    window = getattr(config, "sliding_window", None)
    if config.model_type in ("llama", "mistral", "mixtral", "qwen3_moe"):
        return [window or None] * config.num_hidden_layers
    for kind in config.layer_types:
        if kind != "full_attention" and not (kind == "sliding_attention" and window):
            raise _unsupported("layer_types", kind, f" with sliding_window = {window}")
    return [window if kind == "sliding_attention" else None for kind in config.layer_types]


def _rotary(config: Any) -> Rotary:
    parameters = without_nulls(config.rope_parameters)
    parameters.pop("type", None)  # the old spelling, which transformers has copied to `rope_type`
    if parameters["rope_type"] == "yarn":
        stretch = config.max_position_embeddings / parameters["original_max_position_embeddings"]
        parameters.setdefault("factor", stretch)
    return convert(parameters, Rotary, "the model's rope_parameters (rope_scaling)")


def _experts(config: Any) -> dict[str, Any] | None:
    layers = list(range(config.num_hidden_layers))
    if config.model_type == "mixtral":
        count, size, normalises = config.num_local_experts, config.intermediate_size, True
    elif config.model_type == "qwen3_moe":
        count = config.num_experts
        size = config.moe_intermediate_size
        normalises = config.norm_topk_prob
        dense = config.mlp_only_layers or ()
        layers = [i for i in layers if i not in dense and (i + 1) % config.decoder_sparse_step == 0]
    else:
        return None
    if config.num_experts_per_tok > count:
        raise _unsupported(
            "num_experts_per_tok", config.num_experts_per_tok, f" with {count} experts"
        )
    return dict(
        count=count,
        per_token=config.num_experts_per_tok,
        intermediate_size=size,
        normalises=normalises,
        layers=layers,
    )


def _foreign_spec(merged: dict[str, Any], generation: dict[str, Any]) -> ModelSpec:
    dtype = merged.pop("dtype", None) or merged.get("torch_dtype")
    merged.pop("torch_dtype", None)
    fields = foreign_fields(merged)
    if any(name.endswith(_CLASSIFIER) for name in fields["architectures"]):
        raise _unsupported("architectures", fields["architectures"], f"; use {', '.join(FAMILIES)}")
    unused = dict.fromkeys(
        ("intermediate_size", "num_key_value_heads", "head_dim", "rms_norm_eps"), 2
    )
    unused |= dict.fromkeys(
        ("tie_word_embeddings", "qkv_bias", "output_bias", "mlp_bias", "head_norm"), False
    )
    fields |= unused | {
        "sliding_window": [None],
        "rope_parameters": Rotary("default", 1.0),
        "dtype": dtype if dtype in DTYPES else "float32",
        "eos_token_id": _ids(fields["eos_token_id"]) + _ids(generation.get("eos_token_id")),
        "foreign_config": json.dumps(merged),
    }
    return convert(fields, ModelSpec, "the model's config")


def _ids(value: Any) -> list[int]:
    return [] if value is None else value if isinstance(value, list) else [value]


def read_spec(
    raw: dict[str, Any], generation: dict[str, Any], overrides: dict[str, Any]
) -> ModelSpec:
    """Interpret config.json and generation_config.json, with transformers' defaults."""
    from transformers import AutoConfig

    if (raw | overrides).get("model_type") not in FAMILIES:
        return _foreign_spec(raw | overrides, generation)
    merged = _override(raw, overrides)
    _refuse_unimplemented(merged)
    dtype = merged.pop("dtype", None) or merged.get("torch_dtype")
    merged.pop("torch_dtype", None)
    family = merged["model_type"]
    known = {*raw, *_NEUTRAL, *AutoConfig.for_model(family).to_dict(), "head_dim"}
    for key in overrides.keys() - known - {"rope_scaling", "rope_theta", "torch_dtype"}:
        raise InvalidInput(f"json_model_override_args: {family} has no config key {key!r}")
    try:
        config = AutoConfig.for_model(**merged)
    except Exception as error:  # its checks raise many kinds
        raise InvalidInput(f"the model's config is invalid: {error}") from None

    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise _unsupported("num_key_value_heads", kv_heads, f" with {heads} attention heads")
    rotary, context = _rotary(config), config.max_position_embeddings
    if rotary.rope_type == "yarn":
        context = max(context, int(rotary.original_max_position_embeddings * rotary.factor))
    biased = family in ("llama", "qwen3", "qwen3_moe") and config.attention_bias
    is_classifier = any(name.endswith(_CLASSIFIER) for name in config.architectures or ())
    copied = ("vocab_size", "hidden_size", "intermediate_size", "rms_norm_eps")
    fields = {name: getattr(config, name) for name in copied} | {
        "model_type": family,
        "architectures": config.architectures or [],
        "dtype": dtype if dtype in DTYPES else "float32",
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "sliding_window": _windows(config),
        "rope_parameters": rotary,
        "context_length": context,
        "tie_word_embeddings": bool(config.tie_word_embeddings),
        "qkv_bias": biased or family == "qwen2",
        "output_bias": biased,
        "mlp_bias": family == "llama" and config.mlp_bias,
        "head_norm": family in ("qwen3", "qwen3_moe"),
        "experts": _experts(config),
        "task": "classify" if is_classifier else "generate",
        "num_labels": config.num_labels if is_classifier else 0,
        "eos_token_id": _ids(config.eos_token_id) + _ids(generation.get("eos_token_id")),
    }
    return convert(fields, ModelSpec, "the model's config")
