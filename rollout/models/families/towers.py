"""Where the tokens of an image lie, for Qwen's models with a vision tower.

Each RoPE pair of features uses one of a token's three positions: time, height or width.
"""

import json
from typing import Any

from rollout.models.families.common import unsupported
from rollout.protocol.model_spec import AttentionSpec, LayerSpec, TowerSpec

_DEFAULT_SECTIONS = {"qwen2_5_vl": [16, 24, 24], "qwen3_vl": [24, 20, 20], "qwen3_5": [11, 11, 10]}


def tower(raw: dict[str, Any], text: Any, layers: list[LayerSpec]) -> TowerSpec:
    family = raw["model_type"].removesuffix("_moe")
    sections = text.rope_parameters.get("mrope_section", _DEFAULT_SECTIONS[family])
    mixers = (layer.mixer for layer in layers if isinstance(layer.mixer, AttentionSpec))
    pairs = (
        max((int(x.head_dim * x.rope_parameters.partial_rotary_factor) for x in mixers), default=0)
        // 2
    )
    if family == "qwen2_5_vl":
        axes = [index % 3 for index, count in enumerate(sections) for _ in range(count)]
    elif len(sections) == 3:  # interleaved, until height and width have all their pairs
        axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
    else:
        axes = []
    if len(axes) != pairs:
        raise unsupported("mrope_section", sections, f" with {pairs} RoPE pairs of features")
    return TowerSpec(json.dumps(raw), axes)
