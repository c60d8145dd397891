"""Run the tutorial's commands as they are written."""

import json
import os
import re
import statistics
import subprocess
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"


def follow(programs, folder, environment):
    """Return the mean reward before and after training. `console` blocks install, or never end."""
    script = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", PAGE.read_text()))
    path = {"PATH": f"{programs}{os.pathsep}{environment['PATH']}"}
    subprocess.run(["bash", "-ec", script], cwd=folder, env=environment | path, check=True)
    files = ((folder / f"{name}.jsonl").read_text().splitlines() for name in ("before", "after"))
    return [statistics.fmean(json.loads(line)["reward"] for line in own) for own in files]
