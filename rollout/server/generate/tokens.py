"""`/tokenize` and `/detokenize`, for clients that keep samples as ids and hold no tokenizer."""

import asyncio
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from rollout.dialects.chat.prompt import ChatPrompt
from rollout.dialects.common import is_nested, one_or_many
from rollout.dialects.wire import Json
from rollout.errors import InvalidInput
from rollout.frontend.frontend import Frontend
from rollout.protocol.generation import LastReply, PromptTooLong
from rollout.protocol.validation import convert
from rollout.server.http import Ready, endpoint_of, read_body
from rollout.server.schemas import takes
from rollout.text.tokenizer import Tokenizer

router = APIRouter(tags=["generation"])


class TokenizeItem(ChatPrompt, kw_only=True):
    prompt: str | list[str] | None = None
    after_reply: bool | LastReply = False
    add_special_tokens: bool = True


class TokenizeBody(TokenizeItem, kw_only=True):
    batch: list[TokenizeItem] | None = None
    # Their placeholders in the prompt become all of their tokens.
    image_data: tuple[str, ...] = ()
    input_ids: list[int] | None = None
    return_token_strs: bool = False


class DetokenizeBody(Struct):
    tokens: list[int | list[int]]
    skip_special_tokens: bool | None = None  # None: as SGLang in `text`, and as vLLM in `prompt`


def _tokenizer(frontend: Frontend) -> Tokenizer:
    if frontend.model.tokenizer is None:
        raise InvalidInput("send token ids: the server was started with --skip-tokenizer-init")
    return frontend.model.tokenizer


def _encode(frontend: Frontend, item: TokenizeItem, images: list[str] | None = None) -> list[Any]:
    """Ids, or for a list of texts a list of those."""
    tokenizer, reply = _tokenizer(frontend), item.after_reply
    if (item.messages is None) == (item.prompt is None):
        raise InvalidInput("give exactly one of prompt and messages")
    if item.prompt is None and isinstance(reply, LastReply):
        frontend.builder.check_ids("after_reply.ids", reply.ids)
        return tokenizer.encode_after(
            reply, item.to_chat(), frontend.model.spec.eos_token_id, images
        )
    if item.prompt is None:
        return tokenizer.encode(item.to_chat(), bool(reply))
    each = [
        tokenizer.encode(text, bool(reply), None, item.add_special_tokens)
        for text in one_or_many(item.prompt)
    ]
    return each if isinstance(item.prompt, list) else each[0]


async def count_tokens(frontend: Frontend, prompt: ChatPrompt) -> int:
    return len(await asyncio.to_thread(_tokenizer(frontend).encode, prompt.to_chat()))


def _result(frontend: Frontend, item: TokenizeItem) -> dict[str, Any]:
    try:
        return {"tokens": _encode(frontend, item)}
    except InvalidInput as error:
        return {"error": str(error), "too_long": isinstance(error, PromptTooLong)}


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
@router.post("/v1/tokenize", include_in_schema=False)
async def tokenize(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, TokenizeBody)
    if body.image_data and body.batch is None:
        given = [each for each in (body.messages, body.prompt, body.input_ids) if each is not None]
        if len(given) != 1 or isinstance(body.prompt, list):
            raise InvalidInput("image_data needs one prompt: messages, a text or input_ids")
        prompt: Any = body.to_chat() if body.messages is not None else given[0]
        images = list(body.image_data)
        if body.messages is not None and isinstance(body.after_reply, LastReply):
            prompt = await asyncio.to_thread(_encode, frontend, body, images)
        whole = (await frontend.expand(prompt, images)).prompt
        return Json({"tokens": whole, "count": len(whole), "max_model_len": frontend.builder.limit})
    if body.input_ids is not None and body.messages is None and body.prompt is None:
        raise InvalidInput("input_ids need image_data: they are tokens already")
    _tokenizer(frontend)
    if (batch := body.batch) is None:
        endpoint_of(frontend).check_limit("prompt", len(one_or_many(body.prompt)), "max_batch_size")
        ids = await asyncio.to_thread(_encode, frontend, body)
        count: Any = list(map(len, ids)) if isinstance(body.prompt, list) else len(ids)
        reply = {"tokens": ids, "count": count, "max_model_len": frontend.builder.limit}
        if body.return_token_strs:
            pieces = convert(ids, list[int], "return_token_strs needs one prompt")
            reply["token_strs"] = map(_tokenizer(frontend).vocabulary.tokenizer.id_to_token, pieces)
        return Json(reply)
    if body != TokenizeBody(batch=batch):
        raise InvalidInput("batch: the other fields belong in each of its entries")
    endpoint_of(frontend).check_limit("batch", len(batch), "max_batch_size")
    return await asyncio.to_thread(lambda: Json({"results": [_result(frontend, x) for x in batch]}))


@router.post("/detokenize", openapi_extra=takes(DetokenizeBody))
@router.post("/v1/detokenize", include_in_schema=False)
async def detokenize(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, DetokenizeBody)
    vocabulary = _tokenizer(frontend).vocabulary
    is_batch = is_nested(body.tokens)

    def texts(skips_special: bool) -> Iterator[str]:
        for ids in convert(body.tokens if is_batch else [body.tokens], list[list[int]], "tokens"):
            frontend.builder.check_ids("tokens", ids)
            # The batch form lets other threads run meanwhile.
            yield vocabulary.tokenizer.decode_batch([ids], skips_special)[0]

    decoded = await asyncio.to_thread(list, texts(body.skip_special_tokens is not False))
    if is_batch:
        return Json({"text": decoded})
    is_default = body.skip_special_tokens is None  # only then do the two differ
    (prompt,) = await asyncio.to_thread(list, texts(False)) if is_default else decoded
    return Json({"text": decoded[0], "prompt": prompt})
