"""Decide what each step computes.

There are no phases. A sequence has tokens and a count of those computed, and each step closes
gaps within one token budget: a decode is a gap of one, a prefill chunk a clipped gap, a cache hit
a head start, and a preemption a count set back.
"""

import itertools
from collections.abc import Iterable

from rollout.engine.scheduling.kv.partial_pages import PartialPages
from rollout.engine.scheduling.kv.prefix_cache import PrefixCache
from rollout.engine.scheduling.kv.side_cache import SideCache
from rollout.engine.scheduling.plan import Chunk
from rollout.engine.scheduling.sequence import Sequence
from rollout.engine.scheduling.waiting import WaitingQueue
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import Totals
from rollout.runtime.gpu_memory.plan import Pools

PROTECTED = 8  # preempted sequences whose cached pages are kept from eviction


def _pages_for(sequence: Sequence) -> int:
    return -(-sequence.length // PAGE_SIZE)


class Scheduler:
    def __init__(
        self,
        pages: int,
        budget: int,
        max_running: int,
        caches_prefixes: bool = True,
        copies_pages: bool = False,
        side: SideCache | None = None,
    ) -> None:
        self.cache = PrefixCache(pages, side.rows if side else None)
        self.side = side
        self.totals = Totals()
        self.running: list[Sequence] = []  # oldest first
        self.waiting = WaitingQueue()
        self.budget = budget
        self.max_running = max_running
        self._caches_prefixes = caches_prefixes
        self._copies_pages = copies_pages and caches_prefixes and side is None
        self._partial_pages = PartialPages()
        # The queue's head if it did not fit, and how many pages it could share with running
        # sequences. This saves matching its prefix again at every step.
        self._blocked: tuple[Sequence, int] | None = None
        # Released rows of the page table. If there are none, the next row is `len(running)`.
        self._free_slots: list[int] = []

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.waiting]

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    def enqueue(self, sequences: list[Sequence]) -> None:
        self.waiting.extend(sequences)
        for sequence in sequences:
            if sequence.request.skips_queue:
                sequence.is_gathered = True
                self.waiting.put_first(sequence)

    def plan(self) -> dict[Sequence, Chunk]:
        """Plan a step, and count its tokens as computed."""
        chunks: dict[Sequence, Chunk] = {}
        budget = self.budget
        may_admit = True
        index = 0
        if side := self.side:
            side.begin_plan()
        while budget:
            if index == len(self.running):
                if not (may_admit and self._admit_next()):
                    break
                if self.running[index].waits_a_step:
                    index += 1
                    continue
            sequence = self.running[index]
            length = sequence.length
            end = min(length, sequence.computed + budget)
            if length == sequence.max_length and sequence.pending_row is not None:
                index += 1  # its last token is on the way
            elif (length <= len(sequence.pages) * PAGE_SIZE or self._grow(sequence)) and (
                side is None or (end := side.prepare(sequence, end))
            ):
                budget -= end - sequence.computed
                index += 1
                if end >= (sequence.published + 1) * PAGE_SIZE:
                    self.publish(sequence, end)
                chunks[sequence] = chunk = sequence.plan_chunk(end)
                if side:
                    side.add_to(sequence, chunk)
                elif self._copies_pages and end == len(sequence.request.prompt):
                    self._end_prompt(sequence, chunk)
            else:
                # The youngest gives way. It is not in this plan yet, so nobody counts on its work.
                self._preempt_youngest()
                may_admit = False
        self.totals.computed_tokens += self.budget - budget
        return chunks

    def _end_prompt(self, sequence: Sequence, chunk: Chunk) -> None:
        chunk.copy_of = sequence.to_copy
        self._release_copy_source(sequence)
        if sequence.is_publishing:
            self._partial_pages.offer(sequence)

    def _release_copy_source(self, sequence: Sequence) -> None:
        if sequence.to_copy is not None:
            self.cache.release([sequence.to_copy])
            sequence.to_copy = None

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        self.waiting.gather()
        sequence = self.waiting.head
        # One spare page for each running sequence keeps a newcomer from being preempted at once.
        shortfall = _pages_for(sequence) + len(self.running) - self.cache.available
        if self._blocked and self._blocked[0] is sequence and shortfall > self._blocked[1]:
            return False
        hits = self.cache.match(sequence.tokens, sequence.salt) if sequence.can_cache else []
        head_start: int | None = min(len(hits) * PAGE_SIZE, sequence.first_needed)
        head_start = self.side.head_start(sequence, hits) if self.side else head_start
        if head_start is None:
            return False
        in_use = self.cache.count_in_use(hits)  # the other hits count as available already
        self._blocked = (sequence, in_use) if shortfall > in_use else None
        if self._blocked:
            return False
        self._start(sequence, hits, head_start)
        return True

    def _start(self, sequence: Sequence, hits: list[int], head_start: int) -> None:
        sequence.slot = self._free_slots.pop() if self._free_slots else len(self.running)
        self.waiting.discard(sequence)
        self.running.append(sequence)
        self.cache.hold(hits)
        sequence.pages = hits
        sequence.published = len(hits)
        sequence.is_publishing = self._caches_prefixes and sequence.can_cache
        sequence.waits_a_step = sequence.has_old_kv = False
        sequence.shared = len(hits) * PAGE_SIZE
        sequence.computed = head_start
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.totals.cached_tokens += sequence.computed
        if self._copies_pages and (page := self._partial_pages.find(sequence)) is not None:
            self.cache.hold([page])
            sequence.to_copy = page
            sequence.computed = sequence.tokens.count - 1
            sequence.waits_a_step = True
        if self.side:
            self.side.start(sequence)

    def _grow(self, sequence: Sequence) -> bool:
        if (missing := _pages_for(sequence) - len(sequence.pages)) > self.cache.available:
            return False
        sequence.pages += [self.cache.allocate() for _ in range(missing)]
        return True

    def make_room(self, sequence: Sequence, chunk: Chunk, wanted: int) -> int:
        """Allocate pages for up to `wanted` draft tokens, and return how many fit.

        One free page is left for each running sequence.
        """
        while (room := len(sequence.pages) * PAGE_SIZE - sequence.length) < wanted:
            if self.cache.available <= len(self.running):
                break
            sequence.pages.append(self.cache.allocate())
        room = min(room, wanted)
        return self.side.add_drafts(sequence, chunk, room) if self.side else room

    def publish(self, sequence: Sequence, end: int) -> None:
        """Pages that this step completes are published before it runs, if their tokens are known.

        A layer stores the whole batch's keys before it attends, so the rest of a group can use
        them in the same step.
        """
        if sequence.is_publishing:
            for index in range(sequence.published, min(end, sequence.tokens.count) // PAGE_SIZE):
                if not self.cache.publish(sequence.tokens, sequence.salt, sequence.pages, index):
                    sequence.shared = (index + 1) * PAGE_SIZE
                    sequence.sent_pages = min(sequence.sent_pages, index)
                sequence.published = index + 1
                if self.side:
                    self.side.note_published(sequence, index)
                if index < len(sequence.request.prompt) // PAGE_SIZE:
                    self._blocked = None  # the queue's head may share this page

    def _release(self, sequence: Sequence) -> None:
        if self.side and sequence.slot >= 0:
            self.side.release(sequence)
        self._release_copy_source(sequence)
        self._partial_pages.withdraw(sequence)
        self.cache.release(sequence.pages)
        if sequence.slot >= 0:
            self._free_slots.append(sequence.slot)
        sequence.slot, sequence.is_planned = -1, False
        sequence.pages = []
        sequence.sent_pages = sequence.computed = 0

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        sequence.preemptions += 1
        self.totals.preemptions += 1
        self.waiting.put_first(sequence)

    def preempt_all(self, spares_named_adapters: bool = False) -> None:
        """A sequence that names its adapter can keep its KV when only the default one changes."""
        spared = [each for each in self.running if spares_named_adapters and each.request.adapter]
        self.running = [each for each in self.running if not (spared and each.request.adapter)]
        while self.running:
            self._preempt_youngest()
        self.running = spared

    def remove(self, sequences: Iterable[Sequence]) -> None:
        leaving = dict.fromkeys(sequences)
        if not leaving:
            return
        self.running = [sequence for sequence in self.running if sequence not in leaving]
        for sequence in leaving:
            self.waiting.discard(sequence)
            self._release(sequence)
        # Touch the cached pages of preempted sequences, so that those just released go first.
        for sequence in reversed(list(itertools.islice(self.waiting, PROTECTED))):
            if sequence.preemptions and sequence.can_cache:
                self.cache.hold(pages := self.cache.match(sequence.tokens, sequence.salt))
                self.cache.release(pages)

    def resize(self, pools: Pools) -> None:
        """Start on empty pools of these sizes. No sequence may be running."""
        self.side = self.side and self.side.resized(pools.side_rows)
        self.cache = PrefixCache(pools.pages, self.side.rows if self.side else None)
        self._partial_pages.clear()
        self._blocked = None

    def invalidate(self) -> None:
        """The weights have changed: nothing computed so far may serve another sequence."""
        self.cache.clear()
        self._partial_pages.clear()
        for sequence in self.running:
            sequence.is_publishing = False
            sequence.has_old_kv = True
        for sequence in self.waiting:
            sequence.restart()
