"""A long, seeded run of traffic, updates and faults against a real server: `make soak`."""

import argparse
import os
import tempfile
from pathlib import Path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    from tests.soak.run import soak

    with tempfile.TemporaryDirectory() as folder:
        for name, value in soak(Path(folder), args.requests, args.updates, 10, args.seed).items():
            print(f"{name:32} {value}")
