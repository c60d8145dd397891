"""Where each rank of each replica runs."""

from rollout.protocol.messages import Placement
from rollout.protocol.settings import Settings
from rollout.runtime.system import usable_cores


def placements(settings: Settings, replica: int, folder: str) -> list[Placement]:
    """A replica's ranks on this node."""
    per_node = settings.tp_size // settings.nnodes
    node = settings.node_rank
    cores = usable_cores()
    count = per_node * settings.dp_size
    gpus = tuple(settings.base_gpu_id + index * settings.gpu_id_step for index in range(count))
    threads = None if count == 1 else max(cores // count, 1)
    return [
        Placement(
            folder=folder,
            replica=replica,
            rank=node * per_node + local,
            ranks=settings.tp_size,
            gpu=gpus[replica * per_node + local],
            node_gpus=gpus,
            may_share_gpu=settings.gpu_id_step == 0,
            threads=settings.threads or threads,
            rendezvous=settings.dist_init_addr if settings.nnodes > 1 else None,
        )
        for local in range(per_node)
    ]
