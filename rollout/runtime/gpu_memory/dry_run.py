"""A memory plan as text, for a GPU that is named by its size or is in this machine."""

import re
from dataclasses import dataclass

from rollout.errors import InvalidInput
from rollout.protocol.constants import PAGE_SIZE
from rollout.runtime.gpu_memory.plan import GIB, MemoryPlan

USABLE = 0.99  # of a card's nominal GiB: an H100 "80GB" has 79.2 for programs
PROCESS_BYTES = int(0.6 * GIB)  # a CUDA context with its libraries
NCCL_BYTES = int(0.5 * GIB)
LENGTHS = (1024, 4096, 16384, 65536)


@dataclass(frozen=True)
class Gpu:
    total: int  # bytes

    @classmethod
    def named(cls, size: str | None) -> "Gpu":
        """From a size as a vendor gives it, or else this machine's first GPU."""
        if size is None:
            import torch

            if not torch.cuda.is_available():
                raise InvalidInput("there is no GPU to plan for: give --gpu-memory, such as 80GB")
            return cls(torch.cuda.get_device_properties(0).total_memory)
        if not (
            found := re.fullmatch(r"\s*(\d{1,4}(?:\.\d+)?)\s*G(?:i?B)?\s*", size, re.IGNORECASE)
        ):
            raise InvalidInput(f"--gpu-memory takes a size such as 80GB, not {size!r}")
        return cls(int(float(found[1]) * GIB * USABLE))

    def capacity(self, fraction: float, ranks: int) -> int:
        """What a process among so many ranks may fill, if nothing else is on the GPU."""
        return int(self.total * fraction) - PROCESS_BYTES - NCCL_BYTES * (ranks > 1)


def table(title: str, parts: dict[str, int]) -> list[str]:
    rows = [*parts.items(), ("total", sum(parts.values()))]
    return [title, *(f"  {name:18}{size / GIB:8.1f} GiB" for name, size in rows)]


def describe_server(plan: MemoryPlan) -> list[str]:
    rules, pools = plan.rules, plan.pools
    settings, limit = rules.settings, min(rules.spec.context_length, pools.pages * PAGE_SIZE)
    lines = table(
        f"A server, on each of its {settings.tp_size * settings.dp_size} GPUs:", plan.parts()
    )
    if plan.staging == "host":
        lines.append(
            f"Each rank stages updates in {rules.footprint.staging / GIB:.1f} GiB of host memory."
        )
    lines.append(f"The KV pool holds {pools.pages * PAGE_SIZE:,} tokens. A replica runs at once:")
    for length in [*(each for each in LENGTHS if each < limit), limit]:
        own = pools
        if rules.shares_budget:
            own = rules.divide(rules.footprint.of_pools(pools), length, rules.least(pools).pages)
        lines.append(f"  {rules.samples_in(own, length):6} samples of {length:,} tokens")
    return lines
