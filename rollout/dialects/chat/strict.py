"""Tools that are `strict`: a call counts as one only if its arguments follow the tool's schema.

A call that the model chooses to make is sampled freely, so it is checked afterwards.
"""

import functools
import json
from collections.abc import Iterator
from typing import Any

import re2
from jsonschema import (
    Draft202012Validator,
    FormatChecker,
    SchemaError,
    ValidationError,
    validators,
)
from llguidance import LLMatcher, LLTokenizer
from referencing import Registry
from referencing.exceptions import Unresolvable

from rollout.errors import InvalidInput
from rollout.text.schemas import schema_grammar, subschemas

MOST_REFERENCES = 2000  # followed for one call: a schema can branch exponentially
# jsonschema would match the first with Python's `re`, and follow the second without a limit.
_REFUSED = ("patternProperties", "$dynamicRef")


def _keys(value: Any) -> Iterator[str]:
    yield from value if isinstance(value, dict) else ()
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _keys(inner)


def _without_drafts(value: Any) -> Any:
    """A `$schema` would make jsonschema switch to a validator without our keywords."""
    if isinstance(value, dict):
        return {key: _without_drafts(x) for key, x in value.items() if key != "$schema"}
    return list(map(_without_drafts, value)) if isinstance(value, list) else value


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not re2.search(pattern, value):
        yield ValidationError("pattern")


@functools.lru_cache(maxsize=64)
def _format_matcher(name: str) -> LLMatcher:
    """Formats mean what they mean in a grammar. This one's tokens are bytes."""
    grammar = schema_grammar(json.dumps({"type": "string", "format": name}))
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0)


def _format(validator: Any, name: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str):
        matcher = _format_matcher(name).deep_copy()
        spelled = json.dumps(value, ensure_ascii=False).encode()
        if not matcher.consume_tokens(list(spelled)):
            yield ValidationError("format")


class StrictSchema:
    def __init__(self, name: str, schema: dict[str, Any]) -> None:
        self._field = f"tools: the strict schema of {name!r}"
        if refused := set(_REFUSED).intersection(_keys(schema)):
            raise InvalidInput(f"{self._field}: {min(refused)} cannot be enforced")
        formats = FormatChecker(())
        formats.checks("regex", re2.error)(
            lambda text: not isinstance(text, str) or re2.compile(text)
        )
        try:
            Draft202012Validator.check_schema(schema, formats)
        except SchemaError as error:
            raise InvalidInput(f"{self._field}, at {error.json_path}: {error.message}") from None
        for format_name in {part["format"] for part in subschemas(schema) if "format" in part}:
            if _format_matcher(format_name).is_error():
                raise InvalidInput(f"{self._field}: format {format_name!r} cannot be enforced")
        keywords = {"pattern": _pattern, "format": _format, "$ref": self._follow}
        kind = validators.extend(Draft202012Validator, keywords)
        # With a registry of its own, it fetches no `$ref`.
        self._validator = kind(_without_drafts(schema), registry=Registry())
        self._references = 0

    def _follow(self, *arguments: Any) -> Any:
        self._references += 1
        if self._references > MOST_REFERENCES:
            raise RecursionError
        return Draft202012Validator.VALIDATORS["$ref"](*arguments)

    def admits(self, arguments: str) -> bool:
        self._references = 0
        try:
            return self._validator.is_valid(json.loads(arguments))
        except (ValueError, RecursionError, Unresolvable, re2.error):
            return False
