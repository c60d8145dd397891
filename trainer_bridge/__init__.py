"""The trainer's side of rollout: sample from servers, batch the samples, push new weights."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    """Import on first use: the clients need no torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer_bridge' has no attribute {name!r}")
    return getattr(import_module(f"trainer_bridge.{_HOMES[name]}"), name)
