"""Every causal family of transformers on a tiny random checkpoint: it matches, or it is refused.

    python -m checks.families [FAMILY ...]

A family's default config is shrunk, with windows shorter than the prompts. transformers saves the
model, and `from_pretrained` in float32 is the oracle. The engine loads the folder, samples a batch
with chunked prefill, takes other weights under their live names, and samples again.
"""

import re
import signal
import sys
import tempfile
import warnings
from collections import Counter
from typing import Any, NamedTuple

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from checks.local import LocalEngine, ids, values
from checks.oracle import gap, logprobs_of, random_ids
from rollout.checkpoint import Checkpoint
from rollout.checkpoint.checksum import tensor_digest
from rollout.errors import InvalidInput
from rollout.models.names import canonical, served_name
from rollout.protocol.commands import Switch
from trainer_bridge.weights.source import WeightSource

TOLERANCE = 1e-3  # of a log-probability
MOST_PARAMETERS = 20_000_000
MOST_SECONDS = 120  # for one family; the first may have to compile the kernels
PROMPTS = [random_ids(length, length) for length in (3, 45)]
LAYERS = 4
_LAYER_COUNT = "(num_|n_)(hidden_|decoder_|encoder_)?layers?|(de|en)coder_layers|depth"
# The first regex that matches a whole key gives its value, if the default is a positive number.
_SIZES = {
    _LAYER_COUNT: LAYERS,
    r".*vocab_size.*": 300,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|embedding_size|word_embed_proj_dim": 64,
    r".*(intermediate|ffn|ff).*(size|dim).*|d_ff|dff|n_inner": 48,
    r"indexer_kv_heads": 1,
    r".*(key_value|kv)_heads": 2,
    r".*attention_heads|n_heads?|num_heads": 4,
    r"(qk_rope|qk_nope|v)_head_dim|rotary_dim": 8,
    r".*head_dim|d_head|kv_channels|.*_rank|hidden_size_per_layer_input": 16,
    r"num_experts_per_tok.*|moe_k|moe_topk|top_k_experts": 2,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r".*window(_size)?|attention_chunk_size|index_topk": 20,
    r"max_position_embeddings|n_positions": 256,
}
# These replace a default of any kind, if the family has the key.
_FIXED = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "per_layer_config": None}
_FIXED |= {"is_decoder": True, "is_encoder_decoder": False}
# What the rules above cannot derive from a family's defaults.
_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
_CHANGES: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROTARY | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_v2": _EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": _EXPERTS,
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "hrm_text": {"num_layers_per_stack": None},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [16, 16]},
    "xmod": {"default_language": "en_XX"},
}


class Verdict(NamedTuple):
    outcome: str  # matches, refused, wrong, crashed, or unbuilt if there is no oracle
    detail: str

    @property
    def is_failure(self) -> bool:
        return self.outcome in ("wrong", "crashed")


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    counts = [value for key, value in config.items() if re.fullmatch(_LAYER_COUNT, key)]
    small = dict(config)
    for key, value in config.items():
        if key in _FIXED:
            small[key] = _FIXED[key]
        elif isinstance(value, dict) and key.endswith("_config"):
            small[key] = _shrunk(value)
        elif isinstance(value, list) and len(value) in counts and key != "architectures":
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            small[key] = (kinds * LAYERS)[:LAYERS]  # each kind of layer occurs
        elif type(value) is int and value > 0:
            small[key] = next((n for rule, n in _SIZES.items() if re.fullmatch(rule, key)), value)
    if "kv_lora_rank" in small:  # latent attention has as many key heads as query heads
        small["num_key_value_heads"] = small["num_attention_heads"]
        small["head_dim"] = small["qk_rope_head_dim"]
    if small.get("per_layer_config", True) is None:
        del small["per_layer_config"]  # transformers derives it again
    return small


def tiny_config(family: str) -> Any:
    defaults = AutoConfig.for_model(family).to_dict() | {"model_type": family}
    return AutoConfig.for_model(**_shrunk(defaults) | _CHANGES.get(family, {}))


