"""How each family writes tool calls. A reader gets the text after a format's opening mark."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice
from operator import getitem
from typing import Any, NamedTuple

Tools = Mapping[str, Any] | None  # the schemas of their parameters, by name; None allows any

_JSON = json.JSONDecoder()
_MOST_SCHEMAS = 64  # references can make a small schema stand for very many
# A value with one of these has lost its closing tag, and has run on into what follows.
_LATER_TAG = re.compile(
    r"(^|\n)(<parameter=|</function>)|</arg_key>\s*<arg_value>|</tool_call>\s*<tool_call>"
)
_NAMED_CALL = re.compile(r"([^\[{]+)(?:\[CALL_ID\]([^\[]*))?\[ARGS\]\s*")  # newer Mistral models


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object
    id: str = ""  # if the model wrote one


Read = tuple[list[ToolCall], str] | None  # the calls, and what follows their closing mark


class CallFormat(NamedTuple):
    opening: str
    read: Callable[[str, Tools], Read]


def as_calls(value: Any, tools: Tools) -> list[ToolCall] | None:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
            return None
        arguments = item.get("arguments", item.get("parameters", {}))
        if (tools is not None and name not in tools) or not isinstance(arguments, dict):
            return None
        try:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return None
        text = text if text.isprintable() else json.dumps(arguments)
        calls.append(ToolCall(name, text, own if isinstance(own := item.get("id"), str) else ""))
    return calls or None


def json_at(text: str, start: int) -> tuple[Any, int]:
    """The value there and its end, or else None."""
    try:
        return _JSON.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _closed(value: Any, after: str, closing: str, tools: Tools) -> Read:
    calls, end = as_calls(value, tools), re.match(rf"\s*{closing}", after)
    return (calls, after[end.end() :]) if calls and end else None


def _read_json(closing: str, text: str, tools: Tools) -> Read:
    text = text.lstrip()
    named = _NAMED_CALL.match(text)
    value, end = json_at(text, named.end() if named else 0)
    if named:
        value = {"name": named[1].strip(), "id": (named[2] or "").strip(), "arguments": value}
    return _closed(value, text[end:], closing, tools)


def _read_section(head: str, tail: str, closing: str, text: str, tools: Tools) -> Read:
    """Calls one after another, each of JSON arguments between a head that names it and a tail."""
    calls = []
    while found := re.match(rf"\s*{head}\s*", text):
        arguments, end = json_at(text, found.end())
        if not (ending := re.match(rf"\s*{tail}", text[end:])):
            return None
        calls.append(found.groupdict() | {"arguments": arguments})
        text = text[end + ending.end() :]
    return _closed(calls, text, closing, tools)


def _schemas(schema: Any, root: Any, depth: int = 8) -> Iterator[dict[str, Any]]:
    """It, and those that it is made of. The depth ends a cycle of references."""
    if not isinstance(schema, dict) or not depth:
        return
    yield schema
    lists = (schema.get(key) for key in ("anyOf", "oneOf", "allOf"))
    inner = [each for found in lists if isinstance(found, list) for each in found]
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        with contextlib.suppress(KeyError, TypeError):
            inner.append(reduce(getitem, reference.split("/")[1:], root))
    for each in inner:
        yield from _schemas(each, root, depth - 1)


def json_types(key: str, parameters: Any) -> list[Any]:
    """The JSON types that a tool's schema names for one argument."""
    kinds: list[Any] = []
    for whole in islice(_schemas(parameters, parameters), _MOST_SCHEMAS):
        named = found if isinstance(found := whole.get("properties"), dict) else {}
        own = named.get(key, whole.get("additionalProperties"))
        for schema in islice(_schemas(own, parameters), _MOST_SCHEMAS):
            kinds += kind if isinstance(kind := schema.get("type"), list) else [kind]
            values = schema.get("enum", [schema.get("const")])
            if isinstance(values, list) and all(isinstance(each, str) for each in values):
                kinds.append("string")
    return kinds


def _typed(text: str, key: str, parameters: Any) -> Any:
    """These formats write a string without quotes, so only the tool's schema tells "7" from 7."""
    kinds = json_types(key, parameters)
    if "string" in kinds and not ("null" in kinds and text in ("null", "None")):
        return text
    for parse in (json.loads, ast.literal_eval):  # Qwen's template writes True and None
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(text.strip()), allow_nan=False))
    return text


def _read_tagged(head: str, argument: str, closing: str, text: str, tools: Tools) -> Read:
    if not (found := re.match(rf"\s*{head}", text)):
        return None
    name, arguments = found[1], {}
    text = text[found.end() :]
    while found := re.match(rf"\s*{argument}", text, re.DOTALL):
        if _LATER_TAG.search(found[2]):
            return None
        arguments[found[1]] = _typed(found[2], found[1], (tools or {}).get(name))
        text = text[found.end() :]
    return _closed({"name": name, "arguments": arguments}, text, closing, tools)


def deepseek_marks(text: str) -> str:
    """Write each `[tool ...]` with full-width bars, and SentencePiece's spaces."""
    return re.sub(r"\[(tool.*?)\]", lambda x: f"<\uff5c{x[1].replace(' ', '▁')}\uff5c>", text)


def _deepseek(head: str, tail: str) -> CallFormat:
    begin, end = (
        deepseek_marks(f"[tool call begin]{head}"),
        deepseek_marks(f"{tail}[tool call end]"),
    )
    reader = partial(_read_section, begin, end, deepseek_marks("[tool calls end]"))
    return CallFormat(deepseek_marks("[tool calls begin]"), reader)


_HERMES = CallFormat("<tool_call>", partial(_read_json, "</tool_call>"))
_QWEN_XML = partial(
    _read_tagged,
    r"<function=([^>\n]+)>",
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))",
    r"</function>\s*</tool_call>",
)
_GLM = partial(
    _read_tagged,
    r"([^\s<]+)",
    r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
    "</tool_call>",
)
_KIMI = partial(
    _read_section,
    r"<\|tool_call_begin\|>\s*(?P<id>(?:functions\.)?(?P<name>[^\s<]+):\d+)\s*"
    r"<\|tool_call_argument_begin\|>",
    r"<\|tool_call_end\|>",
    r"<\|tool_calls_section_end\|>",
)
FORMATS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), _HERMES),
    **dict.fromkeys(("glm", "glm45", "glm47"), CallFormat("<tool_call>", _GLM)),
    "qwen3_coder": CallFormat("<tool_call>", _QWEN_XML),
    "mistral": CallFormat("[TOOL_CALLS]", partial(_read_json, "")),
    "llama3": CallFormat("<|python_tag|>", partial(_read_json, "")),
    "deepseekv3": _deepseek(r"function[tool sep](?P<name>[^\s<]+)\s*```json", r"```\s*"),
    "deepseekv31": _deepseek(r"(?P<name>[^\s<]+)[tool sep]", ""),
    "kimi_k2": CallFormat("<|tool_calls_section_begin|>", _KIMI),
}
