"""The client for ordinary code: the asyncio client, on a thread of its own."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rollout.client.client import AsyncRolloutClient
from rollout.errors import InvalidInput, checks_keywords
from rollout.protocol.messages import PauseMode
from rollout.runtime.loop_thread import LoopThread, other_tasks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

CLOSE_SECONDS = 5.0  # for tasks to end once they are cancelled


def _blocking(
    method: Callable[Concatenate[AsyncRolloutClient, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["RolloutClient", Arguments], Result]:
    checked = checks_keywords(method)

    @functools.wraps(method)
    def call(
        self: "RolloutClient", /, *args: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        return self.loop.run(checked(self.inner, *args, **options))

    return call


class RolloutClient:
    """Has the arguments and methods of `AsyncRolloutClient`. Any thread may call them."""

    def __init__(self, urls: str | Sequence[str], **options: Any) -> None:
        self.inner = AsyncRolloutClient(urls, **options)
        self.fleet = self.inner.fleet
        self.loop = LoopThread("client")  # use `inner` and `fleet` only from this event loop
        self.is_shared = False  # by all ranks, since it has a stream or a weight sync

    tokenize = _blocking(AsyncRolloutClient.tokenize)
    generate = _blocking(AsyncRolloutClient.generate)
    generate_many = _blocking(AsyncRolloutClient.generate_many)
    score = _blocking(AsyncRolloutClient.score)
    interrupt = _blocking(AsyncRolloutClient.interrupt)
    pause = _blocking(AsyncRolloutClient.pause)
    resume = _blocking(AsyncRolloutClient.resume)
    add_server = _blocking(AsyncRolloutClient.add_server)
    remove_server = _blocking(AsyncRolloutClient.remove_server)
    update_weights = _blocking(AsyncRolloutClient.update_weights)

    @contextlib.contextmanager
    def paused(self, mode: PauseMode = "abort") -> Iterator[None]:
        """Pause for a block, and resume even if it raises."""
        try:
            self.pause(mode)
            yield
        finally:
            self.resume()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Hold the samples in flight and free the servers' memory, until the block ends.

        Once the client has a stream or a weight sync, every rank enters the block.
        """
        import torch

        from trainer_bridge import ranks

        holds = self.inner.holds

        def together(action: Callable[[], Coroutine[Any, Any, None]]) -> None:
            torch.cuda.empty_cache()  # or the servers could not take their memory back
            if not self.is_shared:
                return self.loop.run(action())
            ranks.all_gather(None)  # no rank may still be using the memory
            ranks.on_rank_zero(lambda: self.loop.run(action()))

        try:
            together(holds.release)
            yield
        except BaseException:  # the other ranks may never come
            torch.cuda.empty_cache()
            if not self.is_shared or ranks.rank() == 0:
                self.loop.run(holds.restore())
            raise
        together(holds.restore)

    def close(self) -> None:
        async def finish() -> None:
            if others := other_tasks():
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=CLOSE_SECONDS)
            await self.inner.close()

        self.loop.close(finish())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def shared_client(client: object) -> RolloutClient:
    """Check the client that a stream or a weight sync is given, and share it between the ranks."""
    if not isinstance(client, RolloutClient):
        raise InvalidInput("a training loop blocks, so it takes a RolloutClient")
    client.is_shared = True
    return client
