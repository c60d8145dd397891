"""What a failed reward, episode or row does to a run."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar, get_args

from rollout.errors import InvalidInput, RolloutError, printable

log = logging.getLogger(__name__)

OnError = Literal["raise", "drop"]
Result = TypeVar("Result")

FIRST_RETRY_SECONDS = 0.5  # it doubles with each retry
LONGEST_RETRY_SECONDS = 30.0
FEWEST_GROUPS, MOST_GROUPS = 100, 2000  # over which the share of dropped groups is taken


class GroupFailed(RolloutError):
    """The user's code or data failed on one group. A server's failure is never one of these."""


class UnusableRow(GroupFailed, InvalidInput):
    """No sample can be made of this row, now or in any later epoch."""


class Failures:
    def __init__(self, on_error: OnError = "raise", retries: int = 2, share: float = 0.1) -> None:
        if on_error not in get_args(OnError):
            raise InvalidInput(f"on_error must be raise or drop, not {on_error!r:.60}")
        if retries < 0 or not 0 <= share < 1:
            raise InvalidInput(
                "error_retries must be at least 0, and max_error_share from 0 to under 1"
            )
        self.drops = on_error == "drop"
        self._retries = retries if self.drops else 0
        self._share = share
        # Failures come sooner than successes, so the share is of the groups that have started.
        self._started = 0
        self._dropped_at = deque[int]()  # in counts of started groups

    async def retrying(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        for retry in range(self._retries):
            try:
                return await attempt()
            except UnusableRow:
                raise
            except GroupFailed as error:
                log.warning("trying again: %s", printable(str(error), keep=""))
            await asyncio.sleep(min(FIRST_RETRY_SECONDS * 2**retry, LONGEST_RETRY_SECONDS))
        return await attempt()

    def note_start(self) -> int:
        """Returns the group's number."""
        self._started += 1
        return self._started

    def drop(self, error: GroupFailed, number: int | None = None) -> None:
        """Count a group as dropped, or raise if none may be."""
        if not self.drops:
            raise error
        number = number or self._started
        while self._dropped_at and self._dropped_at[0] <= number - MOST_GROUPS:
            self._dropped_at.popleft()
        groups = min(max(self._started, FEWEST_GROUPS), MOST_GROUPS)
        if len(self._dropped_at) + 1 > self._share * groups:
            raise type(error)(
                f"{len(self._dropped_at) + 1} of the last {min(self._started, groups)} groups "
                f"failed, which is above max_error_share ({self._share:g}). The last: {error}"
            ) from error
        self._dropped_at.append(number)
        log.warning("dropping a group: %s", printable(str(error), keep=""))
