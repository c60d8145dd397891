"""An exact, atomic generation server for reinforcement learning on language models."""

from typing import TYPE_CHECKING

from rollout.exports import on_first_use

if TYPE_CHECKING:
    from rollout.api import Engine
    from rollout.config import Settings
    from rollout.errors import RolloutError
    from rollout.sample import Sample
    from rollout.sampling import SamplingParams

__all__ = ["Engine", "RolloutError", "Sample", "SamplingParams", "Settings"]

_HOMES = {
    "Engine": "api",
    "RolloutError": "errors",
    "Sample": "sample",
    "SamplingParams": "sampling",
    "Settings": "config",
}
__getattr__ = on_first_use(__name__, _HOMES)
