"""How the ranks of one replica find each other: through a file, or at `--dist-init-addr`."""

from datetime import timedelta

import torch
import torch.distributed as dist

from rollout.errors import InvalidInput
from rollout.models.shards import TensorParallel
from rollout.protocol.messages import Place
from rollout.runtime.process_groups import address_towards, build_backend, host_store

PATIENCE = timedelta(hours=1)  # for a slow node to start and load; a dead one is noticed at once


class Meeting:
    def __init__(self, place: Place) -> None:
        self._place = place
        self.store: dist.Store
        if place.meeting is None:
            self.store, self.address = dist.FileStore(f"{place.folder}/store"), "127.0.0.1"
            self.store.set_timeout(PATIENCE)
            return
        host, _, port = place.meeting.rpartition(":")
        try:
            self.address = address_towards(host := host.strip("[]"))
            if place.rank == 0:
                self.store = host_store(host, int(port), PATIENCE)
            else:
                self.store = dist.TCPStore(host, int(port), timeout=PATIENCE)
        except (OSError, RuntimeError) as error:
            raise InvalidInput(f"--dist-init-addr {place.meeting}: {error}") from None

    def tensor_parallel(self, device: torch.device, is_exact: bool) -> TensorParallel:
        place, kind = self._place, "nccl" if device.type == "cuda" else "gloo"
        backend = build_backend(
            kind, self.store, "tp", place.rank, place.ranks, PATIENCE, self.address, is_polled=False
        )
        return TensorParallel(place.rank, place.ranks, backend, is_exact or device.type == "cpu")
