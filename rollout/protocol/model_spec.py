"""A model as plain data, which the front end reads from a config and sends to the engine.

Our decoder's model is a list of layers, each a mixer and a feed-forward block. Fields that come
straight from a config keep transformers' names, so that an error names the key at fault.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, to_builtins

CONVOLUTION_TAPS = 4

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0)]

# The config's spelling of the fields that have another here, for messages.
_CONFIG_KEYS = {
    "feed_forward.count": "num_experts",
    "feed_forward.per_token": "num_experts_per_tok",
    "feed_forward.normalises": "norm_topk_prob",
    "feed_forward.activation.limit": "swiglu_limit",
    "mixer.query_growth.beta": "llama_4_scaling_beta",
    "mixer.score_factor": "query_pre_attn_scalar ** -0.5 * head_dim ** 0.5",
}


def flattened(nested: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The same values under dotted keys, such as `rope_parameters.rope_theta`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        is_nested = isinstance(value, dict)
        flat |= flattened(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


class Rotary(Struct, frozen=True, forbid_unknown_fields=True):
    """`rope_parameters`, under transformers' names. Sample files store a hash of all fields."""

    rope_type: Literal["default", "linear", "llama3", "yarn"]
    rope_theta: Positive
    factor: Positive = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0


class QueryGrowth(Struct, frozen=True):
    """A query is multiplied by `1 + beta * log(1 + position // period)`."""

    beta: float
    period: Size


class AttentionSpec(Struct, frozen=True, tag=True):
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, Meta(ge=2, multiple_of=2)]
    rope_parameters: Rotary
    sliding_window: Size | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: bool = False  # an RMSNorm on each query head and key head
    is_gated: bool = False  # `q_proj` also gives each head a sigmoid gate for its output
    has_sinks: bool = False  # each head has a learned score that takes weight and adds no value
    score_factor: Positive = 1.0  # besides 1 / sqrt(head_dim); it needs `head_norm`
    query_growth: QueryGrowth | None = None


class LatentSpec(Struct, frozen=True, tag=True):
    """DeepSeek's attention, in which all heads' keys and values come from one cached latent."""

    num_attention_heads: Size
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Annotated[int, Meta(ge=2, multiple_of=2)]
    v_head_dim: Size
    rope_parameters: Rotary
    rope_interleave: bool  # RoPE pairs neighbouring features, and not the two halves
    scale: Positive  # of the scores
    bias: bool


class DeltaSpec(Struct, frozen=True, tag=True):
    """The gated delta rule: a recurrent state in place of KV."""

    linear_num_key_heads: Size
    linear_num_value_heads: Size
    linear_key_head_dim: Size
    linear_value_head_dim: Size
    linear_conv_kernel_dim: Annotated[int, Meta(ge=1, le=CONVOLUTION_TAPS)]
    is_fused: bool = False  # its input projections are stored as two, key head by key head


class Activation(Struct, frozen=True):
    """What joins an MLP's gate and its up projection. Each is a function of the gate times `up`.

    `clamped` is gpt-oss's: with both cut at `limit`, `gate * sigmoid(alpha * gate) * (up + 1)`.
    """

    kind: Literal["silu", "gelu", "sigmoid", "clamped"] = "silu"
    alpha: float = 0.0
    limit: float = 0.0


SILU = Activation()


class DenseSpec(Struct, frozen=True, tag=True):
    intermediate_size: Size
    bias: bool = False
    activation: Activation = SILU


class SigmoidRouting(Struct, frozen=True):
    """A bias moves the choice of experts, but not their gates. Only the best groups compete."""

    n_group: Size
    topk_group: Size
    routed_scaling_factor: float


class SharedExpert(Struct, frozen=True):
    """An MLP that every token passes, besides its routed experts."""

    name: str
    intermediate_size: Size
    is_gated: bool = False  # by a sigmoid of `<name>_gate`


class ExpertsSpec(Struct, frozen=True, tag=True):
    count: Size
    per_token: Size
    intermediate_size: Size
    normalises: bool  # the routing weights of a token's experts add up to 1
    sigmoid: SigmoidRouting | None = None  # in place of a softmax
    shared: SharedExpert | None = None
    activation: Activation = SILU
    is_biased: bool = False  # gpt-oss's router and experts, which it also stores transposed


class LayerSpec(Struct, frozen=True):
    mixer: AttentionSpec | LatentSpec | DeltaSpec
    feed_forward: DenseSpec | ExpertsSpec
    has_post_norms: bool = False  # on each block's result too, before it joins the residual


class TowerSpec(Struct, frozen=True):
    """A vision tower beside our decoder, which transformers' code runs."""

    config: str  # the whole model's, as JSON
    rotary_axes: list[int]  # for each RoPE pair of features: time, height or width


