"""Servers beside the trainer, on each of its nodes: started again when they die."""

import argparse
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from typing import Self

import torch

from rollout.client.connection import with_key
from rollout.errors import InvalidInput, RolloutError
from trainer_bridge import ranks
from trainer_bridge.fleets import gpus
from trainer_bridge.fleets.keeper import Keeper, fleet_keys, free_port, key_variables, url_of

LOOPBACK = "127.0.0.1"

Launch = tuple[list[str], dict[str, str]]  # a server's flags, and its own variables


def _layout_in(flags: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--tp-size", "--tp", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--dp-size", "--dp", "--data-parallel-size", type=int, default=1)
    parser.add_argument("--base-gpu-id", type=int)
    parser.add_argument("--gpu-id-step", type=int, default=1)
    for name in ("--host", "--port", "--device", "--config"):
        parser.add_argument(name)
    try:
        given = parser.parse_known_args(flags)[0]
    except argparse.ArgumentError as error:
        raise InvalidInput(str(error)) from None
    if given.host or given.port:
        raise InvalidInput("a fleet chooses --port itself, and takes --host as its `host`")
    if given.config:
        raise InvalidInput("a fleet must see the settings, so give them as flags and not --config")
    return given


def place_servers(
    servers: int, flags: list[str], trainer_uuids: set[str | None], shares: bool | None
) -> list[Launch]:
    given = _layout_in(flags)
    if given.device == "cpu" or not torch.cuda.is_available():
        return [(flags, {})] * servers
    uuids, each = gpus.visible_uuids(), given.tp_size * given.dp_size
    trainers = [gpu for gpu, uuid in enumerate(uuids) if uuid in trainer_uuids]
    if given.base_gpu_id is not None or given.gpu_id_step != 1:
        step, base = given.gpu_id_step, given.base_gpu_id or 0
        by_server = [
            [base + (k * each + rank) * step for rank in range(each)] for k in range(servers)
        ]
        is_shared = any(gpu in trainers for own in by_server for gpu in own)
        launches = [([*flags, f"--base-gpu-id={own[0]}"], dict[str, str]()) for own in by_server]
    else:
        in_use = set[str]() if shares else gpus.busy_uuids()
        busy = {gpu for gpu, uuid in enumerate(uuids) if uuid in in_use}
        choice = gpus.choose_gpus(servers, each, len(uuids), trainers, busy, shares)
        by_server, is_shared = choice.by_server, choice.is_shared
        launches = [(flags, gpus.visibility_of(own, len(uuids))) for own in by_server]
    how = "which they share" if is_shared else "which are their own"
    print(f"The servers take the GPUs {by_server}, {how}. The trainer has {trainers}.", flush=True)
    # Shared GPUs have no room for a staging copy. The caller's flags come later, and so win.
    return [(["--weight-staging=host"] * is_shared + own, names) for own, names in launches]


def _address_for_other_nodes() -> str:
    """That of the interface which routes to rank 0's node. No packet is sent."""
    master = os.environ.get("MASTER_ADDR", socket.gethostname())
    family, _, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


class LocalFleet:
    """>>> with LocalFleet(2, "Qwen/Qwen3-8B", ["--tp-size", "2"]) as fleet:
    ...     client = RolloutClient(fleet.urls)

    Create it on every rank. Each node starts so many servers, and every rank gets all the `urls`.
    The servers ask for `api_key`, which the `urls` bring along to a `RolloutClient`.
    """

    def __init__(
        self,
        servers: int,
        model_path: str | os.PathLike[str],
        flags: Sequence[str] = (),
        *,
        host: str | None = None,
        timeout: float = 1800.0,
        share_gpus: bool | None = None,
    ) -> None:
        """Returns once all servers are healthy. `flags` are those of `rollout serve`. They listen
        on loopback if there is one node, and else at their node's address or at `host`.

        They take free GPUs if there are enough, and else the trainer's. `share_gpus` forces either.
        """
        if servers < 1:
            raise InvalidInput("a fleet needs at least one server")
        if isinstance(flags, str):
            raise InvalidInput("flags must be a list, with each flag and value as an item")
        own_flags, keys = fleet_keys(list(map(str, flags)))
        self._keys = ranks.on_rank_zero(lambda: keys)
        self.api_key = str(self._keys.strongest)
        _layout_in(own_flags := ["--model-path", os.fspath(model_path), *own_flags])
        nodes = ranks.all_gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        is_first_here = nodes.index(nodes[ranks.rank()]) == ranks.rank()
        trainer_uuids = set(ranks.all_gather(gpus.trainer_uuid()))
        self._keepers: list[Keeper] = []
        try:
            try:
                is_alone = len(set(nodes)) == 1
                each = (
                    place_servers(servers, own_flags, trainer_uuids, share_gpus)
                    if is_first_here
                    else []
                )
                own = self._start(each, host, is_alone, timeout) if each else []
                failure = None
            except (OSError, RolloutError, subprocess.CalledProcessError) as error:
                own, failure = [], str(error)
            outcomes = ranks.all_gather((own, failure))
            if failure := next(filter(None, (why for _, why in outcomes)), None):
                raise RolloutError(f"a server did not start: {failure}")
        except BaseException:
            self.close()
            raise
        self.urls: list[str] = [with_key(url, self.api_key) for urls, _ in outcomes for url in urls]

    def _start(
        self, each: list[Launch], host: str | None, is_alone: bool, timeout: float
    ) -> list[str]:
        host = host or (LOOPBACK if is_alone else _address_for_other_nodes())
        ports: set[int] = set()
        while len(ports) < len(each):
            ports.add(free_port(host))
        deadline = time.monotonic() + timeout
        variables = key_variables(self._keys)
        self._keepers += [
            Keeper(own, variables | names, host, port)
            for (own, names), port in zip(each, ports, strict=True)
        ]
        for keeper in self._keepers:
            if failure := keeper.await_start(max(deadline - time.monotonic(), 0)):
                raise RolloutError(failure)
        return [url_of(host, port) for port in ports]

    def close(self) -> None:
        while self._keepers:
            self._keepers.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
