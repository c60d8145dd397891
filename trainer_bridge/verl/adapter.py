"""The part inside each of verl's workers. Rank 0's speaks for all, to the servers of all replicas.

So a push is one transaction over the whole fleet, and one client knows whether it is released.
"""

import asyncio
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import Any

from verl.workers.rollout.base import BaseRollout

from rollout.errors import InvalidInput
from trainer_bridge import ranks
from trainer_bridge.client import RolloutClient
from trainer_bridge.verl.settings import check_settings
from trainer_bridge.weights.sync import WeightSync


class VerlAdapter(BaseRollout):
    def __init__(self, config: Any, model_config: Any, device_mesh: Any) -> None:
        super().__init__(config, model_config, device_mesh)
        check_settings(self.config, self.model_config)
        self._model: Any = None
        self._servers: dict[str, Any] = {}  # the actor of each URL
        self._sync: WeightSync | None = None

    def attach(self, worker: Any) -> None:
        """Take the actor's model from the verl worker that owns this adapter."""
        if (strategy := worker.config.actor.strategy) != "fsdp2":
            raise InvalidInput(f"actor_rollout_ref.actor.strategy must be fsdp2, not {strategy}")
        self._model = worker.actor.engine.module

    def add_server(self, url: str, actor: Any) -> None:
        self._servers[url] = actor

    @cached_property
    def _client(self) -> RolloutClient:
        """verl launches every replica before it uses any."""
        return RolloutClient(list(self._servers))

    def _run(self, action: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        if ranks.rank() == 0:
            self._client.loop.run(action())

    async def update_weights(self, weights: Any, global_steps: int | None = None, **_: Any) -> None:
        """Collective. `weights` stays unread: `WeightSource` gathers the same model by buckets,
        and can begin again if a server dies in the push, which a generator cannot.
        """
        sync = self._sync
        version = sync.version if sync and global_steps is None else global_steps or 0
        if sync and version == sync.version + 1:
            sync.push()
        else:  # a version is verl's step, also after a checkpoint or a second push in one step
            size = self.config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
            self._sync = WeightSync(
                self._client, self._model, "shared", version=version, bucket_bytes=size
            )
            if sync:
                sync.close()
        if ranks.rank() == 0:
            pushed = self._client.fleet.monitor.expected
            await asyncio.gather(*(each.expect.remote(pushed) for each in self._servers.values()))

    async def resume(self, tags: list[str]) -> None:
        """verl asks for the weights before a push, but released servers take a push as they are."""
        if "kv_cache" in tags:
            self.wake_up()

    async def release(self) -> None:
        self.sleep()

    def sleep(self) -> None:
        holds = self._client.inner.holds
        if self.config.free_cache_engine and not holds.is_released:
            self._run(holds.release)

    def wake_up(self) -> None:
        if (holds := self._client.inner.holds).is_released:
            self._run(holds.restore)

    def pause(self) -> None:
        self._run(self._client.inner.pause)

    def go_on(self) -> None:
        self._run(self._client.inner.resume)

    def flush_cache(self) -> None:
        self._run(lambda: self._client.fleet.call_all("/flush_cache"))
