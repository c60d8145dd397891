"""Start a server for a benchmark."""

import contextlib
import subprocess
import sys
from collections.abc import Iterator

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and its process id."""
    command = [sys.executable, "-m", "rollout", "serve", "--model-path", model, "--port", "0"]
    command += ["--log-level", "warning", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (announcement := process.stdout.readline()):
                raise SystemExit("the server did not start")
            yield announcement.split()[-1], process.pid
        finally:
            process.terminate()
