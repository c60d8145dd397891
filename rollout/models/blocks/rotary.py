"""RoPE's cosines and sines for every position, with linear, llama3 and YaRN scaling.

Frequencies and angles are rounded to float32 where transformers rounds them: far into a long
context, a more precise angle would be a different model from the one that the trainer runs.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from rollout.protocol.model_spec import QueryGrowth, Rotary


def _yarn_blend(rotary: Rotary, head_size: int) -> Tensor:
    def pair_that_turns(times: float) -> float:
        """Which pair of features turns so often within the original context."""
        wavelength = rotary.original_max_position_embeddings / (times * 2 * math.pi)
        return head_size / 2 * math.log(wavelength, rotary.rope_theta)

    low, high = pair_that_turns(rotary.beta_fast), pair_that_turns(rotary.beta_slow)
    if rotary.truncate:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, head_size - 1)
    return ((torch.arange(head_size // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def _frequencies(rotary: Rotary, head_size: int) -> Tensor:
    """Each scaling blends a pair's own frequency (blend 0) with the slowed one (blend 1)."""
    plain = 1 / rotary.rope_theta ** (torch.arange(0, head_size, 2).float() / head_size)
    if rotary.rope_type == "llama3":
        turns = rotary.original_max_position_embeddings / (2 * math.pi / plain)
        span = rotary.high_freq_factor - rotary.low_freq_factor or 1e-9
        blend = 1 - ((turns - rotary.low_freq_factor) / span).clamp(0, 1)
    elif rotary.rope_type == "yarn":
        blend = _yarn_blend(rotary, head_size)
    else:
        blend = torch.tensor(float(rotary.rope_type == "linear"))
    return plain / rotary.factor * blend + plain * (1 - blend)


def _amplitude(rotary: Rotary) -> float:
    """YaRN sharpens attention to make up for the longer context."""
    if rotary.rope_type != "yarn":
        return 1.0
    if rotary.attention_factor is not None:
        return rotary.attention_factor
    growth = 0.1 * math.log(max(rotary.factor, 1))
    if rotary.mscale and rotary.mscale_all_dim:
        return (1 + growth * rotary.mscale) / (1 + growth * rotary.mscale_all_dim)
    return 1 + growth


@functools.lru_cache(maxsize=4)  # a model's layers share one table, or two
def rotary_table(rotary: Rotary, head_size: int, context: int, device: torch.device) -> Tensor:
    """[context, head_size]: each position's cosines, then its sines."""
    angles = torch.outer(torch.arange(context).float(), _frequencies(rotary, head_size))
    exact = angles.double().numpy()
    table = np.concatenate([np.cos(exact), np.sin(exact)], 1) * _amplitude(rotary)
    return torch.from_numpy(table).to(device, torch.float32)


@functools.lru_cache(maxsize=2)
def query_scales(growth: QueryGrowth, context: int, device: torch.device) -> Tensor:
    """[context]: what the query at each position is multiplied by."""
    scales = 1 + growth.beta * np.log1p(np.arange(context) // growth.period)
    return torch.from_numpy(scales).to(device, torch.float32)
