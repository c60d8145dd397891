"""A second pool beside the KV pages, for layers that do not need all of a sequence's past.

Its rows are recurrent states (`snapshots.py`) or pages of windowed layers (`window_pages.py`). A
row can be filed under a page of the prefix cache. It then stays until it is the least recently
used or that page is evicted, and a prefix is a hit only as far as the rows it needs are there.
"""

from collections import OrderedDict
from typing import Protocol

from rollout.engine.scheduling.kv.pages import PagePool
from rollout.engine.scheduling.plan import Chunk
from rollout.engine.scheduling.sequence import Sequence


class SideRows:
    def __init__(self, total: int) -> None:
        self.pool = PagePool(total)
        self.by_page: dict[int, int] = {}
        self._page_of: dict[int, int] = {}
        self._unheld = OrderedDict[int, None]()  # oldest first

    def available(self, besides: list[int] | None = None) -> int:
        """How many rows could be allocated, once these are held."""
        wanted = sum(row in self._unheld for row in besides or ())
        return len(self.pool.free) + len(self._unheld) - wanted

    def allocate(self) -> int:
        if not self.pool.free:
            self.forget(self._page_of[next(iter(self._unheld))])
        return self.pool.take()

    def hold(self, row: int) -> int:
        self._unheld.pop(row, None)
        self.pool.holders[row] += 1
        return row

    def release(self, row: int) -> None:
        if not self.pool.drop(row):
            return
        if row in self._page_of:
            self._unheld[row] = None
        else:
            self.pool.free.append(row)

    def file(self, page: int, row: int) -> bool:
        """False if the page has a row already."""
        if page in self.by_page:
            return False
        self.by_page[page], self._page_of[row] = row, page
        return True

    def forget(self, page: int) -> None:
        if (row := self.by_page.pop(page, None)) is not None:
            del self._page_of[row]
            if row in self._unheld:
                del self._unheld[row]
                self.pool.free.append(row)

    def clear(self) -> None:
        for page in list(self.by_page):
            self.forget(page)


class SideCache(Protocol):
    """What the scheduler tells it, in the order of a sequence's life."""

    rows: SideRows

    def resized(self, rows: int) -> "SideCache":
        """An empty one of the same kind."""

    def begin_plan(self) -> None: ...

    def head_start(self, sequence: Sequence, hits: list[int]) -> int | None:
        """The tokens that need no computing, or None if it must wait. This may shorten `hits`."""

    def start(self, sequence: Sequence) -> None:
        """Start a sequence that holds the hits and the position which `head_start` chose."""

    def prepare(self, sequence: Sequence, end: int) -> int:
        """Where its next chunk ends, which may be sooner. 0 if another must give way first."""

    def note_published(self, sequence: Sequence, index: int) -> None: ...

    def add_to(self, sequence: Sequence, chunk: Chunk) -> None: ...

    def add_drafts(self, sequence: Sequence, chunk: Chunk, wanted: int) -> int:
        """Make room for up to so many more tokens in its chunk, and return how many fit."""

    def release(self, sequence: Sequence) -> None: ...
