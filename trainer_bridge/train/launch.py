"""Start this node's ranks, and see that none outlives the command."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist

from rollout.runtime.system import usable_cores
from rollout.runtime.threads import end_with_parent

_RENDEZVOUS = "ROLLOUT_RENDEZVOUS"  # a file, so that ranks on one node open no port for it
FAILED_SECONDS = 20.0  # for the other ranks to end their servers, once one has ended


def rank_variables(rank: int, count: int, folder: str) -> dict[str, str]:
    counts = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count))
    places = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": str(max(usable_cores() // count, 1))}
    return defaults | dict(os.environ) | counts | places | {_RENDEZVOUS: f"file://{folder}/store"}


def join_ranks() -> None:
    """Under torchrun, or with `rank_variables`."""
    if has_gpu := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        os.environ["DS_ACCELERATOR"] = "cpu"
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("nccl" if has_gpu else "gloo", os.environ.get(_RENDEZVOUS), **place)  # type: ignore[arg-type]


def run_ranks(arguments: list[str], count: int) -> int:
    """Pass signals on to the ranks. Returns the first status that is not 0."""
    command = [sys.executable, "-m", "trainer_bridge.train", *arguments]
    with tempfile.TemporaryDirectory(prefix="rollout-train-") as folder:
        # Each has a session of its own, so that it gets a terminal's Ctrl-C only once, from us.
        running = [
            subprocess.Popen(
                command,
                env=rank_variables(rank, count, folder),
                stdin=subprocess.DEVNULL,
                preexec_fn=end_with_parent,
                start_new_session=True,
            )
            for rank in range(count)
        ]

        def pass_on(number: int, _: object) -> None:
            for process in running:
                process.send_signal(number)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, pass_on)
        while all(process.poll() is None for process in running):
            time.sleep(0.2)
        first = next(process.returncode for process in running if process.returncode is not None)
        for process in running:  # after a failure, the others may wait in a collective for ever
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(FAILED_SECONDS if first else None)
            process.kill()
    status = first or next(filter(None, (process.wait() for process in running)), 0)
    return status if status >= 0 else 128 - status
