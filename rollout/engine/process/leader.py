"""Rank 0 of a replica: the step loop, and the front end's commands.

One thread receives. It queues commands for the step loop, and hands those about weights to
threads of their own, so that neither kind waits behind the other.
"""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn

from msgspec.structs import replace

from rollout.engine.process import startup
from rollout.engine.process.channel import Channel, answers_to, in_background
from rollout.engine.process.profiler import Profiler
from rollout.engine.process.rendezvous import Rendezvous
from rollout.engine.process.tensor_parallel import Followers, TensorParallelRunner
from rollout.engine.scheduling.core import EngineCore
from rollout.engine.scheduling.grammars import STACK_BYTES
from rollout.engine.weights.receiver import Receiver
from rollout.errors import RolloutError
from rollout.protocol import commands
from rollout.protocol.calls import Answer, Call, Report
from rollout.protocol.commands import Command
from rollout.protocol.messages import Placement, addresses
from rollout.protocol.weight_commands import Broadcast, LoadAdapter, Stage, WeightCommand
from rollout.runtime.system import freeze_startup_objects, lower_thread_priority

STATUS_SECONDS = 0.05  # between reports while steps have nothing else to say
HEARTBEAT_SECONDS = 1.0


def _execute(core: EngineCore, profiler: Profiler, command: Command) -> Any:
    match command:
        case commands.Submit():
            return core.submit(command.requests)
        case commands.Abort(keys):
            return core.abort(keys)
        case commands.Interrupt():
            return core.interrupt()
        case commands.Pause(mode):
            return core.pause(mode)
        case commands.Continue():
            return core.unpause()
        case commands.Drain():
            return core.drain()
        case commands.Flush():
            return core.flush()
        case commands.Release(tags):
            return core.release(tags)
        case commands.Restore(tags):
            return core.restore(tags)
        case commands.Relabel(version, interrupt):
            return core.relabel(version, interrupt)
        case commands.Switch():
            return core.switch(command)
        case commands.AwaitStall():
            return core.stall.seconds
        case commands.SetLimits(budget, max_running):
            core.scheduler.budget, core.scheduler.max_running = budget, max_running
            return None
        case commands.DropAdapter(key):
            return core.runner.drop_adapter(key)
        case commands.StartProfile():
            return profiler.start(command)
        case commands.StopProfile():
            return profiler.stop()
    raise TypeError(f"the step loop cannot execute {command}")


def _attempt(action: Callable[[], Any]) -> Future[Any]:
    """A `RolloutError` goes to the caller. Any other leaves the state unknown, so it is fatal."""
    done: Future[Any] = Future()
    try:
        result = action()
    except RolloutError as error:
        done.set_exception(error)
        return done
    if isinstance(result, Future):
        return result
    done.set_result(result)
    return done


class _StepLoop:
    """Alternates between the commands that have arrived and one step, and reports after each."""

    def __init__(
        self, core: EngineCore, channel: Channel, profiler: Profiler, heartbeat_seconds: float
    ) -> None:
        self._profiler = profiler
        self._core = core
        self._channel = channel
        self._heartbeat_seconds = heartbeat_seconds
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._answers: list[Answer] = []
        self._reported_at = 0.0
        self._holds = 0

    def submit(self, call: Call) -> None:
        def note(done: Future[Any]) -> None:
            self._answers += answers_to(call, done)

        action = partial(_execute, self._core, self._profiler, call.command)
        self._jobs.put(lambda: _attempt(action).add_done_callback(note))

    def between_steps(self, start: Callable[[], Future[Any]]) -> None:
        """Start something once no step is running, and run none until it is done."""

        def hold(change: int) -> None:
            self._holds += change

        def job() -> None:
            self._core.finish_launched_step()
            hold(1)
            start().add_done_callback(lambda _: self._jobs.put(partial(hold, -1)))

        self._jobs.put(job)

    @property
    def _can_step(self) -> bool:
        return self._core.can_step and not self._holds

    def _report(self) -> None:
        # Outputs travel with the answers: once an interrupt is answered, its replies are out.
        outputs = self._core.take_outputs()
        now = time.monotonic()
        if (
            outputs
            or self._answers
            or not self._can_step
            or now - self._reported_at > STATUS_SECONDS
        ):
            self._channel.send(Report(outputs, self._answers, self._core.status()))
            self._answers = []
            self._reported_at = now

    def run(self) -> NoReturn:
        while True:
            try:
                arrived = [
                    self._jobs.get(block=not self._can_step, timeout=self._heartbeat_seconds)
                ]
            except queue.Empty:
                arrived = []
            for job in arrived + [self._jobs.get() for _ in range(self._jobs.qsize())]:
                job()
            self._report()
            if self._can_step:
                if self._profiler.around(self._core.step):
                    self.submit(Call(None, commands.StopProfile()))
                self._report()


