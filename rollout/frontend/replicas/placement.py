"""Where each rank of each replica runs, and which tensor-parallel sizes suit a model."""

from collections import defaultdict

from rollout.errors import InvalidInput
from rollout.protocol.messages import Placement
from rollout.protocol.model_spec import AttentionSpec, DeltaSpec, ExpertsSpec, ModelSpec
from rollout.protocol.settings import Settings
from rollout.runtime.system import usable_cores

_KV_HEADS = "KV heads"  # which are copied if there are more ranks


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


def _split_sizes(spec: ModelSpec) -> dict[str, set[int]]:
    """What the ranks divide among them, by its name."""
    sizes = defaultdict[str, set[int]](set)
    for layer in spec.layers:
        mixer, block = layer.mixer, layer.feed_forward
        if isinstance(mixer, DeltaSpec):
            sizes["recurrent key heads"].add(mixer.linear_num_key_heads)
        else:
            sizes["heads"].add(mixer.num_attention_heads)
        if isinstance(mixer, AttentionSpec):
            sizes[_KV_HEADS].add(mixer.num_key_value_heads)
        sizes["features of an MLP"].add(block.intermediate_size)
        if isinstance(block, ExpertsSpec) and block.shared:
            sizes["features of an MLP"].add(block.shared.intermediate_size)
    return sizes


def _divides(size: int, spec: ModelSpec) -> bool:
    for name, counts in _split_sizes(spec).items():
        if any(count % size and (name != _KV_HEADS or size % count) for count in counts):
            return False
    return -(-spec.vocab_size // size) * (size - 1) < spec.vocab_size  # the last rank has some


def check_tp_size(size: int, spec: ModelSpec) -> None:
    if not _divides(size, spec):
        parts = _split_sizes(spec)
        named = ", ".join(f"{count} {name}" for name in parts for count in sorted(parts[name]))
        most = max(parts.get("heads") or parts["recurrent key heads"])
        sizes = ", ".join(str(each) for each in range(1, most + 1) if _divides(each, spec))
        raise InvalidInput(f"--tp-size {size} does not divide {named}: use {sizes}")
