"""Grammars that force a tool call, for a `tool_choice` that demands one.

The call has the format that the model was trained on, as a grammar in llguidance's Lark. Only if
that format is not known, or cannot hold the schema, is it a JSON list.
"""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from rollout.dialects.chat.prompt import Function
from rollout.text.parsers import channels
from rollout.text.parsers.calls import deepseek_marks, json_types
from rollout.text.schemas import lark_json

_DEEPSEEK = "[tool calls begin]", "[tool calls end]"
_TAGGED_CALL = '<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'
# What stands before the calls, one call, what stands between two, and what stands after them.
_FORMATS: dict[str, tuple[str, str, str | None, str]] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), ("", _TAGGED_CALL, "\n", "")),
    "llama3": ("", '{"name": "NAME", "parameters": ARGUMENTS}', None, ""),
    "mistral": ("[TOOL_CALLS][", '{"name": "NAME", "arguments": ARGUMENTS}', ", ", "]"),
    "mistral with [ARGS]": ("", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "", ""),
    "deepseekv3": (
        _DEEPSEEK[0],
        "[tool call begin]function[tool sep]NAME\n```json\nARGUMENTS\n```[tool call end]",
        "\n",
        _DEEPSEEK[1],
    ),
    "deepseekv31": (
        _DEEPSEEK[0],
        "[tool call begin]NAME[tool sep]ARGUMENTS[tool call end]",
        "",
        _DEEPSEEK[1],
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>ARGUMENTS"
        "<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "gpt-oss": (
        f"{channels.ANALYSIS}THOUGHT{channels.END}{channels.START}",
        f"{channels.CHANNEL}commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
        None,
        "",
    ),
    "qwen3_coder": (
        "",
        "<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",
        "\n",
        "",
    ),
    **dict.fromkeys(("glm", "glm45"), ("", "\n<tool_call>NAME\nARGUMENTS</tool_call>", "", "")),
    "glm47": ("", "<tool_call>NAMEARGUMENTS</tool_call>", "", ""),
}
_GLM_ARGUMENT = "<arg_key>NAME</arg_key>\n<arg_value>", "</arg_value>\n"
# These formats write each argument between tags, and a string without quotes.
_ARGUMENT_TAGS = {
    "qwen3_coder": ("<parameter=NAME>\n", "\n</parameter>\n"),
    **dict.fromkeys(("glm", "glm45"), _GLM_ARGUMENT),
    "glm47": ("<arg_key>NAME</arg_key><arg_value>", "</arg_value>"),
}
_FREE_PARTS = {"NUMBER": "/[0-9]{1,3}/", "THOUGHT": r"/(.|\n)*/"}
_REMARKS = {"title", "description", "default", "examples", "nullable", "$schema"}
_OF_AN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def marks_among(special: Mapping[int, str]) -> dict[str, int]:
    """The special tokens of the formats. A grammar must name them, as it cannot spell them."""
    texts = [*(x for each in _FORMATS.values() for x in each if x), *_GLM_ARGUMENT]
    written = deepseek_marks(" ".join(texts))
    return {text: token for token, text in special.items() if len(text) > 2 and text in written}


class _Unwritable(Exception):
    """The format cannot enforce this schema."""


