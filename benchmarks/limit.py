"""The fastest that this machine could run a workload without speculation.

A step costs its arithmetic at the peak rate of `fma`, or its memory traffic if that takes longer:
one read of the weights and of the KV, both of 16 bits. Every shared prefix is computed once, and
read once in a step. Sampling and HTTP cost nothing.
"""

import os
import time

import numba
import numpy as np
import torch
from transformers import AutoConfig

from rollout.kernels.cpu import vector
from rollout.kernels.cpu.vector import LANES, PANEL, TILE_ROWS
from rollout.kernels.memory import mapped_zeros

ROUNDS, COLUMNS = 10_000, 512


@numba.njit(parallel=True)
def _multiply(x, out):
    for worker in numba.prange(len(out)):
        zeros, factors = vector.splat_panel(0.0), vector.load_panel(x, 0)
        tile = (zeros, zeros, zeros, zeros, zeros, zeros)
        for _ in range(ROUNDS):
            for column in range(COLUMNS):
                tile = vector.add_outer(tile, x, column, COLUMNS, factors)
        for row in range(TILE_ROWS):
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
        heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
        head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        per_layer = config.hidden_size * (heads * head_size + 3 * config.intermediate_size)
        self._body = config.num_hidden_layers * per_layer
        # For one query and one key: the multiplications, and the numbers that are read.
        self._pair = config.num_hidden_layers * 2 * config.num_attention_heads * head_size
        self._kv = config.num_hidden_layers * 2 * config.num_key_value_heads * head_size
        self._head = config.hidden_size * config.vocab_size

        out = np.empty((workers, TILE_ROWS * PANEL), np.float32)
        seconds = _best_seconds(_multiply, np.ones(TILE_ROWS * COLUMNS, np.float32), out)
        self.flops = 2 * workers * ROUNDS * COLUMNS * TILE_ROWS * PANEL / seconds
        floats = (self._body + self._head) // 2 // workers // LANES * LANES
        parts = mapped_zeros((workers, floats), torch.float32).fill_(1).numpy()
        self.bandwidth = parts.nbytes / _best_seconds(_read, parts, out)

    def _step(self, products, numbers):
        read = 2 * (self._body + self._head + numbers) / self.bandwidth
        return max(2 * products / self.flops, read)

    def seconds(self, requests):
        prefixes = _prefix_lengths(r.prompt for r in requests)
        prompts = len({tuple(r.prompt) for r in requests})
        prefill = len(prefixes) * self._body + sum(prefixes) * self._pair + prompts * self._head
        seconds, running = self._step(prefill, 0), []
        for made in range(1, max(r.new_tokens for r in requests)):
            before, running = len(running), [r.prompt for r in requests if r.new_tokens > made]
            if len(running) != before:
                shared = len(_prefix_lengths(running))
            keys = sum(map(len, running)) + len(running) * made
            products = len(running) * (self._body + self._head) + keys * self._pair
            seconds += self._step(products, (shared + len(running) * made) * self._kv)
        return seconds


def _prefix_lengths(prompts):
    """The length of each distinct prefix."""
    lengths, before = [], ()
    for prompt in sorted(set(map(tuple, prompts))):
        lengths += range(len(os.path.commonprefix([before, prompt])) + 1, len(prompt) + 1)
        before = prompt
    return lengths
