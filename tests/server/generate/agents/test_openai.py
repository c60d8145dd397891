"""Through the official client."""

import json

import openai
import pytest

from tests.support.chats import ASK, CITY, TOOLS, chat, saying
from tests.support.models import encode, gap, logprobs_of, tokenizer
from tests.support.server import pairs


def test_completions_are_generate_in_other_words(api, server):
    options = {
        "prompt": ["one", "three"],
        "n": 2,
        "seed": 5,
        "max_tokens": 9,
        "temperature": 0.8,
        "logprobs": 2,
    }
    reply = api.completions.create(
        model="any", **options, extra_body={"top_k": 50, "return_token_ids": True}
    )
    expected = server.ok(
        "/generate",
        text=options["prompt"],
        return_logprob=True,
        sampling_params={
            "n": 2,
            "sampling_seed": 5,
            "max_new_tokens": 9,
            "temperature": 0.8,
            "top_k": 50,
        },
    )
    for choice, plain in zip(reply.choices, expected, strict=True):
        assert (choice.text, choice.token_ids, choice.logprobs.token_logprobs) == (
            plain["text"],
            *pairs(plain),
        )
        assert len(choice.logprobs.top_logprobs) == len(choice.token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(tokenizer().encode("one") + tokenizer().encode("three")),
        sum(len(x["output_ids"]) for x in expected),
    )

    events = list(
        api.completions.create(
            model="any",
            **options,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"top_k": 50},
        )
    )
    for choice in reply.choices:
        own = [c for event in events for c in event.choices if c.index == choice.index]
        assert (
            "".join(c.text for c in own) == choice.text
            and own[-1].finish_reason == choice.finish_reason
        )
    assert events[-1].usage.total_tokens == reply.usage.total_tokens


def test_echo_scores_the_prompt(api, a):
    ids = encode("scored")
    (choice,) = api.completions.create(
        model="any", prompt=ids, max_tokens=0, echo=True, logprobs=0
    ).choices
    assert choice.text == "scored" and choice.logprobs.token_logprobs[0] is None
    assert gap(choice.logprobs.token_logprobs[1:], logprobs_of(a.model, ids[:1], ids[1:])) < 1e-3


def test_chat_gives_an_exact_token_record(api, a):
    extra = {"return_token_ids": True, "chat_template_kwargs": {"mood": "calm"}, "ignore_eos": True}
    (choice,) = chat(api, extra, max_completion_tokens=7, logprobs=True, top_logprobs=3).choices
    assert (
        tokenizer().decode(choice.prompt_token_ids) == "calm<s>user: weather?<|end|>\nassistant: "
    )
    entries = choice.logprobs.content
    assert (
        gap(
            [e.logprob for e in entries],
            logprobs_of(a.model, choice.prompt_token_ids, choice.token_ids),
        )
        < 1e-3
    )
    assert choice.weight_versions == [{"version": "a", "start": 0, "end": 7}]
    assert choice.finish_reason == "length" and len(entries[0].top_logprobs) == 3


def test_a_stop_ends_a_chat(api):
    (choice,) = chat(api, saying("one, two, three"), stop=[", t"]).choices
    assert (choice.message.content, choice.finish_reason) == ("one", "stop")


CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"<think>\nhm\n</think>\n\nLet me see.\n{CALL}\n{CALL}", "hm", "Let me see.", 2),
        (CALL, None, None, 1),
        (f"<think>A <tool_call> tag:\n{CALL}\n{CALL}", "A <tool_call> tag:", None, 2),
        (f"<think>Say {CALL}?</think>No.", f"Say {CALL}?", "No.", 0),
        (CALL.replace("}}", "}"), None, CALL.replace("}}", "}"), 0),
        ("a < b <tool", None, "a < b <tool", 0),
    ],
)
def test_tool_calls_and_reasoning_whole_and_streamed(api, text, reasoning, content, calls):
    (whole,) = chat(api, saying(text), tools=TOOLS).choices
    with api.chat.completions.stream(
        model="any", messages=ASK, tools=TOOLS, extra_body=saying(text)
    ) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        message = choice.message
        assert (getattr(message, "reasoning_content", None), message.content or None) == (
            reasoning,
            content,
        )
        found = [
            (c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []
        ]
        assert found == [("weather", {"city": "東京"})] * calls
        assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_a_demanded_call_and_its_result_in_the_next_turn(api):
    demand = {"type": "function", "function": {"name": "time"}}
    message = chat(api, tools=TOOLS, tool_choice=demand).choices[0].message
    (call,) = message.tool_calls
    city = json.loads(call.function.arguments)["city"]
    turns = [*ASK, message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    (choice,) = chat(
        api, {"return_token_ids": True}, messages=turns, tools=TOOLS, max_tokens=1
    ).choices
    assert call.function.name == "time"
    assert tokenizer().decode(choice.prompt_token_ids).startswith(f"[weather][time]({city})")


def test_response_format(api):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    cities = {
        json.loads(c.message.content)["city"]
        for c in chat(api, response_format=form, n=40, temperature=5, seed=1).choices
    }
    assert cities == {"Oslo", "東京"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"messages": [{"role": "user"}], "stream": True}, "content"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"extra": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "chat_template"),
    ],
)
def test_refusals(api, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(api, **options)


def test_each_demanded_tool_keeps_its_own_definitions(api):
    def tool(name):
        own = {
            "properties": {"x": {"$ref": "#/$defs/A"}},
            "required": ["x"],
            "additionalProperties": False,
        }
        return {
            "type": "function",
            "function": {"name": name, "parameters": own | {"$defs": {"A": {"const": name}}}},
        }

    options = {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "n": 16,
        "seed": 0,
        "temperature": 9,
    }
    calls = [
        choice.message.tool_calls[0].function
        for choice in chat(api, tools=[tool("f"), tool("g")], **options).choices
    ]
    assert {(call.name, json.loads(call.arguments)["x"]) for call in calls} == {
        ("f", "f"),
        ("g", "g"),
    }


def test_chat_and_tokenize_give_the_same_ids_for_the_same_messages(server):
    call = {"function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    chat = {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": t} for t in ("H", "i")]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
        ],
        "tools": [{"function": {"name": "weather"}}],
        "chat_template_kwargs": {"mood": "calm"},
    }
    reply = server.ok("/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)
    expected = encode("[weather]calm(Oslo)<s>user: H i<|end|>\nassistant: <|end|>\nassistant: ")
    assert reply["choices"][0]["prompt_token_ids"] == expected
    assert server.ok("/tokenize", **chat)["tokens"] == expected
