"""A JSON schema as llguidance's grammar.

pydantic writes some constraints that no grammar can express. Such a schema is served without them,
and they are named. Any other keyword that cannot be enforced is refused.
"""

import json
import re
from typing import Any

# With free whitespace, a weak model can pad its answer for ever.
_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_TOLERATED_KEYS = {"uniqueItems", "propertyNames"}
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")


def _is_tolerated(warning: str) -> bool:
    if keys := re.match(r"Unimplemented keys: (\[.*?\])", warning):
        return _TOLERATED_KEYS.issuperset(json.loads(keys[1]))
    return warning.startswith(("Unknown format", "oneOf"))


def schema_grammar(schema: str) -> tuple[str, list[str]]:
    """The grammar, and what it does not enforce. Compiling it shows what else is wrong."""
    from llguidance import LLMatcher

    strict = LLMatcher.grammar_from_json_schema(schema, defaults=_STYLE)
    if not any(key in schema for key in (*_TOLERATED_KEYS, "format", "oneOf", "(?")):
        return strict, []
    dropped = []

    def without_look_around(part: dict[str, Any]) -> dict[str, Any]:
        pattern = part.get("pattern")
        if (
            part.get("type") == "string"
            and isinstance(pattern, str)
            and _LOOK_AROUND.search(pattern)
        ):
            dropped.append(f"a pattern with look-around: {part.pop('pattern')[:100]}")
        return part

    relaxed = json.dumps(json.loads(schema, object_hook=without_look_around))
    options = _STYLE | {"lenient": True, "coerce_one_of": True}
    lenient = LLMatcher.grammar_from_json_schema(relaxed, defaults=options)
    is_invalid, warnings = LLMatcher.validate_grammar_with_warnings(lenient)
    if not is_invalid and (refused := [each for each in warnings if not _is_tolerated(each)]):
        raise ValueError(refused[0])
    return (lenient, dropped + warnings) if dropped or warnings else (strict, [])
