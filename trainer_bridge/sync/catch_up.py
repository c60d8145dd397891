"""Copy the current weights from a peer to a server that has restarted or joined."""

import asyncio
import contextlib
import itertools
import math
from typing import Any

import msgspec
import safetensors.torch
import torch

from rollout.client.fleet import Fleet
from rollout.client.server import HeldWeights, RemoteServer
from rollout.errors import RolloutError
from rollout.protocol.weight_commands import WeightPiece

BUCKET_BYTES = 2**26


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


async def catch_up(fleet: Fleet, server: RemoteServer, weights: HeldWeights) -> None:
    """It is an update like any other, which switches only if the checksum is the pushed one."""
    await server.call("POST", "/abort_weight_update")
    token = (await server.call("POST", "/begin_weight_update"))["transaction_id"]
    try:
        first = 0
        for turn in itertools.count():
            if fleet.is_updating or not fleet.current:  # a push will bring it newer ones
                return
            peer = fleet.current[turn % len(fleet.current)]
            reply = await peer.call(
                "POST", "/export_weights", {"first": first, "size": BUCKET_BYTES}
            )
            if not reply:
                break
            content, count = await asyncio.to_thread(_joined, reply)
            await server.call("POST", "/update_weights", content, transaction_id=token)
            first += count
        options = {"weight_version": weights.version, "checksum": weights.checksum}
        await server.call("POST", "/end_weight_update", options, transaction_id=token)
    finally:
        with contextlib.suppress(RolloutError):
            await server.call("POST", "/abort_weight_update", transaction_id=token)
