"""Rank 0's side of an update: one transaction, its buckets over a transport, and their checksum.

A push takes its buckets from the trainer's model, and a catch-up from a peer.
"""

import uuid
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from rollout.checkpoint.checksum import copy_with_digest, digest_term, format_checksum, read_digests
from rollout.client.fleet import Fleet, Survey
from rollout.client.transaction import FleetTransaction, Push
from rollout.errors import InvalidInput
from rollout.models.names import HEAD, TOWER, canonical, served_name
from rollout.protocol.model_spec import Naming
from rollout.protocol.validation import convert
from trainer_bridge.weights.configs import check_config
from trainer_bridge.weights.deltas import DeltaBase
from trainer_bridge.weights.transports import Bucket, Run, Transport


class Sender:
    """An update is `open`, perhaps `send_adapter`, then `begin`, `send` and `commit`."""

    def __init__(
        self, fleet: Fleet, run: Run, transport: Transport, base: DeltaBase | None = None
    ) -> None:
        """With a `base`, it sends deltas whenever all servers hold those weights."""
        self._fleet, self._run, self.transport, self._base = fleet, run, transport, base
        self._tower_digests: dict[str, int] = {}  # by the server's id
        self._compared: set[str] = set()  # the ids of the servers that have the trainer's config
        self.open({})

    def open(self, servers: Survey) -> None:
        self.transaction = FleetTransaction(self._fleet, servers)
        self._digests: dict[str, Tensor] = {}  # of the buckets' tensors, or else of the adapter's
        self._naming: Naming | None = None  # until `begin`
        self._is_delta = False
        self._bytes_sent = 0

    def compare_configs(self, config: Any) -> None:
        """Compare each server once, also one that has joined or restarted since the last push."""
        for server, info in self.transaction.servers.items():
            if info["server_id"] not in self._compared:
                model = self._run(server.connection.call("GET", "/model_info"))
                if "computation" not in model:
                    raise InvalidInput(f"{server.url} runs an earlier release: upgrade it")
                check_config(config, server.url, info | model)
                self._compared.add(info["server_id"])

    def send_adapter(self, tensors: dict[str, Tensor], version: int) -> bool:
        """Each version is a new adapter. Returns whether some server also needs the base."""
        self._digests = {name: digest_term(name, tensor) for name, tensor in tensors.items()}
        name, content = f"v{version}-{uuid.uuid4().hex[:8]}", safetensors.torch.save(tensors)
        self._bytes_sent += len(content)
        self._run(self.transaction.load_adapter(name, content, str(version), self.checksum()))
        return not self.transaction.servers_hold_the_base

    def begin(self, model_device: torch.device) -> str:
        """Get ready for buckets, and return the dtype that the servers serve in."""
        infos = list(self.transaction.servers.values())
        if len(dtypes := {info["dtype"] for info in infos}) > 1:
            raise InvalidInput(f"the servers differ in dtype: {sorted(dtypes)}")
        self._digests, self._naming = {}, convert(infos[0]["weight_naming"], Naming)
        self.transport.open(self.transaction, model_device)
        base = self._base.begin() if self._base else None
        self._is_delta = bool(base and self._run(self.transaction.all_hold(base)))
        self._run(self.transaction.begin(base if self._is_delta else None))
        return dtypes.pop()

    def _served(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """The parts of a tensor that the servers hold, by their names."""
        assert self._naming is not None
        pieces = canonical(name, tensor, self._naming.keeps_experts_fused)
        return {own: x for piece, x in pieces if (own := served_name(piece, self._naming))}

    def copy(self, name: str, target: Tensor, values: Tensor) -> None:
        """Write a tensor into its bucket. Any rank may; rank 0 also adds it to the checksum."""
        sources = self._served(name, values) if self._naming else {}
        if sources and target.is_cpu and values.is_cpu:
            for own, piece in self._served(name, target).items():
                self._digests[own] = copy_with_digest(own, piece, sources[own])[0]
            return
        target.copy_(values, non_blocking=True)
        cast = values.to(target.dtype) if target.is_cpu else target  # on the GPU, either way
        for own, piece in self._served(name, cast).items() if sources else ():
            self._digests[own] = digest_term(own, piece)

    def send(self, bucket: Bucket) -> None:
        buckets, named = [bucket], bucket.tensors.items() if self._base else ()
        served = {own: x for item in named for own, x in self._served(*item).items()}
        if self._base and self._is_delta:
            buckets = self._base.buckets_for(
                served, self.transport.model_device, self.transport.device
            )
        elif self._base:
            self._base.keep(served, self.transport.model_device)
        for each in buckets:
            self.transport.send(self.transaction, each)
            self._bytes_sent += each.memory.nbytes

    def checksum(self) -> str:
        """The checksum that the servers must find for what has been sent."""
        server, info = next(iter(self.transaction.servers.items()))
        digests = dict(self._digests)
        if info.get("tie_word_embeddings"):  # a state dict may hold the embedding twice
            digests.pop(HEAD, None)
        terms = read_digests(list(digests.values()))
        has_tower = self._naming is not None and self._naming.has_tower
        if has_tower and not any(name.startswith(TOWER) for name in digests):
            # A trainer on text leaves the servers their vision tower, which the checksum covers.
            if info["server_id"] not in self._tower_digests:
                call = server.connection.call("POST", "/weights_checker", {"action": "checksum"})
                each = self._run(call)["ranks"][0]["checksums"].items()
                digest = sum(int(value, 16) for name, value in each if name.startswith(TOWER))
                self._tower_digests = {info["server_id"]: digest}
            terms.append(self._tower_digests[info["server_id"]])
        return format_checksum(terms)

    def commit(self, version: str, in_flight: str, checksum: str) -> Push:
        if self._naming is None:  # only an adapter was sent
            self._run(self.transaction.begin())
        else:
            self.transport.finish(self.transaction)
        push = self._run(self.transaction.commit(version, in_flight, checksum))
        self.transport.tidy()
        share = self._base.committed(checksum) if self._base else None
        return replace(push, bytes_sent=self._bytes_sent, changed_share=share)

    def abandon(self) -> None:
        self._tower_digests = {}
        self.transport.tidy()
        self.transport.close()
        self._run(self.transaction.abort())

    def recover(self) -> bool:
        """Undo a failed push, and say whether something has changed that is worth another try."""
        was_reused = self.transport.is_reused
        self.abandon()
        if not self.transaction.servers:
            return False
        alive = FleetTransaction(self._fleet, self._run(self._fleet.survey())).server_ids
        return was_reused or alive != self.transaction.server_ids
