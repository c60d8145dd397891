"""Commands that only go from rank 0 to the other ranks of its replica."""

from rollout.protocol.commands import AdapterChanges, Command
from rollout.protocol.messages import MemoryTag


class RunPlan(Command):
    plan: bytes  # a list of `Chunk`, which only the engine knows


class FilePiece(Command):
    name: str
    content: bytes  # to append to that file


class SwitchWeights(Command):
    adapters: AdapterChanges


class SetReleased(Command):
    tags: set[MemoryTag]


class Resize(Command):
    pages: int
    side_rows: int
