"""What the terminal shows of a run."""

import contextlib
import datetime
import statistics
from collections import deque
from typing import Any

from trainer_bridge import ranks
from trainer_bridge.train.plan import Plan

STEPS_WITHOUT_SIGNAL = 5
_SHOWN = {
    "reward": "reward",
    "length_mean": "length",
    "teacher_kl": "teacher KL",
    "kl": "KL",
    "logprob_gap": "gap",
}


def say(text: str) -> None:
    if ranks.rank() == 0:
        with contextlib.suppress(OSError):  # a closed terminal or pipe must not end the run
            print(text, flush=True)


class TerminalReport:
    def __init__(self, plan: Plan) -> None:
        self._steps, self._has_teacher = plan.options.steps, bool(plan.options.teacher)
        has_reward = any(each.has_reward for each in plan.inputs.values())
        self._hidden = () if has_reward else ("reward", "pass@")
        self._seconds = deque[float](maxlen=20)  # of the last steps
        self._without_signal = 0

    def step(self, line: dict[str, Any]) -> None:
        done, seconds = line["step"] + 1, line["step_seconds"]
        self._seconds.append(seconds)
        left = datetime.timedelta(
            seconds=round(statistics.fmean(self._seconds) * (self._steps - done))
        )
        waited = line["wait_seconds"] / seconds
        waits = (
            f"the trainer waits {waited:.0%}"
            if waited > 0.5
            else f"the sampler waits {1 - waited:.0%}"
        )
        figures = [
            f"{name} {line[key]:.3g}" for key, name in _SHOWN.items() if line.get(key) is not None
        ]
        self._show(
            f"step {done}/{self._steps}", *figures, f"{seconds:.1f} s", waits, f"{left} left"
        )
        if line["skipped_updates"]:
            say("An update was skipped, since its gradient was not finite.")
        self._without_signal = (self._without_signal + 1) * (line["equal_reward_groups"] == 1)
        if (
            not self._has_teacher
            and self._without_signal
            and not self._without_signal % STEPS_WITHOUT_SIGNAL
        ):
            say(
                f"No group has had a signal for {self._without_signal} steps: all samples of each "
                "prompt got the same reward, so nothing is learned. `rollout view` shows them."
            )

    def evaluation(self, name: str, line: dict[str, Any]) -> None:
        shown = (
            key for key in line if key.removeprefix(f"{name}/").startswith(("pass@", "teacher_kl"))
        )
        figures = (f"{key.partition('/')[2]} {line[key]:.3g}" for key in (f"{name}/reward", *shown))
        self._show(f"{name} after {line['step']} steps", *figures)

    def _show(self, *parts: str) -> None:
        say("  ".join(part for part in parts if not part.startswith(self._hidden)))
