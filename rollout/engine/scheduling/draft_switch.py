"""Turn drafting off while it slows the engine, and on again once it pays.

What guessing and verifying cost depends on the model, the host and the device, so it is measured.
The engine holds one mode, tries the other for a few steps, and keeps the faster. Each time that
the held mode wins, it is held for longer, so that trials soon take 3% of the steps.
"""

from collections import deque

TRIAL_STEPS = 8
HOLD_STEPS = (16, 64, 256)  # before the first trial, the second, and each later one
COMPARED_STEPS = 32  # the latest of the held mode, since the text changes as it goes
MARGIN = 1.02  # by which a trial must win

Timings = deque[tuple[float, float]]  # each step's progress and seconds


def _is_faster(trial: Timings, held: Timings) -> bool:
    trial_progress, trial_seconds = map(sum, zip(*trial, strict=True))
    held_progress, held_seconds = map(sum, zip(*held, strict=True))
    return trial_progress * held_seconds > MARGIN * held_progress * trial_seconds


class DraftSwitch:
    def __init__(self) -> None:
        self._holds_drafting = True
        self._wins = 0  # of the held mode, in a row
        self._steps_to_trial = HOLD_STEPS[0]
        self._held: Timings = deque(maxlen=COMPARED_STEPS)
        self._trial: Timings = deque()

    @property
    def is_on(self) -> bool:
        return self._holds_drafting if self._steps_to_trial else not self._holds_drafting

    def record(self, progress: float, seconds: float) -> None:
        """Count a step that ran in the current mode. Any unit of progress will do."""
        if self._steps_to_trial:
            self._steps_to_trial -= 1
            self._held.append((progress, seconds))
            return
        self._trial.append((progress, seconds))
        if len(self._trial) < TRIAL_STEPS:
            return
        if _is_faster(self._trial, self._held):
            self._holds_drafting = not self._holds_drafting
            self._wins = 0
        else:
            self._wins = min(self._wins + 1, len(HOLD_STEPS) - 1)
        self._steps_to_trial = HOLD_STEPS[self._wins]
        self._held.clear()
        self._trial.clear()
