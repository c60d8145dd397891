"""The limit on a reply's bytes, which are a product of factors that each have their own limit.

A call is refused before any work if what it names is too large: its prompts' scores, and the
details that it wants at each of `max_new_tokens` positions. Plain tokens count only as far as they
are certain, because RL limits are long and rarely reached. So do top-p sets and masks, whose size
depends on the model. Those are counted as they arrive, and the call fails when it passes the limit.
"""

from collections import Counter
from dataclasses import dataclass

from rollout.errors import InvalidInput
from rollout.protocol.generation import FLOAT_BYTES, ID_BYTES, TEXT_BYTES, GenerateCall
from rollout.protocol.messages import Output, Request
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.replay import MOST_KEPT_IDS
from rollout.protocol.sampling import GREEDY_BELOW

SAMPLE_BYTES = 400  # a sample's counts, versions and keys
# The engine reports a reply in portions. Each is a small part of the limit, so that the limit is
# noticed in time, and is small in itself, so that neither process stalls on it or holds it twice.
PORTIONS = 8
LARGEST_PORTION_BYTES = 2**23

_TOKENS = "the tokens and their log-probabilities"
_SETS = "return_top_p_token_ids"
_SUPPORTS = "return_replay"
_SUPPORT_BYTES = 20  # without its ids and its mask


def _base64_bytes(size: int) -> int:
    return -(-size * 4 // 3)


@dataclass(frozen=True)
class SampleSize:
    """The bytes that one sample adds to a reply."""

    fixed: int
    per_token: int  # without its top-p set and its mask
    most_per_token: int  # with the largest of those
    expected: Counter[str]  # all that counts before the work, by its cause
    growth_cause: str

    def of(self, output: Output) -> int:
        size = len(output.tokens) * self.per_token
        if self.most_per_token > self.per_token:
            supports = [token.support for token in output.tokens if token.support]
            parts = [token.kept or b"" for token in output.tokens]
            parts += [each.kept_ids for each in supports]
            parts += {each.mask for each in supports if each.mask}
            size += _base64_bytes(sum(map(len, parts)))
        return size


def _least_kept(request: Request, vocabulary: int) -> int:
    params = request.params
    depends_on_logits = params.top_p < 1 or params.min_p or request.grammar or request.processor
    if depends_on_logits or params.temperature < GREEDY_BELOW:
        return 1
    return params.top_k if 0 < params.top_k < vocabulary else vocabulary


def sample_size(request: Request, call: GenerateCall, spec: ModelSpec) -> SampleSize:
    form = call.form
    wanted = request.logprobs
    params = request.params
    prompt = len(request.prompt)
    entries = Counter(
        top_logprobs_num=wanted.top * form.entry_bytes,
        token_ids_logprob=len(wanted.ids) * form.entry_bytes,
    )
    states = Counter[str]()  # these come for the prompt's positions too
    if request.hidden_states == "all":
        states["return_hidden_states"] = spec.hidden_size * FLOAT_BYTES
    if request.routes_from is not None and spec.experts:
        routes = len(spec.layers) * spec.experts.per_token
        states["return_routed_experts"] = _base64_bytes(4 * routes)

    fixed = Counter({cause: prompt * size for cause, size in states.items()})
    fixed["return_routed_experts"] -= (request.routes_from or 0) * states["return_routed_experts"]
    fixed["the number of samples"] = SAMPLE_BYTES
    fixed["the embeddings"] = form.vector_bytes
    fixed["the prompt, which each sample repeats"] = prompt * form.prompt_token_bytes
    fixed["return_resumed_text"] = call.includes_resumed_text * request.resumed_tokens * TEXT_BYTES
    if wanted.prompt_start is not None:
        position = form.logprob_bytes + entries.total()
        fixed["the prompt's log-probabilities"] = (prompt - wanted.prompt_start) * position

    details = entries + states
    token = ID_BYTES + TEXT_BYTES + form.logprob_bytes * (1 + wanted.unmasked)
    per_token = details + Counter({_TOKENS: token, _SETS: wanted.kept * _base64_bytes(4)})
    details[_SETS] = wanted.kept * _base64_bytes(4 * _least_kept(request, spec.vocab_size))
    certain = max(params.min_new_tokens - request.resumed_tokens, 0)
    if params.ignore_eos and not (params.stop or params.stop_regex):
        certain = request.max_new_tokens
    named = certain if params.max_new_tokens is None else request.max_new_tokens
    expected = fixed + Counter({cause: named * size for cause, size in details.items()})
    expected[_TOKENS] = certain * token
    largest_set = wanted.kept * _base64_bytes(4 * spec.vocab_size)
    growth_cause = _SETS if wanted.kept else per_token.most_common(1)[0][0]
    if wanted.supports and params.reshapes:
        per_token[growth_cause := _SUPPORTS] = _SUPPORT_BYTES
        mask = spec.vocab_size // 8 * bool(request.grammar or params.min_new_tokens)
        largest_set += _base64_bytes(4 * MOST_KEPT_IDS * params.cuts + mask)
    each = per_token.total()
    return SampleSize(fixed.total(), each, each + largest_set, expected, growth_cause)


class ReplyMeter:
    """Adds up one call's reply."""

    def __init__(self, limit: int, groups: list[tuple[Request, SampleSize]]) -> None:
        """Raises if the call is too large. `groups` has one of each prompt's samples."""
        self._limit = limit
        self._size = 0
        expected = Counter[str]()
        most_per_step = 0
        most_growth = 0
        for request, size in groups:
            samples = request.params.n
            expected.update({cause: samples * each for cause, each in size.expected.items()})
            self._size += samples * size.fixed
            most_per_step += samples * size.most_per_token
            most_growth += samples * size.most_per_token * request.max_new_tokens
        if expected.total() > limit:
            raise self._refusal(f"would take {expected.total()}", expected.most_common(1)[0][0])
        # After so many tokens a sample must report them. 0: only at its end.
        portion = min(limit // PORTIONS, LARGEST_PORTION_BYTES)
        self.interval = max(portion // most_per_step, 1) if most_growth > portion else 0

    def add(self, size: int, cause: str) -> InvalidInput | None:
        self._size += size
        if self._size <= self._limit:
            return None
        return self._refusal(f"has grown to {self._size}", cause)

    def _refusal(self, amount: str, cause: str) -> InvalidInput:
        return InvalidInput(
            f"the reply {amount} bytes, above the limit of {self._limit} (--max-reply-bytes), "
            f"mostly for {cause}: ask for less, or for fewer samples in a call"
        )
