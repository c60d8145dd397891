"""A node other than 0: it runs its ranks, and serves no HTTP."""

import math
import shutil
import signal
import time

from msgspec.structs import replace

from rollout.checkpoint import served_checkpoint
from rollout.errors import Unavailable
from rollout.frontend.replicas.placement import placements
from rollout.frontend.replicas.process import TICK_SECONDS, RankProcesses, private_folder
from rollout.protocol.settings import Settings

SPARE_SECONDS = 5.0  # node 0 also waits for a last step


def run_node(settings: Settings) -> None:
    """This node finds the model's files and chooses its GPUs. All other settings are node 0's."""
    is_dummy, is_pickled = (settings.load_format == name for name in ("dummy", "pt"))
    files = None if is_dummy else served_checkpoint(settings).weight_files(is_pickled)
    folder = private_folder()
    ranks = RankProcesses(
        [replace(placement, files=files) for placement in placements(settings, 0, folder)]
    )
    deadline = math.inf

    def on_sigterm(*_: object) -> None:
        """Node 0 needs these ranks for its drain, and they end when it does."""
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + settings.drain_timeout + SPARE_SECONDS)

    signal.signal(signal.SIGTERM, on_sigterm)
    try:
        while (reason := ranks.ended()) is None and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
        if deadline == math.inf:
            raise Unavailable(reason)
    finally:
        ranks.kill()
        shutil.rmtree(folder, ignore_errors=True)
