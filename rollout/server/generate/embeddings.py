"""Routes for models that do not generate: embeddings, and the scores of reward models."""

import asyncio
import base64
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from msgspec import Struct
from msgspec.structs import replace

from rollout.errors import InvalidInput, RolloutError, Unavailable
from rollout.frontend.frontend import Frontend
from rollout.frontend.requests import LiveRequest
from rollout.protocol.settings import Count
from rollout.server.generate.body import build_requests, prompt_fields, read_generate_body
from rollout.server.generate.limits import admit
from rollout.server.http import Json, Ready, read_body, while_connected
from rollout.server.schemas import takes

router = APIRouter(tags=["embeddings"])


class EncodeBody(Struct):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    rid: str | list[str] | None = None
    lora_path: str | None = None
    dimensions: Count | None = None


class EmbeddingsBody(Struct):
    input: str | list[str | int | list[int]]
    model: str = ""
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"


async def _pool(
    request: Request, frontend: Frontend, body: EncodeBody
) -> tuple[list[tuple[LiveRequest, Any]], bool]:
    """Each prompt's last hidden state: through the score head if there is one, else normalised."""
    spec = frontend.model.spec
    if spec.task == "generate":
        raise InvalidInput("this model generates: start it with --is-embedding to get embeddings")
    if body.dimensions and (spec.task != "embed" or body.dimensions > spec.hidden_size):
        raise InvalidInput(
            f"dimensions: only an embedding can be cut, to at most {spec.hidden_size}"
        )
    fields = {
        key: value
        for key in ("text", "input_ids", "rid", "lora_path")
        if (value := getattr(body, key)) is not None
    }
    translated = read_generate_body(fields | {"sampling_params": {"max_new_tokens": 0}})
    admit(frontend, translated)
    lives, is_list = await asyncio.to_thread(build_requests, translated, frontend.intake, [])
    for live in lives:
        live.request = replace(live.request, hidden_states="pooled")
    submission = await frontend.submit(lives, is_bounded=True)
    try:
        await while_connected(request.receive, submission.finished())
    finally:
        frontend.requests.abandon(submission)
    vectors = [np.frombuffer(live.latest.hidden_states, "<f4")[: body.dimensions] for live in lives]
    if not all(map(len, vectors)):
        raise Unavailable("the request was interrupted before its end: send it again")
    if not all(np.isfinite(vector).all() for vector in vectors):
        raise RolloutError("the model's output is not finite")
    if spec.task == "embed":
        vectors = [vector / max(np.linalg.norm(vector), np.float32(1e-12)) for vector in vectors]
    return list(zip(lives, vectors, strict=True)), is_list


@router.post("/encode", openapi_extra=takes(EncodeBody))
@router.post("/classify", openapi_extra=takes(EncodeBody))
@router.put("/encode", include_in_schema=False)
@router.put("/classify", include_in_schema=False)
async def encode(request: Request, frontend: Ready) -> Response:
    pooled, is_list = await _pool(request, frontend, await read_body(request, EncodeBody))
    replies = [
        {
            "embedding": vector.tolist(),
            "meta_info": {
                "id": live.name,
                "prompt_tokens": len(live.request.prompt),
                "weight_version": live.latest.version,
            },
        }
        for live, vector in pooled
    ]
    return Json(replies if is_list else replies[0])


@router.post("/v1/embeddings", openapi_extra=takes(EmbeddingsBody))
async def embeddings(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, EmbeddingsBody)
    given = prompt_fields(body.input)
    pooled, _ = await _pool(request, frontend, EncodeBody(**given, dimensions=body.dimensions))

    def spell(vector: Any) -> Any:
        is_plain = body.encoding_format == "float"
        return vector.tolist() if is_plain else base64.b64encode(vector.astype("<f4")).decode()

    data = [
        {"object": "embedding", "index": i, "embedding": spell(v)}
        for i, (_, v) in enumerate(pooled)
    ]
    tokens = sum(len(live.request.prompt) for live, _ in pooled)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return Json({"object": "list", "data": data, "model": body.model, "usage": usage})
