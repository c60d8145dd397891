"""One limit on the memory that all calls take together, beside each call's own limits.

    half       calls in flight: bodies, prompts and replies     a call that does not fit gets a 503
    a quarter  tokenising, which takes far more than its text   a call waits for its turn
    an eighth  the tokens that sessions keep                    a further turn gets a 503
    an eighth  the bodies of control calls                      as for calls in flight

Nothing can deadlock, because a call waits only for tokenising, which ends whatever else happens,
also during a pause. A call that is alone is always admitted, so each can run in the end.
The sizes are estimates of Python's objects, in this process and the engine's together.
"""

import asyncio
from collections import deque

from rollout.errors import Overloaded

SMALL_BODY_BYTES = 2**14  # up to this, a body costs no more than its connection, and is not counted
# New calls may fill this much of their pool. The rest is for the replies of those that run.
ADMISSION_SHARE = 0.75

TOKENISING_PER_BYTE = 256
JSON_VALUE_BYTES = 80
PROMPT_TOKEN_BYTES = 80
SAMPLE_PROMPT_TOKEN_BYTES = 8  # each sequence has its own list of the prompt's ids
OUTPUT_TOKEN_BYTES = 160
SEQUENCE_BYTES = 4096


def parsed_bytes(body: bytes) -> int:
    """What a JSON text can take as objects, without parsing it. A character may take four bytes."""
    return 4 * len(body) + JSON_VALUE_BYTES * sum(map(body.count, (b",", b":", b"[", b"{")))


def out_of_memory(holders: str) -> Overloaded:
    return Overloaded(
        f"{holders} hold all the memory that they may (--max-pending-bytes): try again"
    )


class _Pool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0


class _Turns(_Pool):
    """Grants its bytes first come, first served, so that a large call is not starved."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def take(self, size: int) -> None:
        granted: asyncio.Future[None] = asyncio.Future()
        self._waiting.append((size, granted))
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self.give_back(0 if granted.cancelled() else size)
            raise

    def give_back(self, size: int) -> None:
        self.used -= size
        self._grant()

    def _grant(self) -> None:
        while self._waiting:
            size, granted = self._waiting[0]
            if not granted.cancelled():
                if self.used and self.used + size > self.size:
                    return
                self.used += size
                granted.set_result(None)
            self._waiting.popleft()


class MemoryBudget:
    def __init__(self, total: int) -> None:
        self.calls = _Pool(total // 2)
        self.tokenising = _Turns(total // 4)
        self.control = _Pool(total // 8)
        self.session_bytes = total // 8


class Claim:
    """One call's part of the budget. Its owner must `close` it."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._pool = budget.calls
        self._held = 0
        self._tokenising = 0

    def as_control(self) -> None:
        """Draw on the reserve that generation cannot use up. Call before anything is held."""
        self._pool = self._budget.control

    def admit(self, size: int) -> None:
        """Hold `size` more bytes for a call that has yet to start, or raise `Overloaded`."""
        self.grow(size, ADMISSION_SHARE)

    def grow(self, size: int, share: float = 1.0) -> None:
        pool = self._pool
        if pool.used > self._held and pool.used + size > share * pool.size:
            raise out_of_memory("the calls in flight")
        self.note(size)

    def note(self, size: int) -> None:
        """Count bytes that can no longer be refused."""
        self._pool.used += size
        self._held += size

    async def begin_tokenising(self, body_bytes: int) -> None:
        if self._pool is self._budget.calls:
            await self._budget.tokenising.take(size := TOKENISING_PER_BYTE * body_bytes)
            self._tokenising += size

    def end_tokenising(self) -> None:
        self._budget.tokenising.give_back(self._tokenising)
        self._tokenising = 0

    def close(self) -> None:
        self.end_tokenising()
        self.note(-self._held)
