"""Any attention-only causal model of transformers, with our paged attention plugged in.

A batch goes through it as one long row. Nothing is assumed about the model: at start-up its layers
are counted as they call us, and our result is compared with that of its own attention.
"""

import contextlib
import json
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.initialization import no_init_weights

from rollout.errors import InvalidInput
from rollout.kernels.interface import ForwardBatch, Kernels, LayerCache, LoraBatch
from rollout.models.conversions import Conversions
from rollout.models.families.common import parse_config
from rollout.models.interface import InputEmbeddings
from rollout.models.shards import TensorParallel
from rollout.models.weights import LiveWeights
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import ModelSpec, TransformersSpec

_NAME = "rollout"
# Options of attention that our kernels lack.
_LACKING = {
    "s_aux": "attention sinks",
    "position_bias": "a position bias",
    "alibi": "ALiBi",
    "head_mask": "a mask of heads",
}
_PROBE_TOKENS = 12


@dataclass
class _PagedState:
    """What attention needs of a forward pass. Not every model hands keyword arguments down."""

    model: "TransformersModel"
    batch: ForwardBatch
    caches: list[LayerCache]
    layer: int = 0


_STATE: ContextVar[_PagedState] = ContextVar("paged_state")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """query: [1, heads, tokens, size], already rotated. Returns [1, tokens, heads, size]."""
    for name, meaning in _LACKING.items():
        if options.get(name) is not None:
            raise InvalidInput(f"its attention needs {meaning} ({name})")
    if not getattr(module, "is_causal", True):
        raise InvalidInput("its attention is not causal")
    if attention_mask is not None:
        raise InvalidInput("its attention needs a mask of its own")
    if key.shape != value.shape:
        raise InvalidInput("its keys and values differ in size, as in latent attention")
    state = _STATE.get()
    kernels = state.model.kernels
    size = query.shape[3]
    batch = state.batch
    if state.layer == len(state.caches):  # at start-up
        state.model.layouts.append((key.shape[1], size))
        state.caches.append(kernels.new_cache(2, key.shape[1], size))
    cache = state.caches[state.layer]
    state.layer = state.layer + 1
    query = query * ((options.get("scaling") or size**-0.5) * size**0.5)
    qkv = (
        torch.cat([query, key, value], 1)[0]
        .transpose(0, 1)
        .to(kernels.activation_dtype)
        .contiguous()
    )
    # The model has rotated already, so the kernel gets one position, with cosines of 1.
    no_rotation = (torch.arange(size, device=qkv.device) < size // 2).float()[None]
    at_position_zero = replace(batch, angle_rows=torch.zeros_like(batch.positions))
    queries = kernels.rotate_and_cache(qkv, no_rotation, None, cache, at_position_zero)
    window = options.get("sliding_window") or state.model.spec.context_length
    state.model.windows.add(options.get("sliding_window"))
    return kernels.attend(queries, cache, batch, window, options.get("softcap") or 0.0)[None], None


AttentionInterface.register(_NAME, _attention)


@contextlib.contextmanager
def _refusing(family: str, failure: str) -> Iterator[None]:
    """A family's own code raises many kinds of error where it does not fit."""
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        reason = error if isinstance(error, InvalidInput) else f"{failure} ({error!r})"
        raise InvalidInput(f"{family} is not supported: {reason}") from None


def _probe_batch(tokens: Tensor, start: int) -> ForwardBatch:
    """Two sequences of equal length from position `start` on. Sequence i has slot i and page i."""
    count = tokens.shape[1]
    sequences = torch.arange(2, device=tokens.device)
    slots = sequences.repeat_interleave(count)
    positions = torch.arange(start, start + count, device=tokens.device).repeat(2)
    starts = torch.arange(3, device=tokens.device) * count
    kv_indices = slots * PAGE_SIZE + positions
    return ForwardBatch(
        sequences[:, None], 0, tokens.flatten(), positions, slots, kv_indices, starts
    )


class TransformersModel:
    parallel = TensorParallel()
    routes: Tensor | None = None
    side_row_bytes = 0

    def __init__(self, spec: ModelSpec, kernels: Kernels) -> None:
        assert isinstance(spec.network, TransformersSpec)
        self.spec = spec
        self.kernels = kernels
        self.layouts: list[tuple[int, int]] = []  # each layer's KV heads and head size
        self.windows: set[int | None] = set()
        config = parse_config(json.loads(spec.network.config))
        kind: Any = AutoModelForImageTextToText if spec.has_vision else AutoModelForCausalLM
        with _refusing(spec.model_type, "transformers cannot build it from this config"):
            with no_init_weights(), kernels.device:
                self.network = kind.from_config(
                    config,
                    dtype=kernels.activation_dtype,
                    attn_implementation="eager",
                    trust_remote_code=False,
                )
            self.network.eval().requires_grad_(False).tie_weights()
            self.weights = self._adopt()
        self._body = (
            self.network.model.get_decoder() if spec.has_vision else self.network.base_model
        )
        self._config = self._body.config

    def _adopt(self) -> LiveWeights:
        weights = LiveWeights(self.kernels, getattr(torch, self.spec.dtype))
        weights.adopt(self.network, Conversions(self.network))
        return weights

    def untie(self, name: str) -> None:
        path, _, key = name.rpartition(".")
        own = torch.nn.Parameter(self.network.get_parameter(name).clone(), requires_grad=False)
        setattr(self.network.get_submodule(path), key, own)
        self.weights = self._adopt()

    def _is_close(self, found: Tensor, expected: Tensor, *dtypes: torch.dtype) -> bool:
        tolerance = 1e-3 if set(dtypes) == {torch.float32} else 5e-2
        return bool((found - expected).abs().max() <= tolerance * expected.abs().max())

    def verify(self) -> None:
        """Two sequences, computed together and in two steps, must give what transformers gives."""
        family = self.spec.model_type
        half = _PROBE_TOKENS // 2
        rows = torch.arange(2 * _PROBE_TOKENS).view(2, -1) * 7 % min(self.spec.vocab_size, 100)
        rows = rows.to(self.kernels.device)
        with _refusing(family, "transformers cannot run it"):
            logits = self.network(input_ids=rows, use_cache=False).logits
            expected = logits[:, half:].flatten(0, 1).float()
        with _refusing(family, "its head is more than one linear layer on its hidden states"):
            hidden = self._body(input_ids=rows, use_cache=False).last_hidden_state
            found = self.logits(hidden[:, half:].flatten(0, 1))
            if not self._is_close(found, expected, self.kernels.operand_dtype):
                raise InvalidInput("its head is more than one linear layer on its hidden states")
        self._config._attn_implementation = _NAME
        caches = list[LayerCache]()
        with _refusing(family, "its code does not run with another attention than its own"):
            for start in (0, half):
                hidden = self.forward(_probe_batch(rows[:, start : start + half], start), caches)
            if not caches:
                raise InvalidInput("its attention bypasses transformers' attention interface")
            dtypes = self.kernels.operand_dtype, self.kernels.cache_dtype
            if not self._is_close(self.logits(hidden), expected, *dtypes):
                raise InvalidInput(
                    "besides attention it needs more than embeddings and position_ids: a "
                    "recurrent state, positions of its own, or the token ids in each layer"
                )
            kinds = getattr(self._config, "layer_types", None)
            window = getattr(self._config, "sliding_window", None)
            if (
                window
                and (not kinds or "sliding_attention" in kinds)
                and window not in self.windows
            ):
                raise InvalidInput("its sliding_window is only in a mask")

    @property
    def cache_bytes_per_token(self) -> int:
        return (
            sum(2 * heads * size for heads, size in self.layouts)
            * self.kernels.cache_dtype.itemsize
        )

    def new_caches(self, pages: int, side_rows: int = 0) -> list[LayerCache]:
        return [self.kernels.new_cache(pages, heads, size) for heads, size in self.layouts]

    def forward(
        self,
        batch: ForwardBatch,
        caches: list[LayerCache],
        inputs: InputEmbeddings | None = None,
        lora: LoraBatch | None = None,
    ) -> Tensor:
        assert lora is None, "the front end refuses adapters for these models"
        x = self.network.get_input_embeddings()(batch.tokens)
        positions = batch.rotary_positions[None]
        if inputs:
            x = inputs.replace_rows(x)
            positions = positions if inputs.positions is None else inputs.positions[:, None]
        token = _STATE.set(_PagedState(self, batch, caches))
        try:
            output = self._body(inputs_embeds=x[None], position_ids=positions, use_cache=False)
        finally:
            _STATE.reset(token)  # or it would keep the KV pool alive
        return output.last_hidden_state[0]

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.network.get_output_embeddings()(hidden).float()
        config = self._config
        logits *= (getattr(config, "logit_scale", None) or 1) / (
            getattr(config, "logits_scaling", None) or 1
        )
        cap = getattr(config, "final_logit_softcapping", None)
        return (logits / cap).tanh() * cap if cap else logits

    def image_features(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        return list(self.network.model.get_image_features(**inputs).pooler_output)

    def pool(self, hidden: Tensor) -> Tensor:
        return hidden
