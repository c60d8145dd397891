"""The attention mixer. Each rank has some of the heads, and returns a partial sum."""

from torch import Tensor

from rollout.kernels.interface import HeadNorm, Kernels, LayerCache
from rollout.models.blocks.forward import ForwardPass
from rollout.models.blocks.rotary import rotary_table
from rollout.models.shards import TensorParallel, whole
from rollout.models.weights import LiveWeights
from rollout.protocol.model_spec import AttentionSpec, ModelSpec


class Attention:
    def __init__(
        self,
        spec: AttentionSpec,
        model: ModelSpec,
        weights: LiveWeights,
        parallel: TensorParallel,
        prefix: str,
        eps: float,
    ) -> None:
        hidden = whole(model.hidden_size)
        head_dim = spec.head_dim
        queries = parallel.shard(spec.num_attention_heads, head_dim)
        keys = parallel.shard(spec.num_key_value_heads, head_dim)
        self._head_dim = head_dim
        self._kv_heads = keys.size // head_dim
        self.cached_values_per_token = 2 * keys.size
        self.window = spec.sliding_window or model.context_length
        self.angles = rotary_table(
            spec.rope_parameters, head_dim, model.context_length, weights.device
        )

        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = weights.linear(prefix, qkv, hidden, spec.qkv_bias)
        self.head_norm = None
        if spec.head_norm:
            self.head_norm = HeadNorm(
                weights.vector(f"{prefix}.q_norm.weight", head_dim),
                weights.vector(f"{prefix}.k_norm.weight", head_dim),
                eps,
            )
        self.output = weights.linear(prefix, {"o_proj": hidden}, queries, spec.output_bias)

    def new_cache(self, kernels: Kernels, pages: int) -> LayerCache:
        return kernels.new_cache(pages, self._kv_heads, self._head_dim)

    def forward(self, x: Tensor, cache: LayerCache, step: ForwardPass) -> Tensor:
        qkv = step.project(x, self.qkv, as_terms=True)
        qkv = qkv.view(*qkv.shape[:-1], -1, self._head_dim)
        queries = step.kernels.rotate_and_cache(qkv, self.angles, self.head_norm, cache, step.batch)
        mixed = step.kernels.attend(queries, cache, step.batch, self.window)
        return step.project(mixed.flatten(1), self.output, step.may_leave_terms)