class DecoderSpec(Struct, frozen=True, tag=True):
    """A model that our own decoder runs."""

    layers: Annotated[list[LayerSpec], Meta(min_length=1)]
    rms_norm_eps: float
    tie_word_embeddings: bool
    norm_offset: float = 0.0  # a norm multiplies by this plus its weight
    embedding_scale: float = 1.0
    unused_weights: list[str] = []  # regexes for what checkpoints hold besides
    tower: TowerSpec | None = None
    drops_tower: bool = False  # the checkpoint has a vision tower, which we do not serve
    shaping_keys: dict[str, Any] = {}  # of its config; only `offline/earlier_digests.py` reads them

    def computation(self, context_length: int) -> dict[str, Any]:
        """See `ModelSpec.computation`. A value that varies from layer to layer is a list."""
        layers = [flattened(to_builtins(layer)) for layer in self.layers]
        for layer in layers:
            if (layer.get("mixer.sliding_window") or 0) >= context_length:
                layer["mixer.sliding_window"] = None
        found: dict[str, Any] = {"num_hidden_layers": len(layers)}
        for key in dict.fromkeys(key for layer in layers for key in layer):
            values = [layer[key] for layer in layers if key in layer]
            name = _CONFIG_KEYS.get(key, key.removeprefix("mixer."))
            found[name] = values[0] if values.count(values[0]) == len(values) else values
        for key in ("rms_norm_eps", "norm_offset", "embedding_scale"):
            found[key] = getattr(self, key)
        return found | ({"mrope_section": self.tower.rotary_axes} if self.tower else {})


class Naming(Struct, frozen=True):
    """What a trainer must know to name its weights as a server does, for the checksum."""

    has_head: bool = True
    text_prefix: str | None = None  # of the embedding, the layers and the last norm, if it is ours
    has_tower: bool = False  # which an update may leave out
    keeps_experts_fused: bool = False  # an expert's gate and up projections are one tensor


class TransformersSpec(Struct, frozen=True, tag=True):
    """A model that transformers' code runs."""

    config: str  # as JSON
    num_attention_heads: Size
    shaping_keys: dict[str, Any]  # those of the config that an update may not change
    has_vision: bool
    tie_word_embeddings: bool


class Quantisation(Struct, frozen=True):
    """How a checkpoint's files store weights. We widen them as we read them."""

    method: Literal["fp8", "mxfp4", "compressed-tensors"]
    block: tuple[Size, Size] | None = None  # for fp8: the rows and columns that share a scale
    schemes: list[dict[str, Any]] = []  # for compressed-tensors: its arguments for weights


class ModelSpec(Struct, frozen=True):
    model_type: str
    architectures: list[str]
    dtype: str
    vocab_size: Size
    hidden_size: Size
    context_length: Size
    eos_token_id: list[int]
    network: DecoderSpec | TransformersSpec
    task: Literal["generate", "embed", "classify"] = "generate"
    num_labels: int = 0
    pad_token_id: int | None = None  # a classifier's, which it never scores
    quantisation: Quantisation | None = None
    placeholder_ids: list[int] = []  # the tokens that stand for images and videos: never sampled

    @property
    def uses_transformers(self) -> bool:
        return isinstance(self.network, TransformersSpec)

    @property
    def has_vision(self) -> bool:
        network = self.network
        return network.has_vision if isinstance(network, TransformersSpec) else bool(network.tower)

    @property
    def naming(self) -> Naming:
        if isinstance(self.network, TransformersSpec):
            return Naming()
        is_nested = self.has_vision or self.network.drops_tower
        prefix = "model.language_model." if is_nested else "model."
        is_fused = bool(self.experts and self.experts.is_biased)
        return Naming(self.task == "generate", prefix, self.has_vision, is_fused)

    @property
    def has_recurrent_state(self) -> bool:
        return any(isinstance(layer.mixer, DeltaSpec) for layer in self.layers)

    @property
    def window(self) -> int | None:
        """The most tokens that a windowed layer sees, if any sees fewer than the context."""
        mixers = (x.mixer for x in self.layers if isinstance(x.mixer, AttentionSpec))
        windows = (mixer.sliding_window or self.context_length for mixer in mixers)
        return max((each for each in windows if each < self.context_length), default=None)

    @property
    def layers(self) -> list[LayerSpec]:
        """The decoder's layers, or none for a model that transformers runs."""
        return self.network.layers if isinstance(self.network, DecoderSpec) else []

    @property
    def experts(self) -> ExpertsSpec | None:
        """The experts of the first layer that has any."""
        blocks = (layer.feed_forward for layer in self.layers)
        return next((block for block in blocks if isinstance(block, ExpertsSpec)), None)

    def computation(self) -> dict[str, Any]:
        """Return all that, with the weights, decides what the model computes."""
        if isinstance(self.network, TransformersSpec):
            return {"model_type": self.model_type} | flattened(self.network.shaping_keys)
        return self.network.computation(self.context_length)
