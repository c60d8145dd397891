"""A run's samples as a table in memory, which follows the run's files."""

import contextlib
import os
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow

from rollout.errors import InvalidInput, Unavailable
from rollout.view.curves import metrics_stamp
from rollout.view.index import parts
from rollout.view.index.files import IndexedFile
from rollout.view.index.parts import DamagedPart
from rollout.view.index.rows import SCHEMA, tokenizer_names
from rollout.view.runs import Run
from rollout.view.vocabularies import Vocabularies

Record = dict[str, Any]
INSERT_SECONDS = 2  # between insertions while many files are read
SEARCH_THREADS = 2
_READING_AGAIN = "A file of this run, or its index, has changed. It is being read again."


class SampleTable:
    """Only the thread in `refresh` changes it. `serial` numbers the rows as they come."""

    def __init__(self, run: Run, folder: Path, fallback_tokenizer: str | None) -> None:
        self.run = run
        self.vocabularies = Vocabularies(run, fallback_tokenizer)
        self.progress: float | None = 0.0  # the share of files read; None once all have been
        self.revision = 0  # it rises whenever a view may have changed
        self.serial = 0  # the last row's
        self._folder = folder
        self._files: dict[str, IndexedFile] = {}  # by name
        self._state: Any = None
        self._pending: list[pyarrow.Table] = []
        self._inserted_at = time.monotonic()
        self._last_search: dict[tuple[bytes, Path, int], np.ndarray] = {}
        options: Any = {"threads": 2, "enable_external_access": False, "temp_directory": ""}
        self._database = duckdb.connect(config=options)
        self._database.register("added", SCHEMA.empty_table())
        self._database.execute("CREATE TABLE samples AS SELECT *, 0::BIGINT AS serial FROM added")

    def query(self, sql: str, values: Record, ids: np.ndarray | None = None) -> pyarrow.Table:
        """`sql` names its `values` as `$name`, and finds `ids` in the table `matched`."""
        with self._database.cursor() as cursor:
            if ids is not None:
                cursor.register("matched", pyarrow.table({"id": ids}))
            return cursor.sql(sql, params=values).to_arrow_table()

    def files(self) -> list[IndexedFile]:
        return list(self._files.values())

    def refresh(self, stop: threading.Event) -> None:
        sources = {source.name: source for source in self.run.sources()}
        tokenizers = tokenizer_names(self.vocabularies)
        for file in self.files():
            if sources.get(file.source.name) != file.source:  # a resumed run drops its later steps
                self._forget(self._files.pop(file.source.name))
        for name, source in sources.items():
            with self._noting_problems(name):
                self._check(self._files.get(name) or IndexedFile(source, self._folder), tokenizers)
        self._insert()
        if self._state is None:
            parts.keep_only(self._folder, {file.key for file in self.files()})
        for done, file in enumerate(files := self.files()):
            with self._noting_problems(file.source.name):
                for rows in file.extend(self.vocabularies) if file.is_behind() else ():
                    self._pending.append(rows)
                    if stop.is_set():
                        return
                    if time.monotonic() - self._inserted_at > INSERT_SECONDS:
                        self.progress = done / len(files)
                        self._insert()
        self._insert()
        state = metrics_stamp(self.run), tokenizers, [len(file.broken()) for file in files]
        self.revision += state != self._state
        self._state, self.progress = state, None

    @contextlib.contextmanager
    def _noting_problems(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, InvalidInput) as error:
            self._files[name].problem = str(error)

    def _check(self, file: IndexedFile, tokenizers: list[str]) -> None:
        if file.source.name in self._files:
            if file.is_stale(tokenizers):
                self._forget(file)
            return
        self._files[file.source.name], kept = file, list(file.load())
        if file.is_stale(tokenizers):
            file.discard()
        else:
            self._pending += kept

    def _forget(self, file: IndexedFile) -> None:
        with self._database.cursor() as cursor:
            cursor.execute("DELETE FROM samples WHERE file = ?", [file.source.name])
        with contextlib.suppress(OSError):
            file.discard()
        self.revision += 1

    def _insert(self) -> None:
        """`rollout run` writes a sample again when it scores it, and the last line counts."""
        pending, self._pending, self._inserted_at = self._pending, [], time.monotonic()
        if not (rows := pyarrow.concat_tables([SCHEMA.empty_table(), *pending])):
            return
        _, from_the_end = np.unique(rows["id"].to_numpy()[::-1], return_index=True)
        if len(from_the_end) < len(rows):
            rows = rows.take(np.sort(len(rows) - 1 - from_the_end))
        serials = np.arange(len(rows)) + self.serial + 1
        with self._database.cursor() as cursor:
            cursor.register("added", rows.append_column("serial", [serials]))
            cursor.execute(
                "BEGIN; DELETE FROM samples WHERE id IN (SELECT id FROM added); "
                "INSERT INTO samples SELECT * FROM added; COMMIT"
            )
        self.serial += len(rows)
        self.revision += 1

    def search(self, text: str, files: list[IndexedFile]) -> np.ndarray:
        """The ids of the samples that hold `text`. Only parts that are new since the last search
        for it are read, so paging and following cost little.
        """
        wanted, before, found = parts.folded(text).encode(), self._last_search, {}

        def scan(own: list[IndexedFile]) -> None:
            buffer = bytearray(2**23)
            for file, number in ((x, k) for x in own for k in range(len(x.parts))):
                try:
                    path = file.part_path(number)
                    key = wanted, path, path.stat().st_mtime_ns
                    known = before.get(key)
                    found[key] = parts.search_part(path, wanted, buffer) if known is None else known
                except (OSError, DamagedPart):
                    file.is_damaged = True

        with ThreadPoolExecutor(SEARCH_THREADS) as threads:
            list(threads.map(scan, (files[k::SEARCH_THREADS] for k in range(SEARCH_THREADS))))
        if any(file.is_damaged for file in files):
            raise Unavailable(_READING_AGAIN)
        self._last_search = found
        return np.concatenate([np.empty(0, np.int64), *found.values()])

    def lines_of(self, rows: Iterable[Record]) -> Iterator[tuple[Record, bytes]]:
        """Each row with its line, which is checked to be the one that was indexed."""
        with contextlib.ExitStack() as stack:
            name, descriptor = None, -1
            for row in rows:
                file, line = self._files.get(row["file"]), b""
                with contextlib.suppress(OSError):
                    if file and name != row["file"]:
                        stack.close()
                        name, descriptor = row["file"], stack.enter_context(file.open()).fileno()
                    line = os.pread(descriptor, row["size"], row["position"])
                if zlib.crc32(line) != row["crc"]:
                    if file:
                        file.is_damaged = True
                    raise Unavailable(_READING_AGAIN)
                yield row, line
