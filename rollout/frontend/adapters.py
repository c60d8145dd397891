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
from rollout.protocol.messages import AdapterRef
from rollout.protocol.weight_commands import Files


@dataclass
class _Loaded:
    ref: AdapterRef
    is_pinned: bool


class AdapterRegistry:
    def __init__(self, engine: Replicas, requests: LiveRequests, most: int) -> None:
        self.default: str | None = None  # serves the requests that name none; a switch sets it
        self._engine = engine
        self._requests = requests
        self._most = most
        self._keys = itertools.count(1)  # never reused, since they also key the prefix cache
        self._named: dict[str, _Loaded] = {}  # the least recently used first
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
    def making_default(self, name: str | None) -> Iterator[int]:
        """Wraps a switch, and gives it the adapter's key, or 0 for none."""
        self.require_loaded(name)
        self._next_default = name
        try:
            yield self._named[name].ref.key if name else 0
            self.default = name
        finally:
            self._next_default = None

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
        files: Files,
        config: PeftConfig,
        *,
        pinned: bool,
        weight_version: str | None,
        checksum: str | None,
    ) -> None:
        """A name that is loaded again is replaced. Requests in flight keep what they have."""
        async with self._loading:
            others = [other for other, a in self._named.items() if a.is_pinned and other != name]
            if len(others) >= self._most:
                raise InvalidInput(f"{self._most} adapters are pinned (--max-loaded-loras)")
            ref = AdapterRef(next(self._keys), weight_version)
            scaling = config.lora_alpha, config.use_rslora, config.alpha_pattern
            try:
                await self._engine.call(
                    weight_commands.LoadAdapter(ref.key, files, *scaling, checksum)
                )
                self._require_not_default(name)
            except RolloutError:
                self._unnamed.add(ref.key)  # some ranks may have it
                raise
            self.unload(name, must_exist=False)
            self._named[name] = _Loaded(ref, pinned)
            self._evict()

    def _evict(self) -> None:
        """The newest two stay: a trainer requests the older until all servers have the newer."""
        newest = sorted(each.ref.key for each in self._named.values())[-2:]
        needed = self._in_use() | set(newest)
        for name, each in list(self._named.items()):
            if len(self._named) > self._most and not each.is_pinned and each.ref.key not in needed:
                self.unload(name)

    def unload(self, name: str, must_exist: bool = True) -> None:
        self._require_not_default(name)
        if name in self._named:
            self._unnamed.add(self._named.pop(name).ref.key)
        elif must_exist:
            raise InvalidInput(f"lora_name: no adapter {name!r} is loaded")
        for key in self._unnamed - self._in_use():
            self._engine.send(commands.DropAdapter(key))
            self._unnamed.remove(key)
