"""Start trainers of two ranks under torchrun."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from tests.support.group import free_port

ROOT = Path(__file__).parents[2]


ENVIRONMENT = {
    "DS_ACCELERATOR": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for ninja
    "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'examples'}",
}


FORKING = ("tests.support.torchrun", "--start-method", "fork", "--run-path")


def torchrun(*arguments, launcher=FORKING):
    command = [sys.executable, "-m", *launcher, "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(
        list(map(str, command)), cwd=ROOT, env=os.environ | ENVIRONMENT, **output
    )


def finished(process):
    output = process.communicate()[0]
    assert process.returncode == 0, output[-6000:]
    return output


def start_grpo(folder, *flags, **options):
    config = ["--config", "configs/grpo-tiny.yaml", "--output", folder]
    return torchrun("trainer_bridge/train/__main__.py", *config, *flags, **options)


def reward(lines):
    return statistics.fmean(line["reward"] for line in lines)


def rollout(*arguments):
    command = [sys.executable, "-m", "rollout", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)
