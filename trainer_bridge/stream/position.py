"""The order in which a run takes its prompts, and how far it has come."""

import heapq
from typing import Any

import msgspec

from rollout.errors import InvalidInput
from rollout.protocol.sampling import Natural, derive_seed
from rollout.protocol.validation import convert

FORMAT_VERSION = 1
_SHUFFLE = -1  # stands for the epoch in the shuffle's hashes, so that they differ from all seeds


class _Saved(msgspec.Struct):
    format_version: int
    rows: int
    seed: int
    shuffle: bool
    issued: Natural
    unconsumed: list[Natural]


class Position:
    """Groups are numbered from 0, through all epochs. A number fixes its row and its seeds."""

    def __init__(self, rows: int, seed: int, shuffle: bool, saved: dict[str, Any] | None) -> None:
        self._identity = {"rows": rows, "seed": seed, "shuffle": shuffle}
        self._rows = rows
        self._seed = seed
        self._shuffle = shuffle
        self._issued = 0
        self._again = list[int]()  # a heap
        self._orders: dict[int, list[int]] = {}
        if saved is not None:
            self._restore(saved)

    def _restore(self, saved: dict[str, Any]) -> None:
        if isinstance(saved, dict) and saved.get("format_version") != FORMAT_VERSION:
            found = saved.get("format_version")
            raise InvalidInput(
                f"the position has format_version {found!r}; this release reads {FORMAT_VERSION}"
            )
        state = convert(saved, _Saved, "position")
        for key, value in self._identity.items():
            if getattr(state, key) != value:
                raise InvalidInput(
                    f"the position was saved with {key} {getattr(state, key)}, not {value}"
                )
        self._issued = state.issued
        self._again = sorted(set(state.unconsumed))

    def issue(self) -> int:
        if self._again:
            return heapq.heappop(self._again)
        self._issued += 1
        return self._issued - 1

    def put_back(self, number: int) -> None:
        heapq.heappush(self._again, number)

    def row_and_seed(self, number: int) -> tuple[int, int]:
        epoch, place = divmod(number, self._rows)
        row = self._order(epoch)[place] if self._shuffle else place
        return row, derive_seed(self._seed, epoch, row)

    def _order(self, epoch: int) -> list[int]:
        if epoch not in self._orders:
            # Sorted by a hash of our own, which no new Python changes.
            order = sorted(
                range(self._rows), key=lambda row: derive_seed(self._seed, _SHUFFLE, epoch, row)
            )
            previous = {e: o for e, o in self._orders.items() if e == epoch - 1}
            self._orders = previous | {epoch: order}
        return self._orders[epoch]

    def save(self, unconsumed: list[int]) -> dict[str, Any]:
        progress = {"issued": self._issued, "unconsumed": sorted(self._again + unconsumed)}
        return {"format_version": FORMAT_VERSION} | self._identity | progress
