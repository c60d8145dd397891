"""A rank's process: `python -m rollout.engine.process.worker PLACE`, started by the front end."""

import os
import shutil
import signal
import sys

import msgspec
from setproctitle import setproctitle

from rollout.engine.process.channel import exit_after, in_background
from rollout.errors import RolloutError
from rollout.protocol.messages import Placement
from rollout.runtime.system import collect_rarely, limit_thread_pools


def _run(placement: Placement) -> None:
    # Importing torch takes seconds, which the front end spends on the tokenizer.
    from rollout.engine.process.follower import follow
    from rollout.engine.process.leader import lead

    try:
        (follow if placement.rank else lead)(placement)
    except RolloutError as error:
        raise SystemExit(error) from None


def main() -> None:
    # systemd and Slurm signal every process of a job, and the front end needs us for its drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    placement = msgspec.json.decode(sys.argv[1], type=Placement)
    os.environ["SPT_NOENV"] = "1"  # or the title would overwrite the environment
    setproctitle(f"rollout::engine replica {placement.replica} rank {placement.rank}")

    def await_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the front end ends, even by SIGKILL
        shutil.rmtree(placement.folder, ignore_errors=True)

    in_background(await_parent)
    collect_rarely()
    limit_thread_pools(placement.threads)
    exit_after(lambda: _run(placement))


if __name__ == "__main__":
    main()
