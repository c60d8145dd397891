import json
from pathlib import Path

import pytest
import trl
from hypothesis import given
from hypothesis import strategies as st

from rollout.protocol.generation import Chat
from rollout.text.parsers import split_reasoning, split_tool_calls
from rollout.text.tokenizer import Tokenizer

F, G = '{"name": "f", "arguments": {"x": "</tool_call>"}}', '{"name": "g", "parameters": {}}'
NAMES = dict.fromkeys("fg")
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
        reasoning, rest = split_reasoning(text[:end], "qwen3", is_final, is_open, parser, NAMES)
        now = reasoning, *split_tool_calls(rest, parser, NAMES, is_final)
        assert all(new[: len(old)] == old for old, new in zip(before, now, strict=True))
        before = now


ARGUMENTS = {
    "code": " a\n</parameter> b ",
    "id": "7",
    "count": 7,
    "flags": {"k": [True]},
    "on": True,
}
SCHEMAS = {"f": {"properties": {"code": {"type": "string"}, "id": {"anyOf": [{"type": "string"}]}}}}


def streamed(text, reasoning_parser, tool_parser, is_open=False):
    before = "", "", []
    for end, is_final in [*((end, False) for end in range(len(text) + 1)), (len(text), True)]:
        thought, rest = split_reasoning(
            text[:end], reasoning_parser, is_final, is_open, tool_parser, SCHEMAS
        )
        now = thought, *split_tool_calls(rest, tool_parser, SCHEMAS, is_final)
        assert all(new[: len(old)] == old for old, new in zip(before, now, strict=True))
        before = now
    return before[0], before[1], [(call.name, json.loads(call.arguments)) for call in before[2]]


@pytest.mark.parametrize(
    ("template", "reasoning_parser", "tool_parser", "begins", "ends"),
    [
        ("qwen3_5_think", "qwen3", "qwen3_coder", "assistant\n", "<|im_end|>"),
        ("glm4moe", "glm45", "glm45", "<|assistant|>", "<|observation|>"),
        ("glm4_7", "glm45", "glm47", "<|assistant|>", "<|observation|>"),
        ("deepseekv3_v2", "deepseek-v3", "deepseekv3", "Assistant\uff5c>", "<\uff5cend"),
        ("deepseekv3_v6", "deepseek-v3", "deepseekv31", "</think>", "<\uff5cend"),
        ("gptoss", "gpt-oss", "gpt-oss", "<|start|>assistant", "<|call|>"),
    ],
)
def test_what_a_publisher_s_template_writes_is_read_back(
    a, template, reasoning_parser, tool_parser, begins, ends
):
    tokenizer = Tokenizer(a.path, 10**6)
    tokenizer.use_template(str(Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja"))
    count, said = (1, "") if template == "gptoss" else (2, "Hi.")
    call = {"type": "function", "function": {"name": "f", "arguments": json.dumps(ARGUMENTS)}}
    reply = {"role": "assistant", "content": said, "tool_calls": [call] * count}
    reply |= dict.fromkeys(("reasoning_content", "thinking"), "Hm.")
    chat = Chat([{"role": "user", "content": "Go!"}, reply], ending="closed")
    text = tokenizer.vocabulary.decode(tokenizer.encode(chat))
    written = text.partition("Go!")[2].partition(begins)[2].partition(ends)[0]
    thought = "Hm." * ("Hm." in written)
    assert streamed(written, reasoning_parser, tool_parser) == (
        thought,
        said,
        [("f", ARGUMENTS)] * count,
    )
    assert streamed(written[:-3], reasoning_parser, tool_parser)[2] in ([], [("f", ARGUMENTS)])


def test_kimi_s_calls_and_gpt_oss_s_other_messages():
    call = '<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"id": 1}<|tool_call_end|>'
    text = f"a<|tool_calls_section_begin|>{call}<|tool_calls_section_end|>"
    assert streamed(text, "kimi_k2", "kimi_k2") == ("", "a", [("f", {"id": 1})])
    assert split_tool_calls(text, "kimi_k2", SCHEMAS)[1][0].id == "functions.f:0"
    thought = "<|channel|>analysis<|message|>a < b<|end|><|start|>assistant"
    answer = "<|channel|>final<|message|>to=be"
    assert streamed(thought + answer, "gpt-oss", "gpt-oss") == ("a < b", "to=be", [])
    call = '<|channel|>commentary to=functions.%s <|constrain|>json<|message|>{"id": 1}'
    assert streamed(thought + call % "f", "gpt-oss", "gpt-oss") == ("a < b", "", [("f", {"id": 1})])
    assert streamed(thought + call % "h", "gpt-oss", "gpt-oss")[1].endswith(call % "h")


@pytest.mark.parametrize(
    ("parser", "body"),
    [
        (
            "qwen3_coder",
            "<function=f>\n<parameter=code>\na\n<parameter=id>\n7\n</parameter>\n</function>",
        ),
        (
            "glm45",
            "f<arg_key>code</arg_key><arg_value>a<arg_key>id</arg_key><arg_value>7</arg_value>",
        ),
    ],
)
def test_a_value_without_its_closing_tag_makes_no_call(parser, body):
    text = f"<tool_call>{body}</tool_call>"
    assert streamed(text, "qwen3", parser) == ("", text, [])


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"id": {"$ref": "#/$defs/Id"}}, "$defs": {"Id": {"type": "string"}}},
        {"properties": {"id": {"allOf": [{"$ref": "#/properties/id"}, {"enum": ["7"]}]}}},
        {"properties": {"id": {"const": "7"}}},
        {"allOf": [{"additionalProperties": {"type": "string"}}]},
    ],
)
def test_a_string_stays_one_however_its_schema_says_so(schema):
    text = "<tool_call>f<arg_key>id</arg_key><arg_value>7</arg_value></tool_call>"
    assert split_tool_calls(text, "glm45", {"f": schema})[1][0].arguments == '{"id": "7"}'
