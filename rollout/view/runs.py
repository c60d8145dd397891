"""A run's files: a folder of `RunLog`'s, or one file of samples."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from rollout.data.sample import TRL_LOG
from rollout.errors import InvalidInput, name_some

NO_STEP = -1  # the step of samples that were not drawn in training
_STEP_FILE = re.compile(r"([0-9]{1,9})\.(jsonl|ndjson|json|parquet|csv|tsv)(\.gz)?")
_METRICS = ("metrics.jsonl", "metrics.jsonl.gz")


@dataclass(frozen=True)
class SampleSource:
    """A file of samples, and what its place in a run says about them."""

    path: str
    name: str  # within the run
    evaluation: str = ""  # its name, or empty for training samples
    step: int = NO_STEP


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:  # it has not been made yet, or has just gone
        return []


def _step_files(root: Path, folder: str, evaluation: str) -> list[SampleSource]:
    """One file for each step. While gzip compresses one, the plain file counts."""
    found: dict[int, SampleSource] = {}
    for name in sorted(_names_in(root / folder), key=lambda name: not name.endswith(".jsonl")):
        if match := _STEP_FILE.fullmatch(name):
            own, step = f"{folder}/{name}", int(match[1])
            found.setdefault(step, SampleSource(f"{root}/{own}", own, evaluation, step))
    return list(found.values())


@dataclass(frozen=True)
class Run:
    path: Path
    is_folder: bool

    @property
    def id(self) -> str:
        """It depends on the path alone, so a link holds whichever other runs are shown."""
        name = re.sub(r"[^\w.-]", "_", self.path.name, flags=re.ASCII)[:40]
        return f"{name}-{hashlib.sha256(os.fsencode(self.path)).hexdigest()[:8]}"

    @property
    def root(self) -> Path:
        """Where the log is. The TRL trainers keep theirs inside their output folder."""
        has_own = (self.path / "samples").is_dir()
        return inner if not has_own and (inner := self.path / TRL_LOG).is_dir() else self.path

    @property
    def metrics_path(self) -> Path | None:
        return next(filter(Path.is_file, (self.root / name for name in _METRICS)), None)

    def evaluations(self) -> list[str]:
        names = _names_in(folder := self.root / "evaluations")
        return [name for name in names if (folder / name).is_dir()]

    def sources(self) -> list[SampleSource]:
        if not self.is_folder:
            match = self.path.parent.name == "samples" and _STEP_FILE.fullmatch(self.path.name)
            step = int(match[1]) if match else NO_STEP
            return [SampleSource(str(self.path), self.path.name, step=step)]
        found = _step_files(root := self.root, "samples", "")
        for name in self.evaluations():
            found += _step_files(root, f"evaluations/{name}", name)
        return found


def _has_begun(folder: Path) -> bool:
    run = Run(folder, True)
    return bool(run.metrics_path) or (run.root / "samples").is_dir()


def find_run(given: str) -> Run:
    path = Path(given).expanduser()
    path = (path.parent if path.name in _METRICS and path.exists() else path).resolve()
    if path.is_file():
        return Run(path, False)
    if not path.is_dir():
        raise InvalidInput(f"{given!r} does not exist, or is neither a file nor a folder")
    names = [name for name in os.listdir(path) if not name.startswith(".")]
    if names and not _has_begun(path):
        runs = [os.path.join(given, name) for name in sorted(names) if _has_begun(path / name)]
        advice = name_some(runs) if runs else "a folder that RunLog wrote, or a file of samples"
        raise InvalidInput(
            f"{given!r} is no run: it has neither metrics.jsonl nor samples/. Give {advice}"
        )
    return Run(path, True)


def labels_of(runs: list[Run]) -> list[str]:
    """The shortest ending of each run's path that no other run has."""

    def label(parts: tuple[str, ...]) -> str:
        endings = (parts[-count:] for count in range(1, len(parts) + 1))
        own = (x for x in endings if sum(run.path.parts[-len(x) :] == x for run in runs) == 1)
        return os.path.join(*next(own, parts))

    return [label(run.path.parts) for run in runs]
