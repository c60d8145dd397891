"""Servers on an existing Ray cluster: placed by Ray, and started again when they die."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, Self

from rollout.client.connection import with_key
from rollout.errors import InvalidInput, RolloutError, missing_extra
from rollout.runtime.system import CPUS_VARIABLE
from trainer_bridge.fleets.keeper import Keeper, fleet_keys, free_port, key_variables, url_of


def _server_variables(gpus: int, cpus: int) -> dict[str, str]:
    """Ray only counts cores, and leaves every GPU visible to an actor that asked for none."""
    devices = {} if gpus else {"CUDA_VISIBLE_DEVICES": ""}
    return devices | {CPUS_VARIABLE: str(int(cpus))}


def _find_address(host: str | None) -> tuple[str, int]:
    import ray

    host = host or ray.util.get_node_ip_address()
    return host, free_port(host)


class RayFleet:
    """>>> with RayFleet(4, "Qwen/Qwen3-8B", ["--tp-size", "2"], gpus=2) as fleet:
    ...     client = RolloutClient(fleet.urls)
    """

    def __init__(
        self,
        servers: int,
        model_path: str | os.PathLike[str],
        flags: Sequence[str] = (),
        *,
        gpus: int = 1,
        cpus: int = 1,
        host: str | None = None,
        timeout: float = 1800.0,
    ) -> None:
        """Returns once all servers are healthy. `gpus` and `cpus` are for each, and `flags` those
        of `rollout serve`. Each listens at its node's address, unless `host` says otherwise.
        """
        try:
            import ray
            from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
        except ImportError:
            raise missing_extra("RayFleet", "ray", "ray") from None
        if servers < 1:
            raise InvalidInput("a fleet needs at least one server")
        if not ray.is_initialized():
            ray.init(address="auto")
        bundle: Any = {"CPU": cpus} | ({"GPU": gpus} if gpus else {})
        flags, keys = fleet_keys(["--model-path", os.fspath(model_path), *map(str, flags)])
        self.api_key = str(keys.strongest)
        variables = _server_variables(gpus, cpus) | key_variables(keys)
        self._keepers: list[Any] = []
        self._placement = ray.util.placement_group([bundle] * servers, strategy="SPREAD")
        try:
            if not self._placement.wait(timeout):
                raise RolloutError(f"the cluster had no room for {servers} servers of {bundle}")
            bundles = [PlacementGroupSchedulingStrategy(self._placement, i) for i in range(servers)]
            find: Any = ray.remote(_find_address)
            addresses = ray.get([find.options(scheduling_strategy=b).remote(host) for b in bundles])
            keeper: Any = ray.remote(Keeper)
            options = {"num_cpus": cpus, "num_gpus": gpus, "max_restarts": -1}
            for where, address in zip(bundles, addresses, strict=True):
                placed = keeper.options(scheduling_strategy=where, **options)
                self._keepers.append(placed.remote(flags, variables, *address))
            for failure in ray.get(
                [k.await_start.remote() for k in self._keepers], timeout=timeout
            ):
                if failure:
                    raise RolloutError(f"a server did not start: {failure}")
        except BaseException:
            self.close()
            raise
        self.urls: list[str] = [with_key(url_of(*address), self.api_key) for address in addresses]

    def close(self) -> None:
        import ray

        if ray.is_initialized():
            while self._keepers:
                ray.kill(self._keepers.pop())
            with contextlib.suppress(ValueError):
                ray.util.remove_placement_group(self._placement)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
