"""An exact, atomic generation server for reinforcement learning on language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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


def __getattr__(name: str) -> Any:
    """Import on first use, so that each process loads only its own part."""
    if name not in _HOMES:
        raise AttributeError(f"module 'rollout' has no attribute {name!r}")
    return getattr(import_module(f"rollout.{_HOMES[name]}"), name)
