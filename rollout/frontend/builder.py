"""Turn a call into requests, checked against the model so that the engine never has to refuse."""

import contextlib
import itertools
from array import array
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from rollout.data.prompts import Prompt
from rollout.errors import InvalidInput, name_some
from rollout.frontend.model import ServedModel
from rollout.frontend.reply_size import ReplyMeter, sample_size
from rollout.frontend.requests import LiveRequest
from rollout.protocol.generation import Chat, Embeddings, GenerateCall, PromptCall
from rollout.protocol.messages import AdapterRef, ExpandedPrompt, Grammar, Logprobs, Request
from rollout.protocol.sampling import SamplingParams, as_list, derive_seed, seeds_for
from rollout.protocol.validation import ContextFull
from rollout.text.parsers import END_THINK, channels, opens_reasoning
from rollout.text.stop_patterns import check_stop_patterns

_NO_TOKENIZER = "the server was started with --skip-tokenizer-init"


@contextlib.contextmanager
def _naming_the_prompt(call: GenerateCall, index: int) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        if not call.is_batch:
            raise
        raise InvalidInput(f"{error} (prompt {index})") from None


def _fits_msgpack(value: object, depth: int = 32) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_fits_msgpack(each, depth - 1) for each in inner)
    return not isinstance(value, int) or -(2**63) <= value < 2**64


def _packed_bias(bias: dict[int, float]) -> bytes:
    return array("i", bias).tobytes() + array("f", bias.values()).tobytes()


