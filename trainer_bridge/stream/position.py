"""How far a run has come through its prompts."""

import heapq
from typing import Any

import msgspec

from rollout.errors import InvalidInput
from rollout.protocol.sampling import Natural
from rollout.protocol.validation import convert
from trainer_bridge.stream.rows import Rows

FORMAT_VERSION = 1


class _Saved(msgspec.Struct):
    format_version: int
    rows: int | None  # None for an iterable
    seed: int
    shuffle: bool
    issued: Natural
    unconsumed: list[Natural]
    prompts: dict[str, str] = {}  # digests; the first release wrote none


class Position:
    """Issues the groups' numbers: those that were put back, and then new ones."""

    def __init__(self, rows: Rows, seed: int, shuffle: bool, saved: dict[str, Any] | None) -> None:
        self._identity = {"rows": rows.count, "seed": seed, "shuffle": shuffle}
        self._rows = rows
        self._issued = 0
        self._again = list[int]()  # a heap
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
        self._rows.resume(state.prompts, self._issued, self._again)

    @property
    def upcoming(self) -> int:
        return self._again[0] if self._again else self._issued

    def issue(self) -> int:
        if self._again:
            return heapq.heappop(self._again)
        self._issued += 1
        return self._issued - 1

    def put_back(self, number: int) -> None:
        heapq.heappush(self._again, number)

    def save(self, pending: list[int]) -> dict[str, Any]:
        unconsumed = sorted(self._again + pending)
        self._rows.keep_only(unconsumed, self._issued)
        progress = {"issued": self._issued, "unconsumed": unconsumed}
        digests = {"prompts": self._rows.digests}
        return {"format_version": FORMAT_VERSION} | self._identity | progress | digests
