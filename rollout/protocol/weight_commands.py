"""Commands about weights and adapters. They run beside the step loop, while generation goes on."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from rollout.protocol.commands import Command
from rollout.protocol.model_spec import Quantisation


class Files(Struct, tag=True):
    paths: list[str]
    is_private: bool = False  # written by the front end, so only its node has them
    quantisation: Quantisation | None = None


class Uploaded(Struct, tag=True):
    names: list[str]  # of files that came as `FilePiece`s


class Broadcast(Struct, tag=True):
    group: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    flattened: bool


class BufferHandle(Struct, frozen=True):
    host: str
    pid: Annotated[int, Meta(ge=1, le=2**31)]
    descriptor: Annotated[int, Meta(ge=0, le=2**31)]
    secret: str
    gpu: str | None = None  # the UUID of the one that the tensors are on


Shape = Annotated[list[Annotated[int, Meta(ge=1, le=2**40)]], Meta(max_length=8)]


class SharedBucket(Struct, tag=True):
    """Tensors that lie end to end in shared memory, once on each host or GPU of the servers."""

    buffers: list[BufferHandle]
    dtype: str
    shapes: dict[str, Shape]


class WeightCommand(Command):
    """Every rank carries it out, on its own shard of the weights."""


class OpenStaging(WeightCommand):
    """Empty the staging copy and take buckets of this transaction only, or of none."""

    transaction: int | None
    takes_deltas: bool = False


class Scramble(Struct, tag=True):
    """A value that no trained model has, for all tensors but those whose names contain these."""

    skipped: list[str]


class Stage(WeightCommand):
    # None: receive the bucket so that its sender does not hang, and drop it.
    transaction: int | None
    source: Files | Uploaded | Broadcast | SharedBucket | Scramble


class Digest(Struct):
    """What one rank adds to the weights' checksum, or the sum over all ranks."""

    digest: int

    @property
    def checksum(self) -> str:
        return f"{self.digest:016x}"


class CheckStaged(WeightCommand):  # Digest, of the weights as they would be
    partial: bool
    with_digest: bool
    may_lack_buffers: bool  # the routers' biases, which `named_parameters` leaves out


class Coverage(Struct):
    missing: list[str]  # the tensors that have yet to be staged
    is_remainder: bool  # of the last update: tensors that we skip, or its tied pair's other name


class StagedCoverage(WeightCommand):  # Coverage
    pass


class Checksum(WeightCommand):  # Digest, of the live weights
    pass


class TensorDigests(WeightCommand):  # each live tensor's part of the checksum, by name
    pass


class ReadWeight(WeightCommand):  # each rank's first column, and its block of the first rows
    name: str
    rows: int


class WeightPiece(Struct):
    name: str
    dtype: str
    full_shape: list[int]
    first_row: int
    first_column: int
    rows: int
    content: bytes


class ExportWeights(WeightCommand):  # all ranks' pieces of the next tensors, up to so many bytes
    first: int
    size: int


class LoadAdapter(WeightCommand):
    key: int
    source: Files | Broadcast
    alpha: float | None  # None: as the rank
    is_rank_stabilised: bool
    module_alphas: dict[str, float]  # in place of `alpha`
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
