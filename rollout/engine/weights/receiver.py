"""Carry out the commands about weights, on threads beside the step loop."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rollout.checkpoint.quantised import read_widened
from rollout.checkpoint.shared_memory import read_shared
from rollout.checkpoint.tensors import NamedTensors, read_files
from rollout.engine.weights.group import GroupLost, GroupMember
from rollout.engine.weights.staging import Staging
from rollout.errors import InvalidInput
from rollout.protocol import weight_commands
from rollout.protocol.weight_commands import (
    Broadcast,
    Files,
    JoinGroup,
    LoadAdapter,
    Scramble,
    SharedBucket,
    WeightCommand,
)
from rollout.runtime import cuda
from rollout.runtime.system import REST_PER_WORK, lower_thread_priority

SCRAMBLED = 0.0123


@dataclass
class _Membership:
    """A group and its own thread: its calls keep their order, and a stuck one blocks no other."""

    thread: ThreadPoolExecutor
    group: GroupMember | None = None

    def close(self) -> None:
        if group := self.group:
            self.group = None
            group.close()


class Receiver:
    def __init__(
        self,
        staging: Staging,
        load_adapter: Callable[[LoadAdapter, NamedTensors], None],
        timeout: float,
        most_bytes: int,
        rank_in_server: int,
        is_generating: Callable[[], bool],
    ) -> None:
        self._is_generating = is_generating
        self._rank_in_server = rank_in_server
        self._staging = staging
        self._load_adapter = load_adapter
        self._timeout = timeout
        self._most_bytes = most_bytes
        self._in_order, self._any_order = self._threads(1), self._threads(8)
        self._transaction: int | None = None  # the one that is open
        self._memberships: dict[str, _Membership] = {}

    def _threads(self, count: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(count, initializer=self._prepare_thread)

    def _prepare_thread(self) -> None:
        cuda.use_side_stream(self._staging.live.device)
        lower_thread_priority()

    def submit(self, command: WeightCommand) -> Future[Any]:
        """Start a command."""
        match command:
            case weight_commands.OpenStaging(transaction, takes_deltas):
                self._transaction = transaction
                return self._in_order.submit(self._staging.open, transaction, takes_deltas)
            case weight_commands.Stage(transaction, Broadcast() as bucket):
                if member := self._memberships.get(bucket.group):
                    return member.thread.submit(self._stage, member, transaction, bucket)
            case LoadAdapter(source=Broadcast() as bucket):
                if member := self._memberships.get(bucket.group):
                    return member.thread.submit(self._receive_adapter, member, command, bucket)
            case weight_commands.JoinGroup():
                self._leave(command.name)  # a restarted trainer replaces its old group
                member = self._memberships[command.name] = _Membership(self._threads(1))
                return member.thread.submit(self._join, member, command)
            case weight_commands.LeaveGroup(name) if self._leave(name):
                return self._any_order.submit(lambda: None)
        return self._any_order.submit(self._execute, command)

    def _execute(self, command: WeightCommand) -> Any:
        match command:
            case weight_commands.Stage(transaction, Files() | SharedBucket() as source):
                with self._staging.bucket(transaction) as put:
                    for name, tensor in _tensors_of(source, self._staging.live.device):
                        began = time.thread_time()
                        put(name, tensor)
                        if self._staging.live.device.type == "cpu" and self._is_generating():
                            time.sleep(REST_PER_WORK * (time.thread_time() - began))
            case weight_commands.Stage(transaction, Scramble(skipped)):
                with self._staging.bucket(transaction) as put:
                    for name, shape in self._staging.live.full_shapes.items():
                        if not any(part in name for part in skipped):
                            put(name, torch.tensor(SCRAMBLED).expand(shape))
            case LoadAdapter(source=Files(paths)):
                self._load_adapter(command, read_files(paths))
            case LoadAdapter(source=Broadcast(name)):
                raise _no_group(name)
            case weight_commands.TensorDigests():
                return self._staging.tensor_digests()
            case weight_commands.CheckStaged(partial, with_digest, may_lack_buffers):
                return self._staging.check(partial, with_digest, may_lack_buffers)
            case weight_commands.StagedCoverage():
                return self._staging.coverage()
            case weight_commands.Checksum():
                return weight_commands.Digest(self._staging.digest({}))
            case weight_commands.ExportWeights(first, size):
                return self._staging.export(first, size)
            case weight_commands.ReadWeight(name, rows):
                return self._staging.live_rows(name, rows)
            case weight_commands.Stage(_, Broadcast(name)) | weight_commands.LeaveGroup(name):
                raise _no_group(name)

    def _join(self, member: _Membership, command: JoinGroup) -> None:
        member.group = GroupMember(
            command, self._rank_in_server, self._staging.live.device, self._timeout
        )

    def _leave(self, name: str) -> bool:
        if member := self._memberships.pop(name, None):
            member.thread.submit(member.close)
            member.thread.shutdown(wait=False)
        return member is not None

    def _stage(self, member: _Membership, transaction: int | None, bucket: Broadcast) -> None:
        if transaction is None:  # the bucket was refused, and only its sender waits for it
            return self._receive(member, bucket, lambda name, tensor: None)
        with self._staging.bucket(transaction) as put:
            self._receive(member, bucket, put, lambda: self._transaction != transaction)

    def _receive_adapter(
        self, member: _Membership, command: LoadAdapter, bucket: Broadcast
    ) -> None:
        tensors: list[tuple[str, Tensor]] = []
        self._receive(
            member, bucket, lambda name, t: tensors.append((name, t.to("cpu", copy=True)))
        )
        self._load_adapter(command, iter(tensors))

    def _receive(
        self,
        member: _Membership,
        bucket: Broadcast,
        take: Callable[[str, Any], None],
        has_ended: Callable[[], bool] = lambda: False,
    ) -> None:
        """Take the whole bucket even after a bad tensor: the sender would hang otherwise."""
        if member.group is None:
            raise _no_group(bucket.group)
        refusal = None
        try:
            for name, tensor in member.group.receive(bucket, self._most_bytes, has_ended):
                try:
                    if refusal is None:
                        take(name, tensor)
                except InvalidInput as error:
                    refusal = str(error)
        except GroupLost as error:
            refusal = str(error)
            # Closing can take as long as the collective's timeout, so it comes after the answer.
            threading.Thread(target=member.group.close, daemon=True).start()
            member.group = None
        if refusal is not None:
            raise InvalidInput(refusal)


def _tensors_of(source: Files | SharedBucket, device: torch.device) -> NamedTensors:
    if isinstance(source, Files):
        return read_widened(source.paths, source.quantisation)
    return read_shared(source, device)


def _no_group(name: str) -> InvalidInput:
    return InvalidInput(f"group_name: there is no group {name!r}; call /init_weights_update_group")
