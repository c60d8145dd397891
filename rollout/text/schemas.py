"""A JSON schema as llguidance's grammar, which enforces all of it or refuses it by keyword.

llguidance lacks some keywords that pydantic writes. Where one says nothing, or can be said with
other keywords, it is rewritten first. No rewrite changes which values the schema admits.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

# With free whitespace, a weak model can pad its answer for ever.
_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_APPROXIMATION: Any = {"lenient": False, "coerce_one_of": False}  # whatever `x-guidance` says
_FORMATS_OF_ANY_STRING = ("path", "password", "binary")
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
MOST_SET_MEMBERS = 5  # `uniqueItems` becomes a list of all arrangements: 326 for five values


def subschemas(schema: Any) -> list[Schema]:
    """The schema and all that it holds. A property's name or a constant is no keyword."""
    found, unvisited = [], [schema]
    while unvisited:
        if isinstance(part := unvisited.pop(), list):
            unvisited += part
        elif isinstance(part, dict):
            found.append(part)
            unvisited += [part[key] for key in _HOLD_SCHEMAS if key in part]
            for named in map(part.get, _HOLD_NAMED_SCHEMAS):
                unvisited += named.values() if isinstance(named, dict) else ()
    return found


def _resolved(part: Any, root: Schema) -> Schema:
    """What a lone `$ref` stands for, without annotations. Anything unusual stays as it is."""
    if not isinstance(part, dict):
        return {} if part is True else {"not": {}}
    if part.keys() - _ANNOTATIONS == {"$ref"} and str(part["$ref"]).startswith("#/"):
        target: Any = root
        for key in part["$ref"][2:].split("/"):
            target = target.get(key) if isinstance(target, dict) else None
        part = target if isinstance(target, dict) else part
    return {key: value for key, value in part.items() if key not in _ANNOTATIONS}


def _values(part: Schema) -> set[str] | None:
    """A few values, as JSON, among which are all that the schema admits."""
    values = [part["const"]] if "const" in part else part.get("enum")
    if values is None and part.get("type") == "boolean":
        values = [False, True]
    # Other values have several spellings, such as 1 and 1.0.
    if isinstance(values, list) and all(isinstance(x, str | int | None) for x in values):
        return set(map(json.dumps, values))
    return None


def _are_disjoint(sets: list[set[str] | None]) -> bool:
    members = [member for each in sets for member in each or ()]
    return None not in sets and len(members) == len(set(members))


def _rewrite_format(part: Schema, root: Schema) -> None:
    if part["format"] in _FORMATS_OF_ANY_STRING:
        del part["format"]


def _rewrite_unique_items(part: Schema, root: Schema) -> None:
    if part["uniqueItems"] is False or part.get("maxItems") in (0, 1):
        del part["uniqueItems"]
        return
    values = _values(_resolved(part.get("items", True), root))
    is_plain = part.get("type") == "array" and part.keys().isdisjoint({"enum", "prefixItems"})
    if is_plain and values is not None and len(values) <= MOST_SET_MEMBERS:
        members = list(map(json.loads, sorted(values)))
        sizes = range(len(members) + 1)
        part["enum"] = [each for size in sizes for each in itertools.permutations(members, size)]
        del part["uniqueItems"]


def _rewrite_property_names(part: Schema, root: Schema) -> None:
    names = _resolved(part["propertyNames"], root)
    if names.get("type") == "string":
        del names["type"]
    if names:
        if part.keys() & {"properties", "patternProperties"}:
            return
        value = part.get("additionalProperties", True)
        if names.keys() == {"pattern"}:
            part["patternProperties"] = {names["pattern"]: value}
        elif names.keys() in ({"enum"}, {"const"}):
            listed = names.get("enum", [names.get("const")])
            part["properties"] = {name: value for name in listed if isinstance(name, str)}
        else:
            return
        part["additionalProperties"] = False
    del part["propertyNames"]


def _tags(branch: Schema, tag: str, root: Schema) -> set[str] | None:
    if branch.get("type") != "object" or tag not in branch.get("properties", {}):
        return None
    return _values(_resolved(branch["properties"][tag], root))


def _rewrite_one_of(part: Schema, root: Schema) -> None:
    """Where no value can match two branches, `anyOf` says the same. llguidance sees some cases."""
    if "anyOf" in part:
        return
    branches = [_resolved(branch, root) for branch in part["oneOf"]]
    tag = part.get("discriminator", {}).get("propertyName")
    if tag and _are_disjoint([_tags(branch, tag, root) for branch in branches]):
        # A discriminator demands its tag, also where the branches have a default for it.
        part["anyOf"] = [{"allOf": [branch, {"required": [tag]}]} for branch in part.pop("oneOf")]
    elif _are_disjoint(list(map(_values, branches))):
        part["anyOf"] = part.pop("oneOf")


def _check_min_properties(part: Schema, root: Schema) -> None:
    has_free_names = part.get("additionalProperties") is not False or "patternProperties" in part
    if has_free_names and part["minProperties"] > len(part.get("required", ())) + 1:
        raise ValueError("minProperties cannot be enforced, since a free name could be repeated")


_REWRITES: dict[str, Callable[[Schema, Schema], None]] = {
    "format": _rewrite_format,
    "uniqueItems": _rewrite_unique_items,
    "propertyNames": _rewrite_property_names,
    "oneOf": _rewrite_one_of,
    "minProperties": _check_min_properties,
}


def _rewritten(root: Schema) -> Schema:
    for part, (keyword, rewrite) in itertools.product(subschemas(root), _REWRITES.items()):
        if keyword in part:
            rewrite(part, root)
    return root


def lark_json(schema: Schema) -> str:
    """The schema as the body of a rule in a larger grammar."""
    root = _rewritten(json.loads(json.dumps(schema))) | {"x-guidance": _STYLE | _NO_APPROXIMATION}
    # Escaped, no description can be taken for a grammar's own closing of the reasoning.
    return "%json " + json.dumps(root).replace("/", "\\u002f").replace("|", "\\u007c")


def schema_grammar(schema: str) -> str:
    """The grammar's source. Compiling it refuses the keywords that are left."""
    from llguidance import LLMatcher

    if any(keyword in schema for keyword in _REWRITES):
        schema = json.dumps(_rewritten(json.loads(schema)))
    return LLMatcher.grammar_from_json_schema(schema, _STYLE, _NO_APPROXIMATION)


def explain_refusal(error: str) -> str:
    """llguidance's error, so that it names the keyword and suggests no approximation."""
    if error.startswith("oneOf"):
        return "oneOf cannot be enforced, since a value may match two branches: use anyOf"
    if "regex" in error:
        return f"a pattern cannot be enforced: {error}"
    return error.replace("Unimplemented keys", "these keywords cannot be enforced")
