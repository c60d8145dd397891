"""Rank 0's side of tensor parallelism: it schedules, and the other ranks repeat what it does."""

import itertools
import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
import zmq

from rollout.engine.process.channel import in_background, new_socket
from rollout.engine.process.rendezvous import Rendezvous
from rollout.engine.scheduling.core import StepRunner
from rollout.engine.scheduling.plan import Chunk, ChunkResult
from rollout.protocol import commands, rank_commands, weight_commands
from rollout.protocol.calls import Report, UnansweredCalls
from rollout.protocol.commands import AdapterChanges, Command
from rollout.protocol.messages import MemoryTag, Placement
from rollout.protocol.weight_commands import Digest, WeightCommand
from rollout.runtime.gpu_memory.plan import Pools

PIECE_BYTES = 2**20


class _Follower:
    """Rank 0's channel to one other rank."""

    def __init__(
        self, rank: int, is_remote: bool, placement: Placement, rendezvous: Rendezvous
    ) -> None:
        self._is_remote = is_remote
        self._uploader = ThreadPoolExecutor(1)
        self._calls, reports = new_socket(zmq.PUSH, f"rank {rank}"), new_socket(zmq.PULL)
        host = f"[{rendezvous.address}]" if ":" in rendezvous.address else rendezvous.address
        for name, socket in (("calls", self._calls), ("reports", reports)):
            socket.ipv6 = ":" in rendezvous.address
            socket.bind(
                f"tcp://{host}:*" if is_remote else f"ipc://{placement.folder}/{name}{rank}"
            )
            rendezvous.store.set(f"{name}/{rank}", socket.getsockopt_string(zmq.LAST_ENDPOINT))
        self._sending = threading.Lock()
        self._unanswered = UnansweredCalls()
        in_background(partial(self._read, reports))

    def send(self, command: Command, answer: Future[Any] | None = None) -> None:
        with self._sending:
            self._calls.send(self._unanswered.encode(command, answer))

    def call(self, command: Command) -> Future[Any]:
        self.send(command, answer := Future[Any]())
        return answer

    def repeat(self, command: WeightCommand) -> Future[Any]:
        match command:
            case weight_commands.Stage(
                transaction, weight_commands.Files(paths, is_private=True)
            ) if self._is_remote:
                return self._uploader.submit(self._upload, transaction, paths)
        return self.call(command)

    def _upload(self, transaction: int | None, paths: list[str]) -> None:
        """Another node cannot read our files. Small pieces let plans and pings pass between."""
        names = [uuid.uuid4().hex + ".safetensors" for _ in paths]
        for path, name in zip(paths, names, strict=True):
            with open(path, "rb") as file:
                while piece := file.read(PIECE_BYTES):
                    self.call(rank_commands.FilePiece(name, piece)).result()
        self.call(weight_commands.Stage(transaction, weight_commands.Uploaded(names))).result()

    def _read(self, reports: zmq.Socket[bytes]) -> None:
        while True:
            self._unanswered.resolve(msgspec.msgpack.decode(reports.recv(), type=Report).answers)


class Followers:
    """All ranks of a replica but rank 0."""

    def __init__(self, placement: Placement, rendezvous: Rendezvous, nodes: int) -> None:
        per_node = placement.ranks // nodes
        self._followers = [
            _Follower(r, r >= per_node, placement, rendezvous) for r in range(1, placement.ranks)
        ]

    def send(self, command: Command) -> None:
        for follower in self._followers:
            follower.send(command)

    def call(self, command: Command) -> list[Future[Any]]:
        return [follower.call(command) for follower in self._followers]

    def repeat(self, command: WeightCommand, own: Future[Any]) -> Future[Any]:
        """Send all ranks a command that rank 0 has started as `own`, and combine their answers."""
        answers = [own, *(follower.repeat(command) for follower in self._followers)]
        done: Future[Any] = Future()
        arrivals = itertools.count(1)

        def note(_: Future[Any]) -> None:
            if next(arrivals) == len(answers):
                try:
                    done.set_result(_combine(command, [answer.result() for answer in answers]))
                except Exception as error:
                    done.set_exception(error)

        for answer in answers:
            answer.add_done_callback(note)
        return done


def _combine(command: WeightCommand, answers: list[Any]) -> Any:
    if isinstance(command, weight_commands.CheckStaged | weight_commands.Checksum):
        digests = [msgspec.convert(answer, Digest) for answer in answers]
        return Digest(sum(each.digest for each in digests) % 2**64)
    if isinstance(command, weight_commands.StagedCoverage):
        ranks = [msgspec.convert(answer, weight_commands.Coverage) for answer in answers]
        return weight_commands.Coverage(ranks[0].missing, all(x.is_remainder for x in ranks))
    if isinstance(command, weight_commands.TensorDigests):
        return {name: sum(each[name] for each in answers) % 2**64 for name in answers[0]}
    if isinstance(command, weight_commands.ReadWeight | weight_commands.ExportWeights):
        return [block for blocks in answers for block in blocks]
    return None


class TensorParallelRunner:
    """Wraps rank 0's runner, and makes the other ranks repeat each of its calls."""

    def __init__(self, own: StepRunner, followers: Followers) -> None:
        self._own = own
        self._followers = followers

    def launch(self, plan: list[Chunk]) -> Any:
        self._followers.send(rank_commands.RunPlan(msgspec.msgpack.encode(plan)))
        return self._own.launch(plan)

    def collect(self, launched: Any) -> list[ChunkResult]:
        return self._own.collect(launched)

    def switch_weights(self, adapters: AdapterChanges) -> None:
        others = self._followers.call(rank_commands.SwitchWeights(adapters))
        self._own.switch_weights(adapters)
        for other in others:
            other.result()

    def drop_adapter(self, key: int) -> None:
        self._followers.send(commands.DropAdapter(key))
        self._own.drop_adapter(key)

    def set_released(self, tags: set[MemoryTag]) -> Pools | None:
        others = self._followers.call(rank_commands.SetReleased(tags))
        pools = self._own.set_released(tags)
        for other in others:
            other.result()
        return pools

    def resize(self, pools: Pools) -> Pools:
        self._followers.send(rank_commands.Resize(*pools))
        return self._own.resize(pools)
