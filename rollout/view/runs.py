"""A run's files: a folder of `RunLog`'s, or one file of samples."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rollout.data.files.reader import read_entries
from rollout.data.sample import about_path
from rollout.errors import InvalidInput

NO_STEP = -1  # the step of samples that come from a single file


@dataclass(frozen=True)
class Run:
    path: Path
    is_folder: bool

    def _contains(self, path: Path) -> bool:
        """A symbolic link may not lead out of the folder."""
        return path.is_file() and path.resolve().is_relative_to(self.path)

    def files(self) -> dict[int, Path]:
        """Return the files of samples, by step."""
        if not self.is_folder:
            return {NO_STEP: self.path}
        found = (x for x in self.path.glob("samples/*.jsonl") if x.stem.isdecimal())
        return dict(
            sorted((int(x.stem), x) for x in found if len(x.stem) < 10 and self._contains(x))
        )

    def metrics(self) -> tuple[dict[str, list[tuple[int, float]]], list[str]]:
        """Return each metric's steps and values, and the names of the broken lines."""
        curves, broken = dict[str, list[tuple[int, float]]](), list[str]()
        if not self._contains(path := self.path / "metrics.jsonl"):
            return curves, broken
        whole_lines = path.read_bytes().count(b"\n")  # a later one is still being written
        try:
            entries = list(read_entries(str(path), "step", None))
        except InvalidInput as error:
            return curves, [str(error)]
        for entry in entries:
            step = entry.value.pop("step", None) if isinstance(entry.value, dict) else None
            if type(step) is not int:
                if (entry.line or 0) <= whole_lines:
                    broken.append(f"metrics.jsonl, line {entry.line}")
                continue
            for name, value in entry.value.items():
                if isinstance(value, float | int) and abs(value) < math.inf:
                    curves.setdefault(name, []).append((step, value))
        return curves, broken

    def tokenizer_name(self) -> str | None:
        with contextlib.suppress(OSError, msgspec.DecodeError):
            about = msgspec.json.decode(about_path(self.path).read_bytes(), type=dict[str, str])
            return about.get("tokenizer")
        return None


def find_run(given: str) -> Run:
    path = Path(given).expanduser().resolve()
    path = path.parent if path.name == "metrics.jsonl" and path.exists() else path
    if path.is_file():
        return Run(path, False)
    if not path.is_dir():
        raise InvalidInput(f"{given!r} does not exist")
    if not ((path / "metrics.jsonl").is_file() or (path / "samples").is_dir()):
        raise InvalidInput(
            f"{given!r} is no run: it has neither metrics.jsonl nor samples/. "
            "Give a folder that RunLog wrote, or a file from `rollout run`"
        )
    return Run(path, True)
