"""Check the keys that a config of one of our families has, and that our decoder does not read.

A key that we know to have no effect in transformers earns a warning, since a trainer's model is the
same without it. A key that we do not know is refused if its name speaks of arithmetic: it may
belong to a newer model than this code, or to its maker's own.
"""

import logging
import re
from typing import Any

from rollout.errors import InvalidInput
from rollout.models.config.overrides import GRID_KEYS, ROTARY_KEYS, THETA_OF, rotary_of
from rollout.models.families.common import parse_config, unsupported
from rollout.protocol.model_spec import Rotary

log = logging.getLogger(__name__)

CLASSIFIER = "ForSequenceClassification"
_ARITHMETIC = re.compile(
    "rope|rotary|alibi|position|window|chunk_att|softcap|clip|clamp|scal|multiplier|norm|bias|"
    "(^|_)(act|eps|qk|kv|mlp|ffn)(_|$)|activation|glu|gat(e|ing)|att(n|ention)|sink|logit|head|"
    "expert|moe|rout|topk|residual|layer|linear|conv|sparse|index"
)
# These concern training, the choice of kernels, generation, or layers that we skip.
_HARMLESS = re.compile(
    "^_|^output_(att|hidden|router|scores|logits)|drop|loss|jitter|init|flash|impl|backend|fp32|"
    "dtype|checkpoint|freez|frozen|lora_|token_(id|index)$|^mtp_|nextn|version|"
    "logits_to_keep|value_head|reward"
)
# Our families read these, or transformers derives from them what we read.
_READ = {
    *ROTARY_KEYS,
    *("max_position_embeddings", "num_hidden_layers", "rms_norm_eps", "hidden_activation"),
    *("num_attention_heads", "num_key_value_heads", "use_qk_norm", "query_pre_attn_scalar"),
    *("use_sliding_window", "max_window_layers", "swiglu_alpha", "swiglu_limit"),
    *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_interleave"),
    *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads", "shared_expert_intermediate_size"),
    *("n_routed_experts", "n_shared_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("norm_topk_prob", "topk_group", "routed_scaling_factor", "decoder_sparse_step"),
    *("mlp_only_layers", "mlp_layer_types"),
}
# The same, though a family's config class may lack them.
_ALSO_READ = {
    *("hidden_act", "head_dim", "qk_head_dim", "num_experts", "num_local_experts"),
    *("sliding_window_pattern", "full_attention_interval", "rope_local_base_freq"),
    *("use_sliding_window", "max_window_layers", "original_max_position_embeddings"),
    "experts_per_token",  # gpt-oss repeats `num_experts_per_tok` under this name
}
# Where a family's config class lacks one of these, transformers does not read it.
_STRAY = (
    *("sliding_window", "layer_types", "attention_chunk_size", "dual_chunk_attention_config"),
    *("attention_bias", "mlp_bias", "num_experts", "num_local_experts", "clip_qkv"),
    *("add_cross_attention", "use_bidirectional_attention", "rope_interleaved", "use_mrope"),
    *("attn_logit_softcapping", "final_logit_softcapping", "partial_rotary_factor"),
    *("layer_norm_eps", "layer_norm_epsilon", "position_embedding_type"),
)
_STRAY_IN_ROTARY = ("finetuned", "attn_factor", "extrapolation_factor", "max_position_embeddings")
# The only value that we compute, for keys that every family has.
_NEUTRAL = {"is_causal": True, "is_encoder_decoder": False, "per_layer_config": {}}
# The same for keys of the makers' own code, wherever transformers would pass over them.
_MAKERS: dict[str, tuple[Any, ...]] = {
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "moe_layer_freq": (1,),
    "norm_topk_prob": (True,),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
    "swiglu_limit": (7.0,),
    "swiglu_alpha": (1.702,),
}
_OF_QWEN3 = {"use_qk_norm": (True,)}
_UNKNOWN = (
    ". It may change what the model computes. If it does not, remove it from config.json, or set "
    "it to null with --json-model-override-args"
)


def _check_kind(raw: dict[str, Any]) -> None:
    for key, neutral in _NEUTRAL.items():
        if raw.get(key) not in (None, neutral):
            raise unsupported(key, raw[key])
    kinds = ("ForCausalLM", "ForConditionalGeneration", "Model", CLASSIFIER)
    if not all(str(name).endswith(kinds) for name in raw.get("architectures") or []):
        raise unsupported("architectures", raw["architectures"], "; it needs a causal model")


def _refuse_unknown(given: dict[str, Any], defaults: Any) -> None:
    makers = _MAKERS | (_OF_QWEN3 if defaults.model_type.startswith("qwen3") else {})
    for key, value in given.items():
        is_field = hasattr(defaults, key)
        if key in makers and not is_field:
            if value not in (None, *makers[key]):
                raise unsupported(key, value, f": only {makers[key][0]!r} is")
        elif value and _ARITHMETIC.search(key) and not _HARMLESS.search(key):
            is_read = key in _ALSO_READ or key in ROTARY_KEYS or (is_field and key in _READ)
            if not (is_read or key in _STRAY or value == getattr(defaults, key, None)):
                raise unsupported(key, value, _UNKNOWN)


def _without_effect(given: dict[str, Any], defaults: Any) -> list[str]:
    unread = [key for key in _STRAY if given.get(key) and not hasattr(defaults, key)]
    own_rotary = defaults.rope_parameters or {}
    is_partial = "partial_rotary_factor" in own_rotary
    if "partial_rotary_factor" in unread and (is_partial or given["partial_rotary_factor"] == 1):
        unread.remove("partial_rotary_factor")
    rotary = rotary_of(given)
    read = {"type", *GRID_KEYS, *Rotary.__struct_fields__, *THETA_OF.values()}
    read |= {"short_factor", "long_factor"}  # of longrope, which transformers runs
    read |= own_rotary.keys() & {"llama_4_scaling_beta", "max_position_embeddings"}
    for key in rotary.keys() - read:
        if key not in _STRAY_IN_ROTARY:
            raise unsupported(f"rope_parameters.{key}", rotary[key], _UNKNOWN)
        unread.append(key)
    return unread


def _check_text(
    family: str, given: dict[str, Any], raw: dict[str, Any], overrides: dict[str, Any]
) -> None:
    defaults = parse_config({"model_type": family})
    known = {*raw, *defaults.to_dict(), *_NEUTRAL, *_STRAY, *ROTARY_KEYS}
    known |= {"hidden_act", "head_dim", "torch_dtype", "quantization_config", "compression_config"}
    known |= {key for key, kind in THETA_OF.items() if kind in (defaults.rope_parameters or {})}
    for key in overrides.keys() - known:
        raise InvalidInput(f"json_model_override_args: {family} has no config key {key!r}")
    _refuse_unknown(given, defaults)
    for key in _without_effect(given, defaults):
        if key in overrides or key in rotary_of(overrides):
            raise InvalidInput(f"json_model_override_args: {key!r} has no effect on {family}")
        log.warning("the config's %s has no effect on %s, as in transformers", key, family)


def check_keys(
    config: Any, merged: dict[str, Any], raw: dict[str, Any], overrides: dict[str, Any]
) -> None:
    """`config` is transformers' reading of `merged`, which is `raw` with its `overrides`."""
    _check_kind(merged)
    text = config.get_text_config()
    if text is config:
        return _check_text(merged["model_type"], merged, raw, overrides)
    if "text_config" not in merged:  # Qwen2.5-VL has the text's keys at the top
        outer = parse_config({"model_type": config.model_type}).to_dict().keys() - {"model_type"}
        inner = [{k: x for k, x in each.items() if k not in outer} for each in (merged, overrides)]
        return _check_text(text.model_type, inner[0], raw, inner[1])
    known = {*raw, *config.__dataclass_fields__, *_NEUTRAL, "torch_dtype", "quantization_config"}
    for key in overrides.keys() - known:
        raise InvalidInput(f"json_model_override_args: put {key!r} under text_config")
    parts = (each.get("text_config") or {} for each in (merged, raw, overrides))
    return _check_text(text.model_type, *parts)
