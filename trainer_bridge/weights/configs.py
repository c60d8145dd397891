"""Refuse servers whose config makes the trainer's weights compute another function.

A checksum of weights misses a key such as `rope_theta`. The same code reads both configs, so
other spellings of a value, and keys without effect, make no difference.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from rollout.errors import InvalidInput
from rollout.models.config import decoder_spec, lacking_key
from rollout.models.families import ALIASES, FAMILIES, VISION_FAMILIES
from rollout.models.families.common import shaping_keys, unsupported
from rollout.models.names import HEAD
from rollout.protocol.model_spec import DecoderSpec, flattened
from trainer_bridge.weights.source import Weight

_NAMED_KEYS = 4  # in one message


def _family(config: Any, served: str) -> str:
    """A vision model's text part counts as that model, and a user's own class as the served one."""
    name = ALIASES.get(config.model_type, config.model_type)
    is_custom = not type(config).__module__.startswith("transformers.")
    return served if name == f"{served}_text" or (is_custom and name not in FAMILIES) else name


def _as_our_decoder(config: Any, family: str) -> DecoderSpec:
    text = config.get_text_config()
    if key := lacking_key(family, text):
        raise unsupported(key, getattr(text, key))
    has_tower = family in VISION_FAMILIES and text is not config
    return decoder_spec(family, text, config.to_dict() if has_tower else None)


def _computation(config: Any, server: dict[str, Any]) -> dict[str, Any]:
    """The trainer's counterpart of the server's `ModelSpec.computation`."""
    family = _family(config, server["model_type"])
    if "model_type" in server["computation"]:  # transformers runs the server's model
        if family == "mistral" and getattr(config, "layer_types", None):
            family = "ministral"  # as transformers loads it
        return {"model_type": family} | flattened(shaping_keys(config.get_text_config()))
    if family not in FAMILIES:
        raise InvalidInput(f"its model_type is {family!r}, the server's {server['model_type']!r}")
    return _as_our_decoder(config, family).computation(server["context_length"])


def check_config(config: Any, url: str, server: dict[str, Any]) -> None:
    """`server` holds its `/server_info` and its `/model_info`."""
    try:
        ours = msgspec.json.decode(msgspec.json.encode(_computation(config, server), enc_hook=str))
    except (InvalidInput, AttributeError) as error:  # the server's own config has passed this
        differences = [str(error)]
    else:
        differences = [
            f"its {key} is {ours[key]!r:.80}, the server's {theirs!r:.80}"
            for key, theirs in server["computation"].items()
            if ours.get(key, theirs) != theirs
        ]
    if differences:
        overrides = server["json_model_override_args"]
        hint = "" if overrides == "{}" else f" The server overrides its config with {overrides}."
        raise InvalidInput(
            f"the trainer's model is not the one that {url} serves: "
            f"{'; '.join(differences[:_NAMED_KEYS])}.{hint} Give both the same config"
        )


def check_ties(weights: list[Weight], servers: Iterable[dict[str, Any]]) -> None:
    """Refuse a head that PEFT has untied at the first push, before training makes it differ."""
    untied = next((w for w in weights if w.untied_from and w.name == HEAD), None)
    if untied and any(info.get("tie_word_embeddings") for info in servers):
        raise InvalidInput(
            f"the server ties {HEAD} to {untied.untied_from}, but the adapter's target_modules, "
            "modules_to_save or trainable_token_indices train them apart. Set ensure_weight_tying "
            "(sharding undoes it for target_modules), or start the server with "
            """--load-format dummy --json-model-override-args '{"tie_word_embeddings": false}'"""
        )
