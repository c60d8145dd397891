"""Put the routes together, each behind its guard."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from rollout.dialects.wire import Json
from rollout.errors import InvalidInput, RolloutError
from rollout.frontend.frontend import Frontend
from rollout.protocol.keys import Keys
from rollout.protocol.sampling import SamplingParams
from rollout.server import schemas
from rollout.server.access import Level, guard
from rollout.server.generate import agents, chats, embeddings, openai, sglang, tokens
from rollout.server.http import error_body
from rollout.server.operations import control, info, load, probes, tuning, workers
from rollout.server.weights import checker, lora, sglang_weights, transactions

_GENERATION = (sglang, openai, chats, tokens, agents, embeddings, info, load)
_CONTROL = (control, lora, tuning, transactions, sglang_weights, checker, workers)
_ROUTERS: dict[Level, list[APIRouter]] = {
    "open": [probes.router],
    "user": [topic.router for topic in _GENERATION],
    "admin": [topic.router for topic in _CONTROL],
}


def build_app(frontend: Frontend, keys: Keys) -> FastAPI:
    app = FastAPI(title="rollout", redoc_url=None)
    app.state.frontend = frontend
    app.state.worker_url = None
    app.state.snapshot = None  # of /weights_checker
    for level, routers in _ROUTERS.items():
        for router in routers:
            app.include_router(router, dependencies=[Depends(guard(level, keys))])
    schemas.add_components(app, SamplingParams)

    @app.exception_handler(RolloutError)
    async def refuse(request: Request, error: RolloutError) -> Response:
        dialect = chats.DIALECTS.get(request.scope["path"])
        body = dialect.error(error) if dialect else error_body(str(error), error.status)
        return Json(body, error.status, error.headers)

    @app.exception_handler(RecursionError)
    async def too_deep(request: Request, error: RecursionError) -> Response:
        return await refuse(request, InvalidInput("the body is nested too deeply"))

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    return app
