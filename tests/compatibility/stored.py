"""Short runs that leave the files which users keep."""

import subprocess
import sys

from trainer_bridge import RolloutClient, RolloutStream, RunLog

ROWS = [{"prompt": f"{number} + 1 =", "answer": number + 1} for number in range(5)]


def run_offline(config, model, output):
    """The config file names its input relative to itself."""
    command = [sys.executable, "-m", "rollout", "run", "--config", config.name]
    command += ["--model-path", model, "--output", output]
    result = subprocess.run(command, cwd=config.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def train(url, folder, steps, position=None):
    """Logs these steps, and returns the stream's position after each."""
    options = {"n": 2, "seed": 11, "max_new_tokens": 3, "position": position}
    with (
        RolloutClient(url) as client,
        RolloutStream(client, ROWS, "numeric", **options) as stream,
        RunLog(folder, resume_at=steps.start or None) as log,
    ):
        positions = []
        for step in steps:
            log.step(step, stream.next_batch(groups=2), loss=0.5)
            positions.append(stream.position())
        return positions
