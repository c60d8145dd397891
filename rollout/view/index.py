"""A table with a row for each sample, in a temporary DuckDB file. It holds no token ids."""

import codecs
import contextlib
import os
import threading
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb
import msgspec
import pyarrow
from msgspec import Raw, Struct

from rollout.data.files.formats import HEAD_BYTES, obstacle_to_seeking
from rollout.data.sample import FORMAT_VERSION
from rollout.protocol.sampling import Natural
from rollout.view.runs import NO_STEP, Run

_COLUMNS = (
    "run INT, step INT, line INT, position BIGINT, grp BIGINT, prompt BIGINT, sample BIGINT, "
    "reward DOUBLE, finish TEXT, length INT, version TEXT, gap DOUBLE, repeats BOOL, "
    "counts BOOL, episode_reward DOUBLE, preview TEXT, lowered TEXT"
)
_BATCH_BYTES = 2**26  # of lines, for each insertion
# A text counts as repetitive if its last _TAIL characters compress to under this share.
_TAIL = 1500
_REPETITIVE = 0.15


class _Line(Struct):
    """A sample's line. Its lists, which are most of its bytes, are left unparsed."""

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
    last: bytes = b""  # the last line read; if it changes, the file was rewritten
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
            head = b"" if done.position else os.pread(file.fileno(), HEAD_BYTES, 0)
            if kind := obstacle_to_seeking(head, "samples.jsonl"):  # whatever its own name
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
        """Return the line's row of the table, or an empty list if it is no sample."""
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
        """Yield the stored line of each row."""
        files = self.runs[run].files()
        for row in rows:
            with files[row["step"]].open("rb") as file:
                file.seek(row["position"])
                yield file.readline().removeprefix(codecs.BOM_UTF8).rstrip() + b"\n"

    def close(self) -> None:
        self._database.close()
