"""A layer: a mixer and a feed-forward block, each behind a norm of the residual stream."""

from typing import Any

from torch import Tensor

from rollout.kernels.interface import DenseLayer
from rollout.models.blocks.attention import Attention
from rollout.models.blocks.feed_forward import Dense, Experts
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.gated_delta import GatedDelta
from rollout.models.blocks.latent_attention import LatentAttention
from rollout.models.blocks.parts import ModelParts
from rollout.protocol.model_spec import (
    AttentionSpec,
    DeltaSpec,
    DenseSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
)

_BLOCKS: dict[type, Any] = {
    AttentionSpec: Attention,
    LatentSpec: LatentAttention,
    DeltaSpec: GatedDelta,
    DenseSpec: Dense,
    ExpertsSpec: Experts,
}


class Layer:
    def __init__(self, spec: LayerSpec, parts: ModelParts, prefix: str) -> None:
        def norm(name: str) -> Tensor:
            return parts.norm(f"{prefix}.{name}_layernorm", parts.hidden.size)

        self._eps = parts.network.rms_norm_eps
        self._mixer_norm = norm("input")
        self.mixer = _BLOCKS[type(spec.mixer)](spec.mixer, parts, prefix)
        self._block_norm = norm("pre_feedforward" if spec.has_post_norms else "post_attention")
        self.block = _BLOCKS[type(spec.feed_forward)](spec.feed_forward, parts, f"{prefix}.mlp")
        names = ("post_attention", "post_feedforward")
        self._post_norms = tuple(map(norm, names)) if spec.has_post_norms else ()

    def mix(self, x: Tensor, cache: Any, step: ForwardPass) -> Tensor:
        return step.all_reduce(self.mixer.forward(x, cache, step))

    def feed_forward(self, x: Tensor, step: ForwardPass) -> Tensor:
        return step.all_reduce(self.block.forward(x, step))

    def forward(self, x: Tensor, residual: Tensor, cache: Any, step: ForwardPass) -> Tensor:
        """`x` is the previous layer's result, which has yet to be added to `residual`."""
        x = step.kernels.add_norm(x, residual, self._mixer_norm, self._eps)
        x = self.mix(x, cache, step)
        x = step.norm(x, self._post_norms[0], self._eps) if self._post_norms else x
        x = step.kernels.add_norm(x, residual, self._block_norm, self._eps)
        x = self.feed_forward(x, step)
        return step.norm(x, self._post_norms[1], self._eps) if self._post_norms else x

    def as_dense(self) -> DenseLayer | None:
        """For kernels that run such a layer in one call. They must give the bits of `forward`."""
        mixer, block = self.mixer, self.block
        is_plain = isinstance(mixer, Attention) and mixer.is_plain and block.is_plain
        if not is_plain or self._post_norms:
            return None
        norms = (self._mixer_norm, self._block_norm, mixer.head_norm)
        projections = (mixer.qkv, mixer.output, block.gate_up, block.down)
        window = (mixer.window, mixer.is_windowed)
        return DenseLayer(*norms, *projections, mixer.rope_table, *window, self._eps)
