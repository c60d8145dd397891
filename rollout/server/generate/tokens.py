"""`/tokenize`, for clients that keep samples as ids and hold no tokenizer."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from rollout.data.prompts import Messages
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat
from rollout.server.http import Json, Ready, endpoint_of, read_body
from rollout.server.schemas import takes
from rollout.text.tokenizer import Tokenizer

router = APIRouter(tags=["generation"])


class TokenizeItem(Struct):
    prompt: str | None = None
    messages: Messages | None = None
    after_reply: bool = False
    add_special_tokens: bool = True
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    verbatim: bool = False


class TokenizeBody(TokenizeItem):
    batch: list[TokenizeItem] | None = None


def _encode(tokenizer: Tokenizer, item: TokenizeItem) -> list[int]:
    if item.messages is not None and item.prompt is None:
        chat = Chat(item.messages, item.tools, item.chat_template_kwargs, item.verbatim)
        return tokenizer.encode(chat, item.after_reply)
    if item.prompt is not None and item.messages is None:
        return tokenizer.encode(item.prompt, item.after_reply, None, item.add_special_tokens)
    raise InvalidInput("give exactly one of prompt and messages")


def _result(tokenizer: Tokenizer, item: TokenizeItem) -> dict[str, Any]:
    try:
        return {"tokens": _encode(tokenizer, item)}
    except InvalidInput as error:
        return {"error": str(error)}


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, TokenizeBody)
    tokenizer = frontend.model.tokenizer
    if tokenizer is None:
        raise InvalidInput("send token ids: the server was started with --skip-tokenizer-init")
    if (batch := body.batch) is None:
        ids = await asyncio.to_thread(_encode, tokenizer, body)
        return Json({"tokens": ids, "count": len(ids), "max_model_len": frontend.builder.limit})
    if body != TokenizeBody(batch=batch):
        raise InvalidInput("batch: the other fields belong in each of its entries")
    endpoint_of(frontend).check_limit("batch", len(batch), "max_batch_size")
    return await asyncio.to_thread(
        lambda: Json({"results": [_result(tokenizer, x) for x in batch]})
    )
