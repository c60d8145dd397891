"""Constrained decoding through llguidance. A mask depends only on the grammar and the tokens."""

import functools
from typing import Any

import numpy as np

from rollout.errors import InvalidInput
from rollout.messages import Grammar

CACHED_GRAMMARS = 256


class Constraint:
    """One sample's place in its grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self.mask = b""  # a bit per token, the lowest first

    def push(self, tokens: list[int]) -> str | None:
        """Move on, or say what has gone wrong."""
        if not tokens or self._matcher.consume_tokens(tokens):
            self.mask = self._matcher.compute_bitmask()
        return self._matcher.get_error() if self._matcher.is_error() else None

    def forced(self) -> int | None:
        """The next token, if the mask allows only one."""
        words = np.frombuffer(self.mask, "<u4")
        if (
            len(found := np.flatnonzero(words)) != 1
            or (word := int(words[found[0]])).bit_count() != 1
        ):
            return None
        return int(found[0]) * 32 + word.bit_length() - 1


class Grammars:
    def __init__(self, tokenizer_json: str, vocabulary_size: int, eos_ids: list[int]) -> None:
        self._source = tokenizer_json, vocabulary_size, eos_ids
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from llguidance import LLTokenizer

        text, size, eos_ids = self._source
        try:
            return LLTokenizer(text, n_vocab=size, eos_token=eos_ids or None)
        except ValueError as error:
            raise InvalidInput(f"grammars cannot use this tokenizer: {error}") from None

    def _compile(self, grammar: Grammar) -> Any:
        from llguidance import LLMatcher
        from llguidance.gbnf_to_lark import gbnf_to_lark

        tokenizer = self._tokenizer
        try:
            if grammar.kind == "json_schema":
                # With free whitespace, a weak model can pad its answer for ever.
                style: Any = {
                    "whitespace_flexible": False,
                    "item_separator": ", ",
                    "key_separator": ": ",
                }
                source = LLMatcher.grammar_from_json_schema(grammar.text, defaults=style)
            elif grammar.kind == "regex":
                source = LLMatcher.grammar_from_regex(grammar.text)
            else:
                source = LLMatcher.grammar_from_lark(gbnf_to_lark(grammar.text))
        except Exception as error:  # its converter raises many kinds
            raise InvalidInput(f"sampling_params.{grammar.kind}: {error}") from None
        matcher = LLMatcher(tokenizer, source, log_level=0)
        if matcher.is_error():
            raise InvalidInput(f"sampling_params.{grammar.kind}: {matcher.get_error()[:500]}")
        return matcher

    def start(self, grammar: Grammar, earlier: list[int]) -> Constraint:
        """Called off the step loop first, where a new grammar compiles and a bad one is refused."""
        constraint = Constraint(self._compiled(grammar).deep_copy())
        if problem := constraint.push(earlier):
            where = "resumed_tokens do not follow" if earlier else "nothing can follow"
            raise InvalidInput(f"{where} sampling_params.{grammar.kind}: {problem[:300]}")
        return constraint
