"""Constrained decoding through llguidance. A mask depends only on the grammar and the tokens."""

import functools
import re
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from rollout.engine.scheduling.reasoning import (
    LINE_BREAKS,
    AfterReasoning,
    AfterTokens,
    Constraint,
    ReasoningTokens,
)
from rollout.errors import InvalidInput
from rollout.protocol.messages import Grammar
from rollout.text.parsers import END_THINK, channels
from rollout.text.schemas import explain_refusal, schema_grammar
from rollout.text.tokenizer import without_prefix_space

CACHED_GRAMMARS = 256
FRESH_SECONDS = 120  # the least time cached, to last until its request comes
SLOWEST_MASK_SECONDS = 0.25
STACK_BYTES = 2**29  # for threads that compile: llguidance recurses along a schema's references


class _GrammarMatcher:
    """A `Constraint` that applies from the first token on."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self.mask = b""

    def push(self, tokens: list[int]) -> str | None:
        began = time.thread_time()
        if not tokens or self._matcher.consume_tokens(tokens):
            self.mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            return self._matcher.get_error().partition("\n")[0][:300]
        if len(tokens) == 1 and time.thread_time() - began > SLOWEST_MASK_SECONDS:
            return "it is too ambiguous, and would hold up every other request"
        return None


def forced_token(mask: bytes) -> int | None:
    """The next token, if the mask allows only one."""
    words = np.frombuffer(mask, "<u4")
    found = np.flatnonzero(words)
    if len(found) != 1 or (word := int(words[found[0]])).bit_count() != 1:
        return None
    return int(found[0]) * 32 + word.bit_length() - 1


class _PlainTokens:
    """The tokenizer as a grammar needs it. By itself, llguidance takes every added token for a
    special one, so that no grammar could spell `<think>`.
    """

    bos_token_id = None

    def __init__(self, text: str, parsed: Any) -> None:
        self._tokenizer = Tokenizer.from_str(without_prefix_space(text))
        self._tokenizer.encode_special_tokens = True  # as ordinary text
        added = self._tokenizer.get_added_tokens_decoder()
        self.eos_token_id = parsed.eos_token
        self.special_token_ids = [index for index, token in added.items() if token.special]
        self.tokens = [
            added[index].content.encode() if index in added else parsed.decode_bytes([index])
            for index in range(parsed.vocab_size)
        ]

    def __call__(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def with_marks(self, text: str) -> list[int]:
        """Encode a text, with each `<|mark|>` as its special token."""
        parts = re.split(r"(<\|\w+\|>)", text)
        marks = {self.tokens[index].decode(): [index] for index in self.special_token_ids}
        return [token for part in parts for token in marks.get(part) or self(part)]


def _deferral(
    plain: _PlainTokens, size: int, eos_ids: list[int]
) -> Callable[[Constraint], Constraint]:
    if channels.CHANNEL.encode() not in (plain.tokens[i] for i in plain.special_token_ids):
        tokens = ReasoningTokens(plain.tokens, size, eos_ids, END_THINK.encode(), LINE_BREAKS)
        return lambda answer: AfterReasoning(answer, tokens)
    tokens = ReasoningTokens(plain.tokens, size, eos_ids, channels.END.encode(), ())
    analysis, final = map(plain.with_marks, (channels.ANALYSIS, channels.FINAL))
    return lambda answer: AfterTokens(analysis, AfterReasoning(AfterTokens(final, answer), tokens))


class Grammars:
    """Compiles grammars, and caches the latest. Any thread may use it."""

    def __init__(self, tokenizer_json: str, vocabulary_size: int, eos_ids: list[int]) -> None:
        self._source = tokenizer_json, vocabulary_size, eos_ids
        self._cache: dict[Grammar, tuple[Any, float]] = {}  # a matcher, with its last use
        self._lock = threading.Lock()

    @functools.cached_property
    def _tokenizer(self) -> tuple[Any, Callable[[Constraint], Constraint]]:
        """llguidance's, and what makes a constraint wait for this model's reasoning."""
        from llguidance import LLTokenizer, TokenizerWrapper

        text, size, eos_ids = self._source
        try:
            plain = _PlainTokens(text, LLTokenizer(text, eos_token=eos_ids or None))
            wrapped = LLTokenizer(TokenizerWrapper(plain), n_vocab=size, eos_token=eos_ids or None)
        except ValueError as error:
            raise InvalidInput(f"grammars cannot use this tokenizer: {error}") from None
        return wrapped, _deferral(plain, size, eos_ids)

    def _compile(self, grammar: Grammar) -> Any:
        from llguidance import LLMatcher, regex_to_lark
        from llguidance.gbnf_to_lark import gbnf_to_lark

        tokenizer, _ = self._tokenizer
        try:
            if grammar.kind == "json_schema":
                source = schema_grammar(grammar.text)
            elif grammar.kind == "regex":
                # By default its \d, \w and \s admit all of Unicode.
                source = LLMatcher.grammar_from_lark(
                    f"start: /{regex_to_lark(grammar.text, 'dws')}/"
                )
            elif grammar.text.startswith("%llguidance"):
                source = LLMatcher.grammar_from_lark(grammar.text)
            else:
                source = LLMatcher.grammar_from_lark(gbnf_to_lark(grammar.text))
        except Exception as error:  # its converter raises many kinds
            raise InvalidInput(f"sampling_params.{grammar.kind}: {error}") from None
        matcher = LLMatcher(tokenizer, source, log_level=0)
        if matcher.is_error():
            problem = matcher.get_error()[:500]
            has_schema = grammar.kind == "json_schema" or "%json" in grammar.text
            problem = explain_refusal(problem) if has_schema else problem
            raise InvalidInput(f"sampling_params.{grammar.kind}: {problem}")
        return matcher

    def _compiled(self, grammar: Grammar) -> Any:
        compiled = (self._cache.get(grammar) or (self._compile(grammar),))[0]
        with self._lock:
            cache = self._cache
            now = time.monotonic()
            cache[grammar] = compiled, now
            while len(cache) > CACHED_GRAMMARS:
                oldest = min(cache, key=lambda key: cache[key][1])
                if now - cache[oldest][1] < FRESH_SECONDS:
                    break
                del cache[oldest]
        return compiled

    def start(self, grammar: Grammar, earlier: list[int]) -> Constraint:
        """Called off the step loop first, where a new grammar compiles and a bad one is refused."""
        constraint: Constraint = _GrammarMatcher(self._compiled(grammar).deep_copy())
        problem = None
        if grammar.follows_reasoning:
            problem = constraint.push([])
            constraint = self._tokenizer[1](constraint)
        if problem := problem or constraint.push(earlier):
            where = "resumed_tokens do not follow" if earlier else "nothing can follow"
            raise InvalidInput(f"{where} sampling_params.{grammar.kind}: {problem}")
        return constraint
