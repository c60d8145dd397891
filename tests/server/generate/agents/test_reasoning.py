"""A model whose template opens the reasoning, and which writes and checks calls as Mistral's do."""

import copy
import json
import re

import openai
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollout.dialects.chat.reading import ChatStyle, ReplyReader
from rollout.engine.scheduling.grammars import Grammars
from rollout.errors import InvalidInput
from rollout.protocol.messages import Grammar
from tests.support.chats import ASK, CITY, TOOLS, chat, saying
from tests.support.models import END_TURN, EOS, VOCAB, encode, save_model, tokenizer
from tests.support.server import Server, pairs

OPENED = encode("Well? <think>\n")
OSLO = '{"city": "Oslo"}'
CALL = '<tool_call>{"name": "f"}</tool_call>'


@pytest.fixture(scope="module")
def server(reasoning_server):
    return reasoning_server


def whole_and_streamed(api, extra, **options):
    yield chat(api, extra, **options).choices[0].message
    with api.chat.completions.stream(model="any", messages=ASK, extra_body=extra, **options) as run:
        yield run.get_final_completion().choices[0].message


def reciting(server, prompt, text, resumed=0, **params):
    """The model says as much of `text` as its grammar lets it."""
    fields = {"custom_logit_processor": "recite", "resumed_tokens": resumed}
    script = saying(text)["custom_params"]
    return server.generate(prompt, fields, custom_params=script, sampling_seed=1, **params)


def test_a_schema_applies_to_the_answer(api):
    extra = saying(f"Hm, {{north}}.\n</think>\n{OSLO}") | {"json_schema": CITY}
    for message in whole_and_streamed(api, extra):
        assert (message.reasoning_content, message.content) == ("Hm, {north}.", OSLO)


@pytest.mark.parametrize("separates", [True, False])
def test_a_demanded_call_follows_the_reasoning(api, separates):
    extra = saying(f'Hm.</think>[TOOL_CALLS][{{"name": "time", "arguments": {OSLO}}}]')
    extra |= {"separate_reasoning": separates}
    for message in whole_and_streamed(api, extra, tools=TOOLS, tool_choice="required"):
        (call,) = message.tool_calls
        assert (call.function.name, call.function.arguments) == ("time", OSLO)
        said = getattr(message, "reasoning_content", None), message.content or None
        assert said == (("Hm.", None) if separates else (None, "Hm.</think>"))


def test_mistral_s_calls_in_unclosed_reasoning_and_their_ids_in_the_next_turn(api):
    ids = ["[CALL_ID]abcDEF123", "[CALL_ID]abcDEF123", "[CALL_ID]short", ""]
    text = "Hm." + "".join(f"[TOOL_CALLS]time{each}[ARGS]{OSLO}" for each in ids)
    for message in whole_and_streamed(api, saying(text), tools=TOOLS):
        calls = message.tool_calls
        assert (message.reasoning_content, message.content or None) == ("Hm.", None)
        assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Oslo"}] * 4
        assert calls[0].id == "abcDEF123" and len({call.id for call in calls}) == 4
        turns = [*ASK, message, *({"role": "tool", "content": "noon"} for _ in calls)]
        assert chat(api, messages=turns, tools=TOOLS, max_tokens=1).choices


def test_a_sample_resumes_exactly_in_the_reasoning_the_tag_and_the_answer(server):
    text, params = "a<</think>", {"regex": "[0-9]{4}"}
    reply = reciting(server, OPENED, text, **params)
    assert re.fullmatch(text + r"\n?[0-9]{4}", reply["text"])
    ids, logprobs = pairs(reply)
    for cut in range(1, len(ids)):
        rest = reciting(server, OPENED + ids[:cut], text, cut, **params)
        assert pairs(rest) == (ids[cut:], logprobs[cut:])


def test_the_reasoning_is_sampled_as_without_a_grammar_but_cannot_end_the_sample(server):
    params = {"sampling_seed": 2, "max_new_tokens": 40, "logit_bias": {EOS: 50, END_TURN: 50}}
    constrained = server.generate(OPENED, regex="[0-9]", **params)
    assert pairs(constrained) == pairs(server.generate(OPENED, min_new_tokens=40, **params))


