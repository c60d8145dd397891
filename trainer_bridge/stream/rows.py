"""Where a stream's rows come from. Groups are numbered from 0, and a number fixes its row."""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout.data.failures import GroupFailed
from rollout.data.files.indexed import index_file
from rollout.data.files.reader import Entry
from rollout.data.prompts import split_row
from rollout.errors import InvalidInput, RolloutError, name_some
from rollout.protocol.sampling import derive_seed
from rollout.runtime.threads import on_daemon_thread

SAMPLED_ROWS = 16  # a position's digest covers so many rows, spread over a data set
LISTED_ROWS = 10_000  # and so many at the start of a list
_SHUFFLE = -1  # stands for the epoch in the shuffle's hashes, so that they differ from all seeds


class OutOfRows(InvalidInput):
    """An iterator has ended, and cannot begin again."""

    def __init__(self, rows: int) -> None:
        super().__init__(f"the prompts have run out after {rows} rows")
        self.rows = rows


@dataclass(frozen=True)
class DrawnRow:
    epoch: int
    index: int
    entry: Entry


def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    """An epoch's order of rows. They are sorted by our own hash, which no new NumPy changes."""
    numbers: Any = np.arange(rows, dtype=np.uint64)
    return np.argsort(derive_seed(seed, _SHUFFLE, epoch, numbers), kind="stable")


def _digest(entries: Iterable[Entry], prompt_key: str | None) -> str:
    digest = hashlib.sha256()
    for entry in entries:
        prompt = None
        with contextlib.suppress(InvalidInput):
            prompt = split_row(entry.value, prompt_key)[0]
        digest.update(json.dumps(prompt, sort_keys=True, default=lambda _: None).encode())
    return digest.hexdigest()[:16]


def check_digests(saved: Mapping[str, str], now: Mapping[str, str]) -> None:
    if any(now.get(key, digest) != digest for key, digest in saved.items()):
        raise InvalidInput(
            "the position was saved with other prompts, or with these in another order. "
            "Restore them or start another run. A loop of your own may also go on without the "
            "position's key `prompts`"
        )


