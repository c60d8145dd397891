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
from rollout.engine.process.rendezvous import Meeting
from rollout.engine.scheduling.core import Device
from rollout.engine.scheduling.plan import Chunk, ChunkResult
from rollout.protocol import commands, rank_commands, weight_commands
from rollout.protocol.calls import Report, UnansweredCalls
from rollout.protocol.commands import Command
from rollout.protocol.messages import MemoryTag, Place
from rollout.protocol.weight_commands import Share, WeightCommand

PIECE_BYTES = 2**20


class _Follower:
    def __init__(self, rank: int, is_remote: bool, place: Place, meeting: Meeting) -> None:
        self._is_remote, self._uploader = is_remote, ThreadPoolExecutor(1)
        self._calls, reports = new_socket(zmq.PUSH, f"rank {rank}"), new_socket(zmq.PULL)
        host = f"[{meeting.address}]" if ":" in meeting.address else meeting.address
        for name, socket in (("calls", self._calls), ("reports", reports)):
            socket.ipv6 = ":" in meeting.address
            socket.bind(f"tcp://{host}:*" if is_remote else f"ipc://{place.folder}/{name}{rank}")
            meeting.store.set(f"{name}/{rank}", socket.getsockopt_string(zmq.LAST_ENDPOINT))
        self._sending = threading.Lock()
        self._unanswered = UnansweredCalls()
        in_background(partial(self._read, reports))

    def send(self, command: Command, answer: Future[Any] | None = None) -> None:
        with self._sending:
            self._calls.send(self._unanswered.encode(command, answer))

    def call(self, command: Command) -> Future[Any]:
        self.send(command, answer := Future[Any]())
        return answer

    def share(self, command: WeightCommand) -> Future[Any]:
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
                    self.call(rank_commands.Piece(name, piece)).result()
        self.call(weight_commands.Stage(transaction, weight_commands.Uploaded(names))).result()

    def _read(self, reports: zmq.Socket[bytes]) -> None:
        while True:
            self._unanswered.resolve(msgspec.msgpack.decode(reports.recv(), type=Report).answers)


class Team:
    def __init__(self, place: Place, meeting: Meeting, nodes: int) -> None:
        per_node = place.ranks // nodes
        self._followers = [
            _Follower(r, r >= per_node, place, meeting) for r in range(1, place.ranks)
        ]

    def send(self, command: Command) -> None:
        for follower in self._followers:
            follower.send(command)

    def call(self, command: Command) -> list[Future[Any]]:
        return [follower.call(command) for follower in self._followers]

    def share(self, command: WeightCommand, own: Future[Any]) -> Future[Any]:
        """Have every rank do what this one does. The answer waits for all, and any may refuse."""
        parts = [own, *(follower.share(command) for follower in self._followers)]
        done: Future[Any] = Future()
        arrivals = itertools.count(1)

        def note(_: Future[Any]) -> None:
            if next(arrivals) == len(parts):
                try:
                    done.set_result(_combine(command, [part.result() for part in parts]))
                except Exception as error:
                    done.set_exception(error)

        for part in parts:
            part.add_done_callback(note)
        return done


def _combine(command: WeightCommand, answers: list[Any]) -> Any:
    if isinstance(command, weight_commands.Check | weight_commands.Checksum):
        shares = [msgspec.convert(answer, Share) for answer in answers]
        return Share(sum(share.digest for share in shares) % 2**64, shares[0].unsent)
    if isinstance(command, weight_commands.ReadWeight):
        return [block for blocks in answers for block in blocks]
    return None


class TeamRunner:
    """A runner whose every action is also the other ranks'."""

    def __init__(self, own: Device, team: Team) -> None:
        self._own, self._team = own, team

    def launch(self, plan: list[Chunk]) -> Any:
        self._team.send(rank_commands.Launch(msgspec.msgpack.encode(plan)))
        return self._own.launch(plan)

    def collect(self, launched: Any) -> list[ChunkResult]:
        return self._own.collect(launched)

    def switch_weights(self) -> None:
        others = self._team.call(rank_commands.Apply())
        self._own.switch_weights()
        for other in others:
            other.result()

    def drop_adapter(self, key: int) -> None:
        self._team.send(commands.DropAdapter(key))
        self._own.drop_adapter(key)

    def set_released(self, tags: set[MemoryTag]) -> None:
        others = self._team.call(rank_commands.SetReleased(tags))
        self._own.set_released(tags)
        for other in others:
            other.result()
