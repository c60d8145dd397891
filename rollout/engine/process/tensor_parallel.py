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
from rollout.errors import error_for
from rollout.protocol import commands
from rollout.protocol.commands import Call, Report, Share, WeightCommand
from rollout.protocol.messages import MemoryTag, Place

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
        self._ids, self._sending = itertools.count(), threading.Lock()
        self._awaited: dict[int, Future[Any]] = {}
        in_background(partial(self._read, reports))

    def send(self, data: bytes) -> None:
        with self._sending:
            self._calls.send(data)

    def call(self, command: Any) -> Future[Any]:
        answer = self._awaited[number := next(self._ids)] = Future()
        self.send(msgspec.msgpack.encode(Call(number, command)))
        return answer

    def share(self, command: WeightCommand) -> Future[Any]:
        match command:
            case commands.Stage(transaction, commands.Files(paths, is_private=True)) if (
                self._is_remote
            ):
                return self._uploader.submit(self._upload, transaction, paths)
        return self.call(command)

    def _upload(self, transaction: int | None, paths: list[str]) -> None:
        """Another node cannot read our files. Small pieces let plans and pings pass between."""
        names = [uuid.uuid4().hex + ".safetensors" for _ in paths]
        for path, name in zip(paths, names, strict=True):
            with open(path, "rb") as file:
                while piece := file.read(PIECE_BYTES):
                    self.call(commands.Piece(name, piece)).result()
        self.call(commands.Stage(transaction, commands.Uploaded(names))).result()

    def _read(self, reports: zmq.Socket[bytes]) -> None:
        while True:
            for answer in msgspec.msgpack.decode(reports.recv(), type=Report).answers:
                awaited = self._awaited.pop(answer.id)
                if answer.error:
                    awaited.set_exception(error_for(*answer.error))
                else:
                    awaited.set_result(answer.value)


class Team:
    def __init__(self, place: Place, meeting: Meeting, nodes: int) -> None:
        per_node = place.ranks // nodes
        self._followers = [
            _Follower(r, r >= per_node, place, meeting) for r in range(1, place.ranks)
        ]

    def send(self, command: Any) -> None:
        data = msgspec.msgpack.encode(Call(None, command))
        for follower in self._followers:
            follower.send(data)

    def call(self, command: Any) -> list[Future[Any]]:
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
    if isinstance(command, commands.Check | commands.Checksum):
        shares = [msgspec.convert(answer, Share) for answer in answers]
        return Share(sum(share.digest for share in shares) % 2**64, shares[0].unsent)
    if isinstance(command, commands.ReadWeight):
        return [block for blocks in answers for block in blocks]
    return None


class TeamRunner:
    """A runner whose every action is also the other ranks'."""

    def __init__(self, own: Device, team: Team) -> None:
        self._own, self._team = own, team

    def launch(self, plan: list[Chunk]) -> Any:
        self._team.send(commands.Launch(msgspec.msgpack.encode(plan)))
        return self._own.launch(plan)

    def collect(self, launched: Any) -> list[ChunkResult]:
        return self._own.collect(launched)

    def switch_weights(self) -> None:
        others = self._team.call(commands.Apply())
        self._own.switch_weights()
        for other in others:
            other.result()

    def drop_adapter(self, key: int) -> None:
        self._team.send(commands.DropAdapter(key))
        self._own.drop_adapter(key)

    def set_released(self, tags: set[MemoryTag]) -> None:
        others = self._team.call(commands.SetReleased(tags))
        self._own.set_released(tags)
        for other in others:
            other.result()