class IndexedRows:
    """Anything with a length and rows by number, epoch after epoch."""

    def __init__(self, rows: Any, prompt_key: str | None, seed: int | None, is_file: bool) -> None:
        """Without a `seed`, they are not shuffled."""
        self.count: int = len(rows)
        self._rows = getattr(rows, "iloc", rows)  # a DataFrame's own index takes columns
        self.is_cheap_to_read = is_file or isinstance(rows, list | tuple)
        self._is_from_arrow = hasattr(rows, "features")
        self._prompt_key = prompt_key
        self._turn = asyncio.Lock()
        self._reading = threading.Lock()  # a cancelled draw's thread may still be at work
        self._shuffles = None
        if seed is not None:
            self._shuffles = functools.lru_cache(2)(functools.partial(shuffled, self.count, seed))

    def entry(self, index: int) -> Entry:
        row = self._rows[index]
        if isinstance(row, Entry):
            return row
        is_series = hasattr(row, "iloc")
        return Entry(row.to_dict() if is_series else row, is_from_arrow=self._is_from_arrow)

    def listed(self) -> Iterator[Entry]:
        """The first rows, if reading them costs nothing."""
        is_list = isinstance(self._rows, list | tuple)
        return map(self.entry, range(min(self.count, LISTED_ROWS) if is_list else 0))

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """A data set that fails, or that changes its prompts at each reading, has no digest."""
        steps = SAMPLED_ROWS - 1
        spread = sorted({(self.count - 1) * step // steps for step in range(steps + 1)})
        try:
            once, again = (_digest(map(self.entry, spread), self._prompt_key) for _ in range(2))
        except Exception:  # the stream will report it when it gets to that row
            return {}
        found = {"sampled": once} if once == again else {}
        if isinstance(self._rows, list | tuple):
            found["listed"] = _digest(self.listed(), self._prompt_key)
        return found

    def resume(self, saved: Mapping[str, str], issued: int, unconsumed: list[int]) -> None:
        check_digests(saved, self.digests)

    def place_of(self, number: int) -> tuple[int, int]:
        epoch, place = divmod(number, self.count)
        return epoch, int(self._shuffles(epoch)[place]) if self._shuffles else place

    def index_of(self, number: int) -> int | None:
        return self.place_of(number)[1]

    def _read(self, index: int) -> Entry:
        with self._reading:
            return self.entry(index)

    def read_many(self, indices: range) -> list[Entry]:
        return list(map(self._read, indices))

    async def draw(self, number: int) -> DrawnRow:
        """A data set may wait for a disk or a network, so it is read on a thread."""
        epoch, index = self.place_of(number)
        try:
            if isinstance(self._rows, list | tuple):
                return DrawnRow(epoch, index, self.entry(index))
            async with self._turn:
                entry = await asyncio.wrap_future(on_daemon_thread(lambda: self._read(index)))
            return DrawnRow(epoch, index, entry)
        except Exception as error:
            raise GroupFailed(f"the data set raised {error!r} on row {index}") from error

    def keep_only(self, numbers: Iterable[int], issued: int) -> None:
        """No row is held."""

    def recover(self) -> None:
        """A failed read leaves nothing behind."""


class IteratedRows:
    """Any iterable, in its own order. One that can be iterated again is, epoch after epoch.

    It is read on a thread, since it may wait for a queue or a network. A row is held until its
    group is consumed, so that the group can be sampled again.
    """

    count = None

    def __init__(self, rows: Iterable[Any], prompt_key: str | None) -> None:
        self.digests: dict[str, str] = {}
        self._saved: Mapping[str, str] = {}
        self._prompt_key = prompt_key
        self._rows = rows
        self._source: Iterator[DrawnRow] = self._epochs(rows)
        self._held: dict[int, DrawnRow] = {}
        self._read = 0
        self._consumed_below = 0
        self._unconsumed: set[int] = set()
        self._end: RolloutError | None = None
        self._turn = asyncio.Lock()
        self._reading = threading.Lock()  # a cancelled draw's thread may still be at work

    def _epochs(self, rows: Iterable[Any]) -> Iterator[DrawnRow]:
        for epoch in itertools.count():
            index = -1
            for index, row in enumerate(rows):
                entry = Entry(row, is_from_arrow=hasattr(rows, "features"))
                if epoch == index == 0:
                    self.digests = {"first": _digest([entry], self._prompt_key)}
                    check_digests(self._saved, self.digests)
                yield DrawnRow(epoch, index, entry)
            if index < 0:
                raise OutOfRows(self._read)

    def resume(self, saved: Mapping[str, str], issued: int, unconsumed: list[int]) -> None:
        self.digests = dict(saved)
        self._saved = saved
        self._consumed_below = issued
        self._unconsumed = set(unconsumed)

    def index_of(self, number: int) -> int | None:
        return self._held[number].index if number in self._held else None

    def _read_up_to(self, number: int) -> RolloutError | None:
        """Returns what has ended the rows, if anything has."""
        with self._reading:
            try:
                while self._read <= number and not self._end:
                    row = next(self._source)
                    if self._read >= self._consumed_below or self._read in self._unconsumed:
                        self._held[self._read] = row
                    self._read += 1
            except RolloutError as error:
                self._end = error
            except Exception as error:  # which has ended the iterator
                failure = RolloutError(f"the prompts raised {error!r} after {self._read} rows")
                failure.__cause__ = error
                self._end = failure
            return self._end

    def recover(self) -> None:
        """After its error has been reported, an iterable that raised is read again to that row."""
        if type(self._end) is RolloutError and not isinstance(self._rows, Iterator):
            self._source = itertools.islice(self._epochs(self._rows), self._read, None)
            self._end = None

    async def draw(self, number: int) -> DrawnRow:
        if number not in self._held:
            async with self._turn:
                reading = on_daemon_thread(lambda: self._read_up_to(number))
                end = await asyncio.wrap_future(reading)
            if number not in self._held:
                raise end.with_traceback(None)
        return self._held[number]

    def keep_only(self, numbers: Iterable[int], issued: int) -> None:
        for number in set(self._held.copy()).difference(numbers):
            if number < issued:
                del self._held[number]


Rows = IndexedRows | IteratedRows


def rows_of(prompts: Any, prompt_key: str | None, encoding: str | None, seed: int | None) -> Rows:
    if is_file := isinstance(prompts, str | os.PathLike):
        prompts = index_file(os.fspath(prompts), prompt_key, encoding)
    elif encoding:
        raise InvalidInput("encoding applies only to the path of a prompt file")
    if isinstance(prompts, Mapping) and 0 not in prompts:
        raise InvalidInput(f"prompts is a dict of {name_some(list(prompts))}: give its rows")
    # torch's iterable data sets inherit a `__getitem__` that only raises.
    is_streamed = any(kind.__name__ == "IterableDataset" for kind in type(prompts).__mro__)
    if hasattr(prompts, "__len__") and hasattr(prompts, "__getitem__") and not is_streamed:
        if not len(prompts):
            raise InvalidInput("prompts must have at least one row")
        return IndexedRows(prompts, prompt_key, seed, is_file)
    if isinstance(prompts, set | frozenset) or not isinstance(prompts, Iterable):
        raise InvalidInput(
            "prompts must be a list, a data set, an iterable with an order, or a file's path, "
            f"not {type(prompts).__name__}"
        )
    return IteratedRows(prompts, prompt_key)
