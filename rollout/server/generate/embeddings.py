"""Routes for models that do not generate: embeddings, and the scores of reward models."""

from fastapi import APIRouter, Request, Response

from rollout.dialects.common import convert_body
from rollout.dialects.embeddings import REFUSED, EmbeddingsBody, EncodeBody
from rollout.server.http import Ready, claim_of, endpoint_of, read_fields, reply_to, results_of
from rollout.server.schemas import takes

router = APIRouter(tags=["embeddings"])


@router.post("/encode", openapi_extra=takes(EncodeBody))
@router.post("/classify", openapi_extra=takes(EncodeBody))
@router.put("/encode", include_in_schema=False)
@router.put("/classify", include_in_schema=False)
async def encode(request: Request, frontend: Ready) -> Response:
    body = convert_body(await read_fields(request), EncodeBody, REFUSED)
    endpoint = endpoint_of(frontend)
    generation = await frontend.generate(call := body.to_call(endpoint), claim_of(request))
    results = await results_of(generation, request)
    replies = body.replies(results, endpoint)
    return reply_to(results, replies if call.is_batch else next(replies))


@router.post("/v1/embeddings", openapi_extra=takes(EmbeddingsBody))
async def embeddings(request: Request, frontend: Ready) -> Response:
    body = convert_body(await read_fields(request), EmbeddingsBody, REFUSED)
    endpoint = endpoint_of(frontend)
    generation = await frontend.generate(body.to_call(endpoint), claim_of(request))
    results = await results_of(generation, request)
    return reply_to(results, body.reply(results, endpoint))
