"""A rank's end of the process group that a trainer broadcasts weights over."""

import math
import select
import socket
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rollout.checkpoint.tensors import NamedTensors
from rollout.engine.weights.gloo_relay import GlooRelay
from rollout.errors import InvalidInput
from rollout.protocol.weight_commands import Broadcast, JoinGroup
from rollout.runtime.process_groups import PendingBroadcast, join_as_client

LAST_BYTES_SECONDS = 2.0  # what a trainer sent just before it left may still be on its way
ABORTED_SECONDS = 5.0  # for a sender to finish a broadcast whose update has ended


class GroupLost(InvalidInput):
    """A broadcast did not arrive, so the group's ranks no longer agree on what comes next."""


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise GroupLost(f"dtypes: {name!r} is not a torch dtype, so the group is closed")
    return dtype


def _connect(host: str, port: int, timeout: float) -> socket.socket:
    """The trainer may start listening only after it has asked us to join."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection((host, port), timeout)
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


class _NcclLink:
    """As `GlooRelay`, but in this process, since the tensors arrive on its GPU."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend = backend
        self._device = device
        self._pending: tuple[PendingBroadcast, Tensor] | None = None

    def allocate(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def release(self) -> None:
        """Nothing to do: an unfinished broadcast keeps its tensor, which NCCL may yet write to."""

    def start(self, tensor: Tensor) -> None:
        self._pending = PendingBroadcast(self._backend, tensor), tensor

    def has_arrived(self, seconds: float) -> bool:
        assert self._pending is not None
        if not (work := self._pending[0]).is_completed():
            time.sleep(seconds)
            return False
        work.wait()
        self._pending = None
        return True

    def close(self) -> None:
        self._backend.abort()
        del self._backend, self._pending


class GroupMember:
    def __init__(
        self, join: JoinGroup, rank_in_server: int, device: torch.device, timeout: float
    ) -> None:
        self._timeout = timeout
        try:
            # A connection to the store that only ever closes. It tells of the trainer's death,
            # which a collective may not notice before its timeout.
            self._lifeline = _connect(join.address, join.port, timeout)
            place = (
                join,
                join.rank_offset + rank_in_server,
                timeout,
                self._lifeline.getsockname()[0],
            )
            self._link = (
                GlooRelay(*place)
                if join.backend == "gloo"
                else _NcclLink(join_as_client(*place), device)
            )
        except (RuntimeError, OSError, UnicodeError) as error:
            where = f"{join.address!r} port {join.port}"
            raise InvalidInput(f"cannot join the group at {where}: {error}") from None

    def receive(
        self, bucket: Broadcast, most_bytes: int, has_ended: Callable[[], bool]
    ) -> NamedTensors:
        """Yield each tensor as it arrives. It is valid only until the next one is asked for.

        `has_ended` says that the bucket's update was aborted, so that its sender may never come.
        """
        dtypes = [_dtype(name) for name in bucket.dtypes]
        sizes = [math.prod(s) * d.itemsize for s, d in zip(bucket.shapes, dtypes, strict=True)]
        spans = (math.prod(filter(None, shape)) for shape in bucket.shapes)  # without the zeros
        if (declared := max(sum(sizes), *spans)) > most_bytes:
            raise GroupLost(
                f"shapes: {declared} bytes are above the limit of {most_bytes} "
                "(--max-update-bytes), so the group is closed"
            )
        memory = self._allocate(sum(sizes) if bucket.flattened else max(sizes))
        if bucket.flattened:
            self._fill(flat := memory[: sum(sizes)], has_ended)
            # Its last tensor may be one that we skip, whose values no later check would see.
            if dtypes[-1].is_floating_point and len(flat) and bool((flat[-8:] == 0xFF).all()):
                raise InvalidInput("the bucket is shorter than declared, or its end is not finite")
        start = 0
        for name, dtype, shape, size in zip(
            bucket.names, dtypes, bucket.shapes, sizes, strict=True
        ):
            raw = memory[start : start + size]
            tensor = (raw.clone() if start % dtype.itemsize else raw).view(dtype).view(shape)
            if bucket.flattened:
                start += size
            else:
                self._fill(tensor, has_ended)
            yield name, tensor
        self._link.release()

    def _allocate(self, size: int) -> Tensor:
        try:
            return self._link.allocate(max(size, 1))
        except (OSError, OverflowError, TypeError, RuntimeError):
            raise GroupLost(f"shapes: there is no memory to receive {size} bytes") from None

    def _fill(self, tensor: Tensor, has_ended: Callable[[], bool]) -> None:
        # gloo takes a message that is shorter than declared. It then leaves this NaN for the check.
        tensor.flatten().view(torch.uint8)[-8:].fill_(0xFF)
        try:
            self._link.start(tensor)
            self._await_arrival(has_ended)
        except (RuntimeError, OSError) as error:
            raise GroupLost(f"the broadcast failed, and its group is closed: {error}") from None

    def _await_arrival(self, has_ended: Callable[[], bool]) -> None:
        began = time.monotonic()
        timeout = self._timeout
        reason = f"nothing arrived for {self._timeout:g} seconds"
        waited = 0.0
        while not self._link.has_arrived(min(waited / 10, 0.01)):
            if (waited := time.monotonic() - began) > timeout:
                raise TimeoutError(reason)
            if waited + LAST_BYTES_SECONDS < timeout and self._trainer_has_left():
                timeout = waited + LAST_BYTES_SECONDS
                reason = "the trainer has gone"
            if waited + ABORTED_SECONDS < timeout and has_ended():
                timeout = waited + ABORTED_SECONDS
                reason = "its update has ended, and nothing arrived"

    def _trainer_has_left(self) -> bool:
        poller = select.poll()
        poller.register(self._lifeline, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self._lifeline.close()
        self._link.close()
