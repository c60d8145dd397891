"""All checks of the GPU path, the riskiest first. It needs no network.

python -m checks.gpu_check [--minutes 28] [--only NAME ...]
python -m checks.gpu_check --toy    # the same list on a CPU, at tiny sizes

Each check runs in a process of its own, and its result goes into a file. The same command then goes
on with those that have not passed on this code. It ends with a table for docs/design/gpu.md.
"""

import argparse
import contextlib
import hashlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "WANDB_MODE": "disabled"}
ON_A_CPU = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "DS_ACCELERATOR": "cpu"}
# Each names a generator of (whether it passed, what was checked), and its most minutes.
CHECKS = {
    "readme": ("gpu_programs.readme", 4),
    "release": ("gpu_parts.release", 2),
    "train": ("gpu_programs.train_in_tight_memory", 5),
    "policy": ("gpu_sizes.long_policy", 3),
    "families": ("gpu_parts.families", 6),
    "accuracy": ("gpu_parts.accuracy", 6),
    "transports": ("gpu_programs.transports", 4),
    "pool": ("gpu_sizes.full_pool", 4),
    "planner": ("gpu_sizes.planner", 3),
    "pushes": ("gpu_parts.pushes", 2),
    "kernels": ("gpu_parts.kernels", 4),
    "speed": ("gpu_parts.speed", 8),
    "peers": ("gpu_parts.peers", 8),
}


def run_here(name, is_toy):
    """Returns whether all of the check passed."""
    import torch

    if not is_toy and not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU; --toy runs on a CPU")
    torch.manual_seed(0)
    module, function = CHECKS[name][0].split(".")
    check, failures = getattr(importlib.import_module(f"checks.{module}"), function), 0
    for passed, what in check(
        torch.device("cpu" if is_toy else "cuda", None if is_toy else 0), is_toy
    ):
        print(("ok      " if passed else "FAILED  ") + what, flush=True)
        failures += not passed
    return not failures


def run_apart(name, is_toy, seconds):
    """Returns "passed", "failed" or "timed out". Nothing that the check started outlives it."""
    command = [sys.executable, "-u", "-m", "checks.gpu_check", "--here", name, *["--toy"] * is_toy]
    paths = {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    environment = os.environ | OFFLINE | paths | (ON_A_CPU if is_toy else {})
    process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def code_digest(is_toy):
    digest = hashlib.sha256(bytes([is_toy]))
    for folder in ("rollout", "trainer_bridge", "checks", "examples"):
        for path in sorted(x for x in (ROOT / folder).rglob("*") if x.suffix in (".py", ".json")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--minutes", type=float, default=28, help="stop after so long")
    parser.add_argument("--results", type=Path, default=ROOT / ".gpu-check.json")
    parser.add_argument(
        "--here", choices=CHECKS, help="run one in this process, and record nothing"
    )
    args = parser.parse_args()
    if args.here:
        raise SystemExit(not run_here(args.here, args.toy))

    deadline, code = time.monotonic() + 60 * args.minutes, code_digest(args.toy)
    commit = subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty 2>/dev/null") or code
    results = json.loads(args.results.read_text()) if args.results.exists() else {}

    def outcome(name):
        found = results.get(name, {})
        return found["outcome"] if found.get("code") == code else "not run"

    # Those that have not run come before those that have failed, so a hang cannot starve them.
    left = [name for name in CHECKS if name in args.only and outcome(name) != "passed"]
    for name in sorted(left, key=lambda name: outcome(name) != "not run"):
        if (seconds := deadline - time.monotonic()) <= 0:
            break
        print(f"== {name}", flush=True)
        began, limit = time.monotonic(), 60 * CHECKS[name][1]
        found = run_apart(name, args.toy, min(seconds, limit))
        if found != "timed out" or limit <= seconds:  # else it was only cut off, and stays first
            took = round(time.monotonic() - began)
            results[name] = {"outcome": found, "code": code, "commit": commit, "seconds": took}
            args.results.write_text(json.dumps(results, indent=1))
    for name in CHECKS:
        found = results[name] if outcome(name) != "not run" else {}
        where = f" at {found['commit']}, in {found['seconds']} s" if found else ""
        print(f"| `{name}` | {outcome(name)}{where} |")
    raise SystemExit(any(outcome(name) != "passed" for name in args.only))


if __name__ == "__main__":
    main()
