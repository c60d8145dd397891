"""An epoch's order of rows: sorted by a hash of our own, which no new Python or NumPy changes.

Sorting ten million hashes takes seconds, so they are only dealt into buckets by their top bits.
A bucket is sorted when the run reaches it. That takes one byte for each row.
"""

import numpy as np

from rollout.protocol.sampling import SEED_BITS, derive_seed

_SHUFFLE = -1  # stands for the epoch in these hashes, so that they differ from all seeds
BUCKET_BITS = 8
ROWS_AT_ONCE = 2**14  # so that the hash's arrays stay in the cache
KEPT_BUCKETS = 4


class Shuffle:
    def __init__(self, rows: int, seed: int, epoch: int) -> None:
        self._path = seed, _SHUFFLE, epoch
        self._bucket_of = np.empty(rows, np.uint8)
        counts = np.zeros(2**BUCKET_BITS, np.int64)
        for start in range(0, rows, ROWS_AT_ONCE):
            own = self._bucket_of[start : start + ROWS_AT_ONCE]
            own[:] = self._hashes(np.arange(start, start + len(own))) >> SEED_BITS - BUCKET_BITS
            counts += np.bincount(own, minlength=len(counts))
        self._starts = counts.cumsum() - counts
        self._sorted: dict[int, np.ndarray] = {}

    def _hashes(self, rows: np.ndarray) -> np.ndarray:
        return derive_seed(*self._path, rows.astype(np.uint64))  # type: ignore[arg-type,return-value]

    def __getitem__(self, place: int) -> int:
        bucket = int(np.searchsorted(self._starts, place, "right")) - 1
        if bucket not in self._sorted:
            rows = np.flatnonzero(self._bucket_of == bucket)
            self._sorted = dict(list(self._sorted.items())[1 - KEPT_BUCKETS :])
            self._sorted[bucket] = rows[self._hashes(rows).argsort(kind="stable")]
        return int(self._sorted[bucket][place - self._starts[bucket]])
