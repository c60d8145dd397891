"""One name for each weight, however a checkpoint or a live model spells it.

Checksums are over these names, and trainers compute them without knowing the model. The names
therefore never change, and do not follow transformers' table (`conversions.py`).
"""

import re
from collections.abc import Iterator
from typing import Any

from rollout.protocol.model_spec import Naming

_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
HEAD = "lm_head.weight"
# A model that was saved without a head lacks this prefix: a (regex, replacement) pair.
HEADLESS = r"^(?=embed_tokens|layers|norm)", "model."
# The text part of a model with a vision tower has a longer prefix than it has alone.
TEXT_PREFIX = r"^(model\.(language_model\.)?|language_model\.model\.)(?=embed_tokens|layers|norm)"
NESTED_HEAD = r"^language_model\.(?=lm_head)", ""
TOWER = "model.visual."
DROPPED_TOWER = r"^(model\.)?(vision_tower|multi_modal_projector)\."  # Gemma's and Mistral's
# A buffer that trainers change. It stays float32, since rounding it would choose other experts.
ROUTER_BIAS = "e_score_correction_bias"
# DDP and DeepSpeed at the root; torch.compile and activation checkpointing at any depth.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+|\b(_orig_mod|_checkpoint_wrapped_module)\.")
_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def without_wrapper_names(name: str) -> str:
    return _WRAPPERS.sub("", name)


def expert_names(fused_name: str, expert: int) -> list[str]:
    """One expert's matrices in a live model's fused tensor, in order. Other tensors have none."""
    if not (fused := _FUSED.fullmatch(fused_name)):
        return []
    parts = ("down_proj",) if fused[2] == "down_proj" else ("gate_proj", "up_proj")
    return [f"{fused[1]}.{expert}.{part}.weight" for part in parts]


def canonical(name: str, tensor: Any, keeps_fused: bool = False) -> Iterator[tuple[str, Any]]:
    """The tensor under its usual name. A live model's fused experts come apart, as views."""
    if ".block_sparse_moe." in name:
        name = ".".join(_MIXTRAL.get(part, part) for part in name.split("."))
    if not _FUSED.fullmatch(name) or len(tensor.shape) != 3 or 0 in tensor.shape:
        yield name, tensor
        return
    experts, rows, columns = tensor.shape
    for expert in range(experts):
        own = tensor[slice(expert, expert + 1), slice(0, rows), slice(0, columns)][0]
        names = expert_names(name, expert)
        if keeps_fused:
            names = [_FUSED.sub(rf"\1.{expert}.\2", name)]
        yield from zip(names, own.chunk(len(names)), strict=False)


def served_name(name: str, naming: Naming) -> str | None:
    """A trainer's name for a tensor as the server's, or None if the server has no use for it."""
    if naming.text_prefix is None:
        return name
    name = re.sub(*NESTED_HEAD, name)
    is_unused_tower = re.match(DROPPED_TOWER, name) or (
        name.startswith(TOWER) and not naming.has_tower
    )
    if is_unused_tower or (name == HEAD and not naming.has_head):
        return None
    name = name if naming.has_head else re.sub(*HEADLESS, name)
    return re.sub(TEXT_PREFIX, naming.text_prefix, name)
