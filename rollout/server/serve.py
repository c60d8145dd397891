"""The server's life: listen, start the engine, drain and stop."""

import asyncio
import contextlib
import gc
import logging
import signal
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from rollout.dialects.wire import HttpServer, Json, listen
from rollout.errors import Unavailable
from rollout.frontend.activity import log_throughput
from rollout.frontend.frontend import Frontend
from rollout.protocol.keys import Keys
from rollout.protocol.messages import DRAINING
from rollout.protocol.settings import Settings
from rollout.runtime.gpu_memory.plan import STATES_PER_SEQUENCE
from rollout.server.access import require_key_beyond_loopback
from rollout.server.app import build_app
from rollout.server.http import error_body

log = logging.getLogger(__name__)


LAST_STEP_SECONDS = 3
LAST_REPLIES_SECONDS = 3


def _with_last_replies(app: ASGIApp) -> ASGIApp:
    """uvicorn cancels the calls that still read or write when it stops, and would answer 500."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except asyncio.CancelledError:
            with contextlib.suppress(RuntimeError):  # its reply has begun
                await Json(error_body(DRAINING, 503), 503)(scope, receive, send)

    return call


async def _run(frontend: Frontend, url: str, terminated: asyncio.Future[None]) -> None:
    settings, stopped = frontend.settings, frontend.engine.stopped
    await frontend.start()
    gc.freeze()
    gc.enable()
    started = frontend.started
    log.info("%s kernels, a KV pool of %d tokens", started.kernels, frontend.pool_tokens)
    if frontend.model.spec.has_recurrent_state:
        log.info(
            "recurrent states for %d samples at once", started.side_rows // STATES_PER_SEQUENCE
        )
    if started.device == "cuda":
        log.info("updates are staged on: %s", started.weight_staging)
    print(f"Serving {settings.model_path} at {url}", flush=True)
    reporting = asyncio.create_task(
        log_throughput(lambda: frontend.engine.status, settings.log_interval)
    )
    try:
        ends: list[asyncio.Future[Any]] = [stopped, terminated]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if stopped.done():
            raise Unavailable(stopped.result())
        log.info("draining %d requests", len(frontend.requests))
        async with asyncio.timeout(settings.drain_timeout + LAST_STEP_SECONDS):
            await frontend.drain()
    except TimeoutError:
        log.warning("a step has outlasted the drain, so its requests get a 503")
    finally:
        reporting.cancel()


async def serve(settings: Settings, keys: Keys) -> None:
    """Serve until SIGINT or SIGTERM. Raises if the engine cannot start, or stops."""
    require_key_beyond_loopback(settings.host, keys.api_key, settings.allow_unauthenticated)
    listener = listen(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    frontend = Frontend(settings)
    server = HttpServer(_with_last_replies(build_app(frontend, keys)), LAST_REPLIES_SECONDS)
    serving = asyncio.create_task(server.serve([listener]))
    terminated: asyncio.Future[None] = asyncio.Future()
    running = asyncio.create_task(_run(frontend, url, terminated))

    def on_sigterm() -> None:
        # A second one changes nothing: supervisors send it to a process and to its group.
        if not frontend.is_ready:
            running.cancel()
        elif not terminated.done():
            terminated.set_result(None)

    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, on_sigterm)
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, running.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    finally:
        frontend.close()
        server.should_exit = True
        await serving
