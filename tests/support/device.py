"""`make gpu-test` runs much of the suite on a GPU."""

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
OWN_KERNELS = "triton" if ON_GPU else "cpu"
DEVICE_SETTINGS = {"gpu_id_step": 0} if ON_GPU else {}  # all ranks share one GPU
DEVICE_FLAGS = ["--gpu-id-step=0"] if ON_GPU else []

cpu_only = pytest.mark.skipif(ON_GPU, reason="it is about the CPU path")
gpu_only = pytest.mark.skipif(not ON_GPU, reason="it needs a GPU")
