"""Put the routes together, each behind its guard."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from rollout.dialects.wire import Json
from rollout.errors import Forbidden, InvalidInput, RolloutError
from rollout.frontend.frontend import Frontend
from rollout.protocol.keys import Keys
from rollout.protocol.sampling import SamplingParams
from rollout.server import schemas
from rollout.server.access import Level, guard, require_own_host
from rollout.server.generate import agents, chats, embeddings, openai, sglang, tokens
from rollout.server.http import claim_of, error_body, with_claims
from rollout.server.operations import control, info, load, probes, tuning, workers
from rollout.server.vllm import control as vllm_control
from rollout.server.vllm import reports
from rollout.server.weights import checker, lora, sglang_weights, transactions

_GENERATION = (sglang, openai, chats, tokens, agents, embeddings, info, load, reports)
_CONTROL = (control, lora, tuning, transactions, sglang_weights, checker, workers, vllm_control)
_ROUTERS: dict[Level, list[APIRouter]] = {
    "open": [probes.router],
    "user": [topic.router for topic in _GENERATION],
    "admin": [topic.router for topic in _CONTROL],
}


def _refusal(request: Request, error: RolloutError) -> Response:
    dialect = chats.DIALECTS.get(request.scope["path"])
    body = dialect.error(error) if dialect else error_body(str(error), error.status)
    return Json(body, error.status, error.headers)


def _checking_host(app: ASGIApp, names: list[str]) -> ASGIApp:
    """Middleware, so that it also covers the routes that FastAPI adds, such as `/docs`."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            require_own_host(request := Request(scope), names)
        except Forbidden as error:
            return await _refusal(request, error)(scope, receive, send)
        await app(scope, receive, send)

    return call


async def _use_control_reserve(request: Request) -> None:
    claim_of(request).as_control()


def build_app(frontend: Frontend, keys: Keys) -> FastAPI:
    app = FastAPI(title="rollout", redoc_url=None)
    app.state.frontend = frontend
    app.state.worker_url = None
    app.state.snapshot = None  # of /weights_checker
    for level, routers in _ROUTERS.items():
        before = [Depends(guard(level, keys))]
        if level == "admin":
            before.append(Depends(_use_control_reserve))
        for router in routers:
            app.include_router(router, dependencies=before)
    app.add_middleware(with_claims, frontend.budget)
    schemas.add_components(app, SamplingParams)
    if not keys.api_key:
        settings = frontend.settings
        app.add_middleware(_checking_host, [settings.host, *(settings.allowed_hosts or ())])

    @app.exception_handler(RolloutError)
    async def refuse(request: Request, error: RolloutError) -> Response:
        return _refusal(request, error)

    @app.exception_handler(RecursionError)
    async def too_deep(request: Request, error: RecursionError) -> Response:
        return await refuse(request, InvalidInput("the body is nested too deeply"))

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(_: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    return app
