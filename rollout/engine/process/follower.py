"""A rank other than 0: it runs the plans that rank 0 sends, on its own shard of the weights."""

import contextlib
import os
import queue
import threading
from functools import partial

import msgspec

from rollout.engine.process.channel import Channel, in_background
from rollout.engine.process.rendezvous import Rendezvous
from rollout.engine.process.startup import START_FAILURES, build_runner
from rollout.engine.scheduling.plan import Chunk
from rollout.engine.weights.receiver import Receiver
from rollout.errors import Conflict
from rollout.protocol import commands, rank_commands, weight_commands
from rollout.protocol.calls import Call
from rollout.protocol.messages import Placement
from rollout.protocol.weight_commands import WeightCommand
from rollout.runtime.gpu_memory.plan import Pools


def follow(placement: Placement) -> None:
    rendezvous = Rendezvous(placement)
    calls_at, reports_at = (
        rendezvous.store.get(f"{n}/{placement.rank}").decode() for n in ("calls", "reports")
    )
    channel = Channel((calls_at, reports_at), peer="rank 0")
    first = channel.receive()
    start = first.command
    assert isinstance(start, commands.Start)
    if placement.files is not None:
        start.files = placement.files
    try:
        runner, started = build_runner(start, placement, rendezvous)
    except START_FAILURES as error:
        channel.acknowledge(first, error=(400, f"rank {placement.rank}: {error}"))
        threading.Event().wait()  # until rank 0 has passed that on, and ends
    receiver = Receiver(
        runner.staging,
        runner.load_adapter,
        start.settings.weight_update_timeout,
        started.update_bytes,
        placement.rank_in_server,
        lambda: False,
    )
    calls: queue.SimpleQueue[Call] = queue.SimpleQueue()

    def stage_uploaded(call: Call, transaction: int | None, names: list[str]) -> None:
        paths = [os.path.join(placement.folder, name) for name in names]
        staged = receiver.submit(weight_commands.Stage(transaction, weight_commands.Files(paths)))
        staged.add_done_callback(lambda _: list(map(os.unlink, paths)))
        staged.add_done_callback(partial(channel.answer, call))

    def receive() -> None:
        while call := channel.receive():
            match call.command:
                case rank_commands.FilePiece(name, content):
                    with open(os.path.join(placement.folder, name), "ab") as file:
                        file.write(content)
                    channel.acknowledge(call)
                case weight_commands.Stage(transaction, weight_commands.Uploaded(names)):
                    stage_uploaded(call, transaction, names)
                case WeightCommand():
                    receiver.submit(call.command).add_done_callback(partial(channel.answer, call))
                case _:
                    calls.put(call)

    in_background(receive)
    plans = msgspec.msgpack.Decoder(list[Chunk])
    while call := calls.get():
        match call.command:
            case rank_commands.RunPlan(plan):
                runner.launch(plans.decode(plan))  # it samples the same tokens as rank 0
            case commands.DropAdapter(key):
                runner.drop_adapter(key)
            case rank_commands.SwitchWeights(adapters):
                runner.switch_weights(adapters)
            case rank_commands.SetReleased(tags):
                with contextlib.suppress(Conflict):  # all ranks have it, and rank 0 reports it
                    runner.set_released(tags)
            case rank_commands.Resize(pages, side_rows):
                runner.resize(Pools(pages, side_rows))
        channel.acknowledge(call)
