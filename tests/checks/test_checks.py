"""The checks that are meant for a GPU, as far as they run without one."""

import os
import subprocess
import sys

import pytest

from tests.support.launch import ENVIRONMENT, ROOT

pytestmark = pytest.mark.slow


def run_check(*arguments):
    command, environment = [sys.executable, *arguments], os.environ | ENVIRONMENT
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_specialisation_compiles_without_faults():
    report = run_check("-m", "checks.kernel_report")
    for chip in ("sm_80", "sm_90", "sm_100"):
        lines = [line for line in report.splitlines() if line.startswith(chip)]
        assert len({line.split()[1] for line in lines}) == 20
        assert all(
            any(f"{kernel} size={size} " in line for line in lines)
            for kernel in ("prefill", "decode")
            for size in (64, 96, 128, 256)
        )


def test_the_gpu_check_at_toy_size_without_http_packages():
    hide = "import sys; sys.modules |= dict.fromkeys(['fastapi', 'uvicorn', 'zmq'])"
    output = run_check("-c", f"{hide}; from checks.gpu_check import main; main()", "--toy")
    assert output.count("ok      ") == 25 and "of the limit" in output and "transformers" in output


def test_the_nccl_check_over_gloo():
    assert run_check("-m", "checks.nccl_check", "--gloo").count("ok      ") == 8
