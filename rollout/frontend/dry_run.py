"""`rollout serve --dry-run`: the memory plan, from the model's config alone."""

from functools import partial

from rollout.checkpoint import served_checkpoint
from rollout.checkpoint.served import served_spec
from rollout.errors import InvalidInput
from rollout.models.footprint import fitting_plan
from rollout.protocol.settings import Settings
from rollout.runtime.gpu_memory.dry_run import Gpu, describe_server


def dry_run(settings: Settings, gpu_memory: str | None) -> None:
    if settings.device == "cpu":
        raise InvalidInput("--dry-run plans a GPU's memory: drop --device cpu")
    gpu, spec = Gpu.named(gpu_memory), served_spec(settings, served_checkpoint(settings))
    plan = fitting_plan(settings, spec, partial(gpu.capacity, ranks=settings.tp_size))
    print("\n".join(describe_server(plan)))
