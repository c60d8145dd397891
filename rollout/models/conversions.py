"""transformers' table of weight conversions, applied to one tensor at a time.

transformers renames, splits and fuses a checkpoint's tensors as it loads them. It sees all of them
at once, and an update arrives in buckets. Nothing has to wait for another tensor all the same: the
only fusion is that of experts, which we hold one by one.
"""

import copy
import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from rollout.errors import InvalidInput
from rollout.models.names import expert_names

_EXPERT = re.compile(r"\.experts\.(\d+)\.")


class Conversions:
    def __init__(self, network: Any) -> None:
        table = get_model_conversion_mapping(network)
        self._network = network
        self._renamings = [entry for entry in table if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in table if isinstance(entry, WeightConverter)]
        self._live_names = dict.fromkeys(network.state_dict(), True)

    def _look_up(self, name: str) -> tuple[str, str | None]:
        """The live model's name, and the pattern of the converter that leads there, if any."""
        prefix = self._network.base_model_prefix
        found = rename_source_key(name, self._renamings, self._converters, prefix, self._live_names)
        return found if found[0] in self._live_names else (name, None)

    def rename(self, name: str) -> str:
        """The live model's name for a tensor that needs no more than a new name."""
        target, pattern = self._look_up(name)
        return name if pattern else target

    def convert(self, name: str, tensor: Any) -> dict[str, Any]:
        """What the live model holds of this tensor. One that the table lacks stays as it is."""
        target, pattern = self._look_up(name)
        if pattern is None or 0 in tensor.shape:  # the staging copy explains an empty tensor
            return {target: tensor}
        converter = next(each for each in self._converters if pattern in each.source_patterns)
        operations = {type(operation).__name__ for operation in converter.operations}
        if operations - {"Concatenate"} == {"MergeModulelist"} and (expert := _EXPERT.search(name)):
            names = expert_names(target, int(expert[1]))
            if len(names) == len(converter.source_patterns):
                return {names[converter.source_patterns.index(pattern)]: tensor}
        if len(converter.source_patterns) > 1 or "*" in pattern:
            raise InvalidInput(f"{name!r} is only a part of {target!r}, which must come whole")
        converter = copy.deepcopy(converter)  # it collects its tensors, and threads share the table
        whole = tensor[tuple(slice(0, size) for size in tensor.shape)]
        converter.add_tensor(target, name, pattern, whole)
        try:
            made = converter.convert(target, model=self._network, config=self._network.config)
        except Exception as error:  # a wrong shape raises many kinds
            raise InvalidInput(f"{name!r} cannot be converted to {target!r}: {error}") from None
        return {key: part[0] if isinstance(part, list) else part for key, part in made.items()}
