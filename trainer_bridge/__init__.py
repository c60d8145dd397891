"""The trainer's side of rollout: sample from servers, batch the samples, push new weights."""

from typing import TYPE_CHECKING

from rollout.runtime.exports import on_first_use

if TYPE_CHECKING:
    from rollout.client.client import AsyncRolloutClient
    from trainer_bridge.client import RolloutClient
    from trainer_bridge.episodes.conversation import Conversation
    from trainer_bridge.episodes.environment import VerifiersEnv
    from trainer_bridge.fleets.local_fleet import LocalFleet
    from trainer_bridge.fleets.ray_fleet import RayFleet
    from trainer_bridge.log import RunLog
    from trainer_bridge.policy.policy import Policy
    from trainer_bridge.stream.batch import Batch
    from trainer_bridge.stream.stream import RolloutStream
    from trainer_bridge.weights.source import WeightSource
    from trainer_bridge.weights.sync import WeightSync

__all__ = [
    "AsyncRolloutClient",
    "Batch",
    "Conversation",
    "LocalFleet",
    "Policy",
    "RayFleet",
    "RolloutClient",
    "RolloutStream",
    "RunLog",
    "VerifiersEnv",
    "WeightSource",
    "WeightSync",
]

_MODULES = {
    "AsyncRolloutClient": "rollout.client.client",
    "Batch": "trainer_bridge.stream.batch",
    "Conversation": "trainer_bridge.episodes.conversation",
    "LocalFleet": "trainer_bridge.fleets.local_fleet",
    "Policy": "trainer_bridge.policy.policy",
    "RayFleet": "trainer_bridge.fleets.ray_fleet",
    "RolloutClient": "trainer_bridge.client",
    "RolloutStream": "trainer_bridge.stream.stream",
    "RunLog": "trainer_bridge.log",
    "VerifiersEnv": "trainer_bridge.episodes.environment",
    "WeightSource": "trainer_bridge.weights.source",
    "WeightSync": "trainer_bridge.weights.sync",
}
__getattr__ = on_first_use(__name__, _MODULES)
