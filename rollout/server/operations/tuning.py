"""Routes that look inside a running server, or tune it."""

import asyncio
import logging
import time
from pathlib import Path
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec import Meta, Struct

from rollout.dialects.wire import Json
from rollout.errors import InvalidInput
from rollout.protocol import commands
from rollout.protocol.settings import Count, LogLevel, RequestsLevel
from rollout.server.http import Ready, read_body
from rollout.server.schemas import takes

router = APIRouter(tags=["operations"])


class ProfileBody(Struct):
    output_dir: str = ""  # inside --profile-dir
    profile_prefix: Annotated[str, Meta(pattern=r"\A[\w-]{1,100}\Z")] = "profile"
    num_steps: Count | None = None
    with_stack: bool = False
    record_shapes: bool = False


class SchedulerSettings(Struct, forbid_unknown_fields=True):
    max_running_requests: Count | None = None
    chunked_prefill_size: Count | None = None


class InternalStateBody(Struct):
    server_args: SchedulerSettings


class LoggingBody(Struct, forbid_unknown_fields=True):
    log_requests: bool | None = None
    log_requests_level: RequestsLevel | None = None
    log_requests_format: Literal["text"] = "text"
    log_level: LogLevel | None = None


def _trace_folder(root: str | None, wanted: str) -> Path:
    if root is None:
        raise InvalidInput("profiling is off: start the server with --profile-dir")
    try:
        if not (folder := Path(root, wanted).resolve()).is_relative_to(Path(root).resolve()):
            raise ValueError("it must be inside --profile-dir")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise InvalidInput(f"output_dir: {error}") from None
    return folder


@router.post("/start_profile", openapi_extra=takes(ProfileBody))
async def start_profile(request: Request, frontend: Ready) -> Response:
    body = await read_body(
        request, ProfileBody, ("start_step", "profile_by_stage", "merge_profiles")
    )
    folder = await asyncio.to_thread(_trace_folder, frontend.settings.profile_dir, body.output_dir)
    stem = str(folder / f"{body.profile_prefix}-{time.time_ns() // 10**6}")
    await frontend.engine.call(
        commands.StartProfile(stem, body.num_steps or 0, body.with_stack, body.record_shapes)
    )
    return PlainTextResponse("Profiling has started.\n")


@router.post("/stop_profile")
async def stop_profile(frontend: Ready) -> Response:
    await frontend.engine.call(commands.StopProfile())
    return PlainTextResponse("The trace is written.\n")


@router.post("/set_internal_state", openapi_extra=takes(InternalStateBody))
@router.put("/set_internal_state", include_in_schema=False)
async def set_internal_state(request: Request, frontend: Ready) -> Response:
    wanted, limits = (await read_body(request, InternalStateBody)).server_args, frontend.limits
    # Memory was measured for the values at launch.
    at_launch = {
        "max_running_requests": frontend.settings.max_running_requests,
        "chunked_prefill_size": frontend.started.token_budget,
    }
    changes = {name: value for name in at_launch if (value := getattr(wanted, name))}
    for name, value in changes.items():
        if value > at_launch[name]:
            raise InvalidInput(
                f"server_args.{name} cannot go above {at_launch[name]}, its value at launch"
            )
    limits |= at_launch | limits | changes
    await frontend.engine.call(
        commands.SetLimits(limits["chunked_prefill_size"], limits["max_running_requests"])
    )
    return Json([True] * frontend.settings.dp_size)


@router.post("/configure_logging", openapi_extra=takes(LoggingBody))
async def configure_logging(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, LoggingBody)
    activity = frontend.activity
    if body.log_requests is not None:
        activity.logs_requests = body.log_requests
    if body.log_requests_level is not None:
        activity.level = body.log_requests_level
    if body.log_level:
        logging.getLogger("rollout").setLevel(body.log_level.upper())
    return Response()
