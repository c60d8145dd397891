"""Where a tokenizer is, and the note that tells a later reader of samples."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from huggingface_hub import try_to_load_from_cache
from tokenizers import Tokenizer

from rollout.errors import InvalidInput
from rollout.protocol.validation import convert
from rollout.text.loading import from_tiktoken


@dataclass(frozen=True)
class TokenizerSource:
    """A file, a folder, or a name and a revision on the hub."""

    name: str
    revision: str | None = None

    @classmethod
    def of_server(cls, info: Mapping[str, Any]) -> Self | None:
        """From a server's settings, or its `/server_info`."""
        name = info["tokenizer_path"] or info["model_path"]
        return None if info["skip_tokenizer_init"] else cls(name, info.get("revision"))

    def _find(self, file: str) -> Path:
        if (place := Path(self.name).expanduser()).exists():
            return place if place.is_file() else place / file
        return Path(str(try_to_load_from_cache(self.name, file, revision=self.revision)))

    def pinned(self) -> Self:
        """The same tokenizer, also from another working folder and after a branch has moved."""
        if (place := Path(self.name).expanduser()).exists():
            return type(self)(os.path.abspath(place))
        with contextlib.suppress(ValueError):  # a server's folder, which is no name on the hub
            if (cached := self._find("tokenizer_config.json")).exists():
                return type(self)(self.name, cached.parent.name)
        return self

    def load(self) -> Tokenizer:
        """Only the vocabulary. Nothing is downloaded."""
        try:
            if (path := self._find("tokenizer.json")).exists():
                return Tokenizer.from_file(str(path))
            config = json.loads(self._find("tokenizer_config.json").read_bytes())
            return from_tiktoken(self._find("tiktoken.model"), config).backend_tokenizer
        except Exception:  # the libraries raise no narrower kind
            raise InvalidInput(
                f"there is no tokenizer.json at {self.name!r} on this machine"
            ) from None


def _note_path(samples: Path) -> Path:
    return samples / "about.json" if samples.is_dir() else Path(f"{samples}.about.json")


def note_tokenizer(samples: Path, source: TokenizerSource | None) -> None:
    """Say beside a file of samples, or in a run's folder, whose ids they hold."""
    if source and samples.exists():
        source = source.pinned()
        note = {"tokenizer": source.name, "revision": source.revision}
        _note_path(samples).write_text(json.dumps({k: x for k, x in note.items() if x}))


def noted_tokenizer(samples: Path) -> TokenizerSource | None:
    """A step's file goes by the note of the run that it belongs to."""
    for place in (samples, *(samples.resolve().parents[1:2] if samples.is_file() else ())):
        with contextlib.suppress(OSError, ValueError, KeyError):
            note = convert(json.loads(_note_path(place).read_bytes()), dict[str, str])
            return TokenizerSource(note["tokenizer"], note.get("revision"))
    return None
