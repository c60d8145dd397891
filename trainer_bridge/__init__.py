"""The trainer's side of rollout: sample from servers, batch the samples, push new weights."""

from typing import TYPE_CHECKING

from rollout.exports import on_first_use

if TYPE_CHECKING:
    from trainer_bridge.batch import Batch
    from trainer_bridge.blocking import RolloutClient
    from trainer_bridge.client import AsyncRolloutClient
    from trainer_bridge.conversation import Conversation
    from trainer_bridge.log import RunLog
    from trainer_bridge.ray_fleet import RayFleet
    from trainer_bridge.stream import RolloutStream
    from trainer_bridge.sync import WeightSync

__all__ = [
    "AsyncRolloutClient",
    "Batch",
    "Conversation",
    "RayFleet",
    "RolloutClient",
    "RolloutStream",
    "RunLog",
    "WeightSync",
]

_HOMES = {
    "AsyncRolloutClient": "client",
    "Batch": "batch",
    "Conversation": "conversation",
    "RayFleet": "ray_fleet",
    "RolloutClient": "blocking",
    "RolloutStream": "stream",
    "RunLog": "log",
    "WeightSync": "sync",
}
__getattr__ = on_first_use(__name__, _HOMES)
