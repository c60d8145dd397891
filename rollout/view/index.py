"""A table with a row for each sample, in a temporary DuckDB file. The tokens stay in the run's."""

import codecs
import contextlib
import os
import threading
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import duckdb
import msgspec
import pyarrow
from msgspec import Raw, Struct

from rollout.data.sample import FORMAT_VERSION
from rollout.protocol.sampling import Natural
from rollout.view.runs import NO_STEP, Run

_COLUMNS = (
    "run INT, step INT, line INT, position BIGINT, grp BIGINT, prompt BIGINT, sample BIGINT, "
    "reward DOUBLE, finish TEXT, length INT, version TEXT, gap DOUBLE, repeats BOOL, "
    "counts BOOL, episode_reward DOUBLE, preview TEXT, lowered TEXT"
)
_BATCH_BYTES = 2**26  # of lines, for each insertion
_TAIL = 1500  # characters, which repeat if they compress to under...
_REPETITIVE = 0.15  # ...this share


class _Line(Struct):
    """The lists are left unparsed, which is most of a line."""

    format_version: int
    index: Natural
    sample: Natural
    prompt_ids: Raw
    sampling_seed: int
    data: Raw
    output_ids: Raw
    logprobs: Raw
    text: str | None
    finish_reason: str
    weight_version: str | int  # pandas makes a number of it
    loss_mask: Raw = Raw()
    reward: float | None = None
    episode: int | None = None
    episode_reward: float | None = None
    logprob_gap: float | None = None


_DECODER = msgspec.json.Decoder(_Line, strict=False)
_OTHER_FORMATS = {  # by how they begin
    **dict.fromkeys((b"[{", b"[ ", b"[\n", b"[\r"), "a JSON array"),
    b"\x1f\x8b": "compressed with gzip",
    codecs.BOM_UTF16_LE: "in UTF-16",
    codecs.BOM_UTF16_BE: "in UTF-16",
}


def _other_format(file: BinaryIO) -> str | None:
    start = os.pread(file.fileno(), 8, 0).removeprefix(codecs.BOM_UTF8)
    return next((kind for mark, kind in _OTHER_FORMATS.items() if start.startswith(mark)), None)


def _length(items: Raw) -> int:
    text = bytes(items)
    if not text.startswith(b"["):
        raise ValueError("no list")
    return text.count(b",") + bool(text[1:-1].strip())


def _repeats(text: str) -> bool:
    tail = text[-_TAIL:].encode()
    return len(tail) > 200 and len(zlib.compress(tail, 1)) < _REPETITIVE * len(tail)


@dataclass
class _Progress:
    """How far one file has been read."""

    inode: int
    stamp: tuple[int, int] = (0, 0)  # its size and time of change, as last seen
    position: int = 0
    last: bytes = b""  # the line before that, by which a rewritten file shows
    lines: int = 0
    group: int = 0
    member: tuple[int, int] = (-1, 0)  # the last line's row and sample
    episode: tuple[int, int | None] | None = None
    broken: list[str] = field(default_factory=list)


