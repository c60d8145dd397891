"""Tool calls and reasoning in a model's text. What is malformed stays text.

A stream parses its whole text again as it grows. Until `is_final`, whatever could still turn out
otherwise is held back, so each result only ever extends the one before.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rollout.protocol.settings import ReasoningParser, ToolParser
from rollout.text.detokenizer import Vocabulary

_MARKS = {
    "hermes": ("<tool_call>", "</tool_call>"),
    "qwen": ("<tool_call>", "</tool_call>"),
    "qwen25": ("<tool_call>", "</tool_call>"),
    "mistral": ("[TOOL_CALLS]", ""),
    "llama3": ("<|python_tag|>", ""),
}
_THINK, END_THINK = "<think>", "</think>"
_OPENING_TOKENS = 16  # enough for the tag and some line breaks, also at a byte per token

_JSON = json.JSONDecoder()
_NAMED_CALL = re.compile(r"([^\[{]+)(?:\[CALL_ID\]([^\[]*))?\[ARGS\]\s*")  # newer Mistral models


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object
    id: str = ""  # if the model wrote one


def _without_start_of(mark: str, text: str) -> str:
    overlap = next((n for n in range(len(mark) - 1, 0, -1) if text.endswith(mark[:n])), 0)
    return text[: len(text) - overlap]


def opens_reasoning(vocabulary: Vocabulary, prompt: list[int]) -> bool:
    """Whether the prompt ends with the opening tag, so that the output begins as reasoning."""
    return vocabulary.decode(prompt[-_OPENING_TOKENS:]).rstrip().endswith(_THINK)


def split_reasoning(
    text: str,
    parser: ReasoningParser,
    is_final: bool = True,
    is_open: bool = False,
    tool_parser: ToolParser | None = None,
    names: Collection[str] | None = None,
) -> tuple[str, str]:
    """The reasoning and the rest. `is_open` says that the prompt ended inside the tags.

    Models sometimes call a tool without closing their reasoning, which then ends at the first call
    of one of `names`, or of any tool if that is None. A call in closed reasoning is only a thought.
    """
    start = text.lstrip()
    if not is_final and _THINK.startswith(start):
        return "", ""
    if not (start.startswith(_THINK) or is_open or parser == "deepseek-r1"):
        return "", text
    reasoning, closed, rest = start.removeprefix(_THINK).partition(END_THINK)
    if not closed and not is_final:
        reasoning = _without_start_of(END_THINK, reasoning)
    if not closed and tool_parser:
        opening, closing = _MARKS[tool_parser]
        if not is_final:
            return _without_start_of(opening, reasoning.partition(opening)[0]).strip(), ""
        for mark in re.finditer(re.escape(opening), reasoning):
            if _read_calls(reasoning[mark.end() :], names, closing):
                return reasoning[: mark.start()].strip(), reasoning[mark.start() :]
    return reasoning.strip(), rest.lstrip()


def as_calls(value: Any, names: Collection[str] | None) -> list[ToolCall] | None:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or not isinstance(name := item.get("name"), str):
            return None
        arguments = item.get("arguments", item.get("parameters", {}))
        if (names is not None and name not in names) or not isinstance(arguments, dict):
            return None
        try:
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except ValueError:
            return None
        text = text if text.isprintable() else json.dumps(arguments)
        calls.append(ToolCall(name, text, own if isinstance(own := item.get("id"), str) else ""))
    return calls or None


def _read_calls(
    text: str, names: Collection[str] | None, closing: str
) -> tuple[list[ToolCall], str] | None:
    """The calls with which `text` begins, and what follows their closing mark."""
    text = text.lstrip()
    named = _NAMED_CALL.match(text)
    try:
        value, end = _JSON.raw_decode(text, named.end() if named else 0)
    except (ValueError, RecursionError):
        return None
    if named:
        value = {"name": named[1].strip(), "id": (named[2] or "").strip(), "arguments": value}
    calls = as_calls(value, names)
    after = text[end:].lstrip()
    return (calls, after.removeprefix(closing)) if calls and after.startswith(closing) else None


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
        if read := _read_calls(rest, names, closing):
            found, rest = read
            calls += found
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
