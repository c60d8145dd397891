"""How one rank's memory is divided. A dry run and the real start both use this plan.

The weights and the largest step come first, and then perhaps the staging copy. The rest is one
budget for the KV pool and the side cache, if the model has one.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from rollout.protocol.constants import KEY_BLOCK, PAGE_SIZE
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.settings import Settings

GIB = 2**30
USUAL_LENGTH = 4096  # of a sample with its prompt, until the engine has seen the real ones
STATES_PER_SEQUENCE = 2  # its own, and its latest snapshot
SPARE_STATE_SHARE = 0.25  # of the memory that a full batch leaves, for prompts' and drafts' states
WINDOW_RATIO = 0.5  # of the windowed layers' pages to the others'
STAGING_SHARE = 1 / 3  # of the pools' memory, at most, that a staging copy on the device may cost

StagingPlace = Literal["device", "host", "none"]


class Pools(NamedTuple):
    pages: int
    side_rows: int = 0


def pages_in_window(window: int) -> int:
    """The most that a decode holds."""
    return (window + KEY_BLOCK) // PAGE_SIZE + 2


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Footprint:
    """What one rank's parts take, in bytes."""

    weights: int
    staging: int
    step: int  # the activations and logits of the largest one
    page: int  # without the windowed layers
    side_row: int  # a recurrent state, or a page of the windowed layers

    def of_pools(self, pools: Pools) -> int:
        return pools.pages * self.page + pools.side_rows * self.side_row


@dataclass(frozen=True)
class PoolRules:
    """How a number of bytes becomes pages and side rows."""

    settings: Settings
    spec: ModelSpec
    footprint: Footprint
    token_budget: int

    @property
    def is_given(self) -> bool:
        """Whether the settings leave nothing to size from the memory."""
        has_states = self.settings.max_mamba_cache_size or not self.spec.has_recurrent_state
        return bool(self.settings.max_total_tokens and has_states)

    @property
    def shares_budget(self) -> bool:
        """Whether memory may move between recurrent states and pages while the engine runs."""
        given = self.settings.max_total_tokens or self.settings.max_mamba_cache_size
        return self.spec.has_recurrent_state and not given

    def _states(self, room: int, length: int, least_pages: int) -> int:
        """As many as let states and pages run out together, at samples of this length."""
        row, running = self.footprint.side_row, self.settings.max_running_requests
        each = STATES_PER_SEQUENCE * row + _pages_for(length) * self.footprint.page
        rows = STATES_PER_SEQUENCE * min(room // each, running)
        spare = int(SPARE_STATE_SHARE * max(room - running * each, 0) / row)
        rows += min(spare, STATES_PER_SEQUENCE * running)
        return max(
            min(rows, (room - least_pages * self.footprint.page) // row), STATES_PER_SEQUENCE
        )

    def divide(self, room: int, length: int = USUAL_LENGTH, least_pages: int = 0) -> Pools:
        """`pages` is below 1 if the room is too small. Given sizes are not compared with it."""
        settings, spec, running = self.settings, self.spec, self.settings.max_running_requests
        page, row = max(self.footprint.page, 1), self.footprint.side_row
        given = settings.max_total_tokens and settings.max_total_tokens // PAGE_SIZE
        most = running * (spec.context_length // PAGE_SIZE + 1)
        rows = 0
        if spec.has_recurrent_state:
            least = given or least_pages or min(_pages_for(spec.context_length), room // page // 2)
            rows = settings.max_mamba_cache_size or self._states(
                room, min(length, spec.context_length), least
            )
        elif spec.window:
            ratio = settings.swa_full_tokens_ratio or (1.0 if given else WINDOW_RATIO)
            pages = given or min(int(room / (page + ratio * row)), most)
            one = pages_in_window(spec.window)
            in_use = running * one + 2 * self.token_budget // PAGE_SIZE
            rows = min(max(int(ratio * pages), one), in_use, pages)
        pages = given or min((room - rows * row) // page, most)
        if spec.window and rows < pages_in_window(spec.window):
            pages = min(pages, rows)
        return Pools(pages, rows)

    def least(self, first: Pools) -> Pools:
        """The smallest pools that still hold the longest sample which the `first` ones took."""
        rows = pages_in_window(self.spec.window) if self.spec.window else STATES_PER_SEQUENCE
        return Pools(
            min(first.pages, _pages_for(self.spec.context_length)), min(first.side_rows, rows)
        )

    def shrunk(self, pools: Pools, least: Pools, room: int) -> Pools | None:
        """The largest part of `pools` that fits, or None if not even the `least` ones do."""
        wanted, floor = self.footprint.of_pools(pools), self.footprint.of_pools(least)
        if wanted <= room or room < floor:
            return pools if wanted <= room else None
        share = (room - floor) / (wanted - floor)
        return Pools(
            *(low + int(share * (high - low)) for low, high in zip(least, pools, strict=True))
        )

    def samples_in(self, pools: Pools, length: int) -> int:
        """How many samples of this length run at once, if they share nothing."""
        counts = [self.settings.max_running_requests, pools.pages // _pages_for(length)]
        if self.spec.has_recurrent_state:
            counts.append(pools.side_rows // STATES_PER_SEQUENCE)
        elif window := self.spec.window:
            counts.append(pools.side_rows // min(pages_in_window(window), _pages_for(length)))
        return min(counts)


@dataclass(frozen=True)
class MemoryPlan:
    rules: PoolRules
    staging: StagingPlace
    room: int  # for the pools
    pools: Pools

    @property
    def fits(self) -> bool:
        return self.pools.pages >= 1 and self.rules.footprint.of_pools(self.pools) <= self.room

    def parts(self) -> dict[str, int]:
        """What lies on the GPU, in bytes."""
        footprint, spec = self.rules.footprint, self.rules.spec
        side = max(self.pools.side_rows, 0) * footprint.side_row
        return {
            "weights": footprint.weights,
            "staging copy": footprint.staging * (self.staging == "device"),
            "activations": footprint.step,
            "KV": max(self.pools.pages, 0) * footprint.page + side * (not spec.has_recurrent_state),
            "recurrent state": side * spec.has_recurrent_state,
        }


def plan_memory(rules: PoolRules, capacity: int) -> MemoryPlan:
    """`capacity` is what the rank may fill of its GPU. The plan may not fit."""
    footprint, asked = rules.footprint, rules.settings.weight_staging

    def staging_on(place: StagingPlace) -> MemoryPlan:
        room = (
            capacity - footprint.weights - footprint.step - footprint.staging * (place == "device")
        )
        return MemoryPlan(rules, place, room, rules.divide(room))

    if asked != "auto":
        return staging_on(asked)
    device, host = staging_on("device"), staging_on("host")
    cost = footprint.of_pools(host.pools) - footprint.of_pools(device.pools)
    return (
        device if device.fits and cost <= STAGING_SHARE * footprint.of_pools(host.pools) else host
    )
