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


def tiny(family):
    model = make_model(family, **CONFIGS[family]) if family in CONFIGS else families.tiny(family)
    return model.to(DEVICE)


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
