"""A model as plain data, which the front end reads from a config and sends to the engine.

Our decoder's model is a list of layers, each a mixer and a feed-forward block. Fields that come
straight from a config keep transformers' names, so that an error names the key at fault.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict

Size = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Positive = Annotated[float, Meta(gt=0)]


class Rotary(Struct, frozen=True, forbid_unknown_fields=True):
    """`rope_parameters`, under transformers' names."""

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
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] = 1.0


class AttentionSpec(Struct, frozen=True, tag=True):
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Annotated[int, Meta(ge=2, multiple_of=2)]
    rope_parameters: Rotary
    sliding_window: Size | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: bool = False  # an RMSNorm on each query head and key head


class DenseSpec(Struct, frozen=True, tag=True):
    intermediate_size: Size
    bias: bool = False


class ExpertsSpec(Struct, frozen=True, tag=True):
    count: Size
    per_token: Size
    intermediate_size: Size
    normalises: bool  # the routing weights of a token's experts add up to 1


class LayerSpec(Struct, frozen=True):
    mixer: AttentionSpec
    feed_forward: DenseSpec | ExpertsSpec


class DecoderSpec(Struct, frozen=True, tag=True):
    """A model that our own decoder runs."""

    layers: Annotated[list[LayerSpec], Meta(min_length=1)]
    rms_norm_eps: float
    tie_word_embeddings: bool


class TransformersSpec(Struct, frozen=True, tag=True):
    """A model that transformers' code runs."""

    config: str  # as JSON
    num_attention_heads: Size
    shaping_keys: dict[str, Any]  # those of the config that an update may not change
    has_vision: bool
    tie_word_embeddings: bool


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

    @property
    def uses_transformers(self) -> bool:
        return isinstance(self.network, TransformersSpec)

    @property
    def has_vision(self) -> bool:
        return isinstance(self.network, TransformersSpec) and self.network.has_vision

    @property
    def layers(self) -> list[LayerSpec]:
        """Empty for a model that transformers runs."""
        return self.network.layers if isinstance(self.network, DecoderSpec) else []

    @property
    def experts(self) -> ExpertsSpec | None:
        """Those of the first layer that has any."""
        blocks = (layer.feed_forward for layer in self.layers)
        return next((block for block in blocks if isinstance(block, ExpertsSpec)), None)

    def fingerprint(self) -> dict[str, Any]:
        """What changes the model's function but no tensor's shape, so no check of weights sees it.

        Sample files store a hash of these values in this order, and a killed run goes on only
        under the same. A model that is served today must therefore keep them for good.
        """
        found: dict[str, Any] = {
            "num_attention_heads": 0,
            "head_dim": 2,
            "sliding_window": [None],
            "rms_norm_eps": 2.0,
            "rope_parameters": Rotary("default", 1.0),
            "experts": None,
            "model_type": self.model_type,
            "config": {},
        }
        if isinstance(network := self.network, TransformersSpec):
            heads = network.num_attention_heads
            return found | {"num_attention_heads": heads, "config": network.shaping_keys}
        for key in ("num_attention_heads", "head_dim", "rope_parameters"):
            found[key] = getattr(self.layers[0].mixer, key)
        found["sliding_window"] = [layer.mixer.sliding_window for layer in self.layers]
        found["rms_norm_eps"] = network.rms_norm_eps
        if experts := self.experts:
            layers = [i for i, layer in enumerate(self.layers) if layer.feed_forward == experts]
            found["experts"] = asdict(experts) | {"layers": layers}
        return found
