"""Turn a plan into the index tensors that the kernels read.

A running sequence owns a slot: a row of the page table, which stays on the device from step to
step. A plan carries only the pages that changed, so a step's host cost does not grow with the
context.
"""

import numpy as np
import torch
from torch import Tensor

from rollout.engine.scheduling.plan import Chunk
from rollout.kernels.interface import ForwardBatch, StateRuns
from rollout.kernels.pieces import cut_into_pieces
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.model_spec import ModelSpec
from rollout.runtime import cuda


def _state_runs(
    plan: list[Chunk], first_tokens: np.ndarray, size: int, device: torch.device
) -> StateRuns:
    """A graph's padding is one more run, which starts from zeros and writes no state."""
    writes = np.full(size or first_tokens[-1], -1)
    for chunk, end in zip(plan, first_tokens[1:].tolist(), strict=True):
        if chunk.state_writes:
            writes[end - len(chunk.state_writes) : end] = chunk.state_writes
    positions, reads = [chunk.start for chunk in plan], [chunk.state_read for chunk in plan]
    if first_tokens[-1] < size:
        first_tokens, positions, reads = (
            np.append(first_tokens, size),
            [*positions, 0],
            [*reads, -1],
        )
    return cut_into_pieces(first_tokens, np.array(positions), np.array(reads), writes, device, size)


class BatchBuilder:
    def __init__(
        self,
        device: torch.device,
        scratch_page: int,
        spec: ModelSpec | None = None,
        side_rows: int = 0,
    ) -> None:
        """`scratch_page` takes the writes that nobody reads."""
        self._device = device
        self._scratch_page = scratch_page
        self._host_table = np.zeros((0, 0), np.int64)
        self.reserve(1, 1)
        self._has_states = bool(spec and spec.has_recurrent_state)
        self._has_vision = bool(spec and spec.has_vision)
        # For each page, the windowed layers' page. Their scratch page is their last one too.
        has_windows = bool(spec and spec.window and side_rows)
        self._host_windows = np.full((scratch_page + 1) * has_windows, side_rows)
        self._windows = cuda.upload(self._host_windows, np.int64, device) if has_windows else None

    def reserve(self, slots: int, pages: int) -> None:
        """Make the page table at least this large. If it has to grow, it moves."""
        old_slots, old_pages = self._host_table.shape
        if slots > old_slots or pages > old_pages:
            extra_slots = max(slots - old_slots, old_slots) if slots > old_slots else 0
            extra_pages = max(pages - old_pages, old_pages) if pages > old_pages else 0
            self._host_table = np.pad(self._host_table, ((0, extra_slots), (0, extra_pages)))
            self.page_table = cuda.upload(self._host_table, np.int64, self._device)

    def kv_indices(self, slots: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        """Where in the KV pool these positions lie."""
        return self._host_table[slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def _update_page_table(self, plan: list[Chunk]) -> None:
        slots = list[int]()
        indices = list[int]()
        pages = list[int]()
        for chunk in plan:
            if chunk.pages:
                slots += [chunk.slot] * len(chunk.pages)
                indices += range(chunk.first_page, chunk.first_page + len(chunk.pages))
                pages += chunk.pages
        if pages:
            self.reserve(max(slots) + 1, max(indices) + 1)
            places = np.array(slots) * self._host_table.shape[1] + indices
            self._host_table.put(places, pages)
            targets, values = cuda.upload_all([places, np.array(pages)], self._device)
            self.page_table.view(-1).index_copy_(0, targets, values)

    def _window_indices(self, plan: list[Chunk], kv_indices: np.ndarray) -> np.ndarray:
        """A shared page's window page may be new, so shared tokens are written here too."""
        assert self._windows is not None
        if changes := dict(pair for chunk in plan for pair in chunk.window_pages or ()):
            pages, rows = np.array(list(changes)), np.array(list(changes.values()))
            self._host_windows.put(pages, rows)
            self._windows.index_copy_(0, *cuda.upload_all([pages, rows], self._device))
        return self._host_windows[kv_indices // PAGE_SIZE] * PAGE_SIZE + kv_indices % PAGE_SIZE

    def _add_optional(
        self,
        plan: list[Chunk],
        per_token: np.ndarray,
        first_tokens: np.ndarray,
        size: int,
        batch: ForwardBatch,
    ) -> None:
        """Add the tensors that only some models have."""
        positions, slots = per_token[1:3, : first_tokens[-1]]
        padding = (0, per_token.shape[1] - len(positions))
        if self._has_states:
            batch.runs = _state_runs(plan, first_tokens, size, self._device)
        if self._has_vision:
            shifts = np.repeat([chunk.rope_shift for chunk in plan], np.diff(first_tokens))
            batch.angle_rows = cuda.upload(
                np.pad(positions - shifts, padding), np.int64, self._device
            )
        if self._windows is not None:
            scratch = self._scratch_page * PAGE_SIZE
            own = np.pad(self.kv_indices(slots, positions), padding, constant_values=scratch)
            batch.window_pages = self._windows
            batch.window_indices = cuda.upload(
                self._window_indices(plan, own), np.int64, self._device
            )

    def build(
        self, plan: list[Chunk], last_sampled: Tensor | None = None, size: int = 0
    ) -> ForwardBatch:
        """With a `size`, the batch has a graph's shape: that many sequences of one token each.

        The tokens of one chunk then count as sequences that share a slot. Each still sees those
        before it, since a layer stores all keys before it attends.
        """
        self._update_page_table(plan)
        lengths = np.array([len(chunk.tokens) for chunk in plan])
        first_tokens = np.concatenate([[0], lengths.cumsum()])
        tokens = np.array([token for chunk in plan for token in chunk.tokens])
        positions = np.arange(len(tokens))
        positions += np.repeat([chunk.start for chunk in plan] - first_tokens[:-1], lengths)
        slots = np.repeat([chunk.slot for chunk in plan], lengths)
        # Keys and values that a shared page holds already are not written there again.
        scratch = self._scratch_page * PAGE_SIZE
        is_shared = positions < np.repeat([chunk.shared for chunk in plan], lengths)
        kv_indices = np.where(is_shared, scratch, self.kv_indices(slots, positions))

        per_token = np.zeros((4, size or len(tokens)), np.int64)
        per_token[3] = scratch  # for the padding
        per_token[:, : len(tokens)] = tokens, positions, slots, kv_indices
        starts = np.arange(size + 1) if size else first_tokens
        decodes = int((starts == np.arange(len(starts))).sum()) - 1
        pending = [(i, c.pending_row) for i, c in enumerate(plan) if c.pending_row is not None]
        chunks, rows = np.array(pending, np.int64).reshape(-1, 2).T
        arrays = [*per_token, starts, first_tokens[chunks], rows.copy()]
        *fields, placeholders, sampled_rows = cuda.upload_all(arrays, self._device)
        batch = ForwardBatch(self.page_table, decodes, *fields)  # type: ignore[arg-type]
        self._add_optional(plan, per_token, first_tokens, size, batch)
        if pending and last_sampled is not None:
            batch.tokens.index_copy_(0, placeholders, last_sampled.index_select(0, sampled_rows))
        return batch
