"""The viewer's routes, and its process."""

import asyncio
import base64
import contextlib
import importlib.util
import json
import re
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, PlainTextResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollout.dialects.wire import HttpServer, listen
from rollout.errors import NotFound, RolloutError, Unauthorised
from rollout.protocol.keys import Keys
from rollout.server import access
from rollout.text.source import TokenizerSource
from rollout.view import views
from rollout.view.curves import curves_of
from rollout.view.index.parts import index_folders
from rollout.view.index.table import SampleTable
from rollout.view.queries import Queries
from rollout.view.runs import find_run, labels_of
from rollout.view.selection import Selection

_HEADERS = {
    # Plotly writes style sheets of its own. No script may be inline, and nothing may be fetched.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
FOLLOW_SECONDS = 1.0
_VIEWS = {x.__name__: x for x in (views.overview, views.samples, views.group, views.sample)}
_CONSTANT = re.compile(r"""("(?:[^"\\]++|\\.)*+")|-?Infinity|NaN""")


def _json(content: Any) -> Response:
    """JSON has no NaN or infinity, so the page gets their names as text."""
    text = json.dumps(msgspec.to_builtins(content), separators=(",", ":"))
    if "NaN" in text or "Infinity" in text:
        text = _CONSTANT.sub(lambda found: found[1] or f'"{found[0]}"', text)
    return Response(text, media_type="application/json")


def _plotly() -> Path:
    found = importlib.util.find_spec("plotly")
    assert found is not None and found.origin is not None
    return Path(found.origin).parent / "package_data" / "plotly.min.js"


def _require_key(request: Request, key: str) -> None:
    """A browser sends it as the password of HTTP Basic, and a script may send it as a bearer."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            given = base64.b64decode(given).decode().partition(":")[2]
    if not access.is_among(given.strip(), [key]):
        raise Unauthorised("give the viewer's --api-key as the password, with any user name")


def _guard(app: ASGIApp, names: list[str], key: str | None) -> ASGIApp:
    """Starlette's own middleware would end a stream in good order after the stream has failed."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = app
        try:
            if scope["type"] == "http":
                access.require_own_origin(request := Request(scope))
                if key:
                    _require_key(request, key)
                else:
                    access.require_own_host(request, names)
        except RolloutError as error:
            answer = _refusal(None, error)
        await answer(scope, receive, send_with_headers)

    return guarded


def _refusal(_: Request | None, error: Any) -> Response:
    response = PlainTextResponse(str(error).encode(errors="replace"), error.status)
    if isinstance(error, Unauthorised):  # the browser then asks for the password
        response.headers["www-authenticate"] = 'Basic realm="rollout view"'
    return response


def build_app(tables: list[SampleTable], names: list[str], key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_exception_handler(RolloutError, _refusal)
    app.add_middleware(_guard, names, key)
    by_id, started = {table.run.id: table for table in tables}, time.time()
    labels = labels_of([table.run for table in tables])

    def queries_for(request: Request) -> Queries:
        given = dict(request.query_params)
        if (name := given.pop("run", tables[0].run.id)) not in by_id:
            raise NotFound(f"The viewer was not started with the run {name}.")
        return Queries(by_id[name], Selection.typed(given))

    @app.get("/api/runs")
    def runs() -> Response:
        """The page asks for this every moment, and draws again when it has changed."""
        found = [
            {"id": x.run.id, "label": label, "path": str(x.run.path), "is_folder": x.run.is_folder}
            | {"progress": x.progress, "revision": [started, x.revision]}
            for x, label in zip(tables, labels, strict=True)
        ]
        return _json(found)

    @app.get("/api/curves")
    def curves() -> Response:
        return _json({name: curves_of(table.run) for name, table in by_id.items()})

    @app.get("/api/export")
    def export(request: Request) -> Response:
        lines = views.export(queries := queries_for(request))
        saved = {"content-disposition": f'attachment; filename="{queries.table.run.id}.jsonl"'}
        return StreamingResponse(lines, headers=saved, media_type="application/jsonl")

    @app.get("/api/{name}")
    def view(name: str, request: Request) -> Response:
        if name not in _VIEWS:
            raise NotFound("There is no such view.")
        return _json(_VIEWS[name](queries_for(request)))

    @app.get("/plotly.js")
    def plotly() -> Response:
        return FileResponse(_plotly())

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))
    return app


def _follow(table: SampleTable, stop: threading.Event, server: HttpServer) -> None:
    """If following fails, the viewer ends. It must not go on to show an old state as current."""
    try:
        while not stop.is_set():
            table.refresh(stop)
            stop.wait(FOLLOW_SECONDS)
    finally:
        server.should_exit = True


def view(
    paths: list[str],
    host: str,
    port: int,
    tokenizer: str | None,
    api_key: str | None = None,
    allow_unauthenticated: bool = False,
    allowed_hosts: Sequence[str] = (),
) -> None:
    # On loopback, a key that is in the environment for a server does not lock the viewer.
    if api_key is not None or not access.is_loopback(host):
        api_key = Keys(api_key=api_key).or_from_environment().api_key
    access.require_key_beyond_loopback(host, api_key, allow_unauthenticated)
    runs = list(dict.fromkeys(map(find_run, paths)))
    if tokenizer:
        TokenizerSource(tokenizer).load()
    with listen(host, port) as listener, ThreadPoolExecutor(len(runs)) as threads:
        tables = [SampleTable(*x, tokenizer) for x in zip(runs, index_folders(runs), strict=True)]
        server = HttpServer(build_app(tables, [host, *allowed_hosts], api_key))
        endings = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            endings.append(signal.SIGHUP)
        for each in endings:
            signal.signal(each, lambda *_: setattr(server, "should_exit", True))
        stop = threading.Event()
        followers = [threads.submit(_follow, table, stop, server) for table in tables]
        try:
            name = f"[{host.strip('[]')}]" if ":" in host else host
            print(f"Open http://{name}:{listener.getsockname()[1]}", flush=True)
            asyncio.run(server.serve([listener]))
        finally:
            stop.set()
        for follower in followers:
            follower.result()
