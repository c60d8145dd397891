"""What a rank holds on its device: the weights, the staging copy and the pools.

It releases them, takes them again, and resizes the pools. All ranks of a replica agree on each
outcome, so a resume that one of them has no room for fails on all, and can be tried again.
"""

import contextlib
import dataclasses
import logging
from typing import Any

import torch
from torch import Tensor

from rollout.engine.execution.residency import MovableWeights, StableTensors
from rollout.engine.weights.staging import Staging
from rollout.errors import Conflict
from rollout.models.interface import Model
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import MemoryTag
from rollout.runtime import cuda
from rollout.runtime.gpu_memory.plan import PoolRules, Pools

log = logging.getLogger(__name__)

NO_ROOM = (
    "there is not enough free memory to resume, even with a KV pool for one context: free some and "
    "call again, or start with a smaller --context-length"
)


class RankMemory:
    def __init__(
        self, model: Model, staging: Staging, pools: Pools, rules: PoolRules | None = None
    ) -> None:
        """Without `rules`, the pools never shrink."""
        self.pools = pools
        self.caches = self._new_caches(model)
        self.released: set[MemoryTag] = set()
        self.moves = 0  # counts the changes of addresses, after which graphs are void
        self._model, self._staging, self._rules = model, staging, rules
        self._device = model.kernels.device
        self._keeps_addresses = model.kernels.is_asynchronous
        self._wanted = pools
        self._least = rules.least(pools) if rules else pools
        self._weights: MovableWeights | None = None  # from their first release on
        self._stable_pools: StableTensors | None = None  # likewise
        self._has_pools = True

    def _new_caches(self, model: Model) -> list[Any]:
        return model.new_caches(self.pools.pages + 1, self.pools.side_rows)  # one page for scratch

    def _pool_tensors(self) -> list[Tensor]:
        stores = [getattr(x, field.name) for x in self.caches for field in dataclasses.fields(x)]
        return stores if self._model.routes is None else [*stores, self._model.routes]

    def _drop_pools(self) -> None:
        for tensor in self._pool_tensors() if self._keeps_addresses else ():
            tensor.data = tensor.new_empty(0)  # graphs may still refer to the tensor
        if self._stable_pools:
            self._stable_pools.free()
        self.caches, self._model.routes, self._stable_pools = [], None, None
        self._has_pools = False
        self.moves += 1

    def _release_pools(self) -> None:
        if self._stable_pools:
            self._stable_pools.free()
            self._has_pools = False
        elif self._has_pools:
            self._drop_pools()

    def _restore_pools(self, pools: Pools) -> None:
        if self._has_pools:
            return
        if pools != self.pools:
            self._drop_pools()
            self.pools = pools
        if not self._stable_pools:
            self.caches = self._new_caches(self._model)
            if self._keeps_addresses:
                self._stable_pools = StableTensors(tensors := self._pool_tensors(), self._device)
                for tensor in tensors:
                    tensor.data = tensor.new_empty(0)
                cuda.return_unused_memory(self._device)
        if self._stable_pools:
            self._stable_pools.take().zero_()
        self._has_pools = True

    def _release(self, tags: set[MemoryTag]) -> None:
        if "kv_cache" in tags:
            self._release_pools()
        if "weights" in tags:
            with self._staging.holding_still():
                self._staging.release()
                if self._weights:
                    self._weights.release()
                elif self._keeps_addresses and self._model.weights.can_move:
                    self._weights = MovableWeights(self._model.weights.tensors, self._device)
                    self.moves += 1
        cuda.return_unused_memory(self._device)

    def _restore_weights(self) -> None:
        with self._staging.holding_still():
            if self._weights:
                self._weights.restore()
            self._staging.reserve()

    def _fitting_pools(self) -> Pools | None:
        """Collective. What is free must also hold a step, and the weights if they are released."""
        free = cuda.free_bytes(self._device)
        if self._has_pools or free is None or self._rules is None:
            return self.pools if self._has_pools else self._wanted
        away = self._weights.size if self._weights and not self._weights.is_on_device else 0
        room = free - self._rules.footprint.step - away - self._staging.bytes_to_reserve
        room = self._model.parallel.minimum(room, self._device)
        return self._rules.shrunk(self._wanted, self._least, room)

    def _succeeds_everywhere(self, action: Any, *arguments: Any) -> bool:
        has_succeeded = False
        with contextlib.suppress(torch.OutOfMemoryError):
            action(*arguments)
            has_succeeded = True
        return bool(self._model.parallel.minimum(int(has_succeeded), self._device))

    def set_released(self, tags: set[MemoryTag]) -> None:
        """Give back the memory of `tags`, and take all other memory again."""
        self._release(tags)
        has_room = "weights" in tags or self._succeeds_everywhere(self._restore_weights)
        if has_room and "kv_cache" not in tags:
            before, pools = self.pools, self._fitting_pools()
            has_room = pools is not None and self._succeeds_everywhere(self._restore_pools, pools)
            if has_room and before != self.pools != self._wanted:
                tokens = (each.pages * PAGE_SIZE for each in (self.pools, self._wanted))
                log.warning("the free memory holds a KV pool of only %d tokens, not %d", *tokens)
        if not has_room:
            self._release(self.released | tags)
            raise Conflict(NO_ROOM)
        self.released = tags
        cuda.fence(self._device)()  # other threads read the weights on streams of their own

    def resize(self, pools: Pools) -> None:
        """Divide the pools' memory anew. What they held is lost."""
        self._wanted = pools
        self._drop_pools()
        cuda.return_unused_memory(self._device)
        self.pools = self._fitting_pools() or self._least
        self.caches, self._has_pools = self._new_caches(self._model), True

    def switch_weights(self) -> None:
        """An update that was staged on the GPU of a released server stays there for the resume."""
        weights, staging = self._weights, self._staging
        if weights and staging.is_on_spare_memory:
            with contextlib.suppress(torch.OutOfMemoryError):  # it then goes to the host's copy
                weights.restore(will_be_overwritten=not staging.missing())
        has_changes = staging.apply()
        if weights and has_changes:
            weights.note_switch()
