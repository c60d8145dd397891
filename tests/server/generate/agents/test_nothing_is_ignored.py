"""A flag or a field that would change a result is honoured, or refused by name."""

import json

import pytest

from rollout import Engine, cli
from tests.support.models import END_TURN, encode
from tests.support.server import Server

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/generate": {"text": "Hi"},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4},
    CHAT: {"messages": HI, "max_tokens": 4},
    "/v1/messages": {"messages": HI, "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 4},
}
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "$defs": {
        "city": {
            "anyOf": [{"type": "string", "pattern": "^O"}, {"type": "string", "format": "time"}]
        }
    },
}


def test_random_seed_decides_the_seeds_of_requests_that_bring_none(a):
    with Server(a.path, "--random-seed", "7") as server:
        replies = server.generate([5, 6], n=2, max_new_tokens=8)
        assert server.generate([5], sampling_seed=3)["meta_info"]["sampling_seed"] == 3
        replies.append(server.generate([5, 6], max_new_tokens=8))
    served = [reply["output_ids"] for reply in replies]
    assert len(set(map(tuple, served))) == 3
    for seed in (7, 8):
        with Engine(model_path=a.path, random_seed=seed, max_total_tokens=256, threads=1) as engine:
            samples = [x for n in (2, 1) for x in engine.generate([[5, 6]], n=n, max_new_tokens=8)]
        assert ([sample.output_ids for sample in samples] == served) == (seed == 7)


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        (["--schedule-policy", "fcsf"], "schedule_policy"),
        (["--enable-dp-attention"], "dp-attention"),
    ],
)
def test_flags_that_we_cannot_honour_are_refused(flags, name, capsys):
    assert cli.main(["serve", "--model-path", "m", "--port", "0", *flags]) == 2
    assert name in capsys.readouterr().err


@pytest.mark.parametrize("route", BODIES)
def test_unknown_fields_are_refused_unless_they_are_hints_or_off(server, route):
    for field in ({"temprature": 0}, {"guided_regex": "a"}, {"add_special_tokens": False}):
        reply = server.post(route, **BODIES[route] | field)
        assert reply.status_code == 400 and next(iter(field)) in reply.text
    server.ok(route, **BODIES[route], user="me", metadata={"a": "b"}, use_beam_search=False)


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        ("/generate", {"temperature": 0}, "temperature"),
        ("/generate", {"skip_special_tokens": False}, "skip_special_tokens"),
        (CHAT, {"seed": 1, "sampling_seed": 2}, "sampling_seed"),
        (CHAT, {"max_new_tokens": 9}, "max_new_tokens"),
        (CHAT, {"json_schema": "{}", "response_format": {"type": "json_object"}}, "json_schema"),
        (CHAT, {"beam_width": 2}, "beam_width"),
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"reasoning": {"max_tokens": 2}}, "reasoning.max_tokens"),
        ("/v1/messages", {"thinking": {"type": "enabled", "budget_tokens": 2}}, "budget_tokens"),
        ("/v1/messages", {"output_config": {"task_budget": {"total": 1}}}, "task_budget"),
        ("/v1/responses", {"text": {"verbosity": "low"}}, "verbosity"),
        ("/vertex_generate", {"instances": [{"text": "a"}, {"text": "b", "rid": "c"}]}, "rid"),
    ],
)
def test_fields_that_would_be_without_effect_are_refused(server, route, fields, name):
    reply = server.post(route, **BODIES.get(route, {}) | fields)
    assert reply.status_code == 400 and name in reply.text


def test_a_thinking_budget_that_cannot_bind_is_taken(server):
    thinking = {"type": "enabled", "budget_tokens": 3}
    server.ok("/v1/messages", **BODIES["/v1/messages"], thinking=thinking)


def calling(*cities):
    calls = (json.dumps({"name": "f", "arguments": {"city": city}}) for city in cities)
    return "So " + "".join(f"<tool_call>{call}</tool_call>" for call in calls)


@pytest.mark.parametrize(
    ("cities", "strict", "parallel", "called"),
    [
        (["Oslo", "Ohio"], True, True, ["Oslo", "Ohio"]),
        (["Oslo", "Rome"], True, True, []),
        (["12:00:00Z"], True, True, ["12:00:00Z"]),
        (["25:00:00Z"], True, True, []),
        ([5], True, True, []),
        (["Rome"], False, True, ["Rome"]),
        (["Oslo", "Ohio"], False, False, ["Oslo"]),
    ],
)
def test_strict_and_parallel_tool_calls_hold(api, cities, strict, parallel, called):
    text = calling(*cities)
    script = {"script": [*encode(text), END_TURN]}
    options = {
        "model": "any",
        "messages": HI,
        "tools": [
            {"type": "function", "function": {"name": "f", "parameters": CITY, "strict": strict}}
        ],
        "parallel_tool_calls": parallel,
        "extra_body": {"custom_logit_processor": "recite", "custom_params": script},
    }
    whole = [api.chat.completions.create(**options).choices[0].message]
    streamed = [x.choices[0].delta for x in api.chat.completions.create(**options, stream=True)]
    for parts in (whole, streamed):
        calls = [call for part in parts for call in part.tool_calls or []]
        assert [json.loads(call.function.arguments)["city"] for call in calls] == called
        assert "".join(part.content or "" for part in parts).strip() == ("So" if called else text)


@pytest.mark.parametrize("keyword", [{"pattern": "(?=a)"}, {"format": "isbn"}, {"type": "text"}])
def test_a_strict_schema_that_cannot_be_checked_is_refused_in_every_dialect(server, keyword):
    schema, tool = {"properties": {"x": keyword}}, {"name": "f", "strict": True}
    for route, spelled in {
        CHAT: {"type": "function", "function": tool | {"parameters": schema}},
        "/v1/responses": tool | {"type": "function", "parameters": schema},
        "/v1/messages": tool | {"input_schema": schema},
    }.items():
        reply = server.post(route, **BODIES[route], tools=[spelled])
        assert reply.status_code == 400 and next(iter(keyword)) in reply.text
