"""Read a model's config into a spec, and refuse by name whatever we would not compute rightly."""

import logging
from typing import Any

import msgspec
from msgspec.structs import replace

from rollout.models import families
from rollout.models.config.keys import CLASSIFIER, check_keys
from rollout.models.config.overrides import overridden
from rollout.models.config.quantisation import pop_quantisation
from rollout.models.families import FAMILIES, other
from rollout.models.families.common import parse_config, shaping_keys, unsupported
from rollout.models.families.towers import tower
from rollout.protocol.model_spec import DecoderSpec, ModelSpec, TransformersSpec
from rollout.protocol.validation import convert, without_nulls

log = logging.getLogger(__name__)

DTYPES = ("bfloat16", "float16", "float32")


def lacking_key(family: str, text: Any) -> str | None:
    """A key of the text config whose value our decoder cannot compute."""
    if (module := families.module_of(family, text)) is None:
        return "model_type"
    rotaries = [text.rope_parameters, *text.rope_parameters.values()]  # or by kind of layer
    if any(isinstance(x, dict) and x.get("rope_type") in ("dynamic", "longrope") for x in rotaries):
        return "rope_parameters"
    if hasattr(module, "lacks"):
        return module.lacks(text)
    return None if text.hidden_act in ("silu", "swish") else "hidden_act"


def _fits_our_decoder(family: str, text: Any) -> bool:
    key = lacking_key(family, text)
    if key and family not in families.WITH_A_FALLBACK:
        raise unsupported(key, getattr(text, key), f" for {family}")
    if key:
        log.warning("our decoder lacks %s %s, so transformers runs it", key, getattr(text, key))
    return key is None


def decoder_spec(
    family: str, text: Any, with_tower: dict[str, Any] | None, is_tied: bool = False
) -> DecoderSpec:
    """`text` is the decoder's config. `with_tower` is the whole model's, if it has vision."""
    module = families.module_of(family, text)
    layers = [module.layer(text, index) for index in range(text.num_hidden_layers)]
    options = module.whole_model(text) if hasattr(module, "whole_model") else {}
    if with_tower is not None:
        options["tower"] = tower(with_tower, text, layers)
    options["drops_tower"] = family in families.TEXT_ONLY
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
    family = families.model_type_of(raw | overrides)
    is_ours = family in list(FAMILIES)  # it may be of any type
    merged = (overridden(raw, overrides) if is_ours else raw | overrides) | {"model_type": family}
    dtype = merged.pop("dtype", None) or merged.get("torch_dtype")
    merged.pop("torch_dtype", None)
    quantisation = pop_quantisation(merged)
    if not dtype and quantisation:  # gpt-oss names none, and stores its other weights so
        dtype = "bfloat16"
    if is_ours and not dtype and family not in families.WITH_A_FALLBACK:
        dtype = convert(merged.get("text_config") or {}, dict[str, Any], "text_config").get("dtype")
    if is_ours:
        config = parse_config(merged)
        check_keys(config, merged, raw, overrides)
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
    is_classifier = any(name.endswith(CLASSIFIER) for name in architectures)
    if is_classifier and not is_ours:
        raise unsupported("architectures", architectures, f"; use {', '.join(FAMILIES)}")
    ends = [getattr(each, "eos_token_id", None) for each in (text, config)]
    ends.append(generation.get("eos_token_id"))
    kinds = ("image_token_id", "video_token_id") if text is not config else ()
    placeholders = [token for kind in kinds for token in _ids(getattr(config, kind, None))]
    spec = ModelSpec(
        model_type=family,
        architectures=architectures,
        dtype=dtype if dtype in DTYPES else "float32",
        vocab_size=text.vocab_size,
        hidden_size=text.hidden_size,
        context_length=_context_length(text),
        eos_token_id=list(dict.fromkeys(token for each in ends for token in _ids(each))),
        network=network,
        quantisation=quantisation,
        placeholder_ids=[token for token in placeholders if token < text.vocab_size],
        task="classify" if is_classifier else "generate",
        num_labels=config.num_labels if is_classifier else 0,
        pad_token_id=text.pad_token_id if is_classifier else None,
    )
    # The round trip validates every field, which a struct's constructor does not do.
    return convert(msgspec.to_builtins(spec), ModelSpec, "the model's config")
