"""`make gpu-test` runs much of the suite on a GPU, where exactness must be asked for."""

import pytest
import torch

from rollout.checkpoint import Checkpoint
from rollout.errors import InvalidInput

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
OWN_KERNELS = "triton" if ON_GPU else "cpu"

cpu_only = pytest.mark.skipif(ON_GPU, reason="it is about the CPU path")
gpu_only = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")


def device_settings(path, kernels=None):
    """All ranks share one GPU, and are exact where the model and the kernels allow it."""
    if not ON_GPU:
        return {}
    try:
        is_exact = kernels != "reference" and not Checkpoint(str(path)).spec({}).uses_transformers
    except InvalidInput:
        is_exact = False  # the engine will say so itself
    return {"gpu_id_step": 0} | ({"enable_deterministic_inference": True} if is_exact else {})


def device_flags(path):
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in device_settings(path).items()
    ]