class _LarkWriter:
    def __init__(self, parser: str, marks: Mapping[str, int]) -> None:
        self._marks = marks
        self._tags = _ARGUMENT_TAGS.get(parser)
        self._format = _FORMATS[
            parser + " with [ARGS]" * (parser == "mistral" and "[ARGS]" in marks)
        ]
        self._rules: list[str] = []

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"{(name := f'rule{len(self._rules)}')}{options}: {body}")
        return name

    def _sequence(self, text: str, name: str = "", arguments: str = "") -> str:
        words = "|".join(map(re.escape, [*self._marks, *_FREE_PARTS, "ARGUMENTS"]))
        known = _FREE_PARTS | {"ARGUMENTS": arguments}
        known |= {
            mark: mark if re.fullmatch(r"<\|\w+\|>", mark) else f"<[{token}]>"
            for mark, token in self._marks.items()
        }
        parts = filter(None, re.split(f"({words})", deepseek_marks(text)))
        return " ".join(known.get(x, json.dumps(x.replace("NAME", name))) for x in parts)

    def _bare_value(self, key: str, schema: dict[str, Any], closing: str) -> str:
        """One argument's value, with its closing tag."""
        own, end = schema["properties"][key], self._sequence(closing)
        if "string" not in json_types(key, schema):
            shared = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
            return f"{self._rule(lark_json({'allOf': [own]} | shared))} {end}"
        keywords = own.keys() - _REMARKS - {"type"}
        if keywords in ({"enum"}, {"const"}):
            values = own.get("enum", [own.get("const")])
            texts = (x if isinstance(x, str) else json.dumps(x) for x in values)
            return f"({' | '.join(map(json.dumps, texts))}) {end}"
        branches: Iterable[Any] = own["anyOf"] if keywords == {"anyOf"} else [own]
        if not any(x.keys() - _REMARKS == {"type"} and "string" in x["type"] for x in branches):
            raise _Unwritable
        if any(mark in closing for mark in self._marks):  # no text can run past a special token
            return f"{_FREE_PARTS['THOUGHT']} {end}"
        return self._rule(f"{_FREE_PARTS['THOUGHT']} {end}", "[lazy]")

    def _arguments(self, schema: dict[str, Any]) -> str:
        if self._tags is None:
            return self._rule(lark_json({"type": "object"} | schema))
        named, required = schema.get("properties", {}), schema.get("required", [])
        if schema.keys() - _REMARKS - _OF_AN_OBJECT or set(required) - named.keys():
            raise _Unwritable
        opening, closing = self._tags
        return " ".join(
            f"({self._sequence(opening, key)} {self._bare_value(key, schema, closing)})"
            + "?" * (key not in required)
            for key in named
        )

    def grammar(self, functions: list[Function], allows_several: bool) -> str:
        before, one, between, after = self._format
        each = (self._sequence(one, x.name, self._arguments(x.parameters or {})) for x in functions)
        call = self._rule(" | ".join(each))
        more = (
            f"({self._sequence(between)} {call})*" if allows_several and between is not None else ""
        )
        start = f"start: {self._sequence(before)} {call} {more} {self._sequence(after)}"
        return "\n".join(["%llguidance {}", start, *self._rules])


def own_format_grammar(
    functions: list[Function], allows_several: bool, parser: str, marks: Mapping[str, int]
) -> str | None:
    """None if a format with tags cannot enforce a schema, such as a string's pattern."""
    try:
        return _LarkWriter(parser, marks).grammar(functions, allows_several)
    except (
        _Unwritable,
        AttributeError,
        TypeError,
        ValueError,
    ):  # the list's schema names the fault
        return None


def _moved(schema: Any, home: str) -> Any:
    """Rewrite a JSON schema's `$ref`s for its new place, `home`, inside a larger schema."""
    if isinstance(schema, list):
        return [_moved(each, home) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, home) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and target.startswith("#"):
        moved["$ref"] = home + target[1:]
    return moved


def json_list_schema(functions: list[Function], allows_several: bool) -> str:
    calls = []
    definitions = dict[str, Any]()
    for index, function in enumerate(functions):
        home = f"#/$defs/tool{index}"
        definitions[f"tool{index}"] = {"type": "object"} | _moved(function.parameters or {}, home)
        properties = {"name": {"const": function.name}, "arguments": {"$ref": home}}
        calls.append(
            {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        )
    most = {} if allows_several else {"maxItems": 1}
    return json.dumps(
        {"type": "array", "items": {"anyOf": calls}, "minItems": 1, "$defs": definitions} | most
    )
