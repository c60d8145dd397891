"""The client for ordinary code: the asyncio client, on a thread of its own."""

import asyncio
import contextlib
import functools
import operator
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from rollout.client.client import AsyncRolloutClient, sampler_of
from rollout.client.fleet import Fleet
from rollout.errors import InvalidInput, checks_keywords
from rollout.protocol.messages import PauseMode
from rollout.runtime.loop_thread import LoopThread, other_tasks

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

CLOSE_SECONDS = 5.0  # for tasks to end once they are cancelled


@dataclass
class Connection:
    """A blocking client's parts, for the stream and the weight sync that are built on it."""

    client: AsyncRolloutClient
    fleet: Fleet
    loop: LoopThread  # use the client and the fleet only from this event loop
    # While a `WeightSync` is open: a collective call that brings servers up to date if they have
    # restarted or missed a push. A stream calls it when no server is left.
    push_again: Callable[[], object] | None = None
    # A stream or a weight sync replaces these with the trainer's: whether this is rank 0, and a
    # call that waits for all ranks, runs there, and tells all how it went.
    leads: bool = True
    together: Callable[[Callable[[], None]], None] = operator.call


def _blocking(
    method: Callable[Concatenate[AsyncRolloutClient, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["RolloutClient", Arguments], Result]:
    checked = checks_keywords(method)

    @functools.wraps(method)
    def call(
        self: "RolloutClient", /, *args: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        return self._connection.loop.run(checked(self._connection.client, *args, **options))

    return call


class RolloutClient:
    """Has the arguments and methods of `AsyncRolloutClient`. Any thread may call them."""

    def __init__(self, urls: str | Sequence[str], **options: Any) -> None:
        client = AsyncRolloutClient(urls, **options)
        self._connection = Connection(client, sampler_of(client).fleet, LoopThread("client"))

    tokenize = _blocking(AsyncRolloutClient.tokenize)
    generate = _blocking(AsyncRolloutClient.generate)
    generate_many = _blocking(AsyncRolloutClient.generate_many)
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
        connection = self._connection
        run, client = connection.loop.run, connection.client
        try:
            connection.together(lambda: run(client._release()))
            yield
        except BaseException:  # the other ranks may never come
            if connection.leads:
                run(client._restore())
            raise
        connection.together(lambda: run(client._restore()))

    def close(self) -> None:
        async def finish() -> None:
            if others := other_tasks():
                for task in others:
                    task.cancel()
                await asyncio.wait(others, timeout=CLOSE_SECONDS)
            await self._connection.client.close()

        self._connection.loop.close(finish())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connection_of(client: object) -> Connection:
    """For our own code. As a public attribute, it would become part of the stable API."""
    if not isinstance(client, RolloutClient):
        raise InvalidInput("a training loop blocks, so it takes a RolloutClient")
    return client._connection
