"""Find a checkpoint whose config ties the head to the embedding, though it stores another head."""

from rollout.checkpoint.checksum import tensor_digest
from rollout.checkpoint.quantised import read_widened
from rollout.checkpoint.tensors import in_full
from rollout.models.weights import LiveWeights
from rollout.protocol.model_spec import Quantisation


def stored_apart(
    files: list[str], quantisation: Quantisation | None, weights: LiveWeights
) -> list[str]:
    """The second names of tied parameters that have values of their own, in the serving dtype.

    Every rank reads the whole of both tensors, so that all ranks come to the same answer.
    """
    if not weights.tied:
        return []
    stored = {weights.resolve(name) for name, _ in read_widened(files, quantisation)}
    pairs = [pair for pair in weights.tied.items() if stored.issuperset(pair)]
    if not pairs:
        return []
    digests = {}
    for spelled, tensor in read_widened(files, quantisation):
        name = weights.resolve(spelled)
        if any(name in pair for pair in pairs) and tensor.shape and 0 not in tensor.shape:
            digests[name] = tensor_digest("", in_full(tensor).to(weights.dtype))
    return [second for second, first in pairs if digests.get(second) != digests.get(first)]
