"""The engine's process: `python -m rollout.engine.worker FOLDER`, started by the front end.

One thread receives. It queues commands for the step loop, and hands those about weights to
threads of their own, so that neither kind waits behind the other.
"""

import os
import queue
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

import msgspec
import zmq

from rollout import messages
from rollout.engine.core import Core
from rollout.errors import RolloutError
from rollout.messages import Answer, Call, Command, Report, WeightCommand, addresses

STATUS_SECONDS = 0.05  # between reports while steps have nothing else to say
HEARTBEAT_SECONDS = 1.0


class Link:
    """The two sockets to the front end. Any thread may send."""

    def __init__(self, folder: str) -> None:
        context = zmq.Context()
        self._calls, self._reports = context.socket(zmq.PULL), context.socket(zmq.PUSH)
        for socket, address in zip((self._calls, self._reports), addresses(folder), strict=True):
            socket.set_hwm(0)
            socket.connect(address)
        self._decoder = msgspec.msgpack.Decoder(Call)
        self._sending = threading.Lock()

    def receive(self) -> Call:
        return self._decoder.decode(self._calls.recv())

    def send(self, report: Report) -> None:
        data = msgspec.msgpack.encode(report)
        with self._sending:
            self._reports.send(data)

    def answer(self, call: Call, done: Future[Any]) -> None:
        self.send(Report([], _answers(call, done), None))


def _answers(call: Call, done: Future[Any]) -> list[Answer]:
    error = done.exception()
    if error is not None and not isinstance(error, RolloutError):
        traceback.print_exception(error)
        error = RolloutError(f"{type(error).__name__}: {error}")
    if call.id is None:
        return []
    if error is not None:
        return [Answer(call.id, error=(error.status, str(error)))]
    return [Answer(call.id, done.result())]


def _attempt(action: Callable[[], Any]) -> Future[Any]:
    """A refusal is an answer. Any other exception leaves the state unknown and ends the process."""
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


def _execute(core: Core, command: Command) -> Any:
    match command:
        case messages.Submit(requests):
            return core.submit(requests)
        case messages.Abort(keys):
            return core.abort(keys)
        case messages.Interrupt():
            return core.interrupt()
        case messages.Pause(mode):
            return core.pause(mode)
        case messages.Continue():
            return core.unpause()
        case messages.Flush():
            return core.flush()
        case messages.Release(tags):
            return core.release(tags)
        case messages.Restore(tags):
            return core.restore(tags)
        case messages.Relabel(version, interrupt):
            return core.relabel(version, interrupt)
        case messages.Switch():
            return core.switch(command)
    raise TypeError(f"the step loop cannot execute {command}")


def _step_loop(core: Core, link: Link, calls: queue.SimpleQueue[Call], beat: float) -> NoReturn:
    answers: list[Answer] = []
    reported = 0.0

    def note(call: Call, done: Future[Any]) -> None:
        answers.extend(_answers(call, done))

    def report() -> None:
        # Outputs travel with the answers: once an interrupt is answered, its replies are out.
        nonlocal reported
        outputs, now = core.take_outputs(), time.monotonic()
        if outputs or answers or not core.can_step or now - reported > STATUS_SECONDS:
            link.send(Report(outputs, answers, core.status()))
            answers.clear()
            reported = now

    while True:
        try:
            arrived = [calls.get(block=not core.can_step, timeout=beat)]
        except queue.Empty:
            arrived = []
        for call in arrived + [calls.get() for _ in range(calls.qsize())]:
            _attempt(partial(_execute, core, call.command)).add_done_callback(partial(note, call))
        report()
        if core.can_step:
            core.step()
            report()


def _serve(link: Link) -> None:
    # Importing torch takes seconds, which the front end spends on the tokenizer.
    from rollout.engine.startup import build_core
    from rollout.engine.weights.receiver import Receiver

    first = link.receive()
    start = first.command
    assert isinstance(start, messages.Start) and first.id is not None
    try:
        core, staging, started = build_core(start)
    except (RolloutError, MemoryError, OSError) as error:
        failure = (getattr(error, "status", 500), f"cannot load the model: {error}")
        link.send(Report([], [Answer(first.id, error=failure)], None))
        threading.Event().wait()  # until the front end has read that and closes our input
    link.send(Report([], [Answer(first.id, started)], core.status()))

    receiver = Receiver(staging, start.settings.weight_update_timeout)
    calls: queue.SimpleQueue[Call] = queue.SimpleQueue()

    def receive() -> None:
        while call := link.receive():
            if isinstance(call.command, WeightCommand):
                receiver.submit(call.command).add_done_callback(partial(link.answer, call))
            else:
                calls.put(call)

    threading.Thread(target=_exit_after, args=(receive,), daemon=True).start()
    _step_loop(core, link, calls, min(HEARTBEAT_SECONDS, start.settings.watchdog_timeout / 4))


def _exit_after(work: Callable[[], object]) -> NoReturn:
    """Leave at once: other threads may be blocked in a collective, and nothing needs saving."""
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(folder: str) -> None:
    def await_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the front end ends, even by SIGKILL
        shutil.rmtree(folder, ignore_errors=True)

    threading.Thread(target=_exit_after, args=(await_parent,), daemon=True).start()
    _exit_after(lambda: _serve(Link(folder)))


if __name__ == "__main__":
    main(sys.argv[1])
