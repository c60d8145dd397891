"""Divide the memory that is left between the KV pool and the side cache, if the model has one."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from rollout.engine.scheduling.kv.window_pages import pages_in_window
from rollout.errors import InvalidInput
from rollout.models.interface import Model
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.settings import Settings

STATE_SHARE = 0.5  # of the memory, at most
STATES_PER_SEQUENCE = 4  # its own, its latest snapshot, and two for prompts and drafts
WINDOW_RATIO = 0.5  # of the windowed layers' pages to the others'


class Pools(NamedTuple):
    pages: int
    side_rows: int = 0


def _page_bytes(model: Model) -> int:
    """Without the windowed layers."""
    return model.cache_bytes_per_token * PAGE_SIZE - bool(model.spec.window) * model.side_row_bytes


def bytes_of(pools: Pools, model: Model) -> int:
    return pools.pages * _page_bytes(model) + pools.side_rows * model.side_row_bytes


def size_pools(
    settings: Settings, model: Model, budget: int, measure: Callable[[], float]
) -> Pools:
    """`measure` gives the bytes that are free for both. Every rank comes to the same sizes."""
    spec, running = model.spec, settings.max_running_requests
    page_bytes, row_bytes = max(_page_bytes(model), 1), model.side_row_bytes
    room = functools.cache(lambda: model.parallel.minimum(int(measure()), model.kernels.device))
    given = settings.max_total_tokens and settings.max_total_tokens // PAGE_SIZE
    most = running * (spec.context_length // PAGE_SIZE + 1)
    rows = 0
    if spec.has_recurrent_state:
        rows = settings.max_mamba_cache_size or max(
            min(int(STATE_SHARE * room() / row_bytes), STATES_PER_SEQUENCE * running), 2
        )
    elif spec.window:
        ratio = settings.swa_full_tokens_ratio or (1.0 if given else WINDOW_RATIO)
        pages = given or min(int(room() / (page_bytes + ratio * row_bytes)), most)
        one = pages_in_window(spec.window)
        rows = min(max(int(ratio * pages), one), running * one + 2 * budget // PAGE_SIZE, pages)
    pages = given or min((room() - rows * row_bytes) // page_bytes, most)
    if spec.window and rows < pages_in_window(spec.window):
        pages = min(pages, rows)
    if pages < 1:
        raise InvalidInput(
            "no memory is left for the KV pool after the weights, their staging copy and a step: "
            "see --weight-staging, --mem-fraction-static and --chunked-prefill-size"
        )
    return Pools(pages, rows)
