"""`/v1/completions`."""

import itertools
from typing import Any

from fastapi import APIRouter, Request, Response

from rollout.errors import InvalidInput
from rollout.protocol.sampling import Natural
from rollout.protocol.validation import convert
from rollout.server.generate.body import prompt_fields
from rollout.server.generate.openai import (
    CommonBody,
    finish_reason,
    finite,
    respond,
    sampling_params,
)
from rollout.server.http import Ready, read_fields
from rollout.server.schemas import takes
from rollout.text.detokenizer import Vocabulary

router = APIRouter(tags=["OpenAI"])


class CompletionBody(CommonBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: Natural | None = 16
    logprobs: Natural | None = None
    echo: bool = False
    best_of: int | None = None
    suffix: str = ""


class _Choice:
    def __init__(
        self, body: CompletionBody, vocabulary: Vocabulary | None, prompt: list[int]
    ) -> None:
        self._wants_logprobs = body.logprobs is not None
        self._echo = (
            vocabulary.decode(prompt, skip_special=True) if body.echo and vocabulary else ""
        )
        self._offset, self._unshown = 0, vocabulary.special if vocabulary else {}

    def render(self, reply: dict[str, Any]) -> dict[str, Any]:
        text, self._echo = self._echo + reply.get("text", ""), ""
        logprobs = self._logprobs(reply["meta_info"]) if self._wants_logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason(reply)}

    def _logprobs(self, meta: dict[str, Any]) -> dict[str, Any]:
        entries, tops = (
            meta.get(f"input_{k}_logprobs", []) + meta.get(f"output_{k}_logprobs", [])
            for k in ("token", "top")
        )
        tokens = [f"token_id:{token}" if text is None else text for _, token, text in entries]
        lengths = [0 if token in self._unshown else len(text or "") for _, token, text in entries]
        *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
        return {
            "tokens": tokens,
            "token_logprobs": [finite(entry[0]) for entry in entries],
            "text_offset": offsets,
            # The best last, so that it wins where two tokens have one text.
            "top_logprobs": [
                top and {t or f"token_id:{i}": finite(v) for v, i, t in reversed(top)}
                for top in tops
            ]
            or None,
        }


@router.post("/v1/completions", openapi_extra=takes(CompletionBody))
async def completions(request: Request, frontend: Ready) -> Response:
    body = convert(fields := await read_fields(request), CompletionBody)
    if body.suffix or body.best_of not in (None, body.n):
        raise InvalidInput("suffix, and a best_of other than n, are not supported")
    translated = {
        **prompt_fields(body.prompt),
        "sampling_params": sampling_params(fields, body, body.max_tokens),
        "return_logprob": body.logprobs is not None,
        "logprob_start_len": 0 if body.echo else -1,
        "top_logprobs_num": body.logprobs or 0,
        "return_text_in_logprobs": frontend.vocabulary is not None,
    }
    return await respond(
        request,
        frontend,
        body,
        translated,
        "text_completion",
        lambda prompt: _Choice(body, frontend.vocabulary, prompt),
    )
