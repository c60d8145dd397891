"""Check each release from loading to a tool call's round trip. It needs no network.

python -m checks.releases [RELEASE ...]
"""

import sys
import tempfile
import traceback
from pathlib import Path

import torch
import transformers

from checks.local import LocalEngine, ids, values
from checks.oracle import gap, logprobs_of, random_ids
from checks.releases.facts import CONFIGS, RELEASES
from checks.releases.folders import published_tensors, write_release
from checks.releases.round_trip import check_round_trip
from rollout.checkpoint import Checkpoint
from rollout.checkpoint.network import NetworkLoader
from rollout.models.config import read_spec

TOLERANCE = 1e-3  # of a log-probability


def check_full_size(name):
    """The real config is ours to run, and the layout gives the real files' totals."""
    spec = read_spec(CONFIGS[name], {}, {})
    assert not spec.uses_transformers and spec.dtype == "bfloat16", spec.dtype
    if totals := RELEASES[name].totals:
        with torch.device("meta"):
            stored, _ = published_tensors(RELEASES[name], CONFIGS[name])
        found = len(stored), sum(tensor.numel() for tensor in stored.values())
        assert found == totals, found


def check_weights(folder, oracle):
    """Returns the gap to transformers. The trainer's model must have the oracle's bits too."""
    local = LocalEngine(folder, dtype="float32", chunked_prefill_size=29, max_total_tokens=256)
    prompt, placeholders = random_ids(45), local.core.runner.model.spec.placeholder_ids
    prompt = [token % 256 for token in prompt]
    tokens = local.generate(prompt, max_new_tokens=6, sampling_seed=1)
    largest = gap(values(tokens), logprobs_of(oracle, prompt, ids(tokens), without=placeholders))
    assert largest < TOLERANCE, f"a gap of {largest:.1e}"
    trained = NetworkLoader(Checkpoint(str(folder))).load(torch.float32).state_dict()
    expected = oracle.state_dict()
    for name, tensor in trained.items():  # it may be the text model alone
        nested = name.replace("model.", "model.language_model.", 1)
        assert torch.equal(tensor, expected.get(name, expected.get(nested))), name
    return largest


def main(names):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    failures = 0
    for name in names or RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check_full_size(name)
                largest = check_weights(folder, write_release(name, folder))
                check_round_trip(RELEASES[name].chat, Path(folder))
                print(f"{name:34} matches  {largest:.0e}", flush=True)
            except Exception:
                failures += 1
                print(f"{name:34} FAILED\n{traceback.format_exc(-1, chain=False)}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