def lead(placement: Placement) -> None:
    channel = Channel(addresses(placement.folder))
    first = channel.receive()
    start = first.command
    followers = None
    rendezvous = None
    assert isinstance(start, commands.Start)
    once = threading.Lock()

    def refuse(error: BaseException | None) -> None:
        if error is not None and once.acquire(blocking=False):
            status = getattr(error, "status", 500)
            channel.acknowledge(first, error=(status, f"cannot load the model: {error}"))

    try:
        if placement.ranks > 1:
            followers = Followers(
                placement, rendezvous := Rendezvous(placement), start.settings.nnodes
            )
            for other in followers.call(replace(start, tokenizer_json=None)):
                other.add_done_callback(lambda done: refuse(done.exception()))
        runner, started = startup.build_runner(start, placement, rendezvous)
    except startup.START_FAILURES as error:
        refuse(error)
        threading.Event().wait()  # until the front end has read that and closes our input
    core = startup.build_core(
        start,
        TensorParallelRunner(runner, followers) if followers else runner,
        started,
        runner.rules,
    )
    channel.send(Report([], [Answer(first.id or 0, started)], core.status()))

    receiver = Receiver(
        runner.staging,
        runner.load_adapter,
        start.settings.weight_update_timeout,
        started.update_bytes,
        placement.rank_in_server,
        lambda: core.can_step,
    )
    loop = _StepLoop(
        core,
        channel,
        Profiler(placement.replica),
        min(HEARTBEAT_SECONDS, start.settings.watchdog_timeout / 4),
    )

    def handle(call: Call, command: WeightCommand) -> Future[Any]:
        done = receiver.submit(command)
        done = followers.repeat(command, done) if followers else done
        done.add_done_callback(partial(channel.answer, call))
        return done

    helpers = ThreadPoolExecutor(4, initializer=lower_thread_priority)

    def on_helper(call: Call, work: Callable[[], object]) -> None:
        usual = threading.stack_size(STACK_BYTES)  # for the thread that `submit` may start
        done = helpers.submit(work)
        threading.stack_size(usual)
        done.add_done_callback(partial(channel.answer, call))

    def compile_grammar(command: commands.CompileGrammar) -> None:
        assert core.grammars is not None
        core.grammars.start(command.grammar, command.earlier)

    def receive() -> None:
        while call := channel.receive():
            match call.command:
                case Stage(source=Broadcast()) | LoadAdapter(source=Broadcast()) if (
                    followers and started.is_asynchronous
                ):
                    # Two NCCL communicators at work at once can deadlock, so the ranks take a
                    # bucket at a step boundary.
                    loop.between_steps(partial(handle, call, call.command))
                case commands.CompileGrammar():
                    on_helper(call, partial(compile_grammar, call.command))
                case commands.ExpandImages(prompt, images) if runner.vision:
                    on_helper(call, partial(runner.vision.processor.expand, prompt, images))
                case WeightCommand():
                    handle(call, call.command)
                case _:
                    loop.submit(call)

    freeze_startup_objects()
    in_background(receive)
    loop.run()
