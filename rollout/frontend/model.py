"""Resolve the settings into the model's spec, its weight files and its tokenizer."""

import hashlib
import os
from dataclasses import dataclass
from typing import Any

from msgspec import json
from msgspec.structs import replace

from rollout.checkpoint import Checkpoint, served_checkpoint
from rollout.checkpoint.served import served_spec
from rollout.errors import InvalidInput
from rollout.protocol.commands import Start
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.sampling import SamplingParams
from rollout.protocol.settings import LARGEST, Settings
from rollout.protocol.validation import convert, without_nulls
from rollout.protocol.weight_commands import Files
from rollout.text.tokenizer import Tokenizer


def _computation(spec: ModelSpec) -> dict[str, Any]:
    """Return what an update may not change. It does not depend on `--context-length`."""
    return {"model_type": spec.model_type} | replace(spec, context_length=LARGEST).computation()


@dataclass(frozen=True)
class ServedModel:
    settings: Settings
    spec: ModelSpec
    files: list[str]
    tokenizer: Tokenizer | None
    sampling_defaults: dict[str, Any]  # for chat

    @property
    def config_digest(self) -> str:
        """A hash of what affects a sample besides the weights, the prompt and the parameters."""
        shaping = [_computation(self.spec), self.spec.eos_token_id]
        if self.tokenizer is None:
            shaping.append("no text")
        # float32 is accepted only where `auto` means the same.
        if self.settings.kv_cache_dtype not in ("auto", "float32"):
            shaping.append(self.settings.kv_cache_dtype.replace("bf16", "bfloat16"))
        return hashlib.sha256(json.encode(shaping, order="sorted")).hexdigest()[:16]

    def earlier_checksum(self, checksum: str) -> str:
        """The start's checksum as earlier releases wrote it, which counted Gemma 3's tower."""
        if self.spec.model_type != "gemma3" or self.spec.uses_transformers or not self.files:
            return checksum
        from rollout.checkpoint.network import NetworkLoader  # importing it takes seconds

        tower = NetworkLoader(served_checkpoint(self.settings)).dropped_tower_digest(
            self.spec.dtype
        )
        return f"{(int(checksum, 16) + tower) % 2**64:016x}"

    def start_command(self) -> Start:
        tokenizer = self.tokenizer.vocabulary.tokenizer.to_str() if self.tokenizer else None
        return Start(self.settings, self.spec, self.files, tokenizer)

    def update_from(self, location: str) -> Files:
        """Return the weight files of another checkpoint of this model. Nothing is downloaded."""
        checkpoint = Checkpoint(location, download=False)
        if location == self.settings.model_path:
            checkpoint = served_checkpoint(self.settings, download=False)
        files = checkpoint.weight_files(allow_pickle=self.settings.load_format == "pt")
        has_config = checkpoint.find("config.json")
        spec = checkpoint.spec(self.settings.model_overrides()) if has_config else self.spec
        ours, theirs = _computation(self.spec), _computation(spec)
        for key in ours | theirs:
            if (new := theirs.get(key)) != (old := ours.get(key)):
                raise InvalidInput(
                    f"{location!r} is another model: its {key} is {new}, the served one's {old}"
                )
        return Files(files, quantisation=spec.quantisation)


def _sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    config = without_nulls(checkpoint.read_json("generation_config.json") or {})
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    defaults = {name: config[name] for name in names if name in config}
    if defaults.get("top_k") == 0:  # transformers' way to switch it off
        del defaults["top_k"]
    convert(defaults, SamplingParams, "generation_config.json")
    return defaults


def resolve_model(settings: Settings) -> ServedModel:
    checkpoint = served_checkpoint(settings)
    spec = served_spec(settings, checkpoint)
    tokenizer = None
    eos_ids = set(spec.eos_token_id)
    if not settings.skip_tokenizer_init:
        tokenizer = Tokenizer(
            os.path.expanduser(settings.tokenizer_path or settings.model_path),
            settings.max_prompt_characters,
            spec.has_vision,
            settings.revision,
            spec.context_length,
            settings.allow_auto_truncate,
        )
        if settings.chat_template:
            tokenizer.use_template(settings.chat_template)
        eos_ids |= set() if tokenizer.eos_id is None else {tokenizer.eos_id}
    spec = replace(spec, eos_token_id=sorted(i for i in eos_ids if 0 <= i < spec.vocab_size))

    is_dummy = settings.load_format == "dummy"
    files = [] if is_dummy else checkpoint.weight_files(allow_pickle=settings.load_format == "pt")
    defaults = _sampling_defaults(checkpoint) if settings.sampling_defaults == "model" else {}
    return ServedModel(settings, spec, files, tokenizer, defaults)
