"""The trainer's ranks. Rank 0 talks to the servers, and shares each result or error."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from rollout.errors import RolloutError, error_for

Result = TypeVar("Result")


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _described(error: BaseException) -> tuple[int, str]:
    is_ours = isinstance(error, RolloutError)
    return getattr(error, "status", 500), str(error) if is_ours else repr(error)


def on_rank_zero(action: Callable[[], Result]) -> Result:
    """Collective: rank 0 runs `action`, and every rank gets its result or raises its error."""
    if count() == 1:
        return action()
    outcome: list[Any] = [None, None]
    try:
        if rank() == 0:
            outcome[0] = pickle.dumps(action())  # here, where a failure still reaches the others
    except BaseException as error:
        outcome[1] = _described(error)
        raise
    finally:
        dist.broadcast_object_list(outcome, src=0)
    if outcome[1]:
        raise error_for(*outcome[1])
    return pickle.loads(outcome[0])


def on_each(action: Callable[[], Result]) -> list[Result]:
    """Collective: every rank runs `action`, and gets all results or raises if any rank failed."""
    outcome: tuple[Any, tuple[int, str] | None] = None, None
    try:
        outcome = action(), None
    except BaseException as error:
        outcome = None, _described(error)
        raise
    finally:
        outcomes = all_gather(outcome)
    if failure := next(filter(None, (failure for _, failure in outcomes)), None):
        raise error_for(*failure)
    return [result for result, _ in outcomes]


def all_gather(value: Result) -> list[Result]:
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values