class RequestBuilder:
    def __init__(self, model: ServedModel, pool_tokens: int) -> None:
        self._spec = model.spec
        self._tokenizer = model.tokenizer
        self._truncates = model.settings.allow_auto_truncate
        self._grammar_bytes = model.settings.max_grammar_bytes
        self._reply_bytes = model.settings.max_reply_bytes
        self._processors = list(model.settings.processors())
        self._keys = itertools.count()
        self._random_seed = model.settings.random_seed
        self._unseeded = itertools.count()
        self.limit, self._limit_name = min(
            (model.spec.context_length, "the context length"),
            (pool_tokens, "the KV pool's size (--max-total-tokens)"),
        )

    def encode(
        self,
        prompt: Prompt | Chat | Embeddings,
        after_reply: bool = False,
        images: list[str] | None = None,
    ) -> list[int]:
        if isinstance(prompt, Embeddings):
            return [0] * prompt.count
        if isinstance(prompt, list):
            if not (prompt and isinstance(prompt[0], dict)):
                return prompt  # type: ignore[return-value]
            prompt = Chat(prompt)
        if self._tokenizer is None:
            raise InvalidInput(f"text: send input_ids instead, since {_NO_TOKENIZER}")
        if not prompt:
            raise InvalidInput("text: the prompt is empty")
        return self._tokenizer.encode(prompt, after_reply, images)

    def encode_call(
        self, call: GenerateCall, history: list[int]
    ) -> list[tuple[list[int], list[str]]]:
        """Each prompt's ids after a session's `history`, and where its images come from."""
        encoded = []
        for index, each in enumerate(call.prompts):
            images = list(each.images)
            with _naming_the_prompt(call, index):
                ids = self.encode(
                    each.prompt, bool(history), images if self._spec.has_vision else None
                )
            encoded.append((history + ids, images))
        return encoded

    def live_requests(
        self, call: GenerateCall, prompts: list[ExpandedPrompt], adapters: dict[str, AdapterRef]
    ) -> list[LiveRequest]:
        """The call's samples, one prompt after another."""
        check_stop_patterns(as_list(each.params.stop_regex) for each in call.prompts)
        groups = []
        for index, (each, prompt) in enumerate(zip(call.prompts, prompts, strict=True)):
            with _naming_the_prompt(call, index):
                requests = self.requests(each, prompt, adapters.get(each.adapter or ""))
            groups.append((requests, sample_size(requests[0], call, self._spec)))
        meter = ReplyMeter(self._reply_bytes, [(requests[0], size) for requests, size in groups])
        lives: list[LiveRequest] = []
        for each, (requests, size) in zip(call.prompts, groups, strict=True):
            is_numbered = each.params.n > 1 or (call.is_batch and call.has_one_rid)
            for sample, request in enumerate(requests):
                number = len(lives) if call.has_one_rid else sample
                name = f"{each.rid}_{number}" if each.rid and is_numbered else each.rid
                lives.append(live := LiveRequest(request, name, caller_id=each.rid or None))
                live.limit_reply(meter, size)
        return lives

    def requests(
        self,
        call: PromptCall,
        expanded: ExpandedPrompt | None = None,
        adapter: AdapterRef | None = None,
    ) -> list[Request]:
        """One request for each of the `n` samples. `expanded` is the prompt, if already encoded."""
        expanded = expanded or ExpandedPrompt(self.encode(call.prompt), [])
        prompt = expanded.prompt
        params = call.params
        processor = call.processor
        self.check_params(params)
        if processor and processor.name not in self._processors:
            known = name_some(self._processors) or "none (--logit-processors)"
            raise InvalidInput(
                f"custom_logit_processor must be a name, never code; there are: {known}"
            )
        if processor and not _fits_msgpack(processor.params):
            raise InvalidInput("sampling_params.custom_params: nested too deep, or above 64 bits")
        if self._truncates and not call.resumed_tokens:
            prompt = prompt[: self.limit - 1]
        max_new_tokens = self._check_prompt(prompt, params, call.resumed_tokens)
        if call.skips_queue and max_new_tokens:
            raise InvalidInput("skip_queue is only for scoring, with max_new_tokens 0")
        grammar = self._grammar(params, prompt[: len(prompt) - call.resumed_tokens])
        self._check_logprobs(call.logprobs, len(prompt))
        if (call.routes_from or 0) > len(prompt):
            raise InvalidInput(f"routed_experts_start_len: the prompt has {len(prompt)} tokens")
        stop_ids = frozenset(
            [] if params.ignore_eos else self._spec.eos_token_id + (params.stop_token_ids or [])
        )
        if params.min_new_tokens and len(stop_ids) == self._spec.vocab_size:
            raise InvalidInput("sampling_params.min_new_tokens: every token is a stop token")
        bias = _packed_bias(params.logit_bias or {})
        return [
            Request(
                key=next(self._keys),
                prompt=prompt,
                params=params,
                seed=seed,
                max_new_tokens=max_new_tokens,
                stop_ids=stop_ids,
                bias=bias,
                resumed_tokens=call.resumed_tokens,
                logprobs=call.logprobs,
                stream_interval=call.stream_interval,
                grammar=grammar,
                processor=processor,
                adapter=adapter,
                images=expanded.images,
                embeddings=call.prompt.rows if isinstance(call.prompt, Embeddings) else None,
                hidden_states=call.hidden_states,
                pad_token_id=self._spec.pad_token_id,
                routes_from=len(prompt) - 1 if call.routes_from == -1 else call.routes_from,
                cache_salt=call.cache_salt,
                replica=call.replica,
                is_logged=call.is_logged,
                skips_queue=call.skips_queue,
                max_decode_seconds=call.max_decode_seconds,
            )
            for seed in self._seeds(params)
        ]

    def _seeds(self, params: SamplingParams) -> list[int]:
        """With `random_seed`, the n-th prompt that brings no seed always gets the same one."""
        if params.sampling_seed is None and self._random_seed is not None:
            seed = derive_seed(self._random_seed, next(self._unseeded))
            params = replace(params, sampling_seed=seed)
        return seeds_for(params)

    def _check_prompt(self, prompt: list[int], params: SamplingParams, resumed: int) -> int:
        """Returns the most tokens that it may generate."""
        if not prompt:
            raise InvalidInput("input_ids: the prompt is empty")
        self.check_ids("input_ids", prompt)
        if resumed > len(prompt):
            raise InvalidInput(f"resumed_tokens: {resumed} is more than the prompt's {len(prompt)}")
        limit = f"{self._limit_name}, {self.limit}"
        room = self.limit - len(prompt)
        if room < 1:
            message = f"input_ids: the prompt's {len(prompt)} tokens reach {limit}"
            raise ContextFull(len(prompt), self.limit - 1, self._limit_name, message)
        most = room if params.max_new_tokens is None else params.max_new_tokens
        most = min(most, room) if self._truncates else most
        if most > room:
            message = (
                f"sampling_params.max_new_tokens: {most} and the prompt's {len(prompt)} tokens "
                f"exceed {limit}"
            )
            cause = f"{self._limit_name}; {most} of the tokens are for the reply"
            raise ContextFull(len(prompt) + most, self.limit, cause, message)
        if params.min_new_tokens > most + resumed:
            raise InvalidInput(f"sampling_params.min_new_tokens is above max_new_tokens, {most}")
        return most

    def check_params(self, params: SamplingParams) -> None:
        if params.top_k == 0:
            raise InvalidInput("sampling_params.top_k must be -1 (off) or at least 1")
        self.check_ids("sampling_params.stop_token_ids", params.stop_token_ids or ())
        self.check_ids("sampling_params.logit_bias", params.logit_bias or ())
        for token in self._spec.placeholder_ids:
            if (params.logit_bias or {}).get(token, 0) > 0:
                raise InvalidInput(
                    f"sampling_params.logit_bias: {token} stands for an image, and is never sampled"
                )
        for field in ("stop", "stop_regex"):
            if as_list(getattr(params, field)) and self._tokenizer is None:
                raise InvalidInput(f"sampling_params.{field} needs text, but {_NO_TOKENIZER}")
        check_stop_patterns([as_list(params.stop_regex)])

    def _grammar(self, params: SamplingParams, prompt: list[int]) -> Grammar | None:
        """`prompt` is without resumed tokens, so a resumed sample gets the same grammar."""
        given = [
            Grammar(k, text)
            for k in ("json_schema", "regex", "ebnf")
            if (text := getattr(params, k))
        ]
        if not given:
            return None
        field = f"sampling_params.{given[0].kind}"
        if self._tokenizer is None:
            raise InvalidInput(f"{field} needs text, but {_NO_TOKENIZER}")
        if (size := len(given[0].text.encode(errors="replace"))) > self._grammar_bytes:
            raise InvalidInput(
                f"{field}: {size} bytes are above the limit of {self._grammar_bytes} "
                "(--max-grammar-bytes)"
            )
        if len(given) > 1 or params.ignore_eos or params.min_new_tokens:
            raise InvalidInput(
                f"{field} decides the end: no other grammar, ignore_eos or min_new_tokens"
            )
        kind, text = given[0].kind, given[0].text
        # A regex or grammar that spells the closing tag, or channels, describes the reasoning too.
        has_reasoning = END_THINK.strip("<>") in text or channels.CHANNEL in text
        is_for_answer = kind == "json_schema" or not has_reasoning
        is_open = opens_reasoning(self._tokenizer.vocabulary, prompt)
        return Grammar(kind, text, follows_reasoning=is_open and is_for_answer)

    def _check_logprobs(self, logprobs: Logprobs, prompt_length: int) -> None:
        self.check_ids("token_ids_logprob", logprobs.ids)
        counts = {"top_logprobs_num": logprobs.top, "token_ids_logprob": len(logprobs.ids)}
        for field, count in counts.items():
            if count > self._spec.vocab_size:
                raise InvalidInput(f"{field}: there are only {self._spec.vocab_size} tokens")
        if (logprobs.prompt_start or 0) > prompt_length:
            raise InvalidInput(f"logprob_start_len: the prompt has only {prompt_length} tokens")

    def check_ids(self, field: str, ids: Collection[int]) -> None:
        for extreme in (min(ids), max(ids)) if ids else ():
            if not 0 <= extreme < self._spec.vocab_size:
                raise InvalidInput(
                    f"{field}: {extreme} is not a token id; the model has {self._spec.vocab_size}"
                )
