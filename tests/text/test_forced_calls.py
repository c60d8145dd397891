"""A demanded call has the format that the model's published template writes."""

import json
import random
import re

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from rollout import Settings
from rollout.dialects.chat.call import ChatCall
from rollout.dialects.chat.prompt import ChatPrompt
from rollout.dialects.chat.reading import style_of
from rollout.engine.scheduling.grammars import Grammars
from rollout.protocol.generation import Chat, LastReply
from rollout.protocol.messages import Grammar
from rollout.text.tokenizer import Tokenizer
from tests.support.chats import TEMPLATES, said
from tests.support.models import tokenizer

PARSERS = {
    "qwen2_5": "qwen25",
    "qwen3_coder": "qwen3_coder",
    "glm4moe": "glm45",
    "glm4_7": "glm47",
    "llama3_1": "llama3",
    "deepseekv3": "deepseekv3",
    "gptoss": "gpt-oss",
}
PROPERTIES = {
    "at": {"enum": ["Oslo", 'a"b'], "type": "string"},
    "days": {"type": "integer", "minimum": 1, "maximum": 3},
    "hot": {"type": "boolean"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["at", "days"]}
SCHEMA["additionalProperties"] = False
MARKS = ["<|constrain|>", "<|tool_calls_section_begin|>", "<|tool_call_begin|>", "[TOOL_CALLS]"]


def tool(name, schema=SCHEMA):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


def loaded(name, folder, more_marks=()):
    template = (TEMPLATES / f"{name}.jinja").read_text()
    backend = Backend.from_str(tokenizer().backend_tokenizer.to_str())
    marks = re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]>", template)
    backend.add_special_tokens(sorted({*marks, *MARKS, *more_marks}))
    auto = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    auto.save_pretrained(folder)
    return auto, Tokenizer(str(folder), 10**6)


def forcing(auto, ours, parser, tools):
    """A new constraint and reader, as a server makes them."""
    style = style_of(Settings(model_path="x", tool_call_parser=parser), ours.vocabulary)
    call = ChatCall(
        ChatPrompt(tools=tools, tool_choice="required"), {"max_new_tokens": 9}, "", False
    )
    sampling, reader = call.prepare(style)
    grammars = Grammars(auto.backend_tokenizer.to_str(), len(auto), [auto.eos_token_id])
    return grammars.start(Grammar("ebnf", sampling["ebnf"]), []), reader


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(np.frombuffer(constraint.mask, "u1"), bitorder="little"))


def random_calls(auto, constraint, reader, seed):
    generator, ids = random.Random(seed), []
    while auto.eos_token_id not in (choices := allowed(constraint)):
        ids.append(int(generator.choice(choices)))
        assert constraint.push(ids[-1:]) is None
    delta = reader.read(text := auto.decode(ids), "stop", False, True)
    assert delta.finish == "tool_calls" and not delta.content, text
    return text, delta.calls


@pytest.mark.parametrize("name", PARSERS)
def test_any_forced_call_is_what_the_template_writes_for_it(name, tmp_path):
    (auto, ours), tools = loaded(name, tmp_path), [tool("look"), tool("other")]
    for seed in range(4):
        text, calls = random_calls(auto, *forcing(auto, ours, PARSERS[name], tools), seed)
        functions = [{"name": x.name, "arguments": json.loads(x.arguments)} for x in calls]
        assert all(x["arguments"]["at"] in PROPERTIES["at"]["enum"] for x in functions)
        reply = said(
            "assistant", "", tool_calls=[{"type": "function", "function": x} for x in functions]
        )
        shown = auto.decode(ours.encode(Chat([said("user", "a"), reply], ending="closed")))
        if name == "gptoss":  # whose template has another order in the header than its model
            assert f"commentary to=functions.{calls[0].name} <|constrain|>json<|message|>" in text
        else:  # Qwen3-Coder's template writes Python's True
            assert text.lower() in shown.lower()


@pytest.mark.parametrize(
    ("parser", "marks", "start"),
    [
        ("mistral", [], '[TOOL_CALLS][{"name": "look", "arguments": {'),
        ("mistral", ["[ARGS]"], "[TOOL_CALLS]look[ARGS]{"),
        ("kimi_k2", [], "<|tool_calls_section_begin|><|tool_call_begin|>functions.look:"),
        ("deepseekv31", [], "<\uff5ctool\u2581calls\u2581begin\uff5c>"),
    ],
)
def test_the_other_formats_are_read_back(parser, marks, start, tmp_path):
    auto, ours = loaded("deepseekv3", tmp_path, marks)
    text, calls = random_calls(auto, *forcing(auto, ours, parser, [tool("look")]), 0)
    assert text.startswith(start) and {call.name for call in calls} == {"look"}


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe"])
def test_a_free_string_between_tags_and_a_second_call(name, tmp_path):
    auto, ours = loaded(name, tmp_path)
    code = {"type": "string", "description": "Not </think>.", "nullable": True}
    tools = [tool("run", {"type": "object", "properties": {"code": code}, "required": ["code"]})]
    call = {"type": "function", "function": {"name": "run", "arguments": {"code": "a < b\n'"}}}
    reply = said("assistant", "", tool_calls=[call] * 2)
    shown = auto.decode(ours.encode(Chat([said("user", "a"), reply], ending="closed")))
    text = "\n" * (name == "glm4moe") + re.search("(?s)<tool_call>.*</tool_call>", shown)[0]
    constraint, reader = forcing(auto, ours, PARSERS[name], tools)
    assert constraint.push(auto.encode(text, add_special_tokens=False)) is None
    assert auto.eos_token_id in allowed(constraint)
    calls = reader.read(text, "stop", False, True).calls
    assert [json.loads(each.arguments) for each in calls] == [{"code": "a < b\n'"}] * 2


def test_a_pattern_that_tags_cannot_enforce_is_forced_as_json(tmp_path):
    _, ours = loaded("qwen3_coder", tmp_path)
    tools = [tool("f", {"properties": {"a": {"type": "string", "pattern": "^b$"}}})]
    call = ChatCall(
        ChatPrompt(tools=tools, tool_choice="required"), {"max_new_tokens": 9}, "", False
    )
    settings = Settings(model_path="x", tool_call_parser="qwen3_coder")
    assert "^b$" in call.prepare(style_of(settings, ours.vocabulary))[0]["json_schema"]


@pytest.mark.parametrize("name", ["qwen3_6", "gptoss", "qwen3", "llama3_1"])
def test_several_system_messages_and_a_tool_without_a_description(name, tmp_path):
    auto, ours = loaded(name, tmp_path)
    messages = [said("system", "FIRST"), said("developer", "SECOND"), said("user", "THIRD")]
    text = auto.decode(ours.encode(Chat(messages, [tool("look")])))
    assert text.index("FIRST") < text.index("SECOND") < text.index("THIRD") and "look" in text
    later = Chat([said("developer", "FOURTH"), said("user", "FIFTH")])
    assert "FOURTH" in auto.decode(ours.encode_after(LastReply([5]), later, [1]))
