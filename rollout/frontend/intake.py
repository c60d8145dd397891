"""Check a prompt and its parameters against the model, so that the engine never has to refuse."""

import itertools
from collections.abc import Collection

from rollout.data.prompts import Prompt
from rollout.errors import InvalidInput, name_some
from rollout.frontend.model import Model
from rollout.protocol.messages import Grammar, Logprobs, Processor, Request
from rollout.protocol.sampling import SamplingParams, as_list, derive_seed, fresh_seed
from rollout.text.stops import compile_stop_regex

_NO_TOKENIZER = "the server was started with --skip-tokenizer-init"
_OWN_LOGPROB = Logprobs()


def _can_travel(value: object, depth: int = 32) -> bool:
    if isinstance(value, dict | list):
        inner = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_can_travel(each, depth - 1) for each in inner)
    return not isinstance(value, int) or -(2**63) <= value < 2**64


class Intake:
    def __init__(self, model: Model, pool_tokens: int) -> None:
        self._spec = model.spec
        self._tokenizer = model.tokenizer
        self._truncates = model.settings.allow_auto_truncate
        self._grammar_bytes = model.settings.max_grammar_bytes
        self._processors = list(model.settings.processors())
        self._keys = itertools.count()
        self.limit, self._limit_name = min(
            (model.spec.context_length, "the context length"),
            (pool_tokens, "the KV pool's size (--max-total-tokens)"),
        )

    def encode(self, prompt: Prompt, is_addition: bool = False) -> list[int]:
        if isinstance(prompt, list) and not (prompt and isinstance(prompt[0], dict)):
            return prompt  # type: ignore[return-value]
        if self._tokenizer is None:
            raise InvalidInput(f"text: send input_ids instead, since {_NO_TOKENIZER}")
        if not prompt:
            raise InvalidInput("text: the prompt is empty")
        return (self._tokenizer.encode_after_reply if is_addition else self._tokenizer.encode)(
            prompt
        )

    def requests(
        self,
        prompt: list[int],
        params: SamplingParams,
        logprobs: Logprobs = _OWN_LOGPROB,
        resumed_tokens: int = 0,
        stream_interval: int = 0,
        processor: Processor | None = None,
    ) -> list[Request]:
        """One request for each of the `n` samples."""
        self.check_params(params)
        if processor and processor.name not in self._processors:
            known = name_some(self._processors) or "none (--logit-processors)"
            raise InvalidInput(
                f"custom_logit_processor must be a name, never code; there are: {known}"
            )
        if processor and not _can_travel(processor.params):
            raise InvalidInput("sampling_params.custom_params: nested too deep, or above 64 bits")
        if self._truncates and not resumed_tokens:
            prompt = prompt[: self.limit - 1]
        grammar = self._grammar(params)
        max_new_tokens = self.check_prompt(prompt, params, resumed_tokens)
        self._check_logprobs(logprobs, len(prompt))
        stop_ids = frozenset(
            [] if params.ignore_eos else self._spec.eos_token_id + (params.stop_token_ids or [])
        )
        if params.min_new_tokens and len(stop_ids) == self._spec.vocab_size:
            raise InvalidInput("sampling_params.min_new_tokens: every token is a stop token")
        seed = fresh_seed() if params.sampling_seed is None else params.sampling_seed
        return [
            Request(
                key=next(self._keys),
                prompt=prompt,
                params=params,
                seed=seed if params.n == 1 else derive_seed(seed, sample),
                max_new_tokens=max_new_tokens,
                stop_ids=stop_ids,
                resumed_tokens=resumed_tokens,
                logprobs=logprobs,
                stream_interval=stream_interval,
                grammar=grammar,
                processor=processor,
            )
            for sample in range(params.n)
        ]

    def check_prompt(self, prompt: list[int], params: SamplingParams, resumed: int = 0) -> int:
        """Returns the most tokens that it may generate."""
        if not prompt:
            raise InvalidInput("input_ids: the prompt is empty")
        self.check_ids("input_ids", prompt)
        if resumed > len(prompt):
            raise InvalidInput(f"resumed_tokens: {resumed} is more than the prompt's {len(prompt)}")
        limit, room = f"{self._limit_name}, {self.limit}", self.limit - len(prompt)
        if room < 1:
            raise InvalidInput(f"input_ids: the prompt's {len(prompt)} tokens reach {limit}")
        most = room if params.max_new_tokens is None else params.max_new_tokens
        most = min(most, room) if self._truncates else most
        if most > room:
            raise InvalidInput(
                f"sampling_params.max_new_tokens: {most} and the prompt's {len(prompt)} tokens "
                f"exceed {limit}"
            )
        if params.min_new_tokens > most + resumed:
            raise InvalidInput(f"sampling_params.min_new_tokens is above max_new_tokens, {most}")
        return most

    def check_params(self, params: SamplingParams) -> None:
        if params.top_k == 0:
            raise InvalidInput("sampling_params.top_k must be -1 (off) or at least 1")
        self.check_ids("sampling_params.stop_token_ids", params.stop_token_ids or ())
        self.check_ids("sampling_params.logit_bias", params.logit_bias or ())
        for field in ("stop", "stop_regex"):
            if as_list(getattr(params, field)) and self._tokenizer is None:
                raise InvalidInput(f"sampling_params.{field} needs text, but {_NO_TOKENIZER}")
        for pattern in as_list(params.stop_regex):
            compile_stop_regex(pattern)

    def _grammar(self, params: SamplingParams) -> Grammar | None:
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
        return given[0]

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
