"""An exact, atomic generation server for reinforcement learning on language models."""

from typing import TYPE_CHECKING

from rollout.runtime.exports import on_first_use

if TYPE_CHECKING:
    from rollout.api import Engine
    from rollout.data.rewards import group_reward
    from rollout.data.sample import Sample
    from rollout.errors import RolloutError
    from rollout.protocol.sampling import SamplingParams
    from rollout.protocol.settings import Settings

__all__ = ["Engine", "RolloutError", "Sample", "SamplingParams", "Settings", "group_reward"]

_MODULES = {
    "Engine": "rollout.api",
    "RolloutError": "rollout.errors",
    "Sample": "rollout.data.sample",
    "SamplingParams": "rollout.protocol.sampling",
    "Settings": "rollout.protocol.settings",
    "group_reward": "rollout.data.rewards",
}
__getattr__ = on_first_use(__name__, _MODULES)
