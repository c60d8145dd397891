"""The driver's handle on one server, which runs on the GPUs of some of verl's workers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutReplica

from rollout.errors import InvalidInput
from trainer_bridge.fleets.local_fleet import LOOPBACK
from trainer_bridge.verl.adapter import VerlAdapter
from trainer_bridge.verl.server import ServerLaunch, VerlServer
from trainer_bridge.verl.settings import server_flags, server_python


@dataclass(frozen=True)
class WorkerPlace:
    node: str
    address: str
    gpu: str


def _actor_worker(process: Any) -> Any:
    """One Ray actor holds the workers of several roles, such as the actor's and the critic's."""
    roles = process.worker_dict.values()
    return next(each for each in roles if isinstance(getattr(each, "rollout", None), VerlAdapter))


def _attach(process: Any) -> WorkerPlace:
    worker, context = _actor_worker(process), ray.get_runtime_context()
    worker.rollout.attach(worker)
    (gpu,) = context.get_accelerator_ids()["GPU"]
    return WorkerPlace(context.get_node_id(), ray.util.get_node_ip_address(), gpu)


async def _on_adapter(worker: Any, method: Callable[..., None], *arguments: Any) -> None:
    await worker.__ray_call__.remote(lambda own: method(_actor_worker(own).rollout, *arguments))


class VerlReplica(RolloutReplica):
    async def init_hybrid(self, worker_group: Any) -> None:
        self._rank_zero = worker_group.workers[0]
        self._is_on_one_node = worker_group.world_size <= self.gpus_per_node
        await super().init_hybrid(worker_group)

    async def init_colocated(self, resource_pool: Any) -> None:
        await self.init_standalone()

    async def init_standalone(self) -> None:
        raise InvalidInput(
            "rollout serves only the actor, on the actor's GPUs: not trainer_mode=separate_async "
            "or another standalone rollout, a reward model or a teacher"
        )

    async def launch_servers(self) -> None:
        places = await asyncio.gather(*(each.__ray_call__.remote(_attach) for each in self.workers))
        if len({place.node for place in places}) > 1:
            raise InvalidInput("tensor_model_parallel_size * data_parallel_size must fit one node")
        model = omega_conf_to_dataclass(self.model_config)
        launch = ServerLaunch(
            python=server_python(self.config),
            flags=server_flags(self.config, model, self.replica_rank),
            gpus=[place.gpu for place in places],
            host=LOOPBACK if self._is_on_one_node else places[0].address,
        )
        actor: Any = ray.remote(VerlServer)
        self._server_handle = server = actor.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(places[0].node, soft=False),
            max_concurrency=self.max_concurrency,
        ).remote(self.config, model.tokenizer.eos_token_id, launch)
        url = await server.started.remote()
        self.servers, self._server_address = [server], url.removeprefix("http://")
        # Rank 0 needs every server. The others only need a client, to take part in a push.
        told = {self._rank_zero, *self.workers}
        await asyncio.gather(*(_on_adapter(x, VerlAdapter.add_server, url, server) for x in told))

    async def _for_the_fleet(self, method: Callable[[VerlAdapter], None]) -> None:
        """verl calls all replicas together, so the first one acts for them all."""
        if self.replica_rank == 0:
            await _on_adapter(self._rank_zero, method)

    async def sleep(self) -> None:
        await self._for_the_fleet(VerlAdapter.sleep)

    async def wake_up(self) -> None:
        await self._for_the_fleet(VerlAdapter.wake_up)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        if reject_request:
            raise InvalidInput("reject_request is not supported: a paused server holds requests")
        await self._for_the_fleet(VerlAdapter.pause)

    async def resume_generation(self) -> None:
        await self._for_the_fleet(VerlAdapter.go_on)

    async def clear_kv_cache(self) -> None:
        await self._for_the_fleet(VerlAdapter.flush_cache)

    async def start_profile(self, **_: Any) -> None:
        """verl calls it when it profiles any role. `rollout.profiler.enable` has been refused."""

    async def stop_profile(self) -> None:
        pass
