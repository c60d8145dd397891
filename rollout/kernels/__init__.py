"""Tensor operations behind one interface, with an implementation chosen once per device."""

import importlib.util

import torch

from rollout.errors import InvalidInput
from rollout.kernels.interface import Kernels


def choose_kernels(
    name: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    is_exact: bool = False,
    threads: int | None = None,
    cache_dtype: torch.dtype | None = None,
    prefers_bfloat16: bool = False,
) -> Kernels:
    """Without `is_exact`, the Triton kernels may let a row's bits depend on the batch.

    With `prefers_bfloat16`, a CPU that has fast instructions for it multiplies in bfloat16, and
    its KV is bfloat16 by default.
    """
    if name == "auto":
        name = "cpu" if device.type == "cpu" else "triton"
    if name != "cpu" and cache_dtype not in (None, dtype if name == "triton" else torch.float32):
        raise InvalidInput(f"--kv-cache-dtype: the {name} kernels keep KV as they keep activations")
    if name == "reference":
        from rollout.kernels.reference import ReferenceKernels

        return ReferenceKernels(device)
    if name == "triton":
        if not importlib.util.find_spec("triton"):
            raise InvalidInput("--kernels triton needs Triton, which torch's CUDA builds bring")
        from rollout.kernels.triton import TritonKernels

        return TritonKernels(device, dtype, is_exact)
    if device.type != "cpu":
        raise InvalidInput(f"--kernels cpu cannot run on --device {device.type}")
    from rollout.kernels.cpu import CpuKernels

    return CpuKernels(threads, cache_dtype, prefers_bfloat16)
