"""`/tokenize`, for clients that keep samples as ids and hold no tokenizer."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from rollout.data.prompts import Messages
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat
from rollout.server.http import Json, Ready, read_body
from rollout.server.schemas import takes

router = APIRouter(tags=["generation"])


class TokenizeBody(Struct):
    prompt: str | None = None
    messages: Messages | None = None
    after_reply: bool = False
    add_special_tokens: bool = True
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}


@router.post("/tokenize", openapi_extra=takes(TokenizeBody))
async def tokenize(request: Request, frontend: Ready) -> Response:
    body = await read_body(request, TokenizeBody)
    tokenizer = frontend.model.tokenizer
    if tokenizer is None:
        raise InvalidInput("send token ids: the server was started with --skip-tokenizer-init")
    if body.messages is not None and body.prompt is None:
        chat = Chat(body.messages, body.tools, body.chat_template_kwargs)
        ids = await asyncio.to_thread(tokenizer.encode, chat, body.after_reply)
    elif body.prompt is not None and body.messages is None:
        is_addition = body.after_reply or not body.add_special_tokens
        ids = await asyncio.to_thread(tokenizer.encode, body.prompt, is_addition)
    else:
        raise InvalidInput("give exactly one of prompt and messages")
    return Json({"tokens": ids, "count": len(ids), "max_model_len": frontend.builder.limit})
