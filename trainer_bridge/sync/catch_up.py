"""Copy the current weights from a peer to a server that has restarted or joined."""

import asyncio
import itertools
import logging
import math
from concurrent.futures import Future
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

log = logging.getLogger(__name__)

BUCKET_BYTES = 2**26
LONGEST_REST_SECONDS = 60.0


def _joined(reply: Any) -> tuple[bytes, int]:
    """The ranks' pieces as safetensors, and the number of tensors."""
    tensors: dict[str, torch.Tensor] = {}
    for piece in msgspec.convert(reply, list[WeightPiece]):
        values = torch.frombuffer(bytearray(piece.content), dtype=getattr(torch, piece.dtype))
        values = values.view(piece.rows, -1)
        if piece.name not in tensors:
            tensors[piece.name] = values.new_empty(piece.full_shape)
        matrix = tensors[piece.name].view(-1, math.prod(piece.full_shape[1:]))
        matrix[piece.first_row :, piece.first_column :][: piece.rows, : values.shape[1]] = values
    return safetensors.torch.save(tensors), len(tensors)


class CatchUp:
    """While it runs, each server that lags gets the weights of a current peer."""

    def __init__(self, fleet: Fleet, loop: LoopThread, holds: Holds) -> None:
        self._fleet, self._loop, self._holds = fleet, loop, holds
        self._running: Future[None] | None = None

    def start(self) -> None:
        if not self._loop.is_closed:
            self._running = self._loop.start(self._run())

    def stop(self) -> None:
        if self._running:
            self._running.cancel()

    async def _run(self) -> None:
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
        """It is an update like any other, which switches only if the checksum is the pushed one."""
        monitor = self._fleet.monitor
        if (info := await monitor.look(server, SLOW_SECONDS)) is None:
            return
        transaction, first = FleetTransaction(self._fleet, {server: info}), 0
        try:
            await transaction.begin()
            if server not in monitor.lagging or not (weights := monitor.expected):
                return  # an update came first
            for turn in itertools.count():
                peers, body = await self._fleet.current(), {"first": first, "size": BUCKET_BYTES}
                reply = await peers[turn % len(peers)].connection.call(
                    "POST", "/export_weights", body
                )
                if not reply:
                    break
                content, count = await asyncio.to_thread(_joined, reply)
                await transaction.stage(content)
                first += count
            await transaction.commit(weights.version, "abort", weights.checksum)
        finally:
            await transaction.abort()
