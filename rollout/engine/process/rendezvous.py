"""How the ranks of one replica find each other: through a file, or at `--dist-init-addr`."""

from datetime import timedelta

import torch
import torch.distributed as dist

from rollout.errors import InvalidInput
from rollout.models.shards import TensorParallel
from rollout.protocol.messages import Placement
from rollout.runtime.process_groups import address_towards, build_backend, host_store

TIMEOUT = timedelta(hours=1)  # for a slow node to start and load; a dead one is noticed at once


class Rendezvous:
    """A key-value store that all ranks reach, and this rank's own address."""

    def __init__(self, placement: Placement) -> None:
        self._place = placement
        self.store: dist.Store
        if placement.rendezvous is None:
            self.store = dist.FileStore(f"{placement.folder}/store")
            self.address = "127.0.0.1"
            self.store.set_timeout(TIMEOUT)
            return
        host, _, port = placement.rendezvous.rpartition(":")
        try:
            self.address = address_towards(host := host.strip("[]"))
            if placement.rank == 0:
                self.store = host_store(host, int(port), TIMEOUT)
            else:
                self.store = dist.TCPStore(host, int(port), timeout=TIMEOUT)
        except (OSError, RuntimeError) as error:
            raise InvalidInput(f"--dist-init-addr {placement.rendezvous}: {error}") from None

    def tensor_parallel(self, device: torch.device, is_exact: bool) -> TensorParallel:
        placement = self._place
        kind = "nccl" if device.type == "cuda" else "gloo"
        backend = build_backend(
            kind,
            self.store,
            "tp",
            placement.rank,
            placement.ranks,
            TIMEOUT,
            self.address,
            is_polled=False,
        )
        return TensorParallel(placement.rank, placement.ranks, backend, is_exact)
