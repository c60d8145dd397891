"""Recurrent states, and snapshots of them in the prefix cache.

A running sequence owns a row, which its chunks overwrite. A chunk that writes to another row
instead leaves a snapshot, and the next chunk goes on from there. So nothing is ever copied:

- A prefill pauses at the last page boundary before its prompt's tail. The other samples of the
  group wait one step, and then all go on from that snapshot. It also pauses where it leaves a
  cached prefix that has no snapshot, such as a system prompt.
- A decode leaves one every INTERVAL tokens and drops the one before, for the next turn.
- Each draft token writes a row of its own, and the sequence goes on from the last one accepted.
"""

from dataclasses import dataclass

from rollout.engine.scheduling.kv.side_cache import SideRows
from rollout.engine.scheduling.plan import Chunk
from rollout.engine.scheduling.sequence import Sequence
from rollout.protocol.constants import PAGE_SIZE
from rollout.runtime.gpu_memory.plan import STATES_PER_SEQUENCE

INTERVAL = 3 * PAGE_SIZE  # with the prompt's last page, a next turn recomputes at most 64 tokens
TAIL = 8  # a template ends a prompt with tokens, such as `<think>`, that the next turn leaves out
ZEROS = -1  # stands for the state before the first token


def _last_pause(sequence: Sequence) -> int:
    return (sequence.tokens.count - TAIL) // PAGE_SIZE * PAGE_SIZE


@dataclass(slots=True)
class _States:
    own: int
    pauses: list[int]
    position: int
    rows: list[int]  # held: the states after `position` tokens, and after each draft
    latest: int | None = None  # the page of its decode's last snapshot


class Snapshots:
    def __init__(self, rows: int) -> None:
        self.rows = SideRows(rows)
        self._states: dict[Sequence, _States] = {}
        # Within one plan, no chunk may read what another writes.
        self._read: list[int] = []
        self._written: set[int] = set()
        self._pauses_early = False  # some prefill has yet to reach the pages that its group shares

    def resized(self, rows: int) -> "Snapshots":
        return Snapshots(rows)

    def _release(self, rows: list[int]) -> None:
        for row in rows:
            if row != ZEROS:
                self.rows.release(row)

    def begin_plan(self) -> None:
        self._release(self._read)
        self._read.clear()
        self._written.clear()
        self._pauses_early = False

    def head_start(self, sequence: Sequence, hits: list[int]) -> int | None:
        if STATES_PER_SEQUENCE * (len(self._states) + 1) > self.rows.pool.total:
            return None
        count = min(len(hits), sequence.first_needed // PAGE_SIZE)
        while count and hits[count - 1] not in self.rows.by_page:
            count -= 1
        row = self.rows.by_page[hits[count - 1]] if count else ZEROS
        # If it waited among the running, its siblings would find none of its pages.
        is_too_soon = row in self._written and count * PAGE_SIZE < _last_pause(sequence)
        if self._pauses_early or is_too_soon or not self.rows.available([row]):
            return None
        return count * PAGE_SIZE

    def start(self, sequence: Sequence) -> None:
        position, row = sequence.computed, ZEROS
        if position:
            row = self.rows.hold(self.rows.by_page[sequence.pages[position // PAGE_SIZE - 1]])
        last = _last_pause(sequence)
        fork = [sequence.shared] if position + INTERVAL < sequence.shared < last else []
        pauses = [*fork, last] if sequence.is_publishing else []
        sequence.waits_a_step = row in self._written
        self._states[sequence] = _States(self.rows.allocate(), pauses, position, [row])

    def _settle(self, sequence: Sequence) -> _States:
        """Keep the state after its last accepted token, and file it if it is a snapshot."""
        states = self._states[sequence]
        row = states.rows.pop(sequence.computed - states.position)
        self._release(states.rows)
        states.position, states.rows = sequence.computed, [row]
        pages, rest = divmod(states.position, PAGE_SIZE)
        if row in (ZEROS, states.own) or rest or pages > sequence.published:
            return states
        is_new = sequence.is_publishing and self.rows.file(sequence.pages[pages - 1], row)
        if is_new and states.position not in states.pauses:
            if states.latest not in (None, sequence.pages[pages - 1]):
                self.rows.forget(states.latest)
            states.latest = sequence.pages[pages - 1]
        return states

    def prepare(self, sequence: Sequence, end: int) -> int:
        states = self._settle(sequence)
        end = min([end, *(pause for pause in states.pauses if pause > states.position)])
        self._pauses_early |= end in states.pauses[:-1]
        return end

    def note_published(self, sequence: Sequence, index: int) -> None:
        """A snapshot is filed when its sequence next settles."""

    def add_to(self, sequence: Sequence, chunk: Chunk) -> None:
        states, end = self._states[sequence], sequence.computed
        is_due = end in states.pauses or (end % INTERVAL == 0 and end >= sequence.tokens.count)
        is_snapshot = is_due and sequence.is_publishing and self.rows.available()
        row = self.rows.allocate() if is_snapshot else self.rows.hold(states.own)
        chunk.state_read, chunk.state_writes = states.rows[0], [row]
        self._read += states.rows
        states.position, states.rows = end, [row]
        if is_snapshot:
            self._written.add(row)
            self._settle(sequence)

    def add_drafts(self, sequence: Sequence, chunk: Chunk, wanted: int) -> int:
        """Allocate states for drafts, up to the position of the next snapshot."""
        assert chunk.state_writes is not None
        count = min(wanted, -sequence.computed % INTERVAL, len(self.rows.pool.free))
        rows = [self.rows.allocate() for _ in range(count)]
        chunk.state_writes += rows
        self._states[sequence].rows += rows
        return count

    def release(self, sequence: Sequence) -> None:
        states = self._settle(sequence)
        self._release([*states.rows, states.own])
        del self._states[sequence]
