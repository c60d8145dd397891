"""Rank 0's part of a push: one transaction, and its buckets over a transport."""

import logging
import math
import uuid
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rollout.checkpoint.checksum import format_checksum, tensor_digest
from rollout.client.transaction import FleetTransaction, Push
from rollout.errors import InvalidInput
from rollout.models.names import TOWER, canonical, served_name
from rollout.protocol.model_spec import Naming
from rollout.protocol.validation import convert
from trainer_bridge.client import RolloutClient
from trainer_bridge.sync.configs import check_config
from trainer_bridge.sync.deltas import DeltaBase
from trainer_bridge.sync.parameters import Weight, check_ties, sent_dtype, size_of
from trainer_bridge.sync.transports import PackedBucket, Transport

log = logging.getLogger(__name__)


class Sender:
    """A push is `open`, perhaps `send_adapter`, then `begin`, `take` and `send`, and `commit`."""

    def __init__(self, client: RolloutClient, transport: Transport, sends_deltas: bool) -> None:
        self._base = DeltaBase() if sends_deltas else None
        self._is_delta = False  # this push
        self._bytes_sent = 0
        self.transport = transport
        self._fleet = client.fleet
        self._loop = client.loop
        self._holds = client.inner.holds
        self._transaction: FleetTransaction | None = None
        self._digests: list[int] = []  # of the buckets, or else of the adapter
        self._has_adapter = self._has_base = False
        self._device = torch.device("cpu")  # of the buckets
        self._buffer = torch.empty(0)  # bytes
        self._bucket: PackedBucket | None = None
        self._naming = Naming()
        self._leaves_tower_out = False
        self._tower_digests: dict[str, int] = {}  # by the server's id
        self._compared: set[str] = set()  # the ids of the servers that have the trainer's config

    def take_over(self) -> None:
        """Before the first push: undo what a dead trainer left, except for its pause."""
        if not self._holds.is_held:
            self._loop.run(self._fleet.call_all("/abort_weight_update"))
            self._loop.run(self._fleet.call_all("/resume_memory_occupation"))

    def end_foreign_pause(self) -> None:
        """After the first push, so that the requests that were held meet the new weights."""
        if not self._holds.is_held:
            self._loop.run(self._fleet.call_all("/continue_generation"))

    def open(self) -> None:
        """Find the servers that are alive."""
        self._transaction = None
        self._has_adapter = self._has_base = False
        self._bytes_sent = 0
        self._loop.run(self._fleet.monitor.refresh())
        self._transaction = FleetTransaction(self._fleet, self._loop.run(self._fleet.survey()))
        for server in self._fleet.monitor.servers:
            if server not in self._transaction.servers:
                log.warning("pushing without %s: %s", server.url, server.problem)

    def compare_configs(self, config: Any) -> None:
        """Compare each server once, also one that has joined or restarted since the last push."""
        assert self._transaction is not None
        for server, info in self._transaction.servers.items():
            if info["server_id"] not in self._compared:
                model = self._loop.run(server.connection.call("GET", "/model_info"))
                if "computation" not in model:
                    raise InvalidInput(f"{server.url} runs an earlier release: upgrade it")
                check_config(config, server.url, info | model)
                self._compared.add(info["server_id"])

    def send_adapter(self, tensors: dict[str, Tensor], version: int) -> bool:
        """Each version is a new adapter. Returns whether some server also needs the base."""
        assert self._transaction is not None
        self._has_adapter = True
        self._digests = [tensor_digest(*item) for item in tensors.items()]
        name = f"v{version}-{uuid.uuid4().hex[:8]}"
        content = safetensors.torch.save(tensors)
        checksum = format_checksum(self._digests)
        self._bytes_sent += len(content)
        self._loop.run(self._transaction.load_adapter(name, content, str(version), checksum))
        if self._transaction.servers_hold_the_base:
            self._loop.run(self._transaction.begin())
            return False
        return True

    def begin(self, model_device: torch.device) -> str:
        """Get ready for buckets, and return the dtype that the servers serve in."""
        assert self._transaction is not None
        if len(dtypes := {info["dtype"] for info in self._transaction.servers.values()}) > 1:
            raise InvalidInput(f"the servers differ in dtype: {sorted(dtypes)}")
        self._has_base = True
        self._digests = []
        info = next(iter(self._transaction.servers.values()))
        self._naming = convert(info.get("weight_naming", {}), Naming)
        self._leaves_tower_out = self._naming.has_tower
        self._device = self.transport.open(self._transaction, model_device)
        base = self._base.checksum if self._base else None
        self._is_delta = bool(base and self._loop.run(self._transaction.all_hold(base)))
        if self._base:
            self._base.begin()
        self._loop.run(self._transaction.begin(base if self._is_delta else None))
        return dtypes.pop()

    def take(self, bucket: list[Weight], dtype: torch.dtype) -> None:
        """Copy a gathered bucket into our own buffer, so that its gather can end before we send."""
        if self._transaction:  # which only rank 0 has
            check_ties(bucket, self._transaction.servers.values())
        dtype = sent_dtype(bucket[0], dtype)
        if len(self._buffer) < (size := size_of(bucket, dtype)):
            self.drop_buffer()
            self._buffer = self.transport.allocate(size, self._device)
        memory = self._buffer[:size].view(dtype)
        parts = memory.split([math.prod(weight.shape) for weight in bucket])
        tensors = {
            weight.name: part.view(weight.shape).copy_(weight.value())
            for weight, part in zip(bucket, parts, strict=True)
        }
        self._bucket = PackedBucket(tensors, memory)

    def send(self) -> None:
        assert self._transaction is not None and self._bucket is not None
        served = {
            own: tensor
            for item in self._bucket.tensors.items()
            for name, tensor in canonical(*item, self._naming.keeps_experts_fused)
            if (own := served_name(name, self._naming))
        }
        self._digests += (tensor_digest(*item) for item in served.items())
        self._leaves_tower_out &= not any(name.startswith(TOWER) for name in served)
        buckets = [self._bucket]
        if self._base and self._is_delta:
            buckets = self._base.buckets_for(served, self._device)
        elif self._base:
            self._base.keep(served)
        for bucket in buckets:
            self.transport.send(self._transaction, bucket)
            self._bytes_sent += bucket.memory.nbytes

    def _tower_digest(self) -> int:
        """A trainer on text leaves the servers their vision tower, which the checksum covers."""
        assert self._transaction is not None
        server, info = next(iter(self._transaction.servers.items()))
        if info["server_id"] not in self._tower_digests:
            reply = self._loop.run(
                server.connection.call("POST", "/weights_checker", {"action": "checksum"})
            )
            each = reply["ranks"][0]["checksums"].items()
            digest = sum(int(value, 16) for name, value in each if name.startswith(TOWER))
            self._tower_digests = {info["server_id"]: digest}
        return self._tower_digests[info["server_id"]]

    def commit(self, version: int, in_flight: str, only_if_changed: bool) -> Push:
        """With `only_if_changed`, the weights last pushed keep the version that they had."""
        assert self._transaction is not None
        tower = self._tower_digest() if self._has_base and self._leaves_tower_out else 0
        checksum = format_checksum([*self._digests, tower])
        label = str(version)
        expected = self._fleet.monitor.expected
        if only_if_changed and not self._has_adapter and expected and expected.checksum == checksum:
            label = expected.version
        if self._has_base:
            self.transport.finish(self._transaction)
        push = self._loop.run(self._transaction.commit(label, in_flight, checksum))
        self.transport.tidy()
        if self._base:
            self._base.checksum = checksum
        share = self._base.changed_share if self._base else None
        return replace(push, bytes_sent=self._bytes_sent, changed_share=share)

    def abandon(self) -> None:
        self._tower_digests = {}
        self.transport.tidy()
        self.transport.close()
        if self._transaction:
            self._loop.run(self._transaction.abort())

    def recover(self) -> bool:
        """Undo a failed push, and say whether something has changed that is worth another try."""
        was_reused = self.transport.is_reused
        self.abandon()
        if self._transaction is None:
            return False
        alive = FleetTransaction(self._fleet, self._loop.run(self._fleet.survey())).server_ids
        return was_reused or alive != self._transaction.server_ids

    def drop_buffer(self) -> None:
        self._bucket = None
        self._buffer = torch.empty(0)
