"""A prompt file's rows by number, without holding them in memory or parsing them beforehand.

The numbers are those of `read_entries`. Plain JSONL is indexed by its line ends, and Parquet is
unpacked into a temporary Arrow file. Any other format is parsed once, into a temporary file.
"""

import os
import pickle
import re
import tempfile
from array import array
from typing import IO, Any

import numpy as np

from rollout.data.files.formats import FileFormat, format_of, obstacle_to_seeking
from rollout.data.files.reader import BLANK, Entry, json_line, read_entries
from rollout.errors import InvalidInput

BLOCK = 2**22
_TWO_OBJECTS = re.compile(rb"(\xef\xbb\xbf)?\s*\{[^\r\n]*\}[ \t]*\r?\n\s*\{")


def _line_starts(file: IO[bytes]) -> np.ndarray:
    """Return the offset of each line that is not blank, and last the file's size."""
    found = []
    file.seek(offset := 0)
    while block := file.read(BLOCK) + file.readline():
        data = np.frombuffer(block, np.uint8)
        starts = np.append(0, np.flatnonzero(data[:-1] == ord("\n")) + 1)
        is_row = data[starts] == ord("{")
        for line in np.flatnonzero(~is_row).tolist():
            end = starts[line + 1] if line + 1 < len(starts) else len(block)
            is_row[line] = bool(_decoded(block[starts[line] : end]).strip(BLANK))
        found.append(starts[is_row] + offset)
        offset += len(block)
    return np.concatenate([*found, [offset]])


def _decoded(line: bytes) -> str:
    return line.decode("utf-8", "surrogateescape")  # so that a bad byte spoils only its own row


class _JsonLines:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stamp = self._size_and_mtime()
        self._starts = _line_starts(file)

    def _size_and_mtime(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Entry:
        if self._size_and_mtime() != self._stamp:
            raise OSError(f"{self._file.name} has changed since the stream began")
        start, end = self._starts[index : index + 2].tolist()
        return json_line(_decoded(os.pread(self._file.fileno(), end - start, start)).strip(BLANK))


class _Parquet:
    def __init__(self, file: IO[bytes], spool: IO[bytes]) -> None:
        import pyarrow
        import pyarrow.parquet

        try:
            source = pyarrow.parquet.ParquetFile(file)
            with pyarrow.ipc.new_stream(spool, source.schema_arrow) as writer:
                for batch in source.iter_batches():
                    if all(column.null_count for column in batch.columns):
                        filled = [column.is_valid().to_numpy(False) for column in batch.columns]
                        batch = batch.filter(np.any(filled, 0))
                    writer.write_batch(batch)
        except pyarrow.ArrowException as error:
            raise InvalidInput(f"not a whole Parquet file ({error})") from None
        spool.flush()
        self._table = pyarrow.ipc.open_stream(pyarrow.memory_map(spool.name)).read_all()

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Entry:
        return Entry(self._table.slice(index, 1).to_pylist()[0], is_from_arrow=True)


class _Spooled:
    def __init__(self, path: str, prompt_key: str | None, encoding: str | None) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        for entry in read_entries(path, prompt_key, encoding):
            self._ends.append(self._ends[-1] + self._file.write(pickle.dumps(entry)))
        self._file.flush()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Entry:
        start, end = self._ends[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


def index_file(path: str, prompt_key: str | None, encoding: str | None = None) -> Any:
    """Return an object that has `len`, and gives the `Entry` of a row's number."""
    if not os.path.isfile(path) or encoding:
        return _Spooled(path, prompt_key, encoding)
    try:
        file = open(path, "rb")  # noqa: SIM115
        head = file.read(BLOCK)
        # A single object may wrap the rows, and a bare CR ends a line too.
        has_rows_by_line = _TWO_OBJECTS.match(head) and not re.search(rb"\r[^\n]", head)
        if has_rows_by_line and not obstacle_to_seeking(head, path):
            return _JsonLines(file)
        with file:
            if format_of(head, path) is not FileFormat.PARQUET:
                return _Spooled(path, prompt_key, encoding)
            with tempfile.NamedTemporaryFile() as spool:  # the mapping outlasts its name
                return _Parquet(file, spool)
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error}") from None
