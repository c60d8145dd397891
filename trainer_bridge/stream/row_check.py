"""Check every row of a list or a file from the start, so that no row ends a run days into it."""

import asyncio
import logging

from rollout.data.pipeline import RowLeftOut, RowReader
from rollout.errors import InvalidInput, name_some
from trainer_bridge.stream.group_maker import GroupMaker
from trainer_bridge.stream.rows import IndexedRows

log = logging.getLogger(__name__)

ROWS_AT_ONCE = 256
ROWS_BEFORE_THE_FIRST_BATCH = 100_000  # the rest are checked while the run begins


class RowCheck:
    def __init__(self, rows: IndexedRows, maker: GroupMaker, reader: RowReader) -> None:
        """Create it on the client's event loop."""
        self._rows = rows
        self._maker = maker
        self._reader = reader
        self._may_start = asyncio.Event()
        self._error: Exception | None = None
        self._task = asyncio.create_task(self._run())

    async def passes(self, seconds: float) -> bool:
        """Whether sampling may start, after a wait of up to `seconds`. A finding is raised once."""
        await asyncio.wait(
            [waiting := asyncio.ensure_future(self._may_start.wait())], timeout=seconds
        )
        waiting.cancel()
        if error := self._error:
            self._error = None
            raise error
        return self._may_start.is_set()

    async def _run(self) -> None:
        try:
            await self._check()
        except Exception as error:
            self._error = error
        self._may_start.set()

    async def _check(self) -> None:
        count, left_out, problems = self._rows.count, list[str](), list[str]()
        for start in range(0, count, ROWS_AT_ONCE):
            if start >= ROWS_BEFORE_THE_FIRST_BATCH:
                if problems:
                    break
                self._may_start.set()
            indices = range(start, min(start + ROWS_AT_ONCE, count))
            rows = await asyncio.to_thread(self._rows.read_many, indices)
            for index, found in zip(
                indices, await self._maker.prepare(rows, self._reader), strict=True
            ):
                if isinstance(found, RowLeftOut):
                    left_out.append(f"row {index}: {found}")
                elif isinstance(found, InvalidInput):
                    problems.append(f"row {index}: {found}")
        if problems:
            raise InvalidInput(
                f"{len(problems)} prompts are invalid: {name_some(problems)}. max_prompt_tokens "
                'leaves long rows out, and on_error="drop" all that are invalid'
            )
        if len(left_out) == count:
            raise InvalidInput(f"all {count} prompts are left out: {name_some(left_out, 2)}")
        if left_out:
            log.warning(
                "%d of %d prompts are left out: %s", len(left_out), count, name_some(left_out)
            )

    def cancel(self) -> None:
        self._task.cancel()
