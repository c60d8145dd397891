"""A request's progress in the form of SGLang's `/generate` replies."""

import base64
import itertools
import struct
import time
from collections import defaultdict
from typing import Any

import numpy as np

from rollout.frontend.requests import LiveRequest
from rollout.protocol.messages import Token
from rollout.server.generate.body import GenerateBody
from rollout.text.detokenizer import Vocabulary
from rollout.text.output import GrowingText, final_text


def _finish_reason(live: LiveRequest) -> dict[str, Any] | None:
    if live.finish is None:
        return None
    if live.finish.type == "stop":
        return {"type": "stop", "matched": live.finish.matched}
    if live.finish.type == "length":
        return {"type": "length", "length": len(live.tokens)}
    return {"type": "abort", "message": live.finish.message, "status_code": None, "err_type": None}


def _kept_sets(tokens: list[Token]) -> dict[str, str]:
    """Each step's kept ids end to end, and where each step's begin: base64 of int32."""
    sets = [token.kept or b"" for token in tokens]
    offsets = itertools.accumulate((len(kept) // 4 for kept in sets), initial=0)
    packed = struct.pack(f"<{len(sets) + 1}i", *offsets)
    return {
        "top_p_token_ids": base64.b64encode(b"".join(sets)).decode(),
        "top_p_token_offsets": base64.b64encode(packed).decode(),
    }


class Reply:
    """Each `render` converts only the tokens that are new, so a stream's work stays linear."""

    def __init__(
        self,
        live: LiveRequest,
        body: GenerateBody,
        vocabulary: Vocabulary | None,
        width: int,
        logprobs: bool,
    ) -> None:
        self._live = live
        self._body, self._width = body, width
        self._vocabulary = vocabulary
        self._has_logprobs = logprobs
        self._ids: list[int] = []
        self._lists: defaultdict[str, list[Any]] = defaultdict(list)
        self._growing = GrowingText(vocabulary, live.request.params) if vocabulary else None
        self._text = ""
        self._earlier = live.request.earlier if body.return_resumed_text else []
        self._is_first = True

    def render(self, only_new: bool = False) -> dict[str, Any]:
        live, seen, shown = self._live, len(self._ids), len(self._text)
        new = live.tokens[seen:]
        self._ids += [token.id for token in new]
        if only_new:
            self._lists.clear()
        if self._has_logprobs:
            self._add_prompt_scores()
            self._add_entries("output", new)
        self._is_first = False

        meta = self._counts() | self._lists
        if self._has_logprobs:
            meta["output_token_logprobs_length"] = len(live.tokens)
        if live.request.logprobs.kept:
            meta |= _kept_sets(new if only_new else live.tokens)
        if live.latest.routes and (live.tokens or not live.request.max_new_tokens):
            meta["routed_experts"] = base64.b64encode(live.latest.routes).decode()
        if live.latest.hidden_states:  # the prompt's rows, and then one row for each later step
            rows = np.frombuffer(live.latest.hidden_states, "<f4").reshape(-1, self._width).tolist()
            meta["hidden_states"] = [
                rows[: len(live.request.prompt)],
                *rows[len(live.request.prompt) :],
            ]
        reply = {"output_ids": self._ids[seen:] if only_new else self._ids, "meta_info": meta}
        if self._body.return_prompt_token_ids:
            reply["prompt_token_ids"] = live.request.prompt
        if self._vocabulary is None or self._growing is None:
            return reply | {"token_ids": reply["output_ids"]}
        if live.finish:
            self._text = final_text(
                self._vocabulary, self._earlier + self._ids, live.request.params, live.finish
            )
        else:
            self._text = self._growing.push(self._ids[seen:] if seen else self._earlier + self._ids)
        return {"text": self._text[shown:] if only_new else self._text} | reply

    def _counts(self) -> dict[str, Any]:
        live = self._live
        return {
            "id": live.name,
            "finish_reason": _finish_reason(live),
            "prompt_tokens": len(live.request.prompt),
            "completion_tokens": len(live.tokens),
            "cached_tokens": live.latest.cached_tokens,
            "reasoning_tokens": 0,
            "num_retractions": live.latest.preemptions,
            "spec_verify_ct": live.latest.verifications,
            "e2e_latency": time.monotonic() - live.began,
            "sampling_seed": live.request.seed,
            "weight_version": live.latest.version,
            "weight_versions": live.latest.spans,
        }

    def _add_prompt_scores(self) -> None:
        request, scores = self._live.request, self._live.prompt_scores
        start = request.logprobs.prompt_start
        is_whole = start is not None and len(scores) == len(request.prompt) - start - 1
        if self._is_first and start is not None and is_whole:
            self._add_entries("input", [Token(request.prompt[start], None), *scores])  # type: ignore[arg-type]
        else:
            self._add_entries("input", [])

    def _add_entries(self, side: str, tokens: list[Token]) -> None:
        wanted, entry = self._live.request.logprobs, self._entry
        self._lists[f"{side}_token_logprobs"] += [entry(t.logprob, t.id) for t in tokens]
        if wanted.unmasked and side == "output":
            self._lists["output_token_unmasked_logprobs"] += [
                entry(t.unmasked, t.id) for t in tokens
            ]
        if wanted.top:
            self._lists[f"{side}_top_logprobs"] += [
                token.top and [entry(*pair) for pair in token.top] for token in tokens
            ]
        if wanted.ids:
            self._lists[f"{side}_token_ids_logprobs"] += [
                token.chosen and list(map(entry, token.chosen, wanted.ids)) for token in tokens
            ]

    def _entry(self, logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
        if self._body.return_text_in_logprobs and self._vocabulary:
            return logprob, token, self._vocabulary.decode([token])
        return logprob, token, None
