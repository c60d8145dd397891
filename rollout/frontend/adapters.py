"""LoRA adapters by name. AReaL loads a new name at every step, so idle ones are evicted."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rollout.checkpoint.peft import PeftConfig
from rollout.errors import InvalidInput, RolloutError
from rollout.frontend.replicas.engine import Replicas
from rollout.frontend.requests import LiveRequests
from rollout.protocol import commands, weight_commands
from rollout.protocol.commands import AdapterChanges
from rollout.protocol.messages import AdapterRef
from rollout.protocol.weight_commands import Broadcast, Files


@dataclass
class LoadedAdapter:
    ref: AdapterRef
    is_pinned: bool


# What a transaction changes: each name's new adapter, or None to unload it.
StagedAdapters = dict[str, LoadedAdapter | None]


class AdapterRegistry:
    def __init__(self, engine: Replicas, requests: LiveRequests, most: int) -> None:
        self.default: str | None = None  # serves the requests that name none; a switch sets it
        self._engine = engine
        self._requests = requests
        self._most = most
        self._keys = itertools.count(1)  # never reused, since they also key the prefix cache
        self._named: dict[str, LoadedAdapter] = {}  # the least recently used first
        self._unnamed: set[int] = set()  # unloaded or replaced, while requests may still use them
        self._reserved = Counter[int]()
        self._next_default: str | None = None
        self._loading = asyncio.Lock()

    @property
    def names(self) -> list[str]:
        return list(self._named)

    @contextlib.contextmanager
    def reserve(self, names: set[str]) -> Iterator[dict[str, AdapterRef]]:
        """Keep these adapters on the engine until the block has submitted their requests."""
        for name in sorted(names):
            if name not in self._named:
                raise InvalidInput(f"lora_path: no adapter {name!r} is loaded")
            self._named[name] = self._named.pop(name)
        refs = {name: self._named[name].ref for name in names}
        keys = Counter(ref.key for ref in refs.values())
        self._reserved += keys
        try:
            yield refs
        finally:
            self._reserved -= keys

    def require_loaded(self, name: str | None) -> None:
        if name is not None and name not in self._named:
            raise InvalidInput(f"default_lora: no adapter {name!r} is loaded")

    @contextlib.contextmanager
    def switching(self, default: str | None, staged: StagedAdapters) -> Iterator[AdapterChanges]:
        """Wraps a switch, and gives it the changes to make.

        A name that is loaded again keeps its key, so that requests in flight go on with the new
        weights, whose version they will carry. One with a version of its own is left to them.
        """
        self.require_loaded(default)
        in_place = {
            name: new
            for name, new in staged.items()
            if new
            and name in self._named
            and not (new.ref.version or self._named[name].ref.version)
        }
        replaced = {self._named[name].ref.key: new.ref.key for name, new in in_place.items()}
        try:
            with self.reserve(set(in_place)):
                self._next_default = default
                yield AdapterChanges(self._named[default].ref.key if default else 0, replaced)
        finally:
            self._next_default = None
        self.default = default
        while staged:
            name, new = staged.popitem()
            if new and name in in_place and name in self._named:
                self._named[name].is_pinned = new.is_pinned
            elif name not in in_place:
                self._set(name, new)

    def discard(self, staged: StagedAdapters) -> None:
        while staged:
            self._retire(staged.popitem()[1])

    def _require_not_default(self, name: str) -> None:
        if name in (self.default, self._next_default):
            raise InvalidInput(
                f"lora_name: {name!r} is the default adapter, which only an update can replace"
            )

    def _in_use(self) -> set[int]:
        defaults = {
            self._named[name].ref.key for name in (self.default, self._next_default) if name
        }
        return self._requests.adapters() | self._reserved.keys() | defaults

    async def load(
        self,
        name: str,
        source: Files | Broadcast,
        config: PeftConfig,
        *,
        pinned: bool,
        weight_version: str | None,
        checksum: str | None,
    ) -> LoadedAdapter:
        """Bring an adapter onto the engine. It is `put` under its name afterwards."""
        ref = AdapterRef(next(self._keys), weight_version)
        scaling = config.lora_alpha, config.use_rslora, config.alpha_pattern
        try:
            async with self._loading:
                await self._engine.call(
                    weight_commands.LoadAdapter(ref.key, source, *scaling, checksum)
                )
            others = [other for other, a in self._named.items() if a.is_pinned and other != name]
            if len(others) >= self._most:
                raise InvalidInput(f"{self._most} adapters are pinned (--max-loaded-loras)")
            self._require_not_default(name)
        except RolloutError:
            self._unnamed.add(ref.key)  # some ranks may have it
            raise
        return LoadedAdapter(ref, pinned)

    def put(self, name: str, new: LoadedAdapter | None, staged: StagedAdapters | None) -> None:
        """Replace a name's adapter, or with None unload it: now, or with a transaction's switch."""
        self._require_not_default(name)
        if new is None and name not in self._named and not (staged or {}).get(name):
            raise InvalidInput(f"lora_name: no adapter {name!r} is loaded")
        if staged is None:
            self._set(name, new)
        else:
            self._retire(staged.get(name))
            staged[name] = new

    def _set(self, name: str, new: LoadedAdapter | None) -> None:
        """Requests in flight keep what they have."""
        self._retire(self._named.pop(name, None))
        if new:
            self._named[name] = new
            self._evict()

    def _evict(self) -> None:
        """The newest two stay: a trainer requests the older until all servers have the newer."""
        newest = sorted(each.ref.key for each in self._named.values())[-2:]
        needed = self._in_use() | set(newest)
        for name, each in list(self._named.items()):
            if len(self._named) > self._most and not each.is_pinned and each.ref.key not in needed:
                self._set(name, None)

    def _retire(self, adapter: LoadedAdapter | None) -> None:
        """Drop it from the engine, now or once its requests have ended."""
        self._unnamed |= {adapter.ref.key} if adapter else set()
        for key in self._unnamed - self._in_use():
            self._engine.send(commands.DropAdapter(key))
            self._unnamed.remove(key)
