"""Servers beside the trainer, on each of its nodes: started again when they die."""

import argparse
import os
import socket
import time
from collections.abc import Sequence
from typing import Self

import torch

from rollout.client.connection import with_key
from rollout.errors import InvalidInput, RolloutError
from trainer_bridge import ranks
from trainer_bridge.fleets.keeper import Keeper, fleet_keys, free_port, key_variables, url_of

LOOPBACK = "127.0.0.1"


def _flags_of_each(servers: int, flags: list[str]) -> list[list[str]]:
    """Servers take the node's GPUs in turn."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--tp-size", "--tp", "--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--dp-size", "--dp", "--data-parallel-size", type=int, default=1)
    parser.add_argument("--base-gpu-id", type=int, default=0)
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
    if given.device == "cpu" or not torch.cuda.is_available():
        return [flags] * servers
    step = given.tp_size * given.dp_size * given.gpu_id_step
    return [[*flags, f"--base-gpu-id={given.base_gpu_id + k * step}"] for k in range(servers)]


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
    ) -> None:
        """Returns once all servers are healthy. `flags` are those of `rollout serve`. They listen
        on loopback if there is one node, and else at their node's address or at `host`.
        """
        if servers < 1:
            raise InvalidInput("a fleet needs at least one server")
        if isinstance(flags, str):
            raise InvalidInput("flags must be a list, with each flag and value as an item")
        # They share the trainer's GPUs, which have no room for a staging copy.
        usual = ["--model-path", os.fspath(model_path), "--weight-staging", "host"]
        own_flags, keys = fleet_keys(list(map(str, flags)))
        self._keys = ranks.on_rank_zero(lambda: keys)
        self.api_key = str(self._keys.strongest)
        each = _flags_of_each(servers, [*usual, *own_flags])
        nodes = ranks.all_gather((socket.gethostname(), os.environ.get("GROUP_RANK")))
        is_first_here = nodes.index(nodes[ranks.rank()]) == ranks.rank()
        self._keepers: list[Keeper] = []
        try:
            try:
                is_alone = len(set(nodes)) == 1
                own = self._start(each, host, is_alone, timeout) if is_first_here else []
                failure = None
            except (OSError, RolloutError) as error:
                own, failure = [], str(error)
            outcomes = ranks.all_gather((own, failure))
            if failure := next(filter(None, (why for _, why in outcomes)), None):
                raise RolloutError(f"a server did not start: {failure}")
        except BaseException:
            self.close()
            raise
        self.urls: list[str] = [with_key(url, self.api_key) for urls, _ in outcomes for url in urls]

    def _start(
        self, each: list[list[str]], host: str | None, is_alone: bool, timeout: float
    ) -> list[str]:
        host = host or (LOOPBACK if is_alone else _address_for_other_nodes())
        ports: set[int] = set()
        while len(ports) < len(each):
            ports.add(free_port(host))
        deadline = time.monotonic() + timeout
        variables = key_variables(self._keys)
        self._keepers += [
            Keeper(own, variables, host, p) for own, p in zip(each, ports, strict=True)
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
