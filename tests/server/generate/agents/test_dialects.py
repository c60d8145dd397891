"""The stock clients of the Responses and Messages APIs get what chat completions gives."""

import anthropic
import openai
import pytest

from tests.support.chats import ASK, CITY, TOOLS, chat
from tests.support.models import TOOL_TEMPLATE
from tests.support.server import Server

GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def server(reasoning_server):
    return reasoning_server


def anthropic_on(running, key="none"):
    return anthropic.Anthropic(base_url=running.url, api_key=key, max_retries=0)


def both_messages(running, **options):
    yield anthropic_on(running).messages.create(messages=ASK, **GREEDY, **options)
    with anthropic_on(running).messages.stream(messages=ASK, **GREEDY, **options) as stream:
        yield stream.get_final_message()


def both_responses(client, **options):
    yield client.responses.create(input=ASK, **GREEDY, **options)
    with client.responses.stream(input=ASK, **GREEDY, **options) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    yield events[-1].response


def test_reasoning_and_counts(api, server):
    expected = chat(api, temperature=0, max_tokens=20)
    thought, usage = expected.choices[0].message.reasoning_content, expected.usage
    for reply in both_messages(server, max_tokens=20):
        assert (reply.content[0].thinking, reply.stop_reason) == (thought, "max_tokens")
        assert reply.usage.output_tokens == 20
    counted = anthropic_on(server).messages.count_tokens(model="any", messages=ASK)
    assert counted.input_tokens == usage.prompt_tokens
    for reply in both_responses(api, max_output_tokens=20):
        openai.types.responses.Response.model_validate(reply.to_dict())
        assert (reply.output[0].content[0].text, reply.status) == (thought, "incomplete")
        assert reply.usage.total_tokens == usage.total_tokens


def test_calls_stops_keys_and_errors(a, tmp_path):
    (template := tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    with Server(a.path, "--api-key", "k", "--chat-template", template) as keyed:
        client = openai.OpenAI(base_url=f"{keyed.url}/v1", api_key="k", max_retries=0)
        named = {"type": "function", "function": {"name": "time"}}
        expected = chat(client, temperature=0, tools=TOOLS, tool_choice=named).choices[0].message
        tools = [{"type": "function"} | each["function"] for each in TOOLS]
        for reply in both_responses(client, tools=tools, tool_choice=tools[1]):
            assert reply.output[0].arguments == expected.tool_calls[0].function.arguments

        messages = anthropic_on(keyed, "k").messages
        asked = {"messages": ASK, "max_tokens": 99} | GREEDY
        tools = [{"name": "time", "input_schema": CITY}]
        one = {"type": "any", "disable_parallel_tool_use": True}
        with messages.stream(**asked, tools=tools, tool_choice=one) as stream:
            assert stream.get_final_message().content[0].input["city"] in ("Oslo", "東京")
        text = messages.create(**asked).content[0].text
        stop = next(each for each in text[1:] if each.isascii())
        reply = messages.create(**asked, stop_sequences=[stop])
        assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", stop)

        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_on(keyed).messages.create(**asked)
        with pytest.raises(anthropic.BadRequestError, match="bash_20250124"):
            messages.create(**asked, tools=[{"type": "bash_20250124", "name": "bash"}])
        with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > "):
            messages.create(**asked | {"max_tokens": 10**6}, timeout=60)
        with pytest.raises(openai.BadRequestError, match="maximum context length") as refusal:
            client.responses.create(model="any", input="Hi", max_output_tokens=10**6)
        assert refusal.value.code == "context_length_exceeded"
        with pytest.raises(openai.BadRequestError, match="previous_response_id"):
            client.responses.create(model="any", input="Hi", previous_response_id="resp_1")
