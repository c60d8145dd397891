"""`/weights_checker`, with which a trainer tests that its pushes reach every tensor.

It takes a snapshot, has the weights scrambled, pushes, and compares. The snapshot holds a digest of
each tensor, and no copy.
"""

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from rollout.errors import InvalidInput, name_some
from rollout.frontend.frontend import Frontend
from rollout.frontend.updates.options import UpdatePolicy
from rollout.protocol.validation import convert
from rollout.protocol.weight_commands import Digest, Scramble, TensorDigests
from rollout.server.http import Ready, read_fields, success
from rollout.server.schemas import takes

router = APIRouter(tags=["weights, as SGLang spells them"])


class CheckerBody(Struct):
    action: Literal["checksum", "snapshot", "reset_tensors", "compare"] = "checksum"
    skip_tensor_list: list[str] = []  # parts of names
    selector: Literal["all", "target"] = "all"

    def checked(self, digests: dict[str, int]) -> dict[str, int]:
        skipped = self.skip_tensor_list
        return {name: x for name, x in digests.items() if not any(s in name for s in skipped)}


async def _scramble(frontend: Frontend, skipped: list[str]) -> None:
    if frontend.updates.describe():
        raise InvalidInput("reset_tensors: an update is open")
    async with frontend.updates.bucket() as bucket:
        bucket.source = Scramble(skipped)
        version = frontend.engine.status.weight_version
        bucket.policy = UpdatePolicy(weight_version=version, in_flight="abort", partial=True)


def _checksums(digests: dict[str, int], body: CheckerBody) -> dict[str, Any]:
    """The ranks' shards add up, so the whole server reports as one rank."""
    checksum = Digest(sum(digests.values()) % 2**64).checksum
    each = {name: Digest(value).checksum for name, value in body.checked(digests).items()}
    rank = {"checksums": each, "per_gpu_checksum": checksum, "parallelism_info": [{"rank": 0}]}
    return {"checksum": checksum, "per_engine_checksum": checksum, "ranks": [rank]}


@router.post("/weights_checker", openapi_extra=takes(CheckerBody))
@router.get("/weights_checker", include_in_schema=False)
async def weights_checker(request: Request, frontend: Ready) -> Response:
    body = convert(dict(request.query_params) | await read_fields(request), CheckerBody)
    if request.method == "GET" and body.action in ("snapshot", "reset_tensors"):
        raise InvalidInput(f"action: {body.action} changes the server, so it needs a POST")
    if body.action == "reset_tensors":
        await _scramble(frontend, body.skip_tensor_list)
        return success("the weights are scrambled, until the next update")
    async with frontend.updates.live_weights:
        digests = await frontend.engine.call(TensorDigests())
        version = frontend.engine.status.weight_version
    if body.action == "checksum":
        checksums = _checksums(digests, body)
        return success("the live weights' checksum", weight_version=version, **checksums)
    if body.action == "snapshot":
        request.app.state.snapshot = digests
        return success("the snapshot is taken")
    if (snapshot := request.app.state.snapshot) is None:
        raise InvalidInput("compare: take a snapshot first")
    if changed := [name for name, x in body.checked(digests).items() if x != snapshot[name]]:
        raise InvalidInput(f"these tensors differ from the snapshot: {name_some(changed)}")
    return success("the weights equal the snapshot")
