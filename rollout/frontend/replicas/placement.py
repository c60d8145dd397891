"""Where each rank of each replica runs, and which tensor-parallel sizes suit a model."""

from rollout.errors import InvalidInput
from rollout.protocol.messages import Placement
from rollout.protocol.model_spec import ModelSpec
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


def _divides(size: int, spec: ModelSpec) -> bool:
    for layer in spec.layers:
        heads, kv_heads = layer.mixer.num_attention_heads, layer.mixer.num_key_value_heads
        if heads % size or layer.feed_forward.intermediate_size % size:
            return False
        if kv_heads % size and size % kv_heads:
            return False
    return -(-spec.vocab_size // size) * (size - 1) < spec.vocab_size  # the last rank has some


def check_tp_size(size: int, spec: ModelSpec) -> None:
    if not _divides(size, spec):
        mixer, block = spec.layers[-1].mixer, spec.layers[-1].feed_forward
        sizes = [each for each in range(1, mixer.num_attention_heads + 1) if _divides(each, spec)]
        raise InvalidInput(
            f"--tp-size {size} does not divide {mixer.num_attention_heads} heads, "
            f"{mixer.num_key_value_heads} KV heads and an MLP of {block.intermediate_size}: "
            f"use {', '.join(map(str, sizes))}"
        )
