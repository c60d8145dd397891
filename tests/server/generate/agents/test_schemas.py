"""A schema is enforced whole, with jsonschema as the oracle, or is refused by its keyword."""

import json

import jsonschema
import pytest

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
FLAG = {"type": "boolean"}
CLOSED = {"type": "object", "additionalProperties": False}


def pet(kind):
    return CLOSED | {"properties": {"kind": {"const": kind, "default": kind}}}


def keyed(names):
    return {"type": "object", "additionalProperties": FLAG, "propertyNames": names}


def demanding(schema):
    parameters = CLOSED | {"properties": {"x": schema}, "required": ["x"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return {"tools": [tool], "tool_choice": tool}


@pytest.mark.parametrize(
    ("schema", "kinds"),
    [
        ({"type": "array", "items": FLAG, "uniqueItems": True, "minItems": 1}, 4),
        (
            {
                "type": "array",
                "items": {"enum": ["a", 1, True]},
                "uniqueItems": True,
                "minItems": 3,
            },
            6,
        ),
        ({"type": "array", "items": FLAG, "uniqueItems": False, "minItems": 2, "maxItems": 2}, 4),
        ({"type": "array", "items": FLAG, "uniqueItems": True, "maxItems": 1}, 3),
        (keyed({"enum": ["a"]}), 3),
        (keyed({"pattern": "^[ab]$"}) | {"minProperties": 1, "maxProperties": 1}, 4),
        ({"oneOf": [{"const": 1}, {"enum": [2, 3]}]}, 3),
        ({"oneOf": [pet("c"), pet("d")], "discriminator": {"propertyName": "kind"}}, 2),
        ({"type": "string", "format": "password", "pattern": "^[ab]$"}, 2),
        (CLOSED | {"properties": {"uniqueItems": {"const": {"format": "path"}}}}, 2),
    ],
)
def test_keywords_that_a_grammar_can_say_hold_in_every_sample(server, schema, kinds):
    options = {"messages": HI, "n": 128, "seed": 0, "temperature": 50, "max_tokens": 110}
    choices = server.ok(CHAT, json_schema=schema, **options)["choices"]
    plain = [json.loads(choice["message"]["content"]) for choice in choices]
    calls = [
        x["message"]["tool_calls"]
        for x in server.ok(CHAT, **demanding(schema), **options)["choices"]
    ]
    for values in (plain, [json.loads(call["function"]["arguments"])["x"] for (call,) in calls]):
        assert all(map(jsonschema.Draft202012Validator(schema).is_valid, values))
        assert len(set(map(json.dumps, values))) == kinds


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        (keyed({"maxLength": 3}), "propertyNames"),
        ({"type": "string", "pattern": "^(?!a).$"}, "pattern"),
        ({"type": "string", "format": "isbn"}, "format"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [pet("c"), pet("d")]}, "oneOf"),
        ({"oneOf": [pet("c"), pet("c")], "discriminator": {"propertyName": "kind"}}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
    ],
)
def test_any_other_is_refused_by_name(server, schema, keyword):
    form = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    for demand in (form, demanding(schema)):
        reply = server.post(CHAT, messages=HI, max_tokens=2, **demand)
        assert reply.status_code == 400 and keyword in reply.json()["message"]
