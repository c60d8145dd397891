"""The viewer's routes, and its process."""

import asyncio
import base64
import contextlib
import fcntl
import importlib.util
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import FileResponse, StreamingResponse
from fastapi.staticfiles import StaticFiles
from tokenizers import Tokenizer

from rollout.data.sample import StoredSample
from rollout.dialects.wire import HttpServer, listen
from rollout.errors import InvalidInput, RolloutError, Unauthorised
from rollout.protocol.keys import Keys
from rollout.protocol.validation import convert, without_nulls
from rollout.server import access
from rollout.view import queries
from rollout.view.index import SampleIndex
from rollout.view.queries import Selection
from rollout.view.runs import find_run
from rollout.view.tokens import load_tokenizer, pieces_of, turns_of

_HEADERS = {
    # Plotly writes style sheets of its own. No script may be inline, and nothing may be fetched.
    "content-security-policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
NAMED_LINES = 20  # of a run's broken ones
_GONE = "there is no such sample: it may not be indexed yet, or its run has been resumed"


def _json(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def _stored(line: bytes) -> StoredSample:
    """Parse a sample's line. pandas writes absent fields as null, and the version as a number."""
    try:
        fields = msgspec.json.decode(line, type=dict[str, Any])
    except msgspec.DecodeError:
        raise InvalidInput(_GONE) from None
    fields = without_nulls(fields) | {"weight_version": str(fields.get("weight_version"))}
    return convert({"text": None} | fields, StoredSample, "the sample's line", strict=False)


def _as_typed(name: str, text: str) -> str | float:
    """A filter's value. People write `.5`, which is no JSON, and leave spaces around it."""
    if name.endswith("_reward"):
        with contextlib.suppress(ValueError):
            return float(text)
    return text if name == "text" else text.strip()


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


def build_app(
    index: SampleIndex, names: list[str], tokenizer_name: str | None, key: str | None
) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.middleware("http")
    async def guard(request: Request, call_next: Any) -> Response:
        try:
            access.require_own_origin(request)
            if key:
                _require_key(request, key)
            else:
                access.require_own_host(request, names)
            response = await call_next(request)
        except RolloutError as error:
            response = _json({"message": str(error)}, error.status)
            if isinstance(error, Unauthorised):  # the browser then asks for the password
                response.headers["www-authenticate"] = 'Basic realm="rollout view"'
        response.headers.update(_HEADERS)
        return response

    def selection(request: Request) -> Selection:
        given = {name: _as_typed(name, text) for name, text in request.query_params.items()}
        chosen = convert(given, Selection, strict=False)
        if not 0 <= chosen.run < len(index.runs):
            raise InvalidInput(f"run: there are {len(index.runs)}, counted from 0")
        return chosen

    selected = Depends(selection)

    def stored_at(run: int, rows: list[dict[str, Any]]) -> list[StoredSample]:
        with contextlib.suppress(OSError, KeyError):
            if rows:
                return list(map(_stored, index.lines_at(run, rows)))
        raise InvalidInput(_GONE)

    def tokenizer_of(run: int) -> tuple[Tokenizer | None, str | None]:
        """Return the run's tokenizer, or else the reason why there is none."""
        try:
            if (name := tokenizer_name or index.runs[run].tokenizer_name()) is None:
                raise InvalidInput("the run does not say where its tokenizer is")
            return load_tokenizer(name), None
        except InvalidInput as error:
            return None, f"Prompts and tokens are shown as ids, since {error}. Give --tokenizer."

    @app.get("/api/runs")
    def runs() -> Response:
        found = []
        for number, run in enumerate(index.runs):
            curves, broken = run.metrics()
            broken += index.broken(number)
            about = {"name": run.path.name, "path": str(run.path), "is_folder": run.is_folder}
            lines = {"broken": broken[:NAMED_LINES], "broken_count": len(broken)}
            found.append(about | lines | {"curves": curves})
        return _json({"runs": found, "is_ready": index.is_ready, "changes": index.changes})

    @app.get("/api/summary")
    def summary(chosen: Selection = selected) -> Response:
        return _json(queries.summary_of(index, chosen.run))

    @app.get("/api/samples")
    def samples(chosen: Selection = selected) -> Response:
        return _json(queries.page_of(index, chosen))

    @app.get("/api/export")
    def export(chosen: Selection = selected) -> Response:
        lines = index.lines_at(chosen.run, queries.places_of(index, chosen))
        saved = {"content-disposition": 'attachment; filename="samples.jsonl"'}
        return StreamingResponse(lines, headers=saved, media_type="application/jsonl")

    @app.get("/api/group")
    def group(chosen: Selection = selected) -> Response:
        (first,) = stored_at(chosen.run, places := queries.places_of(index, chosen)[:1])
        found = queries.group_of(index, chosen.run, places[0])
        members = stored_at(chosen.run, found["samples"])
        for row, stored in zip(found["samples"], members, strict=True):
            row["text"] = str(stored.output_ids) if stored.text is None else stored.text
        tokenizer, missing = tokenizer_of(chosen.run)
        ids = first.prompt_ids
        prompt = "".join(pieces_of(tokenizer, ids)) if tokenizer else str(ids)
        return _json(found | {"prompt": prompt, "index": first.index, "missing": missing})

    @app.get("/api/sample")
    def sample(chosen: Selection = selected) -> Response:
        (stored,) = stored_at(chosen.run, queries.places_of(index, chosen)[:1])
        tokenizer, missing = tokenizer_of(chosen.run)
        pieces = tokenizer and pieces_of(tokenizer, stored.prompt_ids + stored.output_ids)
        turns = turns_of(stored, pieces)
        data = json.dumps(stored.data, indent=2, ensure_ascii=False)  # JavaScript would round ids
        shown = {"pieces": pieces, "turns": turns, "missing": missing, "data": data}
        return _json({"stored": stored} | shown)

    @app.get("/plotly.js")
    def plotly() -> Response:
        return FileResponse(_plotly())

    app.mount("/", StaticFiles(directory=Path(__file__).parent / "page", html=True))
    return app


@contextlib.contextmanager
def _locked(folder: str | Path, flags: int = 0) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _index_folder() -> Iterator[str]:
    """A viewer locks its folder, so an index without a lock was left by a killed viewer."""
    for left in Path(tempfile.gettempdir()).glob("rollout-view-*/index.duckdb"):
        with contextlib.suppress(OSError), _locked(left.parent, fcntl.LOCK_NB):
            shutil.rmtree(left.parent)
    with tempfile.TemporaryDirectory(prefix="rollout-view-") as folder, _locked(folder):
        yield folder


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
    runs = list(map(find_run, paths))
    if tokenizer:
        load_tokenizer(tokenizer)
    with listen(host, port) as listener, _index_folder() as folder:
        index = SampleIndex(runs, folder)
        server = HttpServer(build_app(index, [host, *allowed_hosts], tokenizer, api_key))
        endings = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            endings.append(signal.SIGHUP)
        for each in endings:
            signal.signal(each, lambda *_: setattr(server, "should_exit", True))
        (follower := threading.Thread(target=index.follow)).start()
        try:
            name = f"[{host.strip('[]')}]" if ":" in host else host
            print(f"Open http://{name}:{listener.getsockname()[1]}", flush=True)
            asyncio.run(server.serve([listener]))
        finally:
            index.stop.set()
            follower.join()
            index.close()
