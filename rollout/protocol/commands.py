"""Commands from the front end to an engine's step loop.

Where a command has an answer, a comment beside its name says what that is.
"""

import itertools
from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from rollout.protocol.messages import (
    Grammar,
    InFlight,
    MemoryTag,
    PauseMode,
    Request,
)
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.replay import Numerics
from rollout.protocol.settings import Settings


class Command(Struct, tag=True):
    """Something for an engine's process to do. `calls.py` carries every subclass of this."""


class Start(Command):  # Started
    settings: Settings
    spec: ModelSpec
    files: list[str]
    tokenizer_json: str | None


class Started(Struct):
    device: str
    kernels: str
    is_asynchronous: bool
    token_budget: int
    pages: int
    update_bytes: int  # the most in one upload or broadcast
    gpus: list[str]  # this node's, as NCCL tells them apart
    numerics: Numerics
    ties_head: bool = False  # not if the checkpoint has its own head, whatever its config says
    side_rows: int = 0  # recurrent states, or pages of the windowed layers
    weight_staging: str = "host"


class Submit(Command):
    """Samples that differ only in key and seed travel, and lie in memory, as one request."""

    groups: list[tuple[Request, list[tuple[int, int]]]]

    @classmethod
    def of(cls, requests: list[Request]) -> Self:
        runs = itertools.groupby(requests, lambda request: replace(request, key=0, seed=0))
        return cls([(shared, [(each.key, each.seed) for each in run]) for shared, run in runs])

    @property
    def requests(self) -> list[Request]:
        return [
            replace(shared, key=key, seed=seed) for shared, own in self.groups for key, seed in own
        ]


class Abort(Command):
    keys: list[int]


class Interrupt(Command):  # the number of requests ended
    pass


class Pause(Command):  # the number of requests ended
    mode: PauseMode


class Continue(Command):
    pass


class Drain(Command):
    pass


class Flush(Command):
    pass


class Release(Command):
    tags: list[MemoryTag]


class Restore(Command):
    tags: list[MemoryTag]


class Relabel(Command):
    version: str
    interrupt: bool


class SetLimits(Command):
    budget: int
    max_running: int


class StartProfile(Command):
    stem: str  # of the trace's path
    steps: int  # 0: until it is stopped
    with_stack: bool
    record_shapes: bool


class StopProfile(Command):
    pass


class CompileGrammar(Command):
    """Runs off the step loop."""

    grammar: Grammar
    earlier: list[int]


class ExpandImages(Command):  # ExpandedPrompt
    """Runs off the step loop."""

    prompt: list[int]
    images: list[bytes]


class DropAdapter(Command):
    key: int


class AdapterChanges(Struct, frozen=True):
    default: int = 0  # the key of the adapter for requests that name none, or 0
    replaced: dict[int, int] = {}  # each key takes over the weights that were loaded under another


class Switch(Command):  # Switched
    version: str | None
    in_flight: InFlight
    frozen: Literal["recompute", "keep"] | None = None  # what `wait` does with paused requests
    interrupted_as: Literal["abort", "length"] = "abort"
    adapters: AdapterChanges = AdapterChanges()
    changes_base: bool = True  # otherwise nothing is staged

    @property
    def may_refuse(self) -> bool:
        return self.in_flight == "wait" and self.frozen is None


class Switched(Struct):
    weight_version: str
    num_interrupted_requests: int
    stall_seconds: float = 0.0  # the front end adds it, from `AwaitStall`


class AwaitStall(Command):  # float: the last switch's stall, once its samples have gone on
    pass
