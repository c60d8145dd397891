"""Several replicas as one engine: a request goes to one, any other command to all."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct, convert
from msgspec.structs import astuple, replace

from rollout.errors import Conflict, RolloutError
from rollout.frontend.replicas.process import EngineProcess
from rollout.frontend.replicas.router import Router
from rollout.protocol import commands, messages
from rollout.protocol.commands import Switched
from rollout.protocol.messages import Output, Status
from rollout.protocol.settings import Settings

Counts = TypeVar("Counts", bound=Struct)


def _add(counts: list[Counts]) -> Counts:
    return type(counts[0])(*map(sum, zip(*map(astuple, counts), strict=True)))


class Replicas:
    def __init__(self, settings: Settings, on_output: Callable[[Output], None]) -> None:
        self._settings = settings
        self._on_output = on_output
        self._router: Router | None = None
        self.each = [EngineProcess(settings, r, self._absorb) for r in range(settings.dp_size)]
        self.folder = self.each[0].folder
        self.stopped: asyncio.Future[str] = asyncio.Future()  # with the reason
        for replica in self.each:
            replica.stopped.add_done_callback(lambda done: self.stop(done.result()))

    async def start(self, command: commands.Start) -> commands.Started:
        answers = await asyncio.gather(*(replica.call(command) for replica in self.each))
        started = min((convert(each, commands.Started) for each in answers), key=lambda s: s.pages)
        if len(self.each) > 1:
            self._router = Router(
                len(self.each), started.pages, self._settings.max_running_requests
            )
        return started

    def stop(self, reason: str) -> None:
        if not self.stopped.done():
            self.stopped.set_result(reason)
        for replica in self.each:
            replica.stop(reason)

    def _absorb(self, output: Output) -> None:
        if self._router and output.finish:
            self._router.finish(output.key)
        self._on_output(output)

    @property
    def status(self) -> Status:
        """The version is that of the replica that switches last."""
        each = [replica.status for replica in self.each]
        oldest = min(each, key=lambda status: status.totals.switches)
        return replace(
            oldest,
            running=sum(status.running for status in each),
            queued=sum(status.queued for status in each),
            held=sum(status.held for status in each),
            pages=_add([status.pages for status in each]),
            totals=replace(_add([s.totals for s in each]), switches=oldest.totals.switches),
        )

    def replica_of(self, key: int) -> int:
        """Which replica has this unfinished request."""
        return self._router.replica_of(key) if self._router else 0

    def send(self, command: commands.Command) -> None:
        if self._router and isinstance(command, commands.Submit):
            by_replica = defaultdict(list)
            for request in command.requests:
                by_replica[self._router.route(request)].append(request)
            for index, requests in by_replica.items():
                self.each[index].send(commands.Submit.of(requests))
        else:
            for replica in self.each:
                replica.send(command)

    def call(self, command: commands.Command) -> asyncio.Future[Any]:
        """Sends at once, so commands keep their order. Answers when every replica has."""
        if len(self.each) == 1:
            return self.each[0].call(command)
        before = self.status
        is_frozen = before.paused_since is not None and before.running + before.queued > 0
        if isinstance(command, commands.Switch) and is_frozen and command.may_refuse:
            raise Conflict(messages.FROZEN)
        answers = asyncio.gather(*(r.call(command) for r in self.each), return_exceptions=True)
        return asyncio.ensure_future(self._combine(command, answers, before))

    async def _combine(
        self, command: commands.Command, awaited: asyncio.Future[list[Any]], before: Status
    ) -> Any:
        answers = await awaited
        if isinstance(command, commands.Switch) and not all(
            isinstance(a, Conflict) for a in answers
        ):
            # A pause came while some were still waiting. The others have switched: so must these.
            forced = replace(command, frozen="recompute")
            answers = [
                await replica.call(forced) if isinstance(answer, Conflict) else answer
                for replica, answer in zip(self.each, answers, strict=True)
            ]
        if error := next((answer for answer in answers if isinstance(answer, BaseException)), None):
            if isinstance(command, commands.Release):
                await self.call(
                    commands.Restore([t for t in command.tags if t not in before.released])
                )
            raise error
        match command:
            case commands.Interrupt() | commands.Pause():
                return sum(answers)
            case commands.Switch():
                each = [convert(answer, Switched) for answer in answers]
                interrupted = sum(one.num_interrupted_requests for one in each)
                return Switched(each[0].weight_version, interrupted)
            case commands.AwaitStall():
                return max(answers)
        if any(answer != answers[0] for answer in answers):
            raise RolloutError("the replicas hold different weights")
        return answers[0]