class SampleIndex:
    def __init__(self, runs: list[Run], folder: str) -> None:
        self.runs = runs
        self.is_ready = False  # all files have been read once
        self.changes = 0
        limits: Any = {"memory_limit": "200MB", "threads": 2, "autoload_known_extensions": False}
        self._database = duckdb.connect(f"{folder}/index.duckdb", config=limits)
        # A filter reads all of the text, which is quicker than unpacking it.
        self._database.execute("SET force_compression = 'uncompressed'")
        self._database.execute(f"CREATE TABLE samples ({_COLUMNS})")
        self._progress: dict[tuple[int, int], _Progress] = {}  # by run and step
        self.stop = threading.Event()

    def query(self, sql: str, *values: Any) -> list[dict[str, Any]]:
        with self._database.cursor() as cursor:
            rows = cursor.execute(sql, values).fetchall()
            names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in rows]

    def broken(self, run: int) -> list[str]:
        own = (each for key, each in list(self._progress.items()) if key[0] == run)
        return [name for each in own for name in each.broken]

    def follow(self, seconds: float = 1.0) -> None:
        while not self.stop.is_set():
            self.refresh()
            self.stop.wait(seconds)

    def refresh(self) -> None:
        files = {(k, s): x for k, run in enumerate(self.runs) for s, x in run.files().items()}
        for key in self._progress.keys() - files.keys():  # a resumed run drops its later steps
            self._forget(key)
        for key, path in files.items():
            with contextlib.suppress(OSError):  # it has just gone
                self._read(key, path)
        self.is_ready = True

    def _forget(self, key: tuple[int, int]) -> None:
        self.query("DELETE FROM samples WHERE run = ? AND step = ?", *key)
        del self._progress[key]
        self.changes += 1

    def _read(self, key: tuple[int, int], path: Path) -> None:
        status = path.stat()
        done = self._progress.setdefault(key, _Progress(status.st_ino))
        stamp = status.st_size, status.st_mtime_ns
        if stamp == done.stamp and status.st_ino == done.inode:
            return
        # A run ends by sorting its file, which may leave the last line where it was.
        is_rewritten = status.st_ino != done.inode or 0 < done.stamp[0] >= status.st_size
        with path.open("rb", buffering=2**20) as file:
            file.seek(done.position - len(done.last))
            if is_rewritten or file.read(len(done.last)) != done.last:
                self._forget(key)
                return self._read(key, path)
            if not done.position and (kind := _other_format(file)):
                done.broken = [
                    f"{path.name} is {kind}: save it in UTF-8, with a sample on each line"
                ]
                done.stamp = stamp
                return self._insert([])
            rows, flushed = [], done.position
            for line in file:
                row = self._row(key, line, done, path.name)
                if self.stop.is_set() or not (row or line.endswith(b"\n")):
                    break  # it is still being written
                rows += [row] if row else []
                done.lines += line.endswith(b"\n")
                done.position, done.last = done.position + len(line), line
                if done.position - flushed > _BATCH_BYTES:
                    self._insert(rows)
                    rows, flushed = [], done.position
        self._insert(rows)
        done.stamp = stamp

    def _row(self, key: tuple[int, int], line: bytes, done: _Progress, name: str) -> list[Any]:
        """Empty for a line that is no sample."""
        try:
            found = _DECODER.decode(line.removeprefix(codecs.BOM_UTF8))
            if found.format_version > FORMAT_VERSION:
                raise ValueError(f"it is from a newer release (format {found.format_version})")
            if (length := _length(found.output_ids)) != _length(found.logprobs):
                raise ValueError("its ids and log-probabilities differ in number")
        except (ValueError, RecursionError) as error:
            has_bare_returns = b"}\r{" in line
            if line.strip() and (line.endswith(b"\n") or has_bare_returns):
                why = "lines must end with a line feed" if has_bare_returns else error
                done.broken.append(f"{name}, line {done.lines + 1}: {why}"[:200])
            return []
        # A step may hold a row twice, and a file holds its samples in any order.
        is_next = found.index != done.member[0] or found.sample <= done.member[1]
        done.group = found.index if key[1] == NO_STEP else done.group + is_next
        done.member = found.index, found.sample
        counts = found.episode is None or (done.group, found.episode) != done.episode
        done.episode = done.group, found.episode
        text, mask = found.text or "", bytes(found.loss_mask)
        return [
            *(*key, done.lines + 1, done.position, done.group, found.index, found.sample),
            *(
                found.reward,
                found.finish_reason,
                length - mask.count(b"0"),
                str(found.weight_version),
            ),
            *(found.logprob_gap, _repeats(text), counts),
            found.reward if found.episode_reward is None else found.episode_reward,
            *(text[:240], text.lower()),
        ]

    def _insert(self, rows: list[list[Any]]) -> None:
        if rows:
            columns = {f"c{k}": list(each) for k, each in enumerate(zip(*rows, strict=True))}
            with self._database.cursor() as cursor:
                cursor.register("added", pyarrow.table(columns))
                cursor.execute("INSERT INTO samples SELECT * FROM added")
        self.changes += 1

    def lines_at(self, run: int, rows: list[dict[str, Any]]) -> Any:
        """The stored line of each row."""
        files = self.runs[run].files()
        for row in rows:
            with files[row["step"]].open("rb") as file:
                file.seek(row["position"])
                yield file.readline().removeprefix(codecs.BOM_UTF8).rstrip() + b"\n"

    def close(self) -> None:
        self._database.close()
