"""A rank other than 0: it runs the plans that rank 0 sends, on its own part of the weights."""

import os
import queue
import threading
from functools import partial

import msgspec

from rollout.engine.process.channel import Link, in_background
from rollout.engine.process.rendezvous import Meeting
from rollout.engine.process.startup import START_FAILURES, build_runner
from rollout.engine.scheduling.plan import Chunk
from rollout.engine.weights.receiver import Receiver
from rollout.protocol import commands, rank_commands, weight_commands
from rollout.protocol.calls import Answer, Call, Report
from rollout.protocol.messages import Place
from rollout.protocol.weight_commands import WeightCommand


def follow(place: Place) -> None:
    meeting = Meeting(place)
    calls_at, reports_at = (
        meeting.store.get(f"{n}/{place.rank}").decode() for n in ("calls", "reports")
    )
    link = Link((calls_at, reports_at), peer="rank 0")
    first = link.receive()
    start = first.command
    assert isinstance(start, commands.Start)
    if place.files is not None:
        start.files = place.files
    try:
        runner, started = build_runner(start, place, meeting)
    except START_FAILURES as error:
        link.send(
            Report([], [Answer(first.id or 0, error=(400, f"rank {place.rank}: {error}"))], None)
        )
        threading.Event().wait()  # until rank 0 has passed that on, and ends
    receiver = Receiver(
        runner.staging,
        runner.load_adapter,
        start.settings.weight_update_timeout,
        started.update_bytes,
        place.in_server,
        lambda: False,
    )
    calls: queue.SimpleQueue[Call] = queue.SimpleQueue()

    def stage_uploaded(call: Call, transaction: int | None, names: list[str]) -> None:
        paths = [os.path.join(place.folder, name) for name in names]
        staged = receiver.submit(weight_commands.Stage(transaction, weight_commands.Files(paths)))
        staged.add_done_callback(lambda _: list(map(os.unlink, paths)))
        staged.add_done_callback(partial(link.answer, call))

    def receive() -> None:
        while call := link.receive():
            match call.command:
                case rank_commands.Piece(name, content):
                    with open(os.path.join(place.folder, name), "ab") as file:
                        file.write(content)
                    link.send(Report([], [Answer(call.id or 0)], None))
                case weight_commands.Stage(transaction, weight_commands.Uploaded(names)):
                    stage_uploaded(call, transaction, names)
                case WeightCommand():
                    receiver.submit(call.command).add_done_callback(partial(link.answer, call))
                case _:
                    calls.put(call)

    in_background(receive)
    plans = msgspec.msgpack.Decoder(list[Chunk])
    while call := calls.get():
        match call.command:
            case rank_commands.Launch(plan):
                runner.launch(plans.decode(plan))  # it draws the same tokens, for the next step
            case commands.DropAdapter(key):
                runner.drop_adapter(key)
            case rank_commands.Apply():
                runner.switch_weights()
            case rank_commands.SetReleased(tags):
                runner.set_released(tags)
        if call.id is not None:
            link.send(Report([], [Answer(call.id)], None))
