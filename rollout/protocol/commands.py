"""What the front end tells an engine's process to do, and what comes back."""

import itertools
from typing import Any, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from rollout.protocol.messages import (
    Grammar,
    InFlight,
    MemoryTag,
    Output,
    PauseMode,
    Request,
    Status,
)
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.settings import Settings


class Command(Struct, tag=True):
    """Something for the engine to do. The comment on each says what it answers, if anything."""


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


class Limit(Command):
    budget: int
    max_running: int


class StartProfile(Command):
    stem: str  # of the trace's path
    steps: int  # 0: until it is stopped
    with_stack: bool
    record_shapes: bool


class StopProfile(Command):
    pass


class Compile(Command):
    """Runs off the step loop."""

    grammar: Grammar
    earlier: list[int]


class Expand(Command):  # Expanded
    """Runs off the step loop."""

    prompt: list[int]
    images: list[bytes]


class DropAdapter(Command):
    key: int


class Switch(Command):  # Switched
    version: str | None
    in_flight: InFlight
    frozen: Literal["recompute", "keep"] | None = None  # for `wait`, if nothing can finish
    interrupted_as: Literal["abort", "length"] = "abort"

    @property
    def may_refuse(self) -> bool:
        return self.in_flight == "wait" and self.frozen is None


class Switched(Struct):
    weight_version: str
    num_interrupted_requests: int
    stall_seconds: float


class Files(Struct, tag=True):
    paths: list[str]
    is_private: bool = False  # written by the front end, so only its node has them


class Uploaded(Struct, tag=True):
    names: list[str]  # of files that came as `Piece`s


class Broadcast(Struct, tag=True):
    group: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    flattened: bool


class WeightCommand(Command):
    """A command that runs off the step loop, while generation goes on."""


class Open(WeightCommand):
    """Empty the staging copy and take buckets of this transaction only, or of none."""

    transaction: int | None


class Stage(WeightCommand):
    transaction: int | None  # None: receive, so that the sender does not hang, and drop
    source: Files | Uploaded | Broadcast


class Share(Struct):
    """A rank's part of the weights' digest, or all ranks' together."""

    digest: int
    unsent: list[str]  # the names that the update leaves as they are

    @property
    def checksum(self) -> str:
        return f"{self.digest:016x}"


class Check(WeightCommand):  # Share, of the weights as they would be
    partial: bool
    with_digest: bool


class Checksum(WeightCommand):  # Share, of the live weights
    pass


class ReadWeight(WeightCommand):  # each rank's first column, and its block of the first rows
    name: str
    rows: int


class LoadAdapter(WeightCommand):
    key: int
    files: Files
    alpha: float
    is_rank_stabilised: bool
    alpha_pattern: dict[str, float]
    checksum: str | None


class JoinGroup(WeightCommand):
    name: str
    address: str
    port: int
    rank_offset: int
    world_size: int
    backend: Literal["nccl", "gloo"]


class LeaveGroup(WeightCommand):
    name: str


class Launch(Command):
    """This and the next three go from rank 0 to the other ranks."""

    plan: bytes  # a list of `Chunk`, which only the engine knows


class Piece(Command):
    name: str
    content: bytes  # to append to that file


class Apply(Command):
    pass


class SetReleased(Command):
    tags: set[MemoryTag]


class Call(Struct):
    id: int | None  # None: no answer is wanted
    command: (
        Start
        | Submit
        | Abort
        | Interrupt
        | Pause
        | Continue
        | Drain
        | Flush
        | Release
        | Restore
        | Relabel
        | Limit
        | StartProfile
        | StopProfile
        | Compile
        | Expand
        | LoadAdapter
        | DropAdapter
        | Switch
        | Open
        | Stage
        | Check
        | Checksum
        | ReadWeight
        | JoinGroup
        | LeaveGroup
        | Launch
        | Piece
        | Apply
        | SetReleased
    )


class Answer(Struct):
    id: int
    value: Any = None
    error: tuple[int, str] | None = None  # HTTP status and message


class Report(Struct):
    """All that the engine says. One with a status also shows that the step loop is alive."""

    outputs: list[Output]
    answers: list[Answer]
    status: Status | None
