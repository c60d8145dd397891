"""The output file. Each line says which run made it, so a killed run can carry on from it."""

import fcntl
import os
import shutil
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from rollout.data.sample import FORMAT_VERSION
from rollout.errors import InvalidInput

_MISSING = -1
_LINE_START = b'{"format_version":%d,"index":' % FORMAT_VERSION
_MEANINGS = {
    "weights": "other weights (checksum {old}, now {new})",
    "model": "another model configuration",
    "input": "other prompts, or another tokenizer",
}


class Line(msgspec.Struct):
    """The part of a line that resuming and the summary need."""

    format_version: int
    index: int
    sample: int
    run: dict[str, Any]
    output_ids: list[int]
    finish_reason: str
    reward: float | None = None


class OutputFile:
    def __init__(self, path: str) -> None:
        """Open and lock the file, and refuse one that is not ours. Nothing is changed yet."""
        self._path = Path(path).resolve()
        self._is_new = not self._path.exists()
        if not self._is_new and not self._path.is_file():
            raise InvalidInput(f"--output {path} must be a regular file")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInput(f"another run is writing to {path}") from None
        except OSError as error:
            raise InvalidInput(f"cannot write to {path}: {error}") from None
        first = next(self._scan(), None)
        self.input_digest = first[2].run.get("input") if first else None

    def _scan(self) -> Iterator[tuple[int, int, Line]]:
        """Each whole line's start, end and content."""
        self._file.seek(start := 0)
        for number, text in enumerate(self._file, 1):
            is_torn = not text.endswith(b"\n")
            if is_torn and (start or _LINE_START.startswith(text[: len(_LINE_START)])):
                return  # the write that a kill cut short
            try:
                version = msgspec.json.decode(text).get("format_version")
                if isinstance(version, int) and version > FORMAT_VERSION:
                    raise InvalidInput(f"{self._path} is from a newer release (format {version})")
                line = msgspec.json.decode(text, type=Line)
            except (msgspec.DecodeError, AttributeError, UnicodeError, RecursionError):
                raise self._not_from_this_run(number) from None
            yield start, start + len(text), line
            start += len(text)

    def _not_from_this_run(self, number: int) -> InvalidInput:
        return InvalidInput(
            f"{self._path} exists, and its line {number} is not a sample of this run: "
            "choose another --output"
        )

    def resume(self, run: dict[str, Any], rows: int, n: int) -> int:
        """Take up what an earlier start of this run wrote, and return how many samples that is."""
        self._run = run
        self._n = n
        self._offsets = array("q", [_MISSING]) * (rows * n)
        count = end = 0
        for count, (start, end, line) in enumerate(self._scan(), 1):  # noqa: B007
            if line.run != run:
                raise InvalidInput(
                    f"{self._path} was made with {_differences(line.run, run)}: "
                    "choose another --output, or delete it"
                )
            is_ours = 0 <= line.index < rows and 0 <= line.sample < n
            if not is_ours or self.has(line.index, line.sample):
                raise self._not_from_this_run(count)
            self._offsets[line.index * n + line.sample] = start
        self._file.truncate(end)
        return count

    def has(self, index: int, sample: int) -> bool:
        return self._offsets[index * self._n + sample] != _MISSING

    def write(self, record: dict[str, Any]) -> None:
        start = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode(record | {"run": self._run}) + b"\n")
        self._file.flush()
        self._offsets[record["index"] * self._n + record["sample"]] = start

    def finish(self) -> Iterator[Line]:
        """Yield the lines in the input's order, and then leave the file in that order."""
        temporary = self._path.with_name(f".{self._path.name}.sorting")
        try:
            with temporary.open("wb") as ordered:
                for offset in (each for each in self._offsets if each != _MISSING):
                    self._file.seek(offset)
                    ordered.write(text := self._file.readline())
                    yield msgspec.json.decode(text, type=Line)
                ordered.flush()
                os.fsync(ordered.fileno())
            shutil.copymode(self._path, temporary)
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)

    def close(self) -> None:
        if self._is_new and not self._path.stat().st_size:
            self._path.unlink()
        self._file.close()


def _differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    def describe(key: str) -> str:
        text = _MEANINGS.get(key, "another --{flag} ({old}, now {new})")
        before, now = old.get(key, "the default"), new.get(key, "the default")
        return text.format(flag=key.replace("_", "-"), old=before, new=now)

    return " and ".join(describe(key) for key in old | new if old.get(key) != new.get(key))
