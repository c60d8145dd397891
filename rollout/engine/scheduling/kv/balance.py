"""Move memory between recurrent states and KV pages, to suit the samples' real lengths.

Short samples run out of states, and long ones out of pages. A new division empties both pools, so
every running sample is computed again. It is therefore made only for a clear gain, and at most
once for each batch of samples that have ended or were preempted.
"""

from rollout.protocol.constants import PAGE_SIZE
from rollout.runtime.gpu_memory.plan import PoolRules, Pools

LEAST_GAIN = 1.3  # in samples that run at once
FEWEST_EVENTS = 32


class PoolBalance:
    def __init__(self, rules: PoolRules, pools: Pools) -> None:
        self._rules = rules
        self._room = rules.footprint.of_pools(pools)
        self._least_pages = rules.least(pools).pages
        self._wanted = pools
        self._pages = self._sequences = 0  # summed over the steps in which samples waited
        self._events_before = 0

    def after_step(self, pages: int, running: int, has_queue: bool, events: int) -> Pools | None:
        """Returns better pools, if it is time for those.

        `pages` are in use. `events` counts the samples that have ended or were preempted so far.
        """
        if not has_queue or not running:
            return None
        self._pages += pages
        self._sequences += running
        if events - self._events_before < max(running, FEWEST_EVENTS):
            return None
        length = max(self._pages * PAGE_SIZE // self._sequences, 1)
        self._pages, self._sequences, self._events_before = 0, 0, events
        pools, samples_in = (
            self._rules.divide(self._room, length, self._least_pages),
            self._rules.samples_in,
        )
        if samples_in(pools, length) < LEAST_GAIN * max(samples_in(self._wanted, length), 1):
            return None
        self._wanted = pools
        return pools
