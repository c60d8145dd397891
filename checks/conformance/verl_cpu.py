"""A CPU platform for verl, which has none. `VERL_USE_EXTERNAL_MODULES` names this module.

Ray is told of GPUs that do not exist, so verl places its workers as it would on real ones.
"""

import contextlib
import os

import torch
import torch.distributed as dist
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import set_platform


class HostDevice:
    """`torch.cpu`, with the calls about a GPU's memory and generator that verl makes."""

    get_rng_state = staticmethod(torch.get_rng_state)
    set_rng_state = staticmethod(torch.set_rng_state)

    def __getattr__(self, name):
        if "memory" in name or name in ("empty_cache", "ipc_collect"):
            return lambda *_: 0
        return getattr(torch.cpu, name)

    def mem_get_info(self, *_):
        return 0, 0

    def get_device_name(self, *_):
        return "CPU"


class HostPlatform(PlatformCUDA):
    device_name = "cpu"
    device_module = HostDevice()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"  # verl passes it to `Tensor.to`

    def communication_backend_name(self):
        # verl is about to ask for "cpu:gloo,cpu:gloo", which torch refuses, unless a group exists.
        if "RANK" in os.environ and not dist.is_initialized():
            dist.init_process_group("gloo")
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()

    def _nothing(self, *_):
        pass

    set_device = synchronize = empty_cache = set_allocator_settings = _nothing
    manual_seed = manual_seed_all = _nothing


set_platform(HostPlatform())
