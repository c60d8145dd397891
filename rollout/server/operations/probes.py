"""Routes for load balancers and scrapers, which hold no key: health and metrics."""

from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rollout.frontend.frontend import Frontend
from rollout.server.http import Ready

router = APIRouter(tags=["information"])


@router.get("/health")
@router.get("/health_generate")
async def health(frontend: Ready) -> Response:
    frontend.require_serving()
    return Response()


class _Metrics:
    def __init__(self, frontend: Frontend) -> None:
        self._load = frontend.load()
        self._status = frontend.engine.status

    def collect(self) -> Iterator[Metric]:
        # No labels: AReaL 0.3 takes a line's second space-separated field for the value.
        load = self._load
        status = self._status
        totals = self._status.totals
        gauges = (
            ("sglang:num_running_reqs", "Requests in the batch", load["num_running_reqs"]),
            ("sglang:num_queue_reqs", "Requests queued or held", load["num_waiting_reqs"]),
            ("sglang:num_used_tokens", "KV tokens in use", load["num_used_tokens"]),
            ("sglang:token_usage", "Share of the KV pool in use", load["token_usage"]),
            ("rollout:paused", "1 during a pause", status.paused_since is not None),
        )
        counters = (
            ("sglang:generation_tokens", "Tokens sampled", totals.output_tokens),
            ("sglang:cached_tokens", "Prompt tokens found in the cache", totals.cached_tokens),
            ("rollout:computed_tokens", "Tokens run through the model", totals.computed_tokens),
            ("rollout:preemptions", "Sequences that gave up their KV", totals.preemptions),
            ("rollout:drafted_tokens", "Tokens guessed ahead", totals.drafted_tokens),
            ("rollout:accepted_tokens", "Guesses that were right", totals.accepted_tokens),
            ("rollout:weight_switches", "Weight updates that went live", totals.switches),
        )
        yield from (GaugeMetricFamily(*gauge) for gauge in gauges)
        yield from (CounterMetricFamily(*counter) for counter in counters)


@router.get("/metrics")
async def metrics(frontend: Ready) -> Response:
    text = generate_latest(_Metrics(frontend)) + generate_latest(frontend.activity.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
