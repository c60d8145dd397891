"""Push a trainer's weights to its servers."""

import copy
import logging
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from rollout.client.connection import ServerLost
from rollout.client.transaction import Push
from rollout.errors import InvalidInput, checks_keywords
from rollout.models.weights import held_dtype
from rollout.protocol.messages import InFlight, TransportName
from trainer_bridge import ranks
from trainer_bridge.client import RolloutClient, shared_client
from trainer_bridge.origin import TrainerWeights
from trainer_bridge.weights.adapters import lora_matrices
from trainer_bridge.weights.catch_up import CatchUp
from trainer_bridge.weights.configs import check_ties
from trainer_bridge.weights.deltas import DeltaBase
from trainer_bridge.weights.digests import base_digest, weight_digests
from trainer_bridge.weights.sender import Sender
from trainer_bridge.weights.source import Weight, WeightSource, gathered, into_buckets
from trainer_bridge.weights.transports import (
    BroadcastTransport,
    DiskTransport,
    SharedTransport,
    UploadTransport,
)

log = logging.getLogger(__name__)

ATTEMPTS = 4


class WeightSync:
    """Create it and call it on every rank. A failure is raised on every rank."""

    @checks_keywords
    def __init__(
        self,
        client: RolloutClient,
        model: Any,
        transport: TransportName = "distributed",
        *,
        version: int = 0,
        in_flight: InFlight = "recompute",
        adapter_only: bool = False,
        bucket_bytes: int = 256 * 2**20,
        folder: str | os.PathLike[str] | None = None,
        address: str | None = None,
        rename: Callable[[str], str | None] | None = None,
        delta: bool = False,
    ) -> None:
        """Pushes `model` at once as `version`, so that no sample comes from other weights.
        It also ends a pause or a release, unless `client` itself has paused the servers.

        - `model`: whatever `WeightSource` reads.
        - `transport`: `distributed` broadcasts by NCCL where that would work, and else by gloo.
          `tensor` sends over HTTP, `disk` writes under `folder`, which the servers must see, and
          `shared` hands the weights over in memory.
        - `in_flight`: what a push does to running samples.
        - `adapter_only`: push only the LoRA adapter.
        - `address`: this host's, for broadcasts. The default routes to the first server.
        - `rename`: maps a parameter's name to the server's, or to None to leave it out.
        - `delta`: send only what has changed.
        """
        for name, value, kind in (
            ("transport", transport, TransportName),
            ("in_flight", in_flight, InFlight),
        ):
            if value not in get_args(kind):
                raise InvalidInput(f"{name} must be one of {', '.join(get_args(kind))}")
        if int(version) < 0:
            raise InvalidInput(f"version must be at least 0, not {version}")
        if delta and (adapter_only or transport == "shared"):
            raise InvalidInput("delta saves nothing with adapter_only or the shared transport")
        self._fleet, self._run = shared_client(client).fleet, client.loop.run
        self._client = weakref.ref(client)  # `_OPEN` must not keep its own key alive
        self._source = WeightSource(model, rename)
        ranks.on_each(lambda: len(self._source.weights()))  # one rank's state dict may be empty
        self._config = copy.deepcopy(self._source.config())
        self._transport = {
            "distributed": BroadcastTransport(client.loop, address),
            "tensor": UploadTransport(client.loop),
            "disk": DiskTransport(client.loop, os.fspath(folder) if folder else None),
            "shared": SharedTransport(client.loop),
        }[transport]
        self._sender = Sender(
            self._fleet, self._run, self._transport, DeltaBase() if delta else None
        )
        self._in_flight = in_flight
        self._is_adapter_only = adapter_only
        self._bucket_bytes = bucket_bytes
        self._base_sent: list[int] | None = None  # each rank's digest of it, with `adapter_only`
        self._pushed = frozenset[int]()  # the digests of this rank's weights at the last push

        self._holds = holds = client.inner.holds
        earlier = open_sync(client)
        self._catch_up: CatchUp = (  # a client has one, whichever of its syncs pushes
            earlier._catch_up if earlier else CatchUp(self._fleet, client.loop, holds)
        )

        def unless_held(route: str) -> None:
            ranks.on_rank_zero(lambda: holds.is_held or self._run(self._fleet.call_all(route)))

        # Undo what a dead trainer left. Its pause ends last, so held requests meet the new weights.
        unless_held("/abort_weight_update")
        unless_held("/resume_memory_occupation")
        self._push(int(version))
        # A push leaves the weights on a released GPU, but this one comes before the training.
        ranks.on_rank_zero(lambda: holds.is_released and self._run(holds.free_memory()))
        unless_held("/continue_generation")
        _OPEN[client] = self
        ranks.on_rank_zero(self._catch_up.start)

    def push(self) -> Push:
        """Make the model's weights the next version on all live servers."""
        return self._push(self.version + 1)

    def push_again(self) -> Push:
        """Push when no server is current. Weights that have not changed keep their version."""
        return self._push(self.version + 1, only_if_changed=True)

    def trainer_weights(self) -> TrainerWeights:
        """The state of this rank's weights, by which `Policy` knows what it must reproduce."""
        digests = weight_digests(weights := self._source.weights())
        network = self._source.network
        modules = frozenset(map(id, network.modules() if hasattr(network, "modules") else ()))
        return TrainerWeights(weights[0].device, digests, digests == self._pushed, modules)

    def _push(self, version: int, only_if_changed: bool = False, attempts: int = ATTEMPTS) -> Push:
        self._catch_up.stop()
        try:
            push = self._attempt(version, only_if_changed)
        except Exception as error:
            if not ranks.on_rank_zero(partial(self._may_retry, error)) or attempts == 1:
                raise
        except BaseException:  # such as Ctrl-C, of which the other ranks may know nothing
            self._sender.abandon()
            raise
        else:
            self.version = int(push.weight_version)
            return push
        finally:
            if ranks.rank() == 0 and (client := self._client()) and (latest := open_sync(client)):
                latest._catch_up.start()
        return self._push(version, only_if_changed, attempts - 1)

    def _may_retry(self, error: Exception) -> bool:
        if is_worth_it := self._sender.recover() or isinstance(error, ServerLost):
            log.warning("pushing again after: %s", error)
        return is_worth_it

    @torch.no_grad()
    def _attempt(self, version: int, only_if_changed: bool) -> Push:
        weights = self._source.weights()
        if ranks.on_rank_zero(partial(self._open, weights)):
            torch.cuda.empty_cache()  # so that the servers can stage on the GPUs
        base = ranks.on_each(partial(base_digest, weights)) if self._is_adapter_only else None
        if not self._is_adapter_only:
            self._send_buckets(weights)
        elif self._send_adapter(weights, version) or base != self._base_sent:
            self._base_sent = None  # a failure may leave the servers with either base
            self._send_buckets([replace(weight, changes=[]) for weight in weights])
        push = ranks.on_rank_zero(partial(self._commit, str(version), only_if_changed))
        self._base_sent, self._pushed = base, weight_digests(weights)
        return push

    def _open(self, weights: list[Weight]) -> bool:
        """Find the servers that are alive, and refuse any with another model config.

        Returns whether they are released.
        """
        self._sender.open({})  # forget the last transaction, which a failure must not recover
        self._run(self._fleet.monitor.refresh())
        self._sender.open(alive := self._run(self._fleet.survey()))
        for server in self._fleet.monitor.servers:
            if server not in alive:
                log.warning("pushing without %s: %s", server.url, server.problem)
        if self._config is not None:
            self._sender.compare_configs(self._config)
        check_ties(weights, alive.values())
        return self._holds.is_released

    def _send_buckets(self, weights: list[Weight]) -> None:
        device = weights[0].device
        dtype = getattr(torch, ranks.on_rank_zero(partial(self._sender.begin, device)))
        self._transport.join(device)
        try:
            for bucket in into_buckets(weights, dtype, self._bucket_bytes):
                self._send_bucket(bucket, held_dtype(bucket[0].name, dtype), device)
            ranks.on_rank_zero(self._transport.drain)
        finally:
            self._transport.leave()

    def _send_bucket(self, weights: list[Weight], dtype: torch.dtype, device: torch.device) -> None:
        """The gather ends before the send: two NCCL communicators at work at once can deadlock.

        The servers check the bucket before this one meanwhile.
        """
        shapes = {weight.name: weight.shape for weight in weights}
        with gathered(weights, dtype) as whole:
            bucket = self._transport.fill(
                shapes, dtype, map(Weight.merged, whole), self._sender.copy
            )
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        ranks.on_rank_zero(lambda: self._sender.send(bucket) if bucket else None)

    def _send_adapter(self, weights: list[Weight], version: int) -> bool:
        """Returns whether some server also needs the base."""
        matrices, factors = zip(*lora_matrices(weights), strict=True)
        tensors: dict[str, torch.Tensor] = {}
        with gathered(list(matrices)) as whole:
            pairs = zip(whole, factors, strict=True)
            scaled = ((each.name, each.base.float().cpu() * factor) for each, factor in pairs)
            ranks.on_rank_zero(partial(tensors.update, scaled))
        return ranks.on_rank_zero(partial(self._sender.send_adapter, tensors, version))

    def _commit(self, version: str, only_if_changed: bool) -> Push:
        checksum, last = self._sender.checksum(), self._fleet.monitor.expected
        if only_if_changed and not self._is_adapter_only and last and last.checksum == checksum:
            version = last.version
        return self._sender.commit(version, self._in_flight, checksum)

    def close(self) -> None:
        if (client := self._client()) and open_sync(client) is self:
            del _OPEN[client]
            self._catch_up.stop()
        self._transport.close()


_OPEN = weakref.WeakKeyDictionary[RolloutClient, WeightSync]()


def open_sync(client: RolloutClient) -> WeightSync | None:
    """The client's latest `WeightSync`, unless that has been closed."""
    return _OPEN.get(client)
