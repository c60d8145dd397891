"""The fastest that this machine could run a workload without speculation.

A step costs its arithmetic at the peak rate of `fma`, or its memory traffic if that takes longer:
one read of the weights and of the KV, both of 16 bits, and of each float32 recurrent state. Experts
are chosen at random. Every shared prefix is computed once, and read once in a step. Sampling and
HTTP cost nothing.
"""

import os
import time

import numba
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollout.kernels.cpu import vector
from rollout.kernels.cpu.vector import LANES, PANEL
from rollout.kernels.memory import mapped_zeros

ROUNDS, ROWS, COLUMNS = 10_000, 6, 512


@numba.njit(parallel=True)
def _multiply(x, out):
    for worker in numba.prange(len(out)):
        zeros, factors = vector.splat_panel(0.0), vector.load_panel(x, 0)
        tile = (zeros, zeros, zeros, zeros, zeros, zeros)  # ROWS of them
        for _ in range(ROUNDS):
            for column in range(COLUMNS):
                tile = vector.add_outer(tile, x, column, COLUMNS, factors)
        for row in range(ROWS):
            vector.store(out[worker], row * PANEL, tile[row])


@numba.njit(parallel=True)
def _read(parts, out):
    for worker in numba.prange(len(parts)):
        part, sums = parts[worker], vector.splat(0.0)
        for offset in range(0, len(part), LANES):
            vector.prefetch(part, offset + 64 * LANES)
            sums = sums + vector.load(part, offset)
        vector.store(out[worker], 0, sums)


def _best_seconds(kernel, data, out):
    def once():
        began = time.perf_counter()
        kernel(data, out)
        return time.perf_counter() - began

    return min(once() for _ in range(20))


class Limit:
    def __init__(self, model_path):
        config, workers = AutoConfig.from_pretrained(model_path), numba.get_num_threads()
        with torch.device("meta"):
            layers = AutoModelForCausalLM.from_config(config).model.layers
        sizes = {name: each.numel() for name, each in layers.named_parameters()}
        self._experts = sum(size for name, size in sizes.items() if ".experts." in name)
        self._dense = sum(sizes.values()) - self._experts
        self._chance = config.num_experts_per_tok / config.num_experts if self._experts else 0
        mixers = [layer.linear_attn for layer in layers if hasattr(layer, "linear_attn")]
        self._state = sum(x.num_v_heads * x.head_k_dim * x.head_v_dim for x in mixers)
        self._body = self._dense + self._chance * self._experts + 3 * self._state  # per token
        # For one query and one key: the multiplications, and the numbers that are read.
        head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        per_head = (len(layers) - len(mixers)) * 2 * head_size
        self._pair = per_head * config.num_attention_heads
        self._kv = per_head * config.num_key_value_heads
        self._head = config.hidden_size * config.vocab_size

        out = np.empty((workers, ROWS * PANEL), np.float32)
        seconds = _best_seconds(_multiply, np.ones(ROWS * COLUMNS, np.float32), out)
        self.flops = 2 * workers * ROUNDS * COLUMNS * ROWS * PANEL / seconds
        floats = (sum(sizes.values()) + self._head) // 2 // workers // LANES * LANES
        parts = mapped_zeros((workers, floats), torch.float32).fill_(1).numpy()
        self.bandwidth = parts.nbytes / _best_seconds(_read, parts, out)

    def _step(self, tokens, gemms, numbers):
        weights = self._dense + self._experts * (1 - (1 - self._chance) ** tokens) + self._head
        read = 2 * (weights + numbers) / self.bandwidth
        return max(2 * gemms / self.flops, read)

    def seconds(self, requests):
        prefixes = _prefix_lengths(r.prompt for r in requests)
        prompts = len({tuple(r.prompt) for r in requests})
        prefill = len(prefixes) * self._body + sum(prefixes) * self._pair + prompts * self._head
        seconds, running = self._step(len(prefixes), prefill, 0), []
        for made in range(1, max(r.new_tokens for r in requests)):
            before, running = len(running), [r.prompt for r in requests if r.new_tokens > made]
            if len(running) != before:
                shared = len(_prefix_lengths(running))
            keys = sum(map(len, running)) + len(running) * made
            gemms = len(running) * (self._body + self._head) + keys * self._pair
            numbers = (shared + len(running) * made) * self._kv + len(running) * 2 * self._state
            seconds += self._step(len(running), gemms, numbers)
        return seconds


def _prefix_lengths(prompts):
    """The length of each distinct prefix."""
    lengths, before = [], ()
    for prompt in sorted(set(map(tuple, prompts))):
        lengths += range(len(os.path.commonprefix([before, prompt])) + 1, len(prompt) + 1)
        before = prompt
    return lengths
