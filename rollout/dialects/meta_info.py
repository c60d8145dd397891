"""A sample's `meta_info`, which `/generate` always has and a chat choice may ask for."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollout.dialects.common import Endpoint
from rollout.dialects.lazy_json import Base64, GrowingArray
from rollout.protocol.generation import SampleResult
from rollout.protocol.messages import Logprobs, Token
from rollout.protocol.replay import Support
from rollout.text.output import reasoning_length_of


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


def _kept_sets(tokens: list[Token]) -> dict[str, Base64]:
    """Each step's kept ids end to end, and where each step's begin: base64 of int32."""
    sets = [token.kept or b"" for token in tokens]
    offsets = itertools.accumulate((len(kept) // 4 for kept in sets), initial=0)
    packed = struct.pack(f"<{len(sets) + 1}i", *offsets)
    return {"top_p_token_ids": Base64(sets), "top_p_token_offsets": Base64([packed])}


def _supports(tokens: list[Token]) -> dict[str, Any]:
    """Each token's [index among the masks or null, count of kept tokens, their ids]."""
    supports = [token.support or Support() for token in tokens]
    masks = dict.fromkeys(each.mask for each in supports if each.mask)
    places: dict[bytes | None, int] = {mask: place for place, mask in enumerate(masks)}
    entries = ((places.get(each.mask), each.kept, each.kept_ids) for each in supports)
    return {"output_token_masks": iter(masks), "output_token_supports": entries}


def _hidden_states(result: SampleResult, width: int) -> Iterator[Any]:
    """The prompt's rows, and then one row for each later step."""
    rows = np.frombuffer(result.latest.hidden_states, "<f4").reshape(-1, width)
    prompt = len(result.request.prompt)
    yield (row.tolist() for row in rows[:prompt])
    yield from (row.tolist() for row in rows[prompt:])


def routed_experts(result: SampleResult) -> Base64 | None:
    """A sample that was ended before its first token has none, as its prompt may be incomplete."""
    request = result.request
    is_whole = result.latest.finish and (result.tokens or not request.max_new_tokens)
    return Base64([result.latest.routes]) if request.routes_from is not None and is_whole else None


class MetaInfos:
    """`render` gives lazy JSON, which must be written before the same sample's next."""

    def __init__(
        self, endpoint: Endpoint, is_streamed: bool = False, has_texts: bool = False
    ) -> None:
        self.only_new = is_streamed and endpoint.settings.incremental_streaming_output
        self._is_cumulative = is_streamed and not self.only_new
        self._endpoint = endpoint
        self._has_texts = has_texts
        # By sample, the log-probabilities that each event of a cumulative stream repeats.
        self._shown: dict[int, defaultdict[str, GrowingArray]] = {}

    def render(self, result: SampleResult, with_logprobs: bool) -> dict[str, Any]:
        latest = result.latest
        meta = _counts(result)
        if with_logprobs:
            meta |= self._logprobs(result)
            meta["output_token_logprobs_length"] = len(result.tokens)
        if length := reasoning_length_of(self._endpoint.vocabulary, result):
            meta["reasoning_length"] = length
        if latest.decode_seconds is not None:
            meta["decode_seconds"] = latest.decode_seconds
        wanted, shown = (
            result.request.logprobs,
            result.new_tokens if self.only_new else result.tokens,
        )
        if wanted.kept:
            meta |= _kept_sets(shown)
        if wanted.replay:
            meta |= {"numerics": self._endpoint.numerics, "old_kv_tokens": latest.old_kv_tokens}
        if wanted.supports and result.request.params.reshapes:
            meta |= _supports(shown)
        if routes := routed_experts(result):
            meta["routed_experts"] = routes
        if latest.hidden_states:
            meta["hidden_states"] = _hidden_states(result, self._endpoint.spec.hidden_size)
        return meta

    def _logprobs(self, result: SampleResult) -> dict[str, Any]:
        wanted = result.request.logprobs
        scored = [] if result.index in self._shown else result.scored_prompt
        shown = self._shown.setdefault(result.index, defaultdict(GrowingArray))
        new = self._entries("input", scored, wanted)
        new |= self._entries("output", result.new_tokens, wanted)
        if not self._is_cumulative:
            return new
        for name, entries in new.items():
            shown[name].extend(entries)
        return shown

    def _entries(self, side: str, tokens: list[Token], wanted: Logprobs) -> dict[str, Any]:
        entry = self._entry
        lists: dict[str, Iterator[Any]] = {}
        lists[f"{side}_token_logprobs"] = (entry(t.logprob, t.id) for t in tokens)
        if wanted.unmasked and side == "output":
            lists["output_token_unmasked_logprobs"] = (entry(t.unmasked, t.id) for t in tokens)
        if wanted.top:
            lists[f"{side}_top_logprobs"] = (
                token.top and list(itertools.starmap(entry, token.top_logprobs()))
                for token in tokens
            )
        if wanted.ids:
            lists[f"{side}_token_ids_logprobs"] = (
                token.chosen and list(map(entry, token.chosen_logprobs(), wanted.ids))
                for token in tokens
            )
        return lists

    def _entry(self, logprob: float | None, token: int) -> tuple[float | None, int, str | None]:
        if self._has_texts and (vocabulary := self._endpoint.vocabulary):
            return logprob, token, vocabulary.text_of(token)
        return logprob, token, None
