"""Tool calls and reasoning in a model's text. What is malformed stays text.

A stream parses its whole text again as it grows. Until `is_final`, whatever could still turn out
otherwise is held back, so each result only ever extends the one before.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rollout.protocol.settings import ReasoningParser, ToolParser

_MARKS = {
    "hermes": ("<tool_call>", "</tool_call>"),
    "qwen": ("<tool_call>", "</tool_call>"),
    "qwen25": ("<tool_call>", "</tool_call>"),
    "mistral": ("[TOOL_CALLS]", ""),
    "llama3": ("<|python_tag|>", ""),
}
_THINK, _END_THINK = "<think>", "</think>"


_JSON = json.JSONDecoder()


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


def _without_start_of(mark: str, text: str) -> str:
    overlap = next((n for n in range(len(mark) - 1, 0, -1) if text.endswith(mark[:n])), 0)
    return text[: len(text) - overlap]


def split_reasoning(
    text: str, parser: ReasoningParser, is_final: bool = True, is_open: bool = False
) -> tuple[str, str]:
    """The reasoning and the rest. `is_open` says that the prompt ended inside the tags."""
    start = text.lstrip()
    if not is_final and _THINK.startswith(start):
        return "", ""
    if not (start.startswith(_THINK) or is_open or parser == "deepseek-r1"):
        return "", text
    reasoning, closed, rest = start.removeprefix(_THINK).partition(_END_THINK)
    if not closed and not is_final:
        reasoning = _without_start_of(_END_THINK, reasoning)
    return reasoning.strip(), rest.lstrip()


def as_calls(value: Any, names: Collection[str]) -> list[ToolCall] | None:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
            return None
        arguments = item.get("arguments", item.get("parameters", {}))
        if name not in names or not isinstance(arguments, dict):
            return None
        try:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return None
        calls.append(ToolCall(name, text if text.isprintable() else json.dumps(arguments)))
    return calls or None


def _read_calls(text: str, names: Collection[str]) -> tuple[list[ToolCall], str] | None:
    """The calls with which `text` begins, and what follows them."""
    text = text.lstrip()
    name, is_named, arguments = text.partition("[ARGS]")  # newer Mistral models
    is_named = is_named if name in names else ""
    source = arguments.lstrip() if is_named else text
    try:
        value, end = _JSON.raw_decode(source)
    except (ValueError, RecursionError):
        return None
    calls = as_calls({"name": name, "arguments": value} if is_named else value, names)
    return (calls, source[end:]) if calls else None


def split_tool_calls(
    text: str, parser: ToolParser, names: Collection[str], is_final: bool = True
) -> tuple[str, list[ToolCall]]:
    """The text outside the calls, and the calls of the tools in `names`."""
    (opening, closing) = _MARKS[parser]
    plain = ""
    calls = list[ToolCall]()
    mark = ""
    rest = text
    is_bare = parser == "llama3" and text.lstrip().startswith("{")  # Llama often leaves its tag out
    while True:
        if not is_bare:
            before, mark, rest = rest.partition(opening)
            plain += before if mark or is_final else _without_start_of(opening, before)
            if not mark:
                break
        found, after = _read_calls(rest, names) or ([], rest)
        if found and after.lstrip().startswith(closing):
            calls = calls + found
            rest = after.lstrip().removeprefix(closing)
            mark = ""
            separated = rest.removeprefix(";").lstrip()
            is_bare = parser == "llama3" and (separated.startswith("{") or not separated)
            rest = separated if is_bare else rest
        elif is_final:
            plain = plain + mark
            is_bare = False
        else:
            break
    return plain.rstrip() if calls or not is_final else plain, calls
