"""The output file. Each line says which run made it, so a killed run can carry on from it.

Every sample of a run has a place, which is its line in the finished file. Lines are appended as
samples end, and the last one written for a place counts.

A score is kept only if its line has the digest of the reward's code. Built-in rewards and earlier
releases write none, so those samples are scored again when a run goes on.
"""

import fcntl
import logging
import os
import shutil
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import msgspec

from rollout.data.sample import FORMAT_VERSION, StoredSample, read_record
from rollout.errors import InvalidInput

log = logging.getLogger(__name__)

CODE_KEY = "reward_code"  # in a line's `run`

_MISSING = -1
_LINE_START = b'{"format_version":%d,"index":' % FORMAT_VERSION
_MEANINGS = {
    "weights": "other weights (checksum {old}, now {new})",
    "model": "another model configuration",
    "input": "other prompts, or another tokenizer",
    "samples": "other samples",
    "reward": "another --reward ({old}, now {new}; --rescore scores a file again)",
    CODE_KEY: "other code for its reward (--rescore scores it again, into a file that can go on)",
}


def scan(file: IO[bytes]) -> Iterator[tuple[int, int, bytes, StoredSample | None]]:
    """Each line that is not blank: its number, its start, its text, and its sample if it is one."""
    file.seek(start := 0)
    for number, text in enumerate(file, 1):
        if text.strip():
            yield number, start, text, read_record(text)
        start += len(text)


def sample_at(file: IO[bytes], offset: int) -> StoredSample:
    file.seek(offset)
    if (stored := read_record(file.readline())) is None:
        raise OSError(f"{file.name} has changed during the run")
    return stored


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
        first = next((stored for *_, stored in scan(self._file) if stored), None)
        self._file.seek(0)
        if not (first.run if first else _LINE_START.startswith(self._file.read(len(_LINE_START)))):
            raise self._not_from_this_run(1)
        self.begun_with = first.run if first else {}

    def _not_from_this_run(self, number: int) -> InvalidInput:
        return InvalidInput(
            f"{self._path} exists, and its line {number} is not a sample of this run: "
            "choose another --output"
        )

    def resume(
        self,
        run: dict[str, Any],
        places: int,
        place_of: Callable[[StoredSample], int | None],
        still_holds: Callable[[int, StoredSample], bool] = lambda place, stored: True,
    ) -> int:
        """Take up what an earlier start of this run wrote, and return how many samples that is."""
        self._run = run = msgspec.json.decode(msgspec.json.encode(run))
        self._offsets = array("q", [_MISSING]) * places
        self._damaged: list[int] = []  # where those lines start
        self._is_scored = bytearray(places)
        torn_at = None
        for number, start, text, stored in scan(self._file):
            if not text.endswith(b"\n"):
                torn_at = start  # the write that a kill cut short
            elif stored is None:
                log.warning("line %d of %s is damaged, and is made again", number, self._path)
                self._damaged.append(start)
            else:
                self._check_run(stored.run)
                if (place := place_of(stored)) is None:
                    raise self._not_from_this_run(number)
                self._offsets[place] = start if still_holds(place, stored) else _MISSING
                self._is_scored[place] = CODE_KEY in stored.run or "reward" not in run
        if torn_at is not None:
            self._file.truncate(torn_at)
        return places - self._offsets.count(_MISSING)

    def _check_run(self, old: dict[str, Any]) -> None:
        """A sample does not depend on `n`, so a run may extend one that had fewer."""
        if isinstance(old.get("n"), int) and old["n"] < self._run.get("n", 0):
            old = old | {"n": self._run["n"]}
        if CODE_KEY in self._run:
            old = {CODE_KEY: self._run[CODE_KEY]} | old
        if old != self._run:
            raise InvalidInput(
                f"{self._path} was made with {_differences(old, self._run)}: "
                "choose another --output, or delete it"
            )

    def has(self, place: int) -> bool:
        return self._offsets[place] != _MISSING

    def is_done(self, place: int) -> bool:
        """Whether it has the sample, with a score that is known to be this run's."""
        return self.has(place) and bool(self._is_scored[place])

    def read(self, place: int) -> StoredSample:
        return sample_at(self._file, self._offsets[place])

    def _line(self, record: dict[str, Any]) -> bytes:
        return msgspec.json.encode(record | {"run": self._run}) + b"\n"

    def write(self, place: int, record: dict[str, Any]) -> None:
        line = self._line(record)
        if not self.has(place) or line != os.pread(
            self._file.fileno(), len(line), self._offsets[place]
        ):
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
            self._offsets[place] = start
        self._is_scored[place] = True

    def finish(self) -> Iterator[tuple[int, StoredSample]]:
        """Yield the samples with their places, in order, and then leave the file in that order."""
        temporary = self._path.with_name(f".{self._path.name}.sorting")
        try:
            with temporary.open("wb") as ordered:
                for place in filter(self.has, range(len(self._offsets))):
                    stored = self.read(place)
                    if self.is_done(place):
                        ordered.write(self._line(stored.record()))
                        yield place, stored
                    else:  # its group was dropped: the sample stays, for the next start to score
                        run = {key: x for key, x in self._run.items() if key != CODE_KEY}
                        record = stored.unscored().record() | {"run": run}
                        ordered.write(msgspec.json.encode(record) + b"\n")
                ordered.flush()
                os.fsync(ordered.fileno())
            self._set_damaged_lines_aside()
            shutil.copymode(self._path, temporary)
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)

    def _set_damaged_lines_aside(self) -> None:
        """They may be somebody's notes."""
        if self._damaged:
            with self._path.with_name(f"{self._path.name}.damaged").open("ab") as aside:
                for start in self._damaged:
                    self._file.seek(start)
                    aside.write(self._file.readline())
            log.warning("the damaged lines are kept in %s", aside.name)

    def close(self) -> None:
        if self._is_new and not self._path.stat().st_size:
            self._path.unlink()
        self._file.close()


def _differences(old: dict[str, Any], new: dict[str, Any]) -> str:
    def describe(key: str) -> str:
        text = _MEANINGS.get(key, "another --{flag} ({old}, now {new})")
        before, now = old.get(key, "the default"), new.get(key, "the default")
        return text.format(flag=key.replace("_", "-"), old=before, new=now)

    keys = [key for key in old | new if old.get(key) != new.get(key)]
    return " and ".join(describe(key) for key in keys if key != CODE_KEY or "reward" not in keys)