@pytest.mark.parametrize(
    ("prompt", "regex"),
    [
        (OPENED, "[0-9]</think>[0-9]"),
        (encode("<think></think>"), "[0-9]"),
        ([*OPENED, 70], "[0-9]"),
    ],
)
def test_grammars_that_apply_at_once(server, prompt, regex):
    assert re.fullmatch(regex, server.generate(prompt, regex=regex)["text"])


def test_no_token_carries_the_reasoning_s_end_into_the_answer():
    backend = type(tokenizer().backend_tokenizer).from_str(tokenizer().backend_tokenizer.to_str())
    backend.add_tokens([">no"])
    backend.add_special_tokens(["</think>"])
    overrun, tag = map(backend.token_to_id, (">no", "</think>"))
    grammars = Grammars(backend.to_str(), VOCAB, [EOS])
    line_break, digit = encode("\n1")

    def allowed(ids, regex="1"):
        mask = grammars.start(Grammar("regex", regex, follows_reasoning=True), ids).mask
        return {token for token in range(VOCAB) if int.from_bytes(mask, "little") >> token & 1}

    assert allowed(encode("</thin")) == set(range(VOCAB)) - {EOS}
    assert allowed(encode("</think")) == set(range(VOCAB)) - {EOS, overrun}
    assert allowed([tag]) == allowed(encode("</think>")) == {line_break, digit}
    assert allowed([tag, line_break]) == allowed(encode("</think>\n")) == {digit}
    assert allowed([tag, line_break], r"\n1") == {digit}
    with pytest.raises(InvalidInput, match="resumed_tokens"):
        allowed([*encode("</think"), overrun])


@given(st.lists(st.sampled_from(["a", " ", "\n", "<think>", "</think>", CALL, "<tool_call>"])))
@example(["<think>", CALL, "</think>", "a"])
def test_unseparated_reasoning_has_the_same_calls_and_streams_the_same_text(pieces):
    text, style = "".join(pieces), ChatStyle("hermes", "qwen3", False, False)
    apart, whole, stream = (
        ReplyReader(style, "hermes", {"f": {}}, x) for x in (True, False, False)
    )
    expected, found = (each.read(text, "stop", False, False) for each in (apart, whole))
    assert len(found.calls) == len(expected.calls) and expected.reasoning in found.content
    deltas = [stream.read(text[:end], None, False, False) for end in range(len(text))]
    deltas.append(stream.read(text, "stop", False, False))
    assert "".join(delta.content for delta in deltas) == found.content


def test_with_channels_a_grammar_applies_to_the_final_message(a, tmp_path):
    marked = copy.deepcopy(tokenizer())
    marked.add_tokens(["<|start|>", "<|channel|>", "<|message|>"], special_tokens=True)
    marked.chat_template = "{{ tools }}{{ messages[-1].content }}<|start|>assistant"
    marked.save_pretrained(tmp_path)
    model = copy.deepcopy(a.model)
    model.generation_config.eos_token_id = EOS
    flags = ["--tokenizer-path", tmp_path, "--reasoning-parser", "gpt-oss"]
    flags += ["--logit-processors", "recite=tests.server.generate.agents.processors:recite"]
    before = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"

    def writing(text):
        script = [*marked.encode(before + text, add_special_tokens=False), EOS]
        return {"custom_logit_processor": "recite", "custom_params": {"script": script}}

    with Server(save_model(model, tmp_path / "model"), *flags) as server:
        api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        for message in whole_and_streamed(api, writing(OSLO) | {"json_schema": CITY}):
            assert (message.reasoning_content, message.content) == ("Hm.", OSLO)
        extra = writing(f'[{{"name": "time", "arguments": {OSLO}}}]')
        for message in whole_and_streamed(api, extra, tools=TOOLS, tool_choice="required"):
            assert message.tool_calls[0].function.arguments == OSLO
        params = {"regex": "[0-9]{2}", "logit_bias": {END_TURN: 50}, "skip_special_tokens": False}
        prompt = marked.encode("<|start|>assistant")
        reply = server.generate(prompt, max_new_tokens=60, sampling_seed=1, **params)
        assert re.fullmatch(re.escape(before.replace("Hm.", "")) + "[0-9]{2}", reply["text"])
        ids, logprobs = pairs(reply)
        for cut in range(1, len(ids)):
            rest = server.generate(
                prompt + ids[:cut],
                {"resumed_tokens": cut},
                max_new_tokens=60,
                sampling_seed=1,
                **params,
            )
            assert pairs(rest) == (ids[cut:], logprobs[cut:])
