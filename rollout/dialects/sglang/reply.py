"""A call's results in the form of `/generate`'s replies."""

import base64
import itertools
import struct
from collections import defaultdict
from typing import Any

import numpy as np

from rollout.dialects.common import Endpoint
from rollout.dialects.sglang.body import GenerateBody
from rollout.protocol.generation import GenerateCall, SampleResult
from rollout.protocol.messages import Logprobs, Token


def _finish_reason(result: SampleResult) -> dict[str, Any] | None:
    if (finish := result.latest.finish) is None:
        return None
    if finish.type == "stop":
        return {"type": "stop", "matched": finish.matched}
    if finish.type == "length":
        # An update with `allow_interrupt` calls an interrupt a length.
        cause = {"interrupted": True} if finish.message else {}
        return {"type": "length", "length": len(result.tokens)} | cause
    return {"type": "abort", "message": finish.message, "status_code": None, "err_type": None}


def _counts(result: SampleResult) -> dict[str, Any]:
    return {
        "id": result.id,
        "finish_reason": _finish_reason(result),
        "prompt_tokens": len(result.request.prompt),
        "completion_tokens": len(result.tokens),
        "cached_tokens": result.latest.cached_tokens,
        "reasoning_tokens": 0,
        "num_retractions": result.latest.preemptions,
        "spec_verify_ct": result.latest.verifications,
        "e2e_latency": result.seconds,
        "sampling_seed": result.request.seed,
        "weight_version": result.latest.version,
        "weight_versions": result.latest.spans,
    }


def _kept_sets(tokens: list[Token]) -> dict[str, str]:
    """Each step's kept ids end to end, and where each step's begin: base64 of int32."""
    sets = [token.kept or b"" for token in tokens]
    offsets = itertools.accumulate((len(kept) // 4 for kept in sets), initial=0)
    packed = struct.pack(f"<{len(sets) + 1}i", *offsets)
    return {
        "top_p_token_ids": base64.b64encode(b"".join(sets)).decode(),
        "top_p_token_offsets": base64.b64encode(packed).decode(),
    }


class Replies:
    """`render` converts only the tokens that are new, so a stream's work stays linear."""

    def __init__(self, body: GenerateBody, call: GenerateCall, endpoint: Endpoint) -> None:
        self.is_list = call.is_batch or call.prompts[0].params.n > 1
        self._body = body
        self._endpoint = endpoint
        self._only_new = body.stream and endpoint.settings.incremental_streaming_output
        self._lists: dict[int, defaultdict[str, list[Any]]] = {}  # by sample, what has been shown

    def render(self, result: SampleResult) -> dict[str, Any]:
        request = result.request
        latest = result.latest
        wanted = self._body.return_logprob
        is_first = result.index not in self._lists
        if is_first or self._only_new:
            self._lists[result.index] = defaultdict(list)
        lists = self._lists[result.index]
        lists["output_ids"] += [token.id for token in result.new_tokens]

        meta = _counts(result)
        if wanted[result.index // request.params.n] if isinstance(wanted, list) else wanted:
            scored = result.scored_prompt if is_first else []
            self._add_entries(lists, "input", scored, request.logprobs)
            self._add_entries(lists, "output", result.new_tokens, request.logprobs)
            meta |= {name: entries for name, entries in lists.items() if name != "output_ids"}
            meta["output_token_logprobs_length"] = len(result.tokens)
        if latest.decode_seconds is not None:
            meta["decode_seconds"] = latest.decode_seconds
        if request.logprobs.kept:
            meta |= _kept_sets(result.new_tokens if self._only_new else result.tokens)
        if latest.routes and (result.tokens or not request.max_new_tokens):
            meta["routed_experts"] = base64.b64encode(latest.routes).decode()
        if latest.hidden_states:  # the prompt's rows, and then one row for each later step
            width = self._endpoint.spec.hidden_size
            rows = np.frombuffer(latest.hidden_states, "<f4").reshape(-1, width).tolist()
            meta["hidden_states"] = [rows[: len(request.prompt)], *rows[len(request.prompt) :]]

        reply = {"output_ids": lists["output_ids"], "meta_info": meta}
        if self._body.return_prompt_token_ids:
            reply["prompt_token_ids"] = request.prompt
        if result.text is None:
            return reply | {"token_ids": reply["output_ids"]}
        return {"text": result.new_text if self._only_new else result.text} | reply

    def _add_entries(
        self, lists: dict[str, list[Any]], side: str, tokens: list[Token], wanted: Logprobs
    ) -> None:
        entry = self._entry
        lists[f"{side}_token_logprobs"] += [entry(t.logprob, t.id) for t in tokens]
        if wanted.unmasked and side == "output":
            lists["output_token_unmasked_logprobs"] += [entry(t.unmasked, t.id) for t in tokens]
        if wanted.top:
            lists[f"{side}_top_logprobs"] += [
                token.top and [entry(*pair) for pair in token.top] for token in tokens
            ]
        if wanted.ids:
            lists[f"{side}_token_ids_logprobs"] += [
                token.chosen and list(map(entry, token.chosen, wanted.ids)) for token in tokens
            ]

    def _entry(self, logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
        if self._body.return_text_in_logprobs and (vocabulary := self._endpoint.vocabulary):
            return logprob, token, vocabulary.text_of(token)
        return logprob, token, None
