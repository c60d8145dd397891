"""Find a checkpoint whose config ties the head to the embedding, though it stores another head."""

from rollout.checkpoint.checksum import tensor_digest
from rollout.checkpoint.tensors import read_files
from rollout.models.weights import LiveWeights


def stored_apart(files: list[str], weights: LiveWeights) -> list[str]:
    """The second names of tied parameters that have values of their own, in the serving dtype.

    Every rank reads the whole of both tensors, so that all ranks come to the same answer.
    """
    if not weights.tied:
        return []
    stored = {weights.resolve(name) for name, _ in read_files(files)}
    pairs = [pair for pair in weights.tied.items() if stored.issuperset(pair)]
    if not pairs:
        return []
    digests = {}
    for spelled, tensor in read_files(files):
        name = weights.resolve(spelled)
        if any(name in pair for pair in pairs) and tensor.shape and 0 not in tensor.shape:
            whole = tensor[tuple(slice(0, size) for size in tensor.shape)]
            digests[name] = tensor_digest("", whole.to(weights.dtype))
    return [second for second, first in pairs if digests.get(second) != digests.get(first)]
