"""Find a model's files, in a folder or on the hub."""

import os
from pathlib import Path
from typing import Any

from rollout.errors import InvalidInput
from rollout.models.config import read_spec
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.settings import Settings
from rollout.protocol.validation import convert, parse_json

_SAFE, _PICKLED = "model.safetensors", "pytorch_model.bin"


class Checkpoint:
    """A model's files in a local folder, or under a name on the Hugging Face hub."""

    def __init__(self, location: str, download: bool = True) -> None:
        self.location = location
        self._download = download
        self._revision: str | None = None
        folder = os.path.expanduser(location)
        self._folder = Path(folder) if os.path.isdir(folder) else None

    def find(self, name: str) -> Path | None:
        if self._folder is not None:
            return self._folder / name if os.path.isfile(self._folder / name) else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(
                hf_hub_download(
                    self.location,
                    name,
                    revision=self._revision,
                    local_files_only=not self._download,
                )
            )
        except (errors.EntryNotFoundError, errors.RepositoryNotFoundError, ValueError):
            return None
        except OSError as error:
            raise InvalidInput(f"cannot fetch {name} of {self.location!r}: {error}") from None

    def _missing(self, what: str) -> InvalidInput:
        if self._folder is not None:
            return InvalidInput(f"the folder {self.location!r} has no {what}")
        hub = "a hub model that can be fetched" if self._download else "a downloaded hub model"
        at = f" at --revision {self._revision!r}" if self._revision else ""
        return InvalidInput(f"{self.location!r} is neither a folder nor {hub} with {what}{at}")

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (path := self.find(name)) is None:
            return None
        try:
            content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        except OSError as error:
            raise InvalidInput(f"cannot read {path}: {error}") from None
        return convert(parse_json(content, str(path)), dict[str, Any], str(path))

    def config(self) -> dict[str, Any]:
        if (config := self.read_json("config.json")) is None:
            raise self._missing("config.json")
        return config

    def spec(self, overrides: dict[str, Any]) -> ModelSpec:
        return read_spec(self.config(), self.read_json("generation_config.json") or {}, overrides)

    def _files_named(self, name: str) -> list[Path]:
        # A single file first, as in transformers: saving over a sharded model leaves its index.
        if single := self.find(name):
            return [single]
        if (index := self.read_json(f"{name}.index.json")) is None:
            return []
        weight_map = convert(index.get("weight_map"), dict[str, str], f"{name}.index.json")
        shards = []
        for shard in sorted(set(weight_map.values())):
            if (path := self.find(shard)) is None:
                raise self._missing(f"shard {shard!r}")
            shards.append(path)
        return shards

    def _files_matching(self, pattern: str) -> list[Path]:
        return sorted(self._folder.glob(pattern)) if self._folder else []

    def weight_files(self, allow_pickle: bool) -> list[str]:
        files = self._files_named(_SAFE) or self._files_matching("*.safetensors")
        if not files:
            files = self._files_named(_PICKLED) or self._files_matching("pytorch_model*.bin")
        if not files:
            raise self._missing("safetensors weights")
        # Checked by each file's name, since an index can list anything.
        if not allow_pickle and any(path.suffix != ".safetensors" for path in files):
            raise InvalidInput(
                f"{self.location!r} holds pickled weights: save them as safetensors, "
                "or start with --load-format pt"
            )
        return [str(path.absolute()) for path in files]


def served_checkpoint(settings: Settings, download: bool = True) -> Checkpoint:
    """The model to start with. A revision needs a hub name, for the model or for its tokenizer."""
    locations = [settings.model_path]
    if settings.tokenizer_path and not settings.skip_tokenizer_init:
        locations.append(settings.tokenizer_path)
    if settings.revision and all(os.path.isdir(os.path.expanduser(each)) for each in locations):
        raise InvalidInput(f"--revision needs a hub name, but {settings.model_path!r} is a folder")
    checkpoint = Checkpoint(settings.model_path, download)
    checkpoint._revision = settings.revision
    return checkpoint
