"""What chat and plain completions share: sampling fields, the envelope, usage and streaming."""

import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, Protocol

import msgspec
from fastapi import Request, Response
from msgspec import Struct

from rollout.errors import InvalidInput, RolloutError
from rollout.frontend.frontend import Frontend
from rollout.protocol.sampling import Natural, SamplingParams
from rollout.server.generate.body import read_generate_body
from rollout.server.generate.sglang import Generation
from rollout.server.http import EventStream, Json, error_body

NO_CHANCE = -9999.0  # OpenAI's spelling of a log-probability of minus infinity


class NamedSchema(Struct):
    schema: dict[str, Any] = {}


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class CommonBody(Struct, kw_only=True):
    """Besides these, every key of `/generate`'s `sampling_params` may stand at the top level."""

    model: str = ""
    max_tokens: Natural | None = None
    seed: int | None = None
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    stop: str | list[str] | None = None
    response_format: ResponseFormat = msgspec.field(default_factory=ResponseFormat)
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    return_token_ids: bool = False
    rid: str | None = None
    lora_path: str | None = None
    custom_logit_processor: str | None = None


def sampling_params(
    fields: dict[str, Any], body: CommonBody, max_tokens: int | None
) -> dict[str, Any]:
    names = (*SamplingParams.__struct_fields__, "custom_params", "stream_interval")
    params = {"max_new_tokens": max_tokens} | {
        name: fields[name] for name in names if name in fields
    }
    if body.seed is not None:
        params["sampling_seed"] = body.seed
    if (form := body.response_format).type == "json_object":
        params["json_schema"] = '{"type": "object"}'
    elif form.type == "json_schema":
        if form.json_schema is None:
            raise InvalidInput("response_format.json_schema is missing")
        params["json_schema"] = msgspec.json.encode(form.json_schema.schema).decode()
    return params


class Choice(Protocol):
    def render(self, reply: dict[str, Any]) -> dict[str, Any]:
        """A sample's new part as a choice."""


async def respond(
    request: Request,
    frontend: Frontend,
    body: CommonBody,
    translated: dict[str, Any],
    kind: Literal["chat.completion", "text_completion"],
    new_choice: Callable[[list[int]], Choice],
) -> Response:
    passed = {
        key: getattr(body, key) for key in ("stream", "rid", "lora_path", "custom_logit_processor")
    }
    generation = await Generation.start(frontend, read_generate_body(translated | passed))
    lives = generation.requests
    choices = [new_choice(live.request.prompt) for live in lives]
    is_chunked = body.stream and kind == "chat.completion"
    envelope = {
        "id": body.rid or uuid.uuid4().hex,
        "object": f"{kind}.chunk" if is_chunked else kind,
        "created": int(time.time()),
        "model": body.model or frontend.settings.served_model_name or frontend.settings.model_path,
    }

    def render(index: int, reply: dict[str, Any]) -> dict[str, Any]:
        choice, meta = choices[index].render(reply) | {"index": index}, reply["meta_info"]
        if body.return_token_ids:
            choice["token_ids"] = reply["output_ids"]
            if meta["finish_reason"]:
                choice["prompt_token_ids"] = lives[index].request.prompt
                choice |= {key: meta[key] for key in ("weight_versions", "sampling_seed")}
        return choice

    def usage() -> dict[str, Any]:
        firsts = lives[:: lives[0].request.params.n]  # a prompt counts once
        prompt = sum(len(x.request.prompt) for x in firsts)
        output = sum(len(x.tokens) for x in lives)
        cached = {"cached_tokens": sum(live.latest.cached_tokens for live in firsts)}
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
        }
        return counts | {"prompt_tokens_details": cached}

    async def events() -> AsyncIterator[dict[str, Any]]:
        try:
            async for index, reply in generation.changes(only_new=True):
                yield envelope | {"choices": [render(index, reply)]}
            if body.stream_options.include_usage:
                yield envelope | {"choices": [], "usage": usage()}
        except RolloutError as error:
            yield error_body(str(error), error.status)

    if body.stream:
        return EventStream(events(), generation.abandon)
    replies = await generation.finished(request.receive)
    rendered = [render(index, reply) for index, reply in enumerate(replies)]
    return Json(envelope | {"choices": rendered, "usage": usage()})


def finish_reason(reply: dict[str, Any]) -> str | None:
    return (reply["meta_info"]["finish_reason"] or {}).get("type")


def finite(logprob: float | None) -> float | None:
    return None if logprob is None else max(logprob, NO_CHANCE)
