"""A generator of rows that follows the run, and goes on from where a checkpoint left it.

A stream resumes an iterable by reading it again, which a generator that reacts to rewards cannot
repeat. So its rows are kept until they are consumed, and saved with its state.
"""

import copy
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class RunProgress:
    """What a curriculum is told. It is saved with each checkpoint."""

    step: int = 0  # the steps that have been trained
    rows: int = 0  # the rows that the curriculum has yielded
    reward: float | None = None  # this input's mean in the last step
    state: dict[str, Any] = field(default_factory=dict)  # the curriculum's own


class Curriculum:
    def __init__(
        self, function: Callable[[RunProgress], Iterable[Any]], saved: dict[str, Any] | None
    ) -> None:
        self._function = function
        self._progress = RunProgress(**saved["progress"]) if saved else RunProgress()
        self._kept: dict[int, Any] = saved["rows"] if saved else {}  # by their numbers
        self._state = pickle.dumps(self._progress.state)  # as it was at the last row
        self._lock = threading.Lock()  # the stream reads on a thread of its own

    def rows(self) -> Iterator[Any]:
        """A resumed stream skips the consumed rows, so None can stand in for those."""
        yield from map(self._kept.get, range(self._progress.rows))
        for drawn in self._function(self._progress):  # unlocked, since it may take long
            with self._lock:
                self._state = pickle.dumps(self._progress.state)
                self._kept[self._progress.rows] = row = copy.deepcopy(drawn)
                self._progress.rows += 1
            yield row

    def note_step(self, step: int, reward: float, position: dict[str, Any]) -> None:
        with self._lock:
            self._progress.step, self._progress.reward = step, reward
            needed = {0, *position["unconsumed"]}  # a position has a digest of the first row
            for number in [k for k in self._kept if k < position["issued"] and k not in needed]:
                del self._kept[number]

    def saved(self) -> dict[str, Any]:
        with self._lock:
            progress = vars(self._progress) | {"state": pickle.loads(self._state)}
            return {"progress": progress, "rows": copy.deepcopy(self._kept)}
