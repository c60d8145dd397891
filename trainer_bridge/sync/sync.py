"""Push a trainer's weights to its servers."""

import copy
import logging
import os
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import torch

from rollout.client.connection import ServerLost
from rollout.client.transaction import Push
from rollout.errors import InvalidInput, checks_keywords
from rollout.protocol.messages import InFlight
from trainer_bridge import ranks
from trainer_bridge.client import RolloutClient, shared_client
from trainer_bridge.sync.adapters import adapter_parts, base_digest, copy_adapter
from trainer_bridge.sync.catch_up import CatchUp
from trainer_bridge.sync.configs import config_of
from trainer_bridge.sync.parameters import Weight, gathered, into_buckets, list_weights
from trainer_bridge.sync.sender import Sender
from trainer_bridge.sync.transports import (
    BroadcastTransport,
    DiskTransport,
    SharedTransport,
    UploadTransport,
)

log = logging.getLogger(__name__)

ATTEMPTS = 4

TransportName = Literal["distributed", "tensor", "disk", "shared"]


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

        `model` is a DeepSpeed engine or any module. `folder` is where the disk transport writes,
        and `address` is this host's, for the servers of a broadcast. `rename` maps a parameter's
        name to the server's, or to None to leave it out. `delta` sends only what has changed.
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
        self._fleet = shared_client(client).fleet
        transports = {
            "distributed": BroadcastTransport(client.loop, address),
            "tensor": UploadTransport(client.loop),
            "disk": DiskTransport(client.loop, os.fspath(folder) if folder else None),
            "shared": SharedTransport(client.loop),
        }
        self._sender = Sender(client, transports[transport], delta)
        self._catch_up = CatchUp(client.fleet, client.loop, client.inner.holds)
        if earlier := _OPEN.get(client):
            earlier._catch_up.stop()
        self._client = weakref.ref(client)
        self._weights = partial(list_weights, model, rename)
        self._config = copy.deepcopy(config_of(model, self._weights()))
        self._in_flight = in_flight
        self._is_adapter_only = adapter_only
        self._bucket_bytes = bucket_bytes
        self._base_sent: int | None = None  # its digest, with `adapter_only`
        self._is_open = False
        ranks.on_rank_zero(self._sender.take_over)
        self._push(int(version))
        ranks.on_rank_zero(self._sender.end_foreign_pause)
        _OPEN[client], self._is_open = self, True
        ranks.on_rank_zero(self._catch_up.start)

    def push(self) -> Push:
        """Make the model's weights the next version on all live servers."""
        return self._push(self.version + 1)

    def push_again(self) -> Push:
        """Bring servers up to date when none is. Unchanged weights keep their version."""
        return self._push(self.version + 1, only_if_changed=True)

    def _push(self, version: int, only_if_changed: bool = False) -> Push:
        self._catch_up.stop()
        try:
            return self._push_until_it_works(version, only_if_changed)
        finally:
            if ranks.rank() == 0 and self._is_open:
                self._catch_up.start()

    def _push_until_it_works(self, version: int, only_if_changed: bool) -> Push:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                push = self._attempt(version, only_if_changed)
                break
            except Exception as error:
                is_worth_it = ranks.on_rank_zero(partial(self._may_retry, error))
                if not is_worth_it or attempt == ATTEMPTS:
                    raise
            except BaseException:  # such as Ctrl-C, of which the other ranks may know nothing
                self._sender.abandon()
                raise
        self.version = int(push.weight_version)
        return push

    def _may_retry(self, error: Exception) -> bool:
        if is_worth_it := self._sender.recover() or isinstance(error, ServerLost):
            log.warning("pushing again after: %s", error)
        return is_worth_it

    @torch.no_grad()
    def _attempt(self, version: int, only_if_changed: bool) -> Push:
        weights = self._weights()
        ranks.on_rank_zero(self._sender.open)
        if self._config is not None:
            ranks.on_rank_zero(partial(self._sender.compare_configs, self._config))
        base = ranks.on_rank_zero(partial(base_digest, weights)) if self._is_adapter_only else None
        if not self._is_adapter_only:
            self._send_buckets(weights)
        elif self._send_adapter(weights, version) or base != self._base_sent:
            self._base_sent = None  # a failure may leave the servers with either base
            self._send_buckets([replace(weight, changes=[]) for weight in weights])
        push = ranks.on_rank_zero(
            partial(self._sender.commit, version, self._in_flight, only_if_changed)
        )
        self._base_sent = base
        return push

    def _send_buckets(self, weights: list[Weight]) -> None:
        device = weights[0].base.device
        dtype = getattr(torch, ranks.on_rank_zero(partial(self._sender.begin, device)))
        transport = self._sender.transport
        transport.join(device)
        try:
            for bucket in into_buckets(weights, dtype, self._bucket_bytes):
                # The trainer's group and the update group take strict turns, since two NCCL
                # communicators at work at once can deadlock. `on_rank_zero` ends each turn.
                with gathered(bucket):
                    transport.fill(partial(self._sender.take, bucket, dtype))
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                ranks.on_rank_zero(self._sender.send)
        finally:
            self._sender.drop_buffer()
            transport.leave()

    def _send_adapter(self, weights: list[Weight], version: int) -> bool:
        """Returns whether some server also needs the base."""
        tensors: dict[str, torch.Tensor] = {}
        with gathered(adapter_parts(weights)):
            ranks.on_rank_zero(lambda: tensors.update(copy_adapter(weights)))
        return ranks.on_rank_zero(partial(self._sender.send_adapter, tensors, version))

    def close(self) -> None:
        self._is_open = False
        self._catch_up.stop()
        if (client := self._client()) and _OPEN.get(client) is self:
            del _OPEN[client]
        self._sender.transport.close()


_OPEN = weakref.WeakKeyDictionary[RolloutClient, WeightSync]()


def open_sync(client: RolloutClient) -> WeightSync | None:
    """The client's latest `WeightSync`, unless that has been closed."""
    return _OPEN.get(client)
