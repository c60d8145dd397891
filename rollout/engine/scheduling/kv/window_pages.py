"""The pages of windowed layers, which a sequence gives back once it has moved past them.

Each stands for one page of the main pool, whose place in the page table it shares. So sequences
that share a page also share its windowed part, and the runner needs only a map between the two.
"""

from collections import deque
from dataclasses import dataclass

from rollout.engine.scheduling.kv.side_cache import SideRows
from rollout.engine.scheduling.plan import Chunk
from rollout.engine.scheduling.sequence import Sequence
from rollout.protocol.constants import KEY_BLOCK, PAGE_SIZE
from rollout.runtime.gpu_memory.plan import pages_in_window


@dataclass(slots=True)
class _Window:
    first: int  # the index of `rows[0]` among the sequence's pages
    rows: deque[int]
    sent: int = 0  # the runner knows the rows before this index

    @property
    def end(self) -> int:
        return self.first + len(self.rows)


class WindowPages:
    def __init__(self, rows: int, window: int) -> None:
        self.rows = SideRows(rows)
        self.most_pages = pages_in_window(window)
        self._window = window
        self._windows: dict[Sequence, _Window] = {}

    def resized(self, rows: int) -> "WindowPages":
        return WindowPages(rows, self._window)

    def _first_seen(self, position: int) -> int:
        return max(position + 1 - self._window, 0) // KEY_BLOCK * KEY_BLOCK // PAGE_SIZE

    def begin_plan(self) -> None:
        """Chunks of one plan may share pages, since a layer stores before it attends."""

    def head_start(self, sequence: Sequence, hits: list[int]) -> int | None:
        needed, filed = sequence.first_needed, self.rows.by_page
        del hits[needed // PAGE_SIZE + 1 :]
        while True:
            position = min(len(hits) * PAGE_SIZE, needed)
            seen = range(self._first_seen(position), len(hits))
            if (gap := next((i for i in reversed(seen) if hits[i] not in filed), None)) is None:
                break
            del hits[gap:]
        missing = -(-sequence.length // PAGE_SIZE) - len(hits)
        missing = min(missing, self.most_pages - len(seen))
        spare = self.rows.available([filed[hits[index]] for index in seen]) - missing
        return position if spare >= len(self._windows) else None

    def start(self, sequence: Sequence) -> None:
        first = self._first_seen(sequence.computed)
        rows = (self.rows.hold(self.rows.by_page[page]) for page in sequence.pages[first:])
        self._windows[sequence] = _Window(first, deque(rows))

    def _extend(self, window: _Window, end: int, fewest: int) -> int:
        """Towards position `end`, leaving a page for each other sequence. Returns how far it is."""
        if (missing := -(-end // PAGE_SIZE) - window.end) > 0:
            available = self.rows.available()
            spare = max(available - len(self._windows) + 1, min(available, fewest))
            window.rows += [self.rows.allocate() for _ in range(min(missing, spare))]
        return min(end, window.end * PAGE_SIZE)

    def prepare(self, sequence: Sequence, end: int) -> int:
        window = self._windows[sequence]
        while window.first < self._first_seen(sequence.computed):
            self.rows.release(window.rows.popleft())
            window.first += 1
        end = self._extend(window, end, fewest=1)
        return end if end > sequence.computed else 0

    def note_published(self, sequence: Sequence, index: int) -> None:
        """Publishing may have swapped the page for a cached equal. Take that one's row too."""
        window, page = self._windows[sequence], sequence.pages[index]
        if index >= window.first:
            own = window.rows[index - window.first]
            self.rows.file(page, own)
            window.rows[index - window.first] = self.rows.hold(self.rows.by_page[page])
            self.rows.release(own)
            window.sent = min(window.sent, index)

    def add_to(self, sequence: Sequence, chunk: Chunk) -> None:
        window = self._windows[sequence]
        for index in range(max(window.sent, window.first), window.end):
            chunk.window_pages = chunk.window_pages or []
            chunk.window_pages.append((sequence.pages[index], window.rows[index - window.first]))
        window.sent = window.end

    def add_drafts(self, sequence: Sequence, chunk: Chunk, wanted: int) -> int:
        end = self._extend(self._windows[sequence], sequence.computed + wanted, fewest=0)
        self.add_to(sequence, chunk)
        return end - sequence.computed

    def release(self, sequence: Sequence) -> None:
        for row in self._windows.pop(sequence).rows:
            self.rows.release(row)
