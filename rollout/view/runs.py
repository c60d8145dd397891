"""A run's files: a folder of `RunLog`'s, or one file of samples."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from rollout.data.sample import about_path
from rollout.errors import InvalidInput

NO_STEP = -1  # of a file's samples


@dataclass(frozen=True)
class Run:
    path: Path
    is_folder: bool

    def _own(self, path: Path) -> bool:
        """A link may not lead out of the folder."""
        return path.is_file() and path.resolve().is_relative_to(self.path)

    def files(self) -> dict[int, Path]:
        """By step."""
        if not self.is_folder:
            return {NO_STEP: self.path}
        found = (x for x in self.path.glob("samples/*.jsonl") if x.stem.isdecimal())
        return dict(sorted((int(x.stem), x) for x in found if len(x.stem) < 10 and self._own(x)))

    def metrics(self) -> tuple[dict[str, list[tuple[int, float]]], list[str]]:
        """Each figure's steps and values, and the names of the broken lines."""
        curves, broken = dict[str, list[tuple[int, float]]](), []
        path = self.path / "metrics.jsonl"
        lines = path.read_text("utf-8-sig", "replace").split("\n") if self._own(path) else []
        for number, line in enumerate(lines, 1):
            try:
                figures = msgspec.json.decode(line, type=dict[str, Any])
                step = msgspec.convert(figures.pop("step", None), int)
            except (msgspec.DecodeError, RecursionError):
                is_unfinished = number == len(lines) or not line.strip()
                broken += [] if is_unfinished else [f"metrics.jsonl, line {number}"]
                continue
            for name, value in figures.items():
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
