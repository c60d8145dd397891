"""The prompts of `/generate` that are more than tokens: those with pictures, and embeddings."""

import asyncio
from typing import Any

import numpy as np
from msgspec import convert as rebuild
from msgspec.structs import replace

from rollout.errors import InvalidInput
from rollout.frontend.frontend import Frontend
from rollout.frontend.images import image_bytes
from rollout.protocol import commands, messages
from rollout.protocol.validation import convert
from rollout.server.generate.body import GenerateBody, each_of, is_nested, prompts_of

MOST_PICTURES = 32  # in one prompt

Additions = list[dict[str, Any]]  # for each prompt, more fields of its requests


def _with_ids(body: GenerateBody, prompts: list[list[int]], is_batch: bool) -> GenerateBody:
    return replace(body, text=None, input_ids=prompts if is_batch else prompts[0])


async def resolve_inputs(frontend: Frontend, body: GenerateBody) -> tuple[GenerateBody, Additions]:
    """The same body with plain `input_ids`, and what else each prompt's requests need."""
    has_pictures = any(body.image_data) if isinstance(body.image_data, list) else body.image_data
    if body.input_embeds is None and not has_pictures:
        return body, []
    if body.session_params or frontend.settings.allow_auto_truncate:
        raise InvalidInput("image_data and input_embeds exclude sessions and --allow-auto-truncate")
    if has_pictures:
        return await _with_pictures(frontend, body)
    return await asyncio.to_thread(_with_embeds, body, frontend.model.spec.hidden_size)


def _with_embeds(body: GenerateBody, width: int) -> tuple[GenerateBody, Additions]:
    if body.text is not None or body.input_ids is not None or body.logprob_start_len != -1:
        raise InvalidInput("input_embeds excludes text, input_ids and logprob_start_len")
    given: Any = body.input_embeds
    is_batch = bool(given) and is_nested(given[0])
    checked = convert(given if is_batch else [given], list[list[list[float]]], "input_embeds")
    if not all(rows and all(len(row) == width for row in rows) for rows in checked):
        raise InvalidInput(f"input_embeds must have rows of {width} numbers")
    arrays = list(map(np.array, checked))
    if any(np.abs(rows).max() > np.finfo(np.float32).max for rows in arrays):
        raise InvalidInput("input_embeds has numbers that are too large for float32")
    additions = [{"embeddings": rows.astype("<f4").tobytes()} for rows in arrays]
    return _with_ids(body, [[0] * len(rows) for rows in checked], is_batch), additions


async def _with_pictures(frontend: Frontend, body: GenerateBody) -> tuple[GenerateBody, Additions]:
    if not frontend.model.spec.has_vision or body.input_embeds is not None:
        raise InvalidInput("image_data: the model takes no pictures, or input_embeds is given too")
    prompts, is_batch = prompts_of(body)
    given = body.image_data if is_batch else [body.image_data]
    if not isinstance(given, list) or len(given) != len(prompts):
        raise InvalidInput("image_data must have one entry for each prompt of a batch")
    expanded = []
    resumed = each_of("resumed_tokens", body.resumed_tokens, len(prompts))
    for prompt, own, earlier in zip(prompts, given, resumed, strict=True):
        sources = convert([own] if isinstance(own, str) else own or [], list[str], "image_data")
        if len(sources) > MOST_PICTURES:
            raise InvalidInput(f"image_data: a prompt may have {MOST_PICTURES} pictures")
        images = [await image_bytes(source, frontend.settings) for source in sources]
        ids = await asyncio.to_thread(frontend.intake.encode, prompt)
        frontend.intake.check_ids("input_ids", ids)
        # A resumed sample's own output is no place for a picture.
        cut = max(len(ids) - earlier, 0)
        answer = await frontend.engine.each[0].call(commands.Expand(ids[:cut], images))
        expanded.append(each := rebuild(answer, messages.ExpandedPrompt))
        each.prompt += ids[cut:]
    additions = [{"images": each.images} for each in expanded]
    return _with_ids(body, [each.prompt for each in expanded], is_batch), additions
