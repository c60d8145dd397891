"""`/tokenize`, for clients that keep samples as ids and hold no tokenizer."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from msgspec import Struct

from rollout.data.prompts import Messages, as_prompt
from rollout.errors import InvalidInput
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
    body, tokenizer = await read_body(request, TokenizeBody), frontend.model.tokenizer
    if tokenizer is None:
        raise InvalidInput("send token ids: the server was started with --skip-tokenizer-init")
    given = body.prompt if body.messages is None else body.messages
    if given is None or None not in (body.prompt, body.messages):
        raise InvalidInput("give exactly one of prompt and messages")
    if not isinstance(given, str):
        as_prompt(given, "messages")
    is_addition = body.after_reply or (isinstance(given, str) and not body.add_special_tokens)
    encode = tokenizer.encode_after_reply if is_addition else tokenizer.encode
    if body.messages and not is_addition:
        ids = await asyncio.to_thread(
            tokenizer.encode_chat, body.messages, body.tools, body.chat_template_kwargs
        )
    else:
        ids = await asyncio.to_thread(encode, given)
    return Json({"tokens": ids, "count": len(ids), "max_model_len": frontend.intake.limit})
