"""The trainer's ranks. Rank 0 talks to the servers, and shares each result or error.

They meet on a gloo group of their own. On NCCL, a rank that waits for a batch would spin on a GPU
that is sampling, and the trainer's timeout would end it.
"""

import pickle
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from rollout.errors import RolloutError, error_for

Result = TypeVar("Result")

PATIENCE = timedelta(days=7)  # a rank that dies closes its sockets, which the others notice at once

_groups = weakref.WeakKeyDictionary[Any, Any]()  # by the trainer's default group


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def _group() -> Any:
    """Collective at its first call."""
    if dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=PATIENCE)
    return _groups[dist.group.WORLD]


def _described(error: BaseException) -> tuple[int, str]:
    is_ours = isinstance(error, RolloutError)
    return getattr(error, "status", 500), str(error) if is_ours else repr(error)


def on_rank_zero(action: Callable[[], Result]) -> Result:
    """Collective: rank 0 runs `action`, and every rank gets its result or raises its error."""
    if count() == 1:
        return action()
    group = _group()  # before the action, which may take longer than joining does
    outcome: list[Any] = [None, None]
    try:
        if rank() == 0:
            outcome[0] = pickle.dumps(action())  # here, where a failure still reaches the others
    except BaseException as error:
        outcome[1] = _described(error)
        raise
    finally:
        dist.broadcast_object_list(outcome, src=0, group=group)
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
    dist.all_gather_object(values, value, group=_group())
    return values
