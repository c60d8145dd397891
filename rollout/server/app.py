"""Put the routes together and serve them."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from rollout.config import Settings
from rollout.errors import InvalidInput, RolloutError, Unavailable
from rollout.frontend.activity import log_throughput
from rollout.frontend.frontend import Frontend
from rollout.sampling import SamplingParams
from rollout.server import (
    agents,
    control,
    embeddings,
    generate,
    info,
    lora,
    operations,
    schemas,
    sglang_weights,
    tokens,
    weights,
    workers,
)
from rollout.server.http import Json, error_body
from rollout.server.openai import chat, completions
from rollout.system import allow_many_connections

log = logging.getLogger(__name__)

BACKLOG = 8192  # trainers open thousands of connections at once
KEEP_ALIVE_SECONDS = 600  # above clients' own, so that they never send on one that we just closed
LAST_REPLIES_SECONDS = 3


def build_app(frontend: Frontend) -> FastAPI:
    app = FastAPI(title="rollout")
    app.state.frontend, app.state.worker_url = frontend, None
    for topic in (
        generate,
        chat,
        completions,
        tokens,
        agents,
        control,
        embeddings,
        lora,
        operations,
        weights,
        sglang_weights,
        info,
        workers,
    ):
        app.include_router(topic.router)

    schemas.add_components(app, SamplingParams)

    @app.exception_handler(RolloutError)
    async def refuse(_: Request, error: RolloutError) -> Response:
        return Json(error_body(str(error), error.status), error.status)

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    return app


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `serve` handles them: waiting requests must be answered before uvicorn can stop


def _listen(host: str, port: int) -> socket.socket:
    allow_many_connections()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        raise InvalidInput(f"cannot listen on {host!r} port {port}: {error}") from None


async def serve(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM. Raises if the engine cannot start, or stops."""
    listener = _listen(settings.host, settings.port)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    frontend = Frontend(settings)
    config = uvicorn.Config(
        build_app(frontend),
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=LAST_REPLIES_SECONDS,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve([listener]))

    async def run() -> None:
        await frontend.start()
        started = frontend.started
        log.info("%s kernels, a KV pool of %d tokens", started.kernels, frontend.pool_tokens)
        print(f"Serving {settings.model_path} at {url}", flush=True)
        logging_task = asyncio.create_task(
            log_throughput(lambda: frontend.engine.status, settings.log_interval)
        )
        try:
            raise Unavailable(await asyncio.shield(frontend.engine.stopped))
        finally:
            logging_task.cancel()

    running = asyncio.create_task(run())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        with contextlib.suppress(asyncio.CancelledError):
            await running
    finally:
        frontend.close()
        server.should_exit = True
        await serving
