"""Rank 0's part of a push: one transaction, and its buckets over one of three transports."""

import logging
import math
import os
import shutil
import tempfile
from collections.abc import Collection
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor

from rollout.checkpoint.checksum import format_checksum, tensor_digest
from rollout.client.blocking import RolloutClient
from rollout.client.transaction import Push, Transaction
from rollout.errors import InvalidInput
from rollout.models.names import canonical, without_head
from rollout.runtime.process_groups import gpu_identity
from trainer_bridge.sync import group
from trainer_bridge.sync.parameters import Weight, size_of

log = logging.getLogger(__name__)

Transport = Literal["distributed", "tensor", "disk"]


def _suits_nccl(device: torch.device, infos: Collection[dict[str, Any]]) -> bool:
    """It needs a GPU for each rank. Otherwise gloo carries the weights, through host memory."""
    if device.type != "cuda" or any(info["device"] != "cuda" for info in infos):
        return False
    gpus = [gpu_identity(device.index), *(gpu for info in infos for gpu in set(info["gpus"]))]
    return len(set(gpus)) == len(gpus)


class Sender:
    def __init__(
        self, client: RolloutClient, transport: Transport, folder: str | None, address: str | None
    ) -> None:
        self._client = client
        self._fleet = client._async._fleet
        self._transport = transport
        self._root = folder
        self._address = address
        self._group: group.Group | None = None
        self._members: list[str] = []  # the ids of the servers in the last push
        self._transaction: Transaction | None = None
        self._folder: str | None = None
        self._buffer = torch.empty(0)
        self._tensors: dict[str, Tensor] = {}

    def begin(self, device: torch.device) -> str:
        """Open a transaction on every live server, and return the dtype that they serve in."""
        self._transaction, self._digests, self._is_group_old = None, list[int](), False
        servers = self._client._run(self._fleet.survey())
        self._transaction = Transaction(self._fleet, servers)
        members, before = [info["server_id"] for info in servers.values()], self._members
        self._members = members
        self._generates = all(info["task"] == "generate" for info in servers.values())
        if len(dtypes := {info["dtype"] for info in servers.values()}) > 1:
            raise InvalidInput(f"the servers differ in dtype: {sorted(dtypes)}")
        for server in self._fleet.servers:
            if server not in servers:
                log.warning("pushing without %s: %s", server.url, server.problem)

        uses_nccl = self._transport == "distributed" and _suits_nccl(device, servers.values())
        self._device = device if uses_nccl else torch.device("cpu")
        if self._transport == "distributed":
            if members != before:
                self.close()
            self._is_group_old = self._group is not None
            ranks = {server: info["num_gpus"] for server, info in servers.items()}
            backend = "nccl" if uses_nccl else "gloo"
            self._group = self._group or group.Group(self._client, ranks, backend, self._address)
        elif self._transport == "disk":
            if self._root:
                os.makedirs(self._root, exist_ok=True)
            self._folder = os.path.abspath(tempfile.mkdtemp(prefix="weights-", dir=self._root))
        self._client._run(self._transaction.begin())
        return dtypes.pop()

    def take(self, bucket: list[Weight], dtype: torch.dtype) -> None:
        """Copy a gathered bucket into our own buffer, so that its gather can end before we send."""
        count = size_of(bucket, dtype) // dtype.itemsize
        if len(self._buffer) < count:
            self._drop_buffer()
            self._buffer = torch.empty(count, dtype=dtype, device=self._device)
        self._filled = self._buffer[:count]
        parts = self._filled.split([math.prod(weight.shape) for weight in bucket])
        self._tensors = {
            weight.name: part.view(weight.shape).copy_(weight.value())
            for weight, part in zip(bucket, parts, strict=True)
        }

    def send(self) -> None:
        assert self._transaction is not None
        tensors = self._tensors
        pieces = [piece for item in tensors.items() for piece in canonical(*item)]
        named = [(n if self._generates else without_head(n), tensor) for n, tensor in pieces]
        self._digests.append(sum(tensor_digest(name, tensor) for name, tensor in named if name))
        if self._folder:
            path = os.path.join(self._folder, f"{len(self._digests):06}.safetensors")
            safetensors.torch.save_file(tensors, path)
        elif self._group is None:
            self._client._run(self._transaction.stage(safetensors.torch.save(tensors)))
        else:
            body = {
                "names": list(tensors),
                "dtypes": [str(tensor.dtype) for tensor in tensors.values()],
                "shapes": [list(tensor.shape) for tensor in tensors.values()],
                "group_name": group.NAME,
                "load_format": "flattened_bucket",
            }
            staged = self._client._start(self._transaction.stage(body))
            try:
                self._group.broadcast(self._filled.view(torch.uint8), staged)
                staged.result()
            except Exception:
                self.close()  # a stuck broadcast must end before the trainer's own group is used
                raise
            finally:
                staged.cancel()

    def commit(
        self, version: int, in_flight: str, only_if_changed: bool, adapter: str | None
    ) -> Push:
        """With `only_if_changed`, the weights last pushed keep the version that they had."""
        assert self._transaction is not None
        checksum, expected = format_checksum(self._digests), self._fleet.expected
        is_same = (
            only_if_changed
            and not adapter
            and expected is not None
            and expected.checksum == checksum
        )
        if self._folder:
            self._client._run(self._transaction.stage({"model_path": self._folder}))
        label = expected.version if expected and is_same else str(version)
        push = self._client._run(self._transaction.commit(label, in_flight, checksum, adapter))
        self._tidy()
        return push

    def recover(self) -> bool:
        """Undo a failed push, and say whether something has changed that is worth another try."""
        self._tidy()
        self.close()
        if self._transaction is None:
            return False
        self._client._run(self._transaction.abort())
        servers = self._client._run(self._fleet.survey())
        return self._is_group_old or self._members != [
            info["server_id"] for info in servers.values()
        ]

    def _drop_buffer(self) -> None:
        self._tensors, self._buffer, self._filled = {}, torch.empty(0), torch.empty(0)

    def _tidy(self) -> None:
        self._drop_buffer()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = None

    def close(self) -> None:
        if self._group:
            self._group.close()
            self._group = None
