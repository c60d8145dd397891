"""A checkpoint as a model of transformers, whose weights are those that our servers read."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollout.checkpoint import Checkpoint
from rollout.checkpoint.checksum import tensor_digest
from rollout.checkpoint.quantised import read_widened
from rollout.checkpoint.tensors import in_full
from rollout.errors import InvalidInput, name_some
from rollout.models.config.quantisation import pop_quantisation
from rollout.models.conversions import Conversions
from rollout.models.families import model_type_of
from rollout.models.families.common import parse_config
from rollout.models.names import DROPPED_TOWER, HEAD, canonical


class NetworkLoader:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """The checkpoint's own code is never run, and its config loses its quantisation."""
        raw = checkpoint.config()
        self._checkpoint = checkpoint
        self._quantisation = pop_quantisation(raw)
        raw.pop("auto_map", None)
        raw["model_type"] = model_type_of(raw)
        self._raw = raw | {"name_or_path": checkpoint.location}
        is_causal = raw["model_type"] in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        self._kind: Any = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText

    def random(self, dtype: torch.dtype | None = None) -> Any:
        return self._kind.from_config(parse_config(self._raw), dtype=dtype)

    def on_meta(self) -> Any:
        with torch.device("meta"):
            return self.random()

    def load(self, dtype: torch.dtype) -> Any:
        """transformers would keep a quantised model so on a GPU, and cannot widen DeepSeek's."""
        if self._quantisation is None:
            location, config = self._checkpoint.location, parse_config(self._raw)
            return self._kind.from_pretrained(location, config=config, dtype=dtype)
        with no_init_weights():  # which also leaves the head untied
            network = self.random(dtype)
        self._fill(network)
        return network.eval()

    def _stored(self, network: Any) -> Iterator[tuple[str, Any]]:
        """The checkpoint's tensors under the names of the live model, with experts apart."""
        conversions, files = Conversions(network), self._checkpoint.weight_files(allow_pickle=True)
        for stored in read_widened(files, self._quantisation):
            for converted in conversions.convert(*stored).items():
                yield from canonical(*converted)

    def _fill(self, network: Any) -> None:
        empty: dict[str, Tensor] = dict(
            piece for item in network.state_dict().items() for piece in canonical(*item)
        )
        for name, tensor in self._stored(network):
            if (target := empty.pop(name, None)) is None:
                continue  # as in transformers: a multi-token head, or a tower that the class lacks
            if tuple(tensor.shape) != target.shape:
                raise InvalidInput(f"{name!r} has shape {tensor.shape}, not {list(target.shape)}")
            target.copy_(in_full(tensor))
        if network.config.tie_word_embeddings:
            head, embedding = network.get_output_embeddings(), network.get_input_embeddings()
            if empty.pop(HEAD, None) is not None or torch.equal(head.weight, embedding.weight):
                network.tie_weights()
            else:  # it stores a head of its own, which our servers and transformers both keep
                network.config.tie_word_embeddings = False
        if empty:
            raise InvalidInput(f"the weights are incomplete: missing {name_some(list(empty))}")

    def dropped_tower_digest(self, dtype: str) -> int:
        """What the vision tower added to the checksum while transformers served this model."""
        tower = (x for x in self._stored(self.on_meta()) if re.match(DROPPED_TOWER, x[0]))
        served = getattr(torch, dtype)
        return sum(tensor_digest(name, in_full(tensor).to(served)) for name, tensor in tower)
