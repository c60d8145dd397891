"""The checks that are meant for a GPU, as far as they run without one."""

import os
import subprocess
import sys

import pytest

from checks.gpu_check import CHECKS
from tests.support.launch import ENVIRONMENT, ROOT

pytestmark = pytest.mark.slow


def run_check(*arguments):
    command, environment = [sys.executable, *arguments], os.environ | ENVIRONMENT
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "chip", [90, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (80, 89, 100, 120))]
)
def test_every_specialisation_compiles_without_faults(chip):
    report = run_check("-m", "checks.kernel_report", "--chips", str(chip))
    lines = [line for line in report.splitlines() if line.startswith(f"sm_{chip} ")]
    assert len({line.split()[1] for line in lines}) == 21
    assert all(
        any(f"{kernel} size={size} " in line for line in lines)
        for kernel in ("prefill", "decode")
        for size in (64, 96, 128, 256)
    )


@pytest.mark.exhaustive
def test_the_gpu_check_at_toy_size_goes_on_where_it_stopped(tmp_path):
    command = "-m", "checks.gpu_check", "--toy", "--results", tmp_path / "results.json"
    first = run_check(*command, "--only", "release")
    assert first.count("| passed at ") == 1 and "| `readme` | not run |" in first
    rest = run_check(*command)
    assert "== release" not in rest and rest.count("| passed at ") == len(CHECKS)
    assert rest.count("ok      ") == 65 and "of the limit" in rest and "transformers" in rest


def test_the_docs_have_a_line_for_each_check():
    assert all(f"| `{name}` |" in (ROOT / "docs/design/gpu.md").read_text() for name in CHECKS)
