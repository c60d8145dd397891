"""The client for ordinary code: the asyncio client, on a thread of its own."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rollout.client.client import AsyncRolloutClient
from rollout.errors import InvalidInput, Unavailable
from rollout.protocol.messages import PauseMode

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _blocking(
    method: Callable[Concatenate[AsyncRolloutClient, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["RolloutClient", Arguments], Result]:
    @functools.wraps(method)
    def call(
        self: "RolloutClient", /, *args: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        return self._run(method(self._async, *args, **options))

    return call


class RolloutClient:
    """Has the arguments and methods of `AsyncRolloutClient`. Any thread may call them."""

    def __init__(self, urls: str | Sequence[str], **options: Any) -> None:
        self._async = AsyncRolloutClient(urls, **options)
        self._push_again: Callable[[], object] | None = None  # set by a `WeightSync`
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def _start(self, work: Coroutine[Any, Any, Result]) -> Future[Result]:
        if self._loop.is_closed():
            work.close()
            raise Unavailable("the client has been closed")
        if threading.current_thread() is self._thread:
            work.close()
            raise InvalidInput("a blocking call would hang here: await the conversation's methods")
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _run(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = self._start(work)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, nothing runs on

    tokenize = _blocking(AsyncRolloutClient.tokenize)
    generate = _blocking(AsyncRolloutClient.generate)
    generate_many = _blocking(AsyncRolloutClient.generate_many)
    interrupt = _blocking(AsyncRolloutClient.interrupt)
    pause = _blocking(AsyncRolloutClient.pause)
    resume = _blocking(AsyncRolloutClient.resume)
    update_weights = _blocking(AsyncRolloutClient.update_weights)

    @contextlib.contextmanager
    def paused(self, mode: PauseMode = "abort") -> Iterator[None]:
        """Pause for a block, and resume even if it raises."""
        try:
            self.pause(mode)
            yield
        finally:
            self.resume()

    def close(self) -> None:
        async def finish() -> None:
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=5)
            await self._async.close()

        if not self._loop.is_closed():
            self._run(finish())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def require_blocking(client: object) -> RolloutClient:
    if not isinstance(client, RolloutClient):
        raise InvalidInput("a training loop blocks, so it takes a RolloutClient")
    return client