def _config_to_try(family: str) -> Any:
    try:
        return tiny_config(family)
    except Exception:  # the default may still be enough for a refusal
        return AutoConfig.for_model(family)


@torch.no_grad()
def _randomise(model: Any, seed: int) -> Any:
    """The weights are large enough that a wrong position, window or expert shows."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        is_gain = parameter.ndim == 1 and not name.endswith("bias")
        parameter.copy_(1 + 0.2 * noise if is_gain else 0.15 * noise)
    return model


def _oracle(config: Any, folder: str) -> Any:
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    _randomise(AutoModelForCausalLM.from_config(config), seed=1).save_pretrained(folder)
    oracle = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    logprobs_of(oracle, PROMPTS[1], [5])
    return oracle


def _largest_gap(local: LocalEngine, oracle: Any) -> float:
    keys = [local.submit(prompt, max_new_tokens=6, sampling_seed=1) for prompt in PROMPTS]
    local.run()
    banned = local.core.runner.model.spec.placeholder_ids
    gaps = [
        gap(
            values(local.tokens[key]),
            logprobs_of(oracle, prompt, ids(local.tokens[key]), without=banned),
        )
        for prompt, key in zip(PROMPTS, keys, strict=True)
    ]
    return float(torch.tensor(gaps).max())  # unlike `max`, this keeps a NaN


def _has_weights_of(local: LocalEngine, oracle: Any) -> bool:
    """By the checksum that a trainer computes."""
    naming = local.core.runner.model.spec.naming
    named = ((weight.name, weight.base) for weight in WeightSource(oracle).weights())
    pieces = (piece for item in named for piece in canonical(*item, naming.keeps_experts_fused))
    digests = (tensor_digest(own, x) for name, x in pieces if (own := served_name(name, naming)))
    return local.staging.digest({}) == sum(digests) % 2**64


def _compare(local: LocalEngine, oracle: Any) -> Verdict:
    for source in ("from disk", "after an update"):
        if not _has_weights_of(local, oracle):
            return Verdict("wrong", f"the checksum differs {source}")
        if not (largest := _largest_gap(local, oracle)) < TOLERANCE:
            return Verdict("wrong", f"a gap of {largest:.1e} {source}")
        local.staging.open(1)
        with local.staging.bucket(1) as put:
            for weight in WeightSource(_randomise(oracle, seed=2)).weights():
                put(weight.name, weight.merged())
        local.staging.check(is_partial=False)
        local.core.switch(Switch(None, "abort"))
    return Verdict("matches", f"{largest:.0e}")


def _refusal(error: InvalidInput) -> Verdict:
    """It must name something that we lack. Files that transformers wrote are never at fault."""
    return Verdict("refused" if "not supported" in str(error) else "wrong", str(error))


def _examine(family: str, folder: str) -> Verdict:
    try:
        config = _config_to_try(family)
    except Exception as error:
        return Verdict("unbuilt", repr(error))
    config.to_json_file(f"{folder}/config.json")
    try:
        Checkpoint(folder).spec({})
    except InvalidInput as error:
        return _refusal(error)
    try:
        oracle = _oracle(config, folder)
    except Exception as error:  # transformers raises many kinds
        return Verdict("unbuilt", repr(error))
    try:
        local = LocalEngine(folder, dtype="float32", chunked_prefill_size=29, max_total_tokens=256)
    except InvalidInput as error:
        return _refusal(error)
    return _compare(local, oracle)


def examine(family: str) -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return _examine(family, folder)
        except Exception as error:
            return Verdict("crashed", repr(error))


def _give_up(*_: object) -> None:
    sys.exit(f"a family took more than {MOST_SECONDS} s")


def main(families: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, _give_up)
    verdicts = []
    for family in families or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        signal.alarm(MOST_SECONDS)
        verdicts.append(verdict := examine(family))
        detail = " ".join(verdict.detail.split())[:200]
        print(f"{family:26} {verdict.outcome:8} {detail}", flush=True)
    print(transformers.__version__, dict(Counter(verdict.outcome for verdict in verdicts)))
    return int(any(verdict.is_failure for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
