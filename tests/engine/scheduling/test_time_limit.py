"""A sample's decode time does not depend on the batch that it shares."""

from types import SimpleNamespace

import pytest

from rollout.engine.scheduling.features import time_limit
from rollout.engine.scheduling.features.time_limit import Pace, TimeLimit


@pytest.mark.parametrize("step_seconds", [1, 20])
def test_a_step_counts_as_at_most_the_quickest(monkeypatch, step_seconds):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=lambda: clock.now))
    pace = Pace()

    def steps_until_timeout(limit, seconds):
        feature, sequence, steps = TimeLimit(limit, pace), SimpleNamespace(finish=None), 0
        while sequence.finish is None:
            clock.now += 1000  # a pause
            feature.add_to(SimpleNamespace(sampling=True))
            clock.now += seconds
            feature.absorb(sequence, SimpleNamespace(sampled=[None]))
            steps += 1
        return steps

    assert steps_until_timeout(3, 1) == 3
    assert steps_until_timeout(10, step_seconds) == 10
