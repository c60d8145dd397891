"""The fingerprint of this process's arithmetic. A server reports it, and a trainer compares it."""

import functools
import hashlib
import importlib.metadata
import os
from pathlib import Path

import torch

from rollout.kernels.interface import Kernels
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.replay import Numerics

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def hardware_of(device: torch.device) -> str:
    """Chips with the same instructions and as many multiprocessors, as H100 and H200, are one."""
    if device.type == "cuda":
        chip = torch.cuda.get_device_properties(device)
        return f"sm_{chip.major}{chip.minor} with {chip.multi_processor_count} multiprocessors"
    from llvmlite.binding import get_host_cpu_name

    return f"{get_host_cpu_name()} with {torch.backends.cpu.get_cpu_capability()}"


@functools.cache
def software_of(kernels: str, has_tower: bool) -> str:
    digest = hashlib.sha256()
    for pattern in ("kernels/**/*.py", "kernels/**/*.json", "models/**/*.py"):
        for path in sorted(_PACKAGE.glob(pattern)):
            digest.update(path.read_bytes())
    libraries = ["triton" if kernels == "triton" else "numba"]
    libraries += ["transformers", "pillow"] * has_tower
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)
    return f"rollout {digest.hexdigest()[:12]}, torch {torch.__version__}, {versions}"


def _inexact_because(spec: ModelSpec, kernels: Kernels) -> str | None:
    if spec.uses_transformers:
        return f"{spec.model_type} runs through transformers"
    if kernels.name == "reference":
        return "it runs the reference kernels"
    if not kernels.is_exact:
        return "it has --disable-deterministic-inference"
    if kernels.name == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
        return "Triton's interpreter leaves the order of sums to BLAS"
    return None


def numerics_of(spec: ModelSpec, kernels: Kernels, tp_size: int) -> Numerics:
    has_cpu_tower = spec.has_vision and kernels.device.type == "cpu"
    return Numerics(
        kernels=kernels.name,
        hardware=hardware_of(kernels.device),
        software=software_of(kernels.name, spec.has_vision),
        has_tower=spec.has_vision,
        dtype=spec.dtype,
        kv_cache_dtype=str(kernels.cache_dtype).removeprefix("torch."),
        operand_dtype=str(kernels.operand_dtype).removeprefix("torch."),
        tp_size=tp_size,
        tower_threads=torch.get_num_threads() if has_cpu_tower else 0,
        inexact_because=_inexact_because(spec, kernels),
        placeholder_ids=tuple(spec.placeholder_ids),
    )
