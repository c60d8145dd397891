"""Tiny models and batches for `Policy`, and transformers as its oracle."""

import torch

from rollout import Sample
from tests.support import families
from tests.support.device import DEVICE
from tests.support.models import make_model, random_ids
from trainer_bridge.stream.batch import build_batch
from trainer_bridge.stream.group import Group

PROMPTS = [random_ids(50), random_ids(35) + random_ids(30, 1), [7]]
WINDOWED = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
CONFIGS = {"llama": {"attention_bias": True}, "qwen3": WINDOWED | {"tie_word_embeddings": True}}
CONFIGS |= families.EXPERT_FAMILIES
ALL_FAMILIES = [*CONFIGS, "qwen2", "mistral", *families.CONFIGS, *families.WITH_TOWERS]
ALL_FAMILIES += families.TEXT_ONLY


def tiny(family, **changes):
    if family in families.WITH_TOWERS:
        return families.tiny_with_tower(family, **changes).to(DEVICE)
    if family in families.TEXT_ONLY:
        return families.tiny_text_only(family, **changes).to(DEVICE)
    if family in families.CONFIGS:
        return families.tiny(family, **changes).to(DEVICE)
    return make_model(family, **CONFIGS.get(family, {}) | changes).to(DEVICE)


def for_eight_ranks(family):
    """Its heads and its MLPs can be cut into eight shards."""
    own = CONFIGS.get(family) or families.CONFIGS.get(family) or {}
    own = families.WITH_TOWERS[family][0] if family in families.WITH_TOWERS else own
    sizes = {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 32}
    sizes |= {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "num_key_value_heads": 8}
    changes = {key: size for key, size in sizes.items() if key in own} | {"num_attention_heads": 8}
    if family in ("qwen2_5_vl", "qwen3_vl_moe"):
        changes["rope_parameters"] = families.ROTARY | {"mrope_section": [2, 1, 1]}
    model = tiny(family, **changes)
    model.set_experts_implementation("eager")  # the grouped GEMM needs rounder sizes
    return model


def draw_sampling(generator):
    """Any mix of the ways to sample, at random."""
    choices = {
        "temperature": [0, 0.6, 1.3],
        "top_k": [1, 7, 280, 1000],
        "top_p": [0.3, 0.9, 0.999],
        "min_p": [0.002, 0.2],
        "frequency_penalty": [-0.4, 0.7],
        "presence_penalty": [0.3],
        "repetition_penalty": [0.7, 1.3],
        "logit_bias": [{5: 4.1, 70: -2.0, 80: 3.3}],
    }
    sampling = {k: generator.choice(x) for k, x in choices.items() if generator.random() < 0.4}
    endings = [{"min_new_tokens": 5}, {"regex": "(<|ans)[a-z ]{2,6}, [0-9]+"}, {"ignore_eos": True}]
    return sampling | generator.choice(endings) | {"max_new_tokens": 12}


def batch_of(outputs):
    """A batch of PROMPTS, from each one's samples as (ids, log-probabilities)."""
    fixed = {"text": "", "finish_reason": "stop", "sampling_seed": 0, "weight_version": "0"}
    groups = []
    for index, (prompt, own) in enumerate(zip(PROMPTS, outputs, strict=True)):
        samples = [
            Sample(prompt_ids=prompt, output_ids=x, logprobs=y, versions=["0"] * len(x), **fixed)
            for x, y in own
        ]
        groups.append(Group(index, index, {}, samples, [0.0] * len(samples)))
    return build_batch(groups, groups, 0, {}).to(DEVICE)


def random_batch():
    return batch_of([[(random_ids(n, n), [0.0] * n) for n in (1, 9, 30)]] * 3)


def total_logprob(model, batch):
    table = model(batch.input_ids, use_cache=False).logits.roll(1, 1).float().log_softmax(-1)
    return table.gather(2, batch.input_ids[..., None])[batch.loss_mask].sum()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
