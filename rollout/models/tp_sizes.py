"""Which tensor-parallel sizes suit a model."""

from collections import defaultdict

from rollout.errors import InvalidInput
from rollout.protocol.model_spec import AttentionSpec, DeltaSpec, ExpertsSpec, ModelSpec

_KV_HEADS = "KV heads"  # which are copied if there are more ranks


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


def tp_sizes(spec: ModelSpec) -> list[int]:
    parts = _split_sizes(spec)
    most = max(parts.get("heads") or parts["recurrent key heads"])
    return [size for size in range(1, most + 1) if _divides(size, spec)]


def check_tp_size(size: int, spec: ModelSpec) -> None:
    if not _divides(size, spec):
        parts = _split_sizes(spec)
        named = ", ".join(f"{count} {name}" for name in parts for count in sorted(parts[name]))
        sizes = ", ".join(map(str, tp_sizes(spec)))
        raise InvalidInput(f"--tp-size {size} does not divide {named}: use {sizes}")
