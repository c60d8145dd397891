"""Tool calls and reasoning in a model's text. What is malformed stays text.

A stream parses its whole text again as it grows. Until `is_final`, whatever could still turn out
otherwise is held back, so each result only ever extends the one before.
"""

import re

from rollout.protocol.settings import ReasoningParser, ToolParser
from rollout.text.detokenizer import Vocabulary
from rollout.text.parsers import channels
from rollout.text.parsers.calls import FORMATS, ToolCall, Tools

_THINK, END_THINK = "<think>", "</think>"
_OPENING_TOKENS = 16  # enough for the tag and some line breaks, also at a byte per token


def reasoning_tags(parser: ReasoningParser | None) -> tuple[str, str]:
    return ("[THINK]", "[/THINK]") if parser == "mistral" else (_THINK, END_THINK)


def _without_start_of(mark: str, text: str) -> str:
    overlap = next((n for n in range(len(mark) - 1, 0, -1) if text.endswith(mark[:n])), 0)
    return text[: len(text) - overlap]


def writes_channels(vocabulary: Vocabulary) -> bool:
    return vocabulary.tokenizer.token_to_id(channels.CHANNEL) in vocabulary.special


def ends_with_opening(text: str, has_channels: bool) -> bool:
    return text.rstrip().endswith(channels.START if has_channels else _THINK)


def opens_reasoning(vocabulary: Vocabulary, prompt: list[int]) -> bool:
    """Whether the prompt ends with the opening tag, so that the output begins as reasoning."""
    ending = vocabulary.decode(prompt[-_OPENING_TOKENS:])
    return ends_with_opening(ending, writes_channels(vocabulary))


def split_reasoning(
    text: str,
    parser: ReasoningParser,
    is_final: bool = True,
    is_open: bool = False,
    tool_parser: ToolParser | None = None,
    tools: Tools = None,
) -> tuple[str, str]:
    """The reasoning and the rest. `is_open` says that the prompt ended inside the tags.

    Models sometimes call a tool without closing their reasoning, which then ends at the first call
    of one of `tools`. A call in closed reasoning is only a thought.
    """
    if parser == "gpt-oss":
        return channels.split_reasoning(text, is_final)
    start, (think, end_think) = text.lstrip(), reasoning_tags(parser)
    if not is_final and think.startswith(start):
        return "", ""
    if not (start.startswith(think) or is_open or parser in ("deepseek-r1", "qwen3-thinking")):
        return "", text
    reasoning, closed, rest = start.removeprefix(think).partition(end_think)
    if not closed and not is_final:
        reasoning = _without_start_of(end_think, reasoning)
    if not closed and tool_parser in FORMATS:
        opening, read = FORMATS[tool_parser]
        if not is_final:
            return _without_start_of(opening, reasoning.partition(opening)[0]).strip(), ""
        for mark in re.finditer(re.escape(opening), reasoning):
            if read(reasoning[mark.end() :], tools):
                return reasoning[: mark.start()].strip(), reasoning[mark.start() :]
    return reasoning.strip(), rest.lstrip()


def split_tool_calls(
    text: str, parser: ToolParser, tools: Tools, is_final: bool = True
) -> tuple[str, list[ToolCall]]:
    """The text outside the calls, and the calls of `tools`."""
    if parser == "gpt-oss":
        return channels.split_tool_calls(text, tools, is_final)
    opening, read_calls = FORMATS[parser]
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
        if read := read_calls(rest, tools):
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
