import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.text.parsers import split_reasoning, split_tool_calls

F, G = '{"name": "f", "arguments": {"x": "</tool_call>"}}', '{"name": "g", "parameters": {}}'
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]


@pytest.mark.parametrize(
    ("parser", "text", "plain", "names"),
    [
        ("hermes", f"So <tool_call>{F}</tool_call>\n<tool_call>{G}</tool_call>", "So", "fg"),
        ("qwen25", f"<tool_call>{F}", None, ""),
        ("qwen", '<tool_call>{"name": "unknown"}</tool_call>', None, ""),
        ("llama3", f"<|python_tag|>{F}; {G}", "", "fg"),
        ("llama3", G, "", "g"),
        ("llama3", '{"just": "json"}', None, ""),
        ("mistral", f"ok[TOOL_CALLS] [{F}, {G}]", "ok", "fg"),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"x": "</tool_call>"}[TOOL_CALLS]g[ARGS]{}', "", "fg"),
        ("mistral", "[TOOL_CALLS] [1, 2]", None, ""),
        ("mistral", "ok[TOOL_CALLS]g[CALL_ID]a1b2c3d4e[ARGS]{}[TOOL_CALLS] g[ARGS] {}", "ok", "gg"),
        ("mistral", "[TOOL_CALLS]h[CALL_ID]a1b2c3d4e[ARGS]{}", None, ""),
    ],
)
def test_calls(server, parser, text, plain, names):
    reply = server.ok("/parse_function_call", text=text, tools=TOOLS, tool_call_parser=parser)
    assert reply["normal_text"] == (text if plain is None else plain)
    found = [(call["name"], json.loads(call["parameters"])) for call in reply["calls"]]
    assert found == [(name, {"x": "</tool_call>"} if name == "f" else {}) for name in names]


@pytest.mark.parametrize(
    ("parser", "text", "reasoning", "rest"),
    [
        ("qwen3", "<think>a</think>\nb", "a", "b"),
        ("qwen3", "<think>cut off", "cut off", ""),
        ("qwen3", f"<think>a <tool_call>{G}</tool_call>", "a", f"<tool_call>{G}</tool_call>"),
        ("qwen3", "<think>a <tool_call> tag", "a <tool_call> tag", ""),
        ("qwen3", "no tags", "", "no tags"),
        ("deepseek-r1", "opened in the prompt</think>b", "opened in the prompt", "b"),
    ],
)
def test_reasoning(server, parser, text, reasoning, rest):
    reply = server.ok("/separate_reasoning", text=text, reasoning_parser=parser)
    assert reply == {"reasoning_text": reasoning, "text": rest}


PIECES = [
    F,
    G,
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "[TOOL_CALLS]g[CALL_ID]a[ARGS]{}",
    f"<tool_call>{G}</tool_call>",
    *"<a; \n{",
]


@given(
    st.lists(st.sampled_from(PIECES), max_size=8).map("".join),
    st.sampled_from(["hermes", "llama3", "mistral"]),
    st.booleans(),
)
def test_a_stream_never_takes_anything_back(text, parser, is_open):
    before = "", "", []
    for end, is_final in [*((end, False) for end in range(len(text) + 1)), (len(text), True)]:
        reasoning, rest = split_reasoning(text[:end], "qwen3", is_final, is_open, parser, "fg")
        now = reasoning, *split_tool_calls(rest, parser, "fg", is_final)
        assert all(new[: len(old)] == old for old, new in zip(before, now, strict=True))
        before = now
