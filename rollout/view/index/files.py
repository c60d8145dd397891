"""One file of samples, and the parts that cover it."""

import hashlib
import itertools
import os
import re
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import pyarrow

from rollout.data.files.formats import HEAD_BYTES, obstacle_to_seeking
from rollout.errors import InvalidInput
from rollout.view.index import parts
from rollout.view.index.lines import converted_lines
from rollout.view.index.parts import Cursor, FileStamp, Part
from rollout.view.index.rows import PartBuilder
from rollout.view.runs import SampleSource
from rollout.view.vocabularies import Vocabularies

PART_BYTES = 2**24  # of lines
SMALL_PART_BYTES = 2**21  # a last part below this is made again with the lines that follow it
TORN_SECONDS = 10  # after which half a last line is no longer being written
_BARE_RETURN = re.compile(rb"\}\s*\r\{")


def _stamp_of(status: os.stat_result) -> FileStamp:
    return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _rows_of(part: Part) -> pyarrow.Table:
    """Take the rows out of a part. Only the table needs them in memory."""
    rows, part.rows, part.ids, part.prompts, part.ends = part.rows, b"", b"", b"", b""
    return pyarrow.ipc.open_stream(rows).read_all()


class IndexedFile:
    def __init__(self, source: SampleSource, folder: Path) -> None:
        self.source = source
        self.key = hashlib.sha256(os.fsencode(source.path)).hexdigest()[:16]
        self.parts: list[Part] = []
        self.problem: str | None = None  # why it could not be read
        self.is_damaged = False  # a query has found that its parts no longer hold
        self._folder = folder
        self._failed_at: FileStamp | None = None

    def part_path(self, number: int) -> Path:
        return self._folder / f"{self.key}.{number}"

    def _lines_path(self, is_converted: bool) -> Path:
        return self._folder / f"{self.key}.jsonl" if is_converted else Path(self.source.path)

    def open(self) -> BinaryIO:
        """The lines that the rows' positions refer to."""
        return self._lines_path(any(part.is_converted for part in self.parts[:1])).open("rb")

    def broken(self) -> list[str]:
        own = self.parts[:]
        found = [each for part in own for each in part.broken]
        if own and (last := own[-1]).is_last and not last.is_converted:
            is_old = time.time() - last.stamp.changed_ns / 1e9 > TORN_SECONDS
            if is_old and last.end.position < last.stamp.size:
                found.append(f"{self.source.name}, line {last.end.lines + 1}: it is cut off")
        return found + ([f"{self.source.name}: {self.problem}"] if self.problem else [])

    def load(self) -> Iterator[pyarrow.Table]:
        """Take up the parts that an earlier viewer left, as far as they follow each other."""
        for number in itertools.count():
            part = parts.read_part(self.part_path(number))
            last = self.parts[-1] if self.parts else None
            if not part or part.start != (last.end if last else Cursor()):
                return
            if last and part.stamp.inode != last.stamp.inode:
                return
            self.parts.append(part)
            yield _rows_of(part)

    def discard(self) -> None:
        for number in range(len(self.parts)):
            self.part_path(number).unlink(missing_ok=True)
        self._lines_path(is_converted=True).unlink(missing_ok=True)
        self.parts, self.is_damaged, self.problem, self._failed_at = [], False, None, None

    def is_stale(self, tokenizers: list[str]) -> bool:
        """Whether the parts no longer describe the file. One that has only grown keeps them."""
        if not self.parts:
            return False
        if self.is_damaged or any(x.tokenizers not in (None, tokenizers) for x in self.parts):
            return True
        last, now = self.parts[-1], _stamp_of(os.stat(self.source.path))
        if now == last.stamp:
            return False
        # `rollout run` ends by sorting its file, which may leave the last line where it was.
        if last.is_converted or now.inode != last.stamp.inode or now.size <= last.stamp.size:
            return True
        with self.open() as file:
            file.seek(last.end.position - last.end.last_size)
            return zlib.crc32(file.read(last.end.last_size)) != last.end.last_crc

    def is_behind(self) -> bool:
        now = _stamp_of(os.stat(self.source.path))
        is_read = bool(self.parts) and self.parts[-1].is_last and self.parts[-1].stamp == now
        return not is_read and now != self._failed_at

    def _convert_if_needed(self, stamp: FileStamp) -> bool:
        with open(self.source.path, "rb") as file:
            head = file.read(HEAD_BYTES)
        is_table = self.source.name.lower().endswith((".csv", ".tsv"))
        name = self.source.name if is_table else "samples.jsonl"
        if not head or not (obstacle_to_seeking(head, name) or _BARE_RETURN.search(head)):
            return False
        try:
            parts.write_whole(self._lines_path(True), converted_lines(self.source.path))
        except InvalidInput:
            self._failed_at = stamp
            raise
        return True

    def extend(self, vocabularies: Vocabularies) -> Iterator[pyarrow.Table]:
        """Read the lines that no part covers, and yield their rows part by part."""
        stamp, kept = _stamp_of(os.stat(self.source.path)), self.parts[:]
        is_converted = kept[0].is_converted if kept else self._convert_if_needed(stamp)
        known = kept[-1].end.position if kept else 0
        if kept and known - kept[-1].start.position < SMALL_PART_BYTES:
            kept.pop()
        with self._lines_path(is_converted).open("rb", buffering=2**20) as file:
            start, is_last = kept[-1].end if kept else Cursor(), False
            file.seek(start.position)
            while not is_last:
                builder, is_last = PartBuilder(self.source, start, is_converted), True
                for line in file:
                    if not builder.add(line) or not line.endswith(b"\n"):
                        break
                    if builder.cursor.position - start.position >= PART_BYTES:
                        is_last = False
                        break
                part, text = builder.finish(stamp, is_last, vocabularies)
                parts.write_part(self.part_path(len(kept)), part, text)
                rows, start = _rows_of(part), part.end
                self.parts = kept = [*kept, part]
                self.problem = None
                yield rows.slice(int((rows["position"].to_numpy() < known).sum()))
