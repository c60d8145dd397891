"""What an operator sees of the work: a log of requests, a periodic line, and histograms."""

import asyncio
import logging
import operator
import time
from collections.abc import Callable
from typing import NoReturn

from msgspec.structs import astuple
from prometheus_client import CollectorRegistry, Histogram

from rollout.frontend.requests import LiveRequest
from rollout.protocol.messages import Status, Totals
from rollout.protocol.settings import Settings

log = logging.getLogger(__name__)

_SECONDS = [0.001 * 2**power for power in range(23)]
_SHOWN_TOKENS = {0: 0, 1: 0, 2: 128, 3: None}


class Activity:
    def __init__(self, settings: Settings) -> None:
        self.logs_requests, self.level = settings.log_requests, settings.log_requests_level
        self.decode: Callable[[list[int]], object] = list
        self.registry = registry = CollectorRegistry()

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(name, meaning, registry=registry, buckets=_SECONDS)

        self._latency = histogram(
            "sglang:e2e_request_latency_seconds", "From arrival to the last token"
        )
        self.stall = histogram(
            "rollout:update_stall_seconds", "How long a switch stopped generation"
        )

    def note_finished(self, live: LiveRequest) -> None:
        self._latency.observe(seconds := time.monotonic() - live.began)
        if not (self.logs_requests and live.request.is_logged) or live.finish is None:
            return
        prompt = live.request.prompt
        output = [token.id for token in live.tokens]
        line = f"request {live.name!r}: {len(prompt)} in, {len(output)} out, {live.finish.type}, "
        line += f"version {live.latest.version!r}, {seconds:.3f} s"
        if self.level >= 1:
            line += f", seed {live.request.seed}, {live.request.params!r}"
        if (shown := _SHOWN_TOKENS[self.level]) != 0:  # as literals, so that no text forges a line
            line += (
                f", prompt {self.decode(prompt[:shown])!r}, output {self.decode(output[:shown])!r}"
            )
        log.info("%s", line)


async def log_throughput(status: Callable[[], Status], interval: float) -> NoReturn:
    before = Totals()
    began = time.monotonic()
    while True:
        await asyncio.sleep(interval)
        now = status()
        seconds = time.monotonic() - began
        new = Totals(*map(operator.sub, astuple(now.totals), astuple(before)))
        made, hits = new.output_tokens, new.cached_tokens
        computed = new.computed_tokens - (new.drafted_tokens - new.accepted_tokens)
        if computed:
            log.info(
                "%.0f tokens/s; %d running, %d queued, %d held; %.0f%% cache hits; KV %.0f%%",
                *(made / seconds, now.running, now.queued, now.held),
                100 * hits / max(hits + computed - made, hits, 1),
                100 * now.pages.in_use / now.pages.total,
            )
        before = now.totals
        began = time.monotonic()
