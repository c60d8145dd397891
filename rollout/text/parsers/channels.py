"""gpt-oss writes messages, each with a header that names its channel and perhaps a tool.

    <|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...

The prompt has begun the first header, and the mark that ends the last message is a stop token.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rollout.text.parsers.calls import ToolCall, Tools, as_calls, json_at

START, CHANNEL = "<|start|>assistant", "<|channel|>"
# Before a grammar's text: these open the reasoning, end it, and open the answer.
ANALYSIS = f"{CHANNEL}analysis<|message|>"
END = "<|end|>"
FINAL = f"{START}{CHANNEL}final<|message|>"
_HEADER = re.compile(r"(?:<\|start\|>|\A\s*to=|<\|channel\|>).*?(<\|message\|>|\Z)", re.DOTALL)
_END = re.compile(r"<\|(?:end|call|return)\|>")
_BEGUN_MARK = re.compile(r"<(\|[a-z]*\|?)?\Z")


class _ChannelMessage(NamedTuple):
    header: str  # empty for text outside any message
    body: str
    end: str = ""

    @property
    def tool(self) -> str | None:
        found = re.search(r"to=(?:functions\.)?([^\s<]+)", self.header)
        return found and found[1]


def _messages(text: str, is_final: bool) -> Iterator[_ChannelMessage]:
    if not is_final:
        text = _BEGUN_MARK.sub("", text)
        text = "" if "to=".startswith(text.lstrip()) else text
    place = 0
    while header := _HEADER.search(text, place):
        yield _ChannelMessage("", text[place : header.start()])
        if not header[1]:
            yield _ChannelMessage("", header[0] * is_final)
            return
        end = _END.search(text, header.end())
        place = end.end() if end else len(text)
        body = text[header.end() : end.start() if end else None]
        yield _ChannelMessage(header[0], body, end[0] if end else "")
    yield _ChannelMessage("", text[place:])


def split_reasoning(text: str, is_final: bool) -> tuple[str, str]:
    """The analysis channel, and the rest. Calls keep their marks, for `split_tool_calls`."""
    thoughts, rest = [], ""
    for message in _messages(text, is_final):
        if message.tool:
            rest += START + "".join(message).removeprefix(START)
        elif "<|channel|>analysis" in message.header:
            thoughts.append(message.body)
        else:
            rest += message.body
    return "\n".join(thoughts), rest


def split_tool_calls(text: str, tools: Tools, is_final: bool) -> tuple[str, list[ToolCall]]:
    plain, calls = "", list[ToolCall]()
    for message in _messages(text, is_final):
        if message.tool and not (message.end or is_final):
            break
        arguments, end = json_at(body := message.body.strip(), 0)
        found = as_calls({"name": message.tool, "arguments": arguments}, tools)
        if found and end == len(body):
            calls += found
        else:
            plain += "".join(message)
    return plain, calls
