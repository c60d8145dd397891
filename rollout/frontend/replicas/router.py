"""Which replica takes a request: by shared prefix, as far as the load allows."""

from collections import OrderedDict
from dataclasses import dataclass

from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.messages import Request

TOLERATED_LOAD = 1.25  # times the least loaded replica's, for the sake of a cached prefix


@dataclass(slots=True)
class _PromptGroup:
    """The requests in flight with one prompt."""

    prompt: int
    replica: int
    size: int = 0


def _prefix_hashes(prompt: list[int]) -> list[int]:
    hashes = [0]
    for end in range(PAGE_SIZE, len(prompt) + 1, PAGE_SIZE):
        hashes.append(hash((hashes[-1], *prompt[end - PAGE_SIZE : end])))
    return hashes[1:]


class Router:
    """It only estimates what each replica has cached. A wrong guess costs time, not exactness."""

    def __init__(self, replicas: int, pages: int, batch: int) -> None:
        self.loads = [0] * replicas
        self._pages = pages
        self._batch = batch
        self._seen = [OrderedDict[int, None]() for _ in range(replicas)]  # oldest first
        self._groups: dict[int, _PromptGroup] = {}
        self._routes: dict[int, tuple[int, _PromptGroup]] = {}

    def route(self, request: Request) -> int:
        prompt = hash((request.adapter, *(each.data for each in request.images), *request.prompt))
        group = self._groups.get(prompt)
        # A group stays together until that would leave a whole batch's room unused elsewhere.
        if group is None or self.loads[group.replica] - min(self.loads) >= self._batch:
            group = self._groups.setdefault(prompt, _PromptGroup(prompt, 0))
            group.replica = self._choose(_prefix_hashes(request.prompt))
        group.size += 1
        replica = group.replica if request.replica is None else request.replica
        self.loads[replica] += 1
        self._routes[request.key] = replica, group
        return replica

    def _choose(self, hashes: list[int]) -> int:
        least = min(self.loads)
        most = min(least * TOLERATED_LOAD, least + self._batch - 1)
        replica = min(
            (replica for replica, load in enumerate(self.loads) if load <= most),
            key=lambda r: (-sum(each in self._seen[r] for each in hashes), self.loads[r]),
        )
        seen = self._seen[replica]
        for each in reversed(hashes):  # a prefix outlasts its continuations, as in the cache
            seen[each] = None
            seen.move_to_end(each)
        while len(seen) > self._pages:
            seen.popitem(last=False)
        return replica

    def replica_of(self, key: int) -> int:
        return self._routes[key][0]

    def finish(self, key: int) -> None:
        replica, group = self._routes.pop(key)
        self.loads[replica] -= 1
        group.size -= 1
        if not group.size:
            del self._groups[group.prompt]
