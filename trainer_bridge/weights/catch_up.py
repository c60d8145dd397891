"""Copy the current weights from a peer to a server that has restarted or joined."""

import asyncio
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import msgspec
import safetensors.torch
import torch

from rollout.client.fleet import Fleet
from rollout.client.holds import Holds
from rollout.client.monitor import SLOW_SECONDS, WATCH_SECONDS
from rollout.client.records import ServerRecord
from rollout.client.transaction import FleetTransaction
from rollout.errors import RolloutError
from rollout.protocol.weight_commands import WeightPiece
from rollout.runtime.loop_thread import LoopThread
from rollout.runtime.threads import on_daemon_thread
from trainer_bridge.weights.sender import Sender
from trainer_bridge.weights.transports import HOST, Bucket, Run, Transport

log = logging.getLogger(__name__)

BUCKET_BYTES = 2**26
LONGEST_REST_SECONDS = 60.0


def _peer_buckets(fleet: Fleet, run: Run) -> Iterator[Bucket]:
    """The current servers' weights as whole tensors, joined from the shards of their ranks."""
    first = 0
    for turn in itertools.count():
        peers, body = run(fleet.current()), {"first": first, "size": BUCKET_BYTES}
        reply = run(peers[turn % len(peers)].connection.call("POST", "/export_weights", body))
        if not reply:
            return
        by_dtype: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        for piece in msgspec.convert(reply, list[WeightPiece]):
            shard = torch.frombuffer(bytearray(piece.content), dtype=getattr(torch, piece.dtype))
            shard, tensors = shard.view(piece.rows, -1), by_dtype[piece.dtype]
            if piece.name not in tensors:
                tensors[piece.name] = shard.new_empty(piece.full_shape)
            matrix = tensors[piece.name].view(-1, math.prod(piece.full_shape[1:]))
            matrix[piece.first_row :, piece.first_column :][: piece.rows, : shard.shape[1]] = shard
        first += sum(map(len, by_dtype.values()))
        yield from (Bucket.of(tensors, HOST) for tensors in by_dtype.values())


class _StoppableUpload(Transport):
    """It waits for each bucket through `run`, so that a push can end the wait."""

    def __init__(self, loop: LoopThread, run: Run) -> None:
        super().__init__(loop)
        self._run = run

    def send(self, transaction: FleetTransaction, bucket: Bucket) -> None:
        self._run(transaction.stage(safetensors.torch.save(bucket.tensors)))


class CatchUp:
    """While it runs, each server that lags gets the weights of a current peer."""

    def __init__(self, fleet: Fleet, loop: LoopThread, holds: Holds) -> None:
        self._fleet, self._loop, self._holds = fleet, loop, holds
        self._running: Future[None] | None = None

    def start(self) -> None:
        self.stop()
        if not self._loop.is_closed:
            self._running = self._loop.start(self._watch())

    def stop(self) -> None:
        if self._running:
            self._running.cancel()

    async def _watch(self) -> None:
        monitor, rest = self._fleet.monitor, WATCH_SECONDS
        while True:
            await asyncio.sleep(rest)
            has_failed = False
            for server in monitor.lagging:
                if monitor.current and not (self._holds.is_released or self._fleet.pushed_adapter):
                    try:
                        await self._copy_to(server)
                    except RolloutError as error:
                        log.warning(
                            "%s could not catch up, and will try again: %s", server.url, error
                        )
                        has_failed = True
            rest = min(2 * rest, LONGEST_REST_SECONDS) if has_failed else WATCH_SECONDS

    async def _copy_to(self, server: ServerRecord) -> None:
        """The sender blocks, so it gets a thread, whose calls end when this task is cancelled."""
        monitor, stopped = self._fleet.monitor, Future[None]()
        if (info := await monitor.look(server, SLOW_SECONDS)) is None:
            return

        def run(work: Coroutine[Any, Any, Any]) -> Any:
            wait([call := self._loop.start(work), stopped], return_when=FIRST_COMPLETED)
            call.cancel()
            return call.result()

        def copy() -> None:
            sender.begin(HOST)
            if server in monitor.lagging and (pushed := monitor.expected):  # or a push came first
                for bucket in _peer_buckets(self._fleet, run):
                    sender.send(bucket)
                sender.commit(pushed.version, "abort", pushed.checksum)

        sender = Sender(self._fleet, run, _StoppableUpload(self._loop, run))
        sender.open({server: info})
        copying = asyncio.wrap_future(on_daemon_thread(copy))
        try:
            await asyncio.shield(copying)
        finally:
            stopped.set_result(None)
            await asyncio.shield(_abort_after(copying, sender))


async def _abort_after(copying: asyncio.Future[None], sender: Sender) -> None:
    """A transaction that stayed open would hold the fleet's lock for ever."""
    await asyncio.gather(copying, return_exceptions=True)
    await sender.transaction.abort()
