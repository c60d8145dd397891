"""Read where an update's tensors come from: a folder, an upload or a broadcast."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Request
from msgspec import Meta, Struct

from rollout.dialects.wire import bounded_body
from rollout.errors import InvalidInput
from rollout.frontend.frontend import Frontend
from rollout.frontend.updates.options import BucketCall
from rollout.protocol.validation import convert
from rollout.protocol.weight_commands import Broadcast, Files
from rollout.runtime.system import REST_PER_WORK, lower_thread_priority

DEFAULT_GROUP = "weight_update_group"
WRITE_BYTES = 2**22  # of an upload, gathered for each write to its file

_writers = ThreadPoolExecutor(4, initializer=lower_thread_priority)

_SEND_SAFETENSORS = (
    "send safetensors bytes as application/octet-stream, with options in the query string; "
    "pickled tensors (serialized_named_tensors) are never loaded"
)


class DiskBody(Struct):
    model_path: Annotated[str, Meta(min_length=1)]
    load_format: Literal["auto", "safetensors", "pt"] = "auto"


class BroadcastBody(Struct):
    names: Annotated[list[str], Meta(min_length=1)]
    dtypes: list[str]
    shapes: list[Annotated[list[Annotated[int, Meta(ge=0, le=2**40)]], Meta(max_length=8)]]
    group_name: str = DEFAULT_GROUP
    load_format: str | None = None


async def read_disk(fields: dict[str, Any], frontend: Frontend, bucket: BucketCall) -> None:
    bucket.model_path = convert(fields, DiskBody).model_path
    bucket.source = await asyncio.to_thread(frontend.model.update_from, bucket.model_path)


def read_broadcast(fields: dict[str, Any], bucket: BucketCall) -> Broadcast:
    bucket.group = str(fields.get("group_name", DEFAULT_GROUP))
    if "name" in fields and "names" not in fields:  # the old form, with one tensor
        fields = fields | {f"{key}s": [fields.get(key)] for key in ("name", "dtype", "shape")}
    body = convert(fields, BroadcastBody)
    if not len(body.names) == len(body.dtypes) == len(body.shapes):
        raise InvalidInput("names, dtypes and shapes must have the same length")
    is_flat = body.load_format == "flattened_bucket"
    bucket.source = Broadcast(body.group_name, body.names, body.dtypes, body.shapes, is_flat)
    if body.load_format not in (None, "auto", "direct", "flattened_bucket"):
        raise InvalidInput(f"load_format: {body.load_format!r} is not supported")
    return bucket.source


def transaction_of(request: Request) -> str | None:
    return request.query_params.get("transaction_id")


def is_upload(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("application/octet-stream")


def refuse_pickle(fields: dict[str, Any]) -> None:
    if "serialized_named_tensors" in fields:
        raise InvalidInput(_SEND_SAFETENSORS)


@contextlib.asynccontextmanager
async def uploaded_bucket(
    request: Request, frontend: Frontend, is_sglang_bucket: bool
) -> AsyncIterator[BucketCall]:
    """A bucket whose tensors are the body. They pass through a file, so memory stays small."""
    with upload_file(frontend) as file:
        async with frontend.updates.bucket(is_sglang_bucket, transaction_of(request)) as bucket:
            bucket.source = await save_upload(request, file, frontend)
            yield bucket


@contextlib.contextmanager
def upload_file(frontend: Frontend) -> Iterator[Any]:
    path = Path(frontend.engine.folder, f"{uuid.uuid4().hex}.upload.safetensors")
    try:
        with path.open("wb") as file:
            yield file
    finally:
        path.unlink(missing_ok=True)  # a server that stops removes the whole folder


async def save_upload(request: Request, file: Any, frontend: Frontend) -> Files:
    head = await _save(request, file, frontend)
    if head[8:9] != b"{" or head[6:8] != b"\0\0":  # a header's length, then its JSON
        raise InvalidInput(f"the body is not safetensors: {_SEND_SAFETENSORS}")
    return Files([file.name], is_private=True)


async def _save(request: Request, file: Any, frontend: Frontend) -> bytes:
    """Write the body to `file` and return its first bytes."""
    head = b""
    size = 0
    pending = list[bytes]()
    loop = asyncio.get_running_loop()
    timeout = frontend.settings.weight_update_timeout
    rested_at = time.thread_time()
    most = frontend.started.update_bytes
    try:
        async with asyncio.timeout(timeout) as deadline:
            async for chunk in bounded_body(request, most, "--max-update-bytes"):
                head += chunk[: 9 - len(head)]
                pending.append(chunk)
                if (size := size + len(chunk)) >= WRITE_BYTES:
                    await loop.run_in_executor(_writers, file.writelines, pending)
                    if frontend.requests and frontend.started.device == "cpu":
                        # At full speed, an upload takes the cores that generation runs on.
                        await asyncio.sleep(
                            min(REST_PER_WORK * (time.thread_time() - rested_at), 0.02)
                        )
                    size = 0
                    pending = []
                    rested_at = time.thread_time()
                deadline.reschedule(loop.time() + timeout)
        file.writelines(pending)
        file.flush()
    except TimeoutError:
        raise InvalidInput(f"the upload stopped for {timeout:g} seconds") from None
    except OSError as error:
        raise InvalidInput(f"cannot store the upload (see TMPDIR): {error}") from None
    return head
