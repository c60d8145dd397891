"""Tensor operations behind one interface, with an implementation chosen once per device."""

import torch

from rollout.errors import InvalidInput
from rollout.kernels.interface import Kernels


def choose_kernels(name: str, device: torch.device, threads: int | None = None) -> Kernels:
    if name == "auto":
        name = "cpu" if device.type == "cpu" else "reference"
    if name == "reference":
        from rollout.kernels.reference import ReferenceKernels

        return ReferenceKernels(device)
    if device.type != "cpu":
        raise InvalidInput(f"--kernels cpu cannot run on --device {device.type}")
    from rollout.kernels.cpu import CpuKernels

    return CpuKernels(threads)
