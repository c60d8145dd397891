"""Decide what each step computes.

There are no phases. A sequence has tokens and a count of those computed, and each step closes
gaps within one token budget: a decode is a gap of one, a prefill chunk a clipped gap, a cache hit
a head start, and a preemption a count set back.
"""

from collections import deque
from collections.abc import Iterable

from rollout.engine.scheduling.plan import Chunk
from rollout.engine.scheduling.prefix_cache import PrefixCache
from rollout.engine.scheduling.sequence import Sequence
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import Totals


def _pages_for(sequence: Sequence) -> int:
    return -(-sequence.length // PAGE_SIZE)


class Scheduler:
    def __init__(
        self, pages: int, budget: int, max_running: int, caches_prefixes: bool = True
    ) -> None:
        self.cache = PrefixCache(pages)
        self.totals = Totals()
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()
        self.budget = budget
        self.max_running = max_running
        self._caches_prefixes = caches_prefixes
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

    def plan(self) -> dict[Sequence, Chunk]:
        """Plan a step, and count its tokens as computed."""
        chunks: dict[Sequence, Chunk] = {}
        budget = self.budget
        may_admit = True
        index = 0
        while budget:
            if index == len(self.running) and not (may_admit and self._admit_next()):
                break
            sequence = self.running[index]
            length = sequence.length
            if length == sequence.max_length and sequence.pending_row is not None:
                index += 1  # its last token is on the way
            elif length <= len(sequence.pages) * PAGE_SIZE or self._grow(sequence):
                end = min(length, sequence.computed + budget)
                budget -= end - sequence.computed
                index += 1
                if end >= (sequence.published + 1) * PAGE_SIZE:
                    self.publish(sequence, end)
                chunks[sequence] = sequence.plan_chunk(end)
            else:
                # The youngest gives way. It is not in this plan yet, so nobody counts on its work.
                self._preempt_youngest()
                may_admit = False
        self.totals.computed_tokens += self.budget - budget
        return chunks

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_running:
            return False
        sequence = self.waiting[0]
        # Nothing is reserved for `max_new_tokens`, which is long and rarely reached. One spare
        # page for each running sequence keeps a newcomer from being preempted straight away.
        shortfall = _pages_for(sequence) + len(self.running) - self.cache.available
        if self._blocked and self._blocked[0] is sequence and shortfall > self._blocked[1]:
            return False
        hits = self.cache.match(sequence.tokens, sequence.salt) if sequence.can_cache else []
        in_use = self.cache.count_in_use(hits)  # the other hits count as available already
        self._blocked = (sequence, in_use) if shortfall > in_use else None
        if self._blocked:
            return False
        sequence.slot = self._free_slots.pop() if self._free_slots else len(self.running)
        self.running.append(self.waiting.popleft())
        self.cache.hold(hits)
        sequence.pages = hits
        sequence.published = len(hits)
        sequence.epoch = self.cache.epoch
        sequence.shared = len(hits) * PAGE_SIZE
        sequence.computed = min(sequence.shared, sequence.first_needed)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            self.totals.cached_tokens += sequence.computed
        return True

    def _grow(self, sequence: Sequence) -> bool:
        if (missing := _pages_for(sequence) - len(sequence.pages)) > self.cache.available:
            return False
        sequence.pages += [self.cache.allocate() for _ in range(missing)]
        return True

    def make_room(self, sequence: Sequence, wanted: int) -> int:
        """Allocate pages for up to `wanted` draft tokens, and return how many fit.

        One free page is left for each running sequence.
        """
        while (room := len(sequence.pages) * PAGE_SIZE - sequence.length) < wanted:
            if self.cache.available <= len(self.running):
                return room
            sequence.pages.append(self.cache.allocate())
        return wanted

    def publish(self, sequence: Sequence, end: int) -> None:
        """Pages that this step completes are published before it runs, if their tokens are known.

        A layer stores the whole batch's keys before it attends, so the rest of a group can use
        them in the same step.
        """
        if self._caches_prefixes and sequence.epoch == self.cache.epoch and sequence.can_cache:
            for index in range(sequence.published, min(end, sequence.tokens.count) // PAGE_SIZE):
                if not self.cache.publish(sequence.tokens, sequence.salt, sequence.pages, index):
                    sequence.shared = (index + 1) * PAGE_SIZE
                    sequence.sent_pages = min(sequence.sent_pages, index)
                sequence.published = index + 1
                if index < len(sequence.request.prompt) // PAGE_SIZE:
                    self._blocked = None  # the queue's head may share this page

    def _release(self, sequence: Sequence) -> None:
        self.cache.release(sequence.pages)
        if sequence.slot >= 0:
            self._free_slots.append(sequence.slot)
        sequence.slot = -1
        sequence.pages = []
        sequence.sent_pages = sequence.computed = 0

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        sequence.preemptions += 1
        self.totals.preemptions += 1
        self.waiting.appendleft(sequence)

    def preempt_all(self, spares_named_adapters: bool = False) -> None:
        """The default adapter has no part in the KV of a sequence that names another."""
        spared = [each for each in self.running if spares_named_adapters and each.request.adapter]
        self.running = [each for each in self.running if not (spared and each.request.adapter)]
        while self.running:
            self._preempt_youngest()
        self.running = spared

    def remove(self, sequences: Iterable[Sequence]) -> None:
        leaving = dict.fromkeys(sequences)
        if not leaving:
            return
        staying = [sequence for sequence in self.running if sequence not in leaving]
        if len(self.running) - len(staying) < len(leaving):  # only then is the long queue walked
            self.waiting = deque(sequence for sequence in self.waiting if sequence not in leaving)
        self.running = staying
        for sequence in leaving:
            self._release(sequence)

    def invalidate(self) -> None:
        """The weights have changed: nothing computed so far may serve another sequence."""
        self.cache.clear()
        for sequence in self.waiting:
            sequence.restart()
