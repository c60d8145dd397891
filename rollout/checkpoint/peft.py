"""A LoRA adapter's folder, as PEFT saves it."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct
from safetensors import SafetensorError, safe_open

from rollout.checkpoint import Checkpoint
from rollout.checkpoint.lora_fields import MERGE_ADVICE, check_fields
from rollout.errors import InvalidInput
from rollout.protocol.validation import convert, without_nulls
from rollout.protocol.weight_commands import Files

Value = TypeVar("Value")

_DOWN = re.compile(r"(?:base_model\.model\.)?(.{1,200})\.lora_A\.weight")
# The others, such as PiSSA and OLoRA, subtract the adapter's first value from the base.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig(Struct):
    """How an adapter's low-rank updates are scaled."""

    lora_alpha: float | None = None  # None: as the rank
    use_rslora: bool = False
    alpha_pattern: dict[str, float] = {}  # by a module's full name


class _SavedConfig(Struct):
    r: int | None = None
    lora_alpha: float = 8  # PEFT's default
    use_rslora: bool = False
    rank_pattern: dict[str, int] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] = "all-linear"
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    init_lora_weights: bool | str = True
    bias: str = "none"

    def targets(self, module: str) -> bool:
        if _selects("exclude_modules", self.exclude_modules, module):
            return False
        targets = self.target_modules
        if targets in ("all-linear", ["all-linear"]):
            return True
        if not _selects("target_modules", targets, module):
            return False
        layers = self.layers_to_transform
        if isinstance(targets, str) or module in targets or layers == []:
            return True  # PEFT limits only short names to some layers
        indices = [layers] if isinstance(layers, int) else layers
        return any(f".{index}." in module for index in indices)


def _matches(field: str, pattern: str, module: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        raise InvalidInput(f"the adapter's {field} has an invalid pattern: {error}") from None


def _selects(field: str, selection: str | list[str], module: str) -> bool:
    """One string is a pattern for the whole name, and a list holds the ends of names."""
    if isinstance(selection, str):
        return _matches(field, selection, module)
    return any(f".{module}".endswith(f".{name}") for name in selection)


def _value_for(module: str, field: str, patterns: dict[str, Value], default: Value) -> Value:
    """The first pattern that matches the end of the name, from a dot on, decides."""
    found = (v for key, v in patterns.items() if _matches(field, rf"(.*\.)?({key})", module))
    return next(found, default)


def _shapes(file: Path) -> dict[str, list[int]]:
    try:
        with safe_open(file, "np", backend="pread") as stored:
            return {name: stored.get_slice(name).get_shape() for name in stored.offset_keys()}
    except (OSError, SafetensorError) as error:
        raise InvalidInput(f"cannot read {file}: {error}") from None


def _check_base(config: _SavedConfig, shapes: dict[str, list[int]]) -> None:
    init = config.init_lora_weights
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        raise InvalidInput(
            f"the adapter's config sets init_lora_weights = {init!r}, so it belongs to a changed "
            f"base: save it with path_initial_model_for_weight_conversion, or {MERGE_ADVICE}"
        )
    if config.bias != "none" and any(name.endswith(".bias") for name in shapes):
        raise InvalidInput(
            f"the adapter's config sets bias = {config.bias!r}, which trains the base's biases: "
            f"{MERGE_ADVICE}"
        )


def _alphas(config: _SavedConfig, shapes: dict[str, list[int]]) -> dict[str, float]:
    """Each module's alpha. PEFT would skip or refuse a matrix that the config does not describe."""
    alphas = {}
    for name, shape in shapes.items():
        if not (found := _DOWN.fullmatch(name)) or len(shape) != 2 or 0 in shape:
            continue  # the engine checks names and shapes against the model
        module = found[1]
        if not config.targets(module):
            raise InvalidInput(
                f"the adapter holds {module!r}, which its target_modules, exclude_modules or "
                "layers_to_transform leave out"
            )
        rank = _value_for(module, "rank_pattern", config.rank_pattern, config.r or shape[0])
        if rank != shape[0]:
            raise InvalidInput(
                f"{module!r} has rank {shape[0]}, but the adapter's r and rank_pattern give {rank}"
            )
        alphas[module] = _value_for(
            module, "alpha_pattern", config.alpha_pattern, config.lora_alpha
        )
    return alphas


def read_peft(location: str) -> tuple[Files, PeftConfig]:
    checkpoint = Checkpoint(location, download=False)
    fields = checkpoint.read_json("adapter_config.json")
    file = checkpoint.find("adapter_model.safetensors")
    if fields is None or file is None:
        raise InvalidInput(
            f"lora_path: {location!r} needs adapter_config.json and adapter_model.safetensors"
        )
    return Files([os.fspath(file.absolute())]), scaling_of(fields, _shapes(file))


def scaling_of(fields: dict[str, Any], shapes: dict[str, list[int]]) -> PeftConfig:
    """Check an adapter's config against the shapes of its tensors."""
    check_fields(fields, can_merge=False)
    config = convert(without_nulls(fields), _SavedConfig, "the adapter's config")
    _check_base(config, shapes)
    return PeftConfig(config.lora_alpha, config.use_rslora, _alphas(config, shapes))
