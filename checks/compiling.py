"""Compile recorded Triton launches on all cores, for this GPU or for one that is not present."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
import triton
from triton.backends.compiler import GPUTarget


@dataclass(frozen=True)
class _AbsentGpu:
    """As much of Triton's driver as compiling asks for."""

    capability: int

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0


def compile_for(capability):
    triton.runtime.driver.set_active(_AbsentGpu(capability))


def arguments_of(launch):
    return dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.options


def specialisation_of(launch):
    """Triton compiles anew for other dtypes and constants, and for integers that divide by 16."""
    parameters = {parameter.name: parameter for parameter in launch.kernel.params}

    def kind(name, value):
        if isinstance(value, torch.Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        if name not in parameters or parameters[name].is_constexpr or value is None:
            return value
        is_specialised = isinstance(value, int) and not parameters[name].do_not_specialize
        return (value == 1, value % 16 == 0) if is_specialised else type(value)

    return launch.kernel, *(kind(*item) for item in arguments_of(launch).items())


def compile_all(launches):
    """One launch of each specialisation, with its compiled kernel."""
    distinct = list({specialisation_of(launch): launch for launch in launches}.values())

    def compile_one(launch):
        return launch.kernel.warmup(*launch.args, grid=launch.grid, **launch.options)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(zip(distinct, pool.map(compile_one, distinct), strict=True))


def registers_and_spills(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))
