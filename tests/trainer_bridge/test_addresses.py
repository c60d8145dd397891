"""Stock clients and a real framework on an episode's address, against transformers' values."""

import asyncio
import itertools
import json
import logging
import subprocess
import sys
import threading

import anthropic
import httpx
import openai
import pydantic
import pytest
import torch

from rollout.data.sample import read_record
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.generation import Chat
from tests.support.models import END_TURN, EOS, TOOL_TEMPLATE, encode
from tests.support.server import Server, wait_until
from tests.support.training import nudge, trainer_logprobs
from trainer_bridge import Policy, RolloutStream, RunLog, WeightSync, ranks
from trainer_bridge.episodes.history import History
from trainer_bridge.stream.batch import build_batch, groups_for_rank

ROWS = [{"question": f"What is {number}?"} for number in range(4)]
PAIR = {"a": {"enum": [1.0, 2.0]}, "b": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": PAIR, "required": [*PAIR], "additionalProperties": False}
TOOL = {"name": "f", "parameters": SCHEMA}


@pytest.fixture(scope="module")
def _parsing_server(a, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "tools.jinja").write_text(TOOL_TEMPLATE)
    parsers = "--tool-call-parser", "qwen", "--reasoning-parser", "qwen3"
    with Server(a.path, *parsers, "--chat-template", template) as running:
        yield running


@pytest.fixture
def server(_parsing_server, a):
    _parsing_server.reset(a.path)
    return _parsing_server


@pytest.fixture
def sync(client, policy):
    return WeightSync(client, policy, "tensor")


@pytest.fixture
def train(client, sync, policy):
    def batch_of(episode, reward=None, groups=1, rows=ROWS, **options):
        options = {"n": 2, "max_new_tokens": 8, "shuffle": False} | options
        with RolloutStream(client, rows, reward, episode=episode, **options) as stream:
            batch = stream.next_batch(groups)
        gaps = trainer_logprobs(policy, batch, options.get("temperature", 1.0)) - batch.logprobs
        assert gaps[batch.loss_mask].abs().max() < 1e-3
        return batch

    return batch_of


def user(text):
    return {"role": "user", "content": text}


def openai_on(conversation, kind=openai.AsyncOpenAI):
    return kind(base_url=f"{conversation.url}/v1", api_key="none", max_retries=0)


def anthropic_on(conversation):
    return anthropic.AsyncAnthropic(base_url=conversation.url, api_key="none", max_retries=0)


async def chat(conversation, messages, **options):
    async with openai_on(conversation) as client:
        return await client.chat.completions.create(model="m", messages=messages, **options)


# Each is three turns, of which the first calls a tool. They return the tokens that they received.


async def by_chat(conversation, row, streams):
    messages, tokens = [{"role": "system", "content": "Be brief."}, user(row["question"])], 0
    tools = [{"type": "function", "function": TOOL}]
    async with openai_on(conversation) as client:
        for turn in range(3):
            choice = "none" if turn else {"type": "function", "function": {"name": "f"}}
            options = {"model": "m", "messages": messages, "tools": tools, "tool_choice": choice}
            options["max_tokens"] = 8 if turn else 200
            if streams:
                usage = {"stream_options": {"include_usage": True}}
                async with client.chat.completions.stream(**options, **usage) as stream:
                    await stream.until_done()
                    reply = stream.current_completion_snapshot
            else:
                reply = await client.chat.completions.create(**options)
            tokens += reply.usage.completion_tokens
            sent = dict(reversed(reply.choices[0].message.model_dump().items()))  # with its nulls
            sent["content"] = [{"type": "text", "text": sent["content"] or ""}]
            following = user("Go on.")
            for call in sent["tool_calls"] or ():
                given = json.loads(call["function"]["arguments"])
                again = {"b": given["b"], "a": int(given["a"])}
                call["function"]["arguments"] = json.dumps(again, indent=1)
                following = {"role": "tool", "tool_call_id": call["id"], "content": "7"}
            assert bool(sent["tool_calls"]) == (turn == 0)
            messages += [sent, following]
    return tokens


async def by_responses(conversation, row, streams):
    items, tokens, earlier = [user(row["question"])], 0, None
    async with openai_on(conversation) as client:
        for turn in range(3):
            choice = "none" if turn else {"type": "function", "name": "f"}
            options = {"model": "m", "input": items, "instructions": "Be brief."}
            options |= {"tools": [{"type": "function"} | TOOL], "tool_choice": choice}
            options |= {"max_output_tokens": 8 if turn else 200, "previous_response_id": earlier}
            if streams:
                async with client.responses.stream(**options) as stream:
                    reply = [event async for event in stream][-1].response
            else:
                reply = await client.responses.create(**options)
            tokens += reply.usage.output_tokens
            if turn == 0:
                result = {"type": "function_call_output", "output": "7"}
                items += [
                    reply.output[0].model_dump(),
                    result | {"call_id": reply.output[0].call_id},
                ]
            else:
                items, earlier = [user("Go on.")], reply.id
    return tokens


async def by_messages(conversation, row, streams):
    messages, tokens = [user(row["question"])], 0
    async with anthropic_on(conversation) as client:
        for turn in range(3):
            choice = {"type": "none"} if turn else {"type": "tool", "name": "f"}
            options = {"model": "m", "messages": messages, "system": "Be brief."}
            options |= {"tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": choice}
            counted = await client.messages.count_tokens(**options)
            options["max_tokens"] = 8 if turn else 200
            if streams:
                async with client.messages.stream(**options) as stream:
                    reply = await stream.get_final_message()
            else:
                reply = await client.messages.create(**options)
            usage = reply.usage
            assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
            assert (reply.stop_reason == "tool_use") == (turn == 0)
            tokens += usage.output_tokens
            result = turn or [{"type": "tool_result", "tool_use_id": reply.content[0].id}]
            messages += [{"role": "assistant", "content": reply.content}]
            messages += [user("Go on." if turn else result)]
    return tokens


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("agent", [by_chat, by_responses, by_messages])
def test_three_turns_make_one_row(train, agent, streams):
    def episode(conversation, row):  # a plain function may return a coroutine
        return agent(conversation, row, streams)

    batch = train(episode, max_new_tokens=200, unmasked_logprobs=True, temperature=0.8)
    assert len(batch) == 2 and batch.loss_mask.sum(1).tolist() == batch.rewards.tolist()
    prompt = encode("<s>[f]system: Be brief.<|end|>\nuser: What is 0?<|end|>\nassistant: ")
    assert [sample.prompt_ids for sample in batch.groups[0].samples] == [prompt] * 2


def test_a_framework_trains_unchanged(train, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def look(carefully: bool) -> str:
        return "A door."

    async def episode(conversation, row):
        async with openai_on(conversation) as client:
            settings = agents.ModelSettings(tool_choice="look")
            model = agents.OpenAIResponsesModel("m", client)
            agent = agents.Agent("a", instructions="Look.", tools=[look], model=model)
            agent.model_settings = settings
            result = await agents.Runner.run(agent, row["question"])
        return len(result.raw_responses)

    options = {"max_new_tokens": 80, "unmasked_logprobs": True}
    batch = train(episode, logit_bias={END_TURN: 5}, **options)
    assert batch.rewards.tolist() == [2, 2] and batch.finish_reasons == ["stop"] * 2
    batch = train(episode, lambda *_: -1, logit_bias={END_TURN: -50, EOS: -50}, **options)
    assert batch.rewards.tolist() == [-1, -1] and batch.finish_reasons == ["length"] * 2


async def branching(conversation, row):
    """A retry, two branches from one reply, and a summary. They make four rows."""
    opening = [user(row["question"])]
    replies = [await chat(conversation, opening) for _ in range(2)]
    history = [*opening, replies[1].choices[0].message]
    replies += await asyncio.gather(*(chat(conversation, [*history, user(x)]) for x in "ab"))
    replies += [await chat(conversation, [user("In short: " + "x" * 5)])]
    assert replies[0].choices[0].message != replies[1].choices[0].message
    return sum(reply.usage.completion_tokens for reply in replies)


def test_other_histories_begin_rows_and_each_token_is_trained_once(train, tmp_path):
    batch = train(branching, groups=2)
    assert batch.episode_ids.tolist() == [k for k in range(4) for _ in range(4)]
    for number in range(4):
        own = batch.episode_ids == number
        assert batch.rewards[own].tolist() == [batch.loss_mask[own].sum()] * 4
    samples = batch.groups[0].samples[:4]
    joined, branch = sorted(samples[1:3], key=lambda each: len(each.prompt_ids))
    shared = joined.prompt_ids + joined.output_ids[: joined.loss_mask.index(0)]
    assert branch.prompt_ids[: len(shared)] == shared
    assert batch.stats["length_mean"] == batch.stats["reward"]
    with RunLog(tmp_path) as log:
        log.step(0, batch)
    lines = map(read_record, (tmp_path / "samples/000000.jsonl").read_bytes().splitlines())
    assert [line.episode for line in lines] == [0] * 4 + [1] * 4 + [0] * 4 + [1] * 4
    again = train(branching, groups=2)
    assert sorted(again.logprobs[again.loss_mask]) == sorted(batch.logprobs[batch.loss_mask])


def test_calls_are_rewarded_one_by_one_and_ranks_get_as_many_parts(train, policy, monkeypatch):
    async def episode(conversation, row):
        messages = [user(row["prompt"])]
        for turn in range(row["turns"]):
            reply = await chat(conversation, messages)
            conversation.set_reward(turn, reply.id)
            messages += [reply.choices[0].message, user("And?")]

    batch = train(episode, groups=2, rows=[{"prompt": "Hi", "turns": n} for n in (1, 3)], n=1)
    assert batch.rewards.tolist() == [0, 0, 1, 2] and batch.stats["reward"] == 0.5
    monkeypatch.setattr(ranks, "count", lambda: 2)
    for rank in range(2):
        own = build_batch(groups_for_rank(batch.groups, rank, 2), batch.groups, 0, {})
        parts = own.micro_batches(1)
        assert len(parts) == 3 and sum(x.loss_mask.sum() for x in parts) == own.loss_mask.sum()
        for part in parts:
            logprobs = Policy(policy)(part).logprobs
            logprobs.sum().backward()
            assert torch.equal(logprobs, part.logprobs)


def test_the_streams_sampling_holds_and_an_agent_may_stop_sooner(train, caplog):
    async def episode(conversation, row):
        reply = await chat(conversation, [user("Hi")], temperature=0, max_tokens=99)
        short = await chat(conversation, [user("Ho")], temperature=0.1, max_tokens=2)
        return reply.usage.completion_tokens * 10 + short.usage.completion_tokens

    with caplog.at_level(logging.WARNING):
        batch = train(episode, temperature=0.7, ignore_eos=True)
    assert set(batch.rewards.tolist()) == {82} and caplog.text.count("'temperature'") == 1


@pytest.mark.parametrize("dialect", ["openai", "anthropic"])
def test_a_spent_budget_is_the_clients_own_error_and_keeps_the_row(train, dialect):
    errors = []

    async def episode(conversation, row):
        messages = [user("Hi")]
        async with openai_on(conversation) as one, anthropic_on(conversation) as other:
            create = one.chat.completions.create if dialect == "openai" else other.messages.create
            while True:
                try:
                    reply = await create(model="m", messages=messages, max_tokens=8)
                except (openai.BadRequestError, anthropic.BadRequestError) as error:
                    errors.append(error)
                    continue  # and it never gives up
                content = (reply.choices[0].message if dialect == "openai" else reply).content
                messages += [{"role": "assistant", "content": content}, user("And?")]

    batch = train(episode, lambda *_: -1, max_episode_tokens=70, ignore_eos=True, n=1)
    assert batch.finish_reasons == ["length"] and batch.rewards.tolist() == [-1]
    assert batch.loss_mask.sum() >= 16 and len(batch.groups[0].samples[0].output_ids) <= 70
    if dialect == "openai":
        assert errors[0].code == "context_length_exceeded"
    else:
        assert errors[0].body["error"]["message"].startswith("prompt is too long")


def test_an_address_is_secret_narrow_and_mortal(client, sync):
    urls, statuses = [], []

    def episode(conversation, row):
        urls.append(url := conversation.url)
        hosted = {"model": "m", "input": "Hi", "tools": [{"type": "web_search"}]}
        with httpx.Client(trust_env=False) as http:
            statuses.append(http.post(f"{url}/v1/responses", json=hosted))
            hosted = {"messages": [user("Hi")], "tools": [{"type": "web_search_20250305"}]}
            statuses.append(http.post(f"{url}/v1/messages", json=hosted))
            statuses.append(http.post(f"{url}/v1/messages", content=b"[" * 10**5))
            statuses.append(http.post(f"{url}/pause_generation"))
            statuses.append(http.post(f"{url}x/v1/chat/completions"))
        program = (
            "import httpx, sys; httpx.post(sys.argv[1], json={'input': 'Hi'}, trust_env=False)"
        )
        subprocess.run([sys.executable, "-c", program, f"{url}/v1/responses"], check=True)
        return 1.0

    with RolloutStream(client, ROWS, episode=episode, n=1, max_new_tokens=4) as stream:
        assert len(stream.evaluate(ROWS[:1])) == 1 and urls[0].startswith("http://127.0.0.1:")
        assert httpx.get(f"{urls[0]}/v1/models", trust_env=False).status_code == 404
    assert [each.status_code for each in statuses] == [400, 400, 400, 404, 404]
    assert "web_search" in statuses[0].json()["error"]["message"]
    assert statuses[1].json()["type"] == "error"
    with pytest.raises(httpx.ConnectError):
        httpx.get(urls[0], trust_env=False)
    with (
        RolloutStream(client, ROWS, episode=episode, episode_host="0.0.0.0") as stream,
        pytest.raises(InvalidInput, match="episode_host"),
    ):
        stream.next_batch(1)


def test_a_push_in_mid_reply_is_invisible_and_versions_stay_true(server, client, sync, policy):
    async def episode(conversation, row):
        return (await chat(conversation, [user("Hi")])).usage.completion_tokens

    options = {"n": 1, "max_new_tokens": 2000, "ignore_eos": True, "max_staleness": 1}
    with RolloutStream(client, ROWS, episode=episode, **options) as stream:
        stream.next_batch(1)
        sync.push()
        stream.next_batch(1)
        wait_until(lambda: server.info()["num_used_tokens"] > 100)
        with client.paused("in_place"):
            nudge(policy)
            sync.push()
        batch = stream.next_batch(1)
    assert batch.rewards.tolist() == [2000]
    assert batch.versions[batch.loss_mask].unique().tolist() == [1, 2]


def test_a_timeout_ends_a_blocking_agent_with_what_it_has(train):
    def episode(conversation, row):
        with openai_on(conversation, openai.OpenAI) as client:
            while True:
                client.chat.completions.create(model="m", messages=[user("Hi")])

    batch = train(episode, lambda *_: 0, n=1, episode_timeout=1)
    assert batch.finish_reasons[-1] == "timeout" and set(batch.episode_ids.tolist()) == {0}


def test_blocking_clients_in_async_episodes_stall_no_other(train):
    all_are_running = threading.Barrier(4, timeout=60)

    async def episode(conversation, row):
        with openai_on(conversation, openai.OpenAI) as client:
            client.chat.completions.create(model="m", messages=[user("Hi")])
        all_are_running.wait()
        await conversation.generate()
        return 1

    assert train(episode, n=4, rows=[[5]]).rewards.tolist() == [1] * 8


def test_async_episodes_and_rewards_can_share_a_semaphore(train):
    one_at_a_time = asyncio.Semaphore()

    async def episode(conversation, row):
        async with one_at_a_time:
            await chat(conversation, [user("Hi")])

    async def reward(sample, row):
        async with one_at_a_time:
            return 1

    assert train(episode, reward, n=4).rewards.tolist() == [1] * 4


async def misspells_a_name(conversation, row):
    await chat(conversation, [user("Hi")])
    return undefined  # noqa: F821


async def reads_a_broken_file(conversation, row):
    await chat(conversation, [user("Hi")])
    return json.loads("{not the reply")


async def fails_after_the_context_is_spent(conversation, row):
    await chat(conversation, [user("Hi")])
    with pytest.raises(openai.BadRequestError):
        await chat(conversation, [user("x" * 70000)])
    raise ValueError("my own")


async def fails_while_it_handles_that(conversation, row):
    await chat(conversation, [user("Hi")])
    try:
        await chat(conversation, [user("x" * 70000)])
    except openai.BadRequestError:
        return undefined  # noqa: F821


@pytest.mark.parametrize(
    ("episode", "error"),
    [
        (misspells_a_name, "NameError"),
        (reads_a_broken_file, "JSONDecodeError"),
        (fails_after_the_context_is_spent, "ValueError"),
        (fails_while_it_handles_that, "NameError"),
    ],
)
def test_an_agent_s_own_error_is_a_failure_also_after_a_limit(train, episode, error):
    with pytest.raises(RolloutError, match=f"the episode raised {error}"):
        train(episode, lambda *_: 1, ignore_eos=True)


async def parses_its_reply(conversation, row):
    json.loads((await conversation.generate(json_schema=json.dumps(SCHEMA))).text)


async def has_its_reply_parsed(conversation, row):
    form = pydantic.create_model("Form", answer=(str, ...))
    async with openai_on(conversation) as client:
        await client.chat.completions.parse(model="m", messages=[user("Hi")], response_format=form)


async def sends_too_much(conversation, row):
    await chat(conversation, [user("Hi")])
    await chat(conversation, [user("\N{GRINNING FACE}" * 10**6)])


async def runs_out_of_turns(conversation, row):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def look(carefully: bool) -> str:
        return "A door."

    async with openai_on(conversation) as client:
        model = agents.OpenAIChatCompletionsModel("m", client)
        agent = agents.Agent("a", tools=[look], model=model, reset_tool_choice=False)
        agent.model_settings = agents.ModelSettings(tool_choice="look")
        await agents.Runner.run(agent, "Hi", max_turns=2)


@pytest.mark.parametrize(("reward", "expected"), [(lambda *_: -1, -1), (None, 0)])
@pytest.mark.parametrize(
    ("episode", "tokens"),
    [
        (parses_its_reply, 3),
        (has_its_reply_parsed, 3),
        (sends_too_much, 3),
        (runs_out_of_turns, 80),
    ],
)
def test_a_limit_is_an_outcome_to_score(train, episode, tokens, reward, expected):
    batch = train(episode, reward, rows=[[5]], max_new_tokens=tokens, unmasked_logprobs=True)
    assert batch.finish_reasons == ["length"] * 2 and batch.rewards.tolist() == [expected] * 2


def test_without_a_reward_function_a_limit_never_pays(train):
    count = itertools.count()

    async def episode(conversation, row):
        while not next(count) or conversation.ids[1:]:
            await conversation.generate()
        await conversation.generate()
        return -3

    batch = train(episode, rows=[[5]], max_episode_tokens=10, ignore_eos=True)
    assert batch.rewards.tolist() == [-3, -3]


def test_advantages_are_bounded_where_all_episodes_have_one_mean(train):
    async def episode(conversation, row):
        for reward in (1, 0):
            conversation.set_reward(reward, (await chat(conversation, [user(str(reward))])).id)

    batch = train(episode, n=4)
    assert batch.advantages.tolist() == pytest.approx([0.866, -0.866] * 4, abs=1e-3)
    assert batch.stats["equal_reward_groups"] == 0
    batch = train(None, lambda sample, row: sample.output_ids[0], rows=[[5]], n=4)
    rewards = batch.rewards
    assert torch.allclose(batch.advantages, (rewards - rewards.mean()) / rewards.std(), atol=1e-3)


def test_a_reply_that_was_cut_off_goes_on_from_its_ids(train):
    async def episode(conversation, row):
        async with anthropic_on(conversation) as client:
            options = {"model": "m", "max_tokens": 8}
            reply = await client.messages.create(messages=[user("Hi")], **options)
            begun = {"role": "assistant", "content": reply.content}
            await client.messages.create(messages=[user("Hi"), begun], **options)
            with pytest.raises(anthropic.BadRequestError, match="regex"):
                await client.messages.create(messages=[], extra_body={"regex": "a"}, **options)
        return 0

    batch = train(episode, ignore_eos=True)
    assert [len(sample.output_ids) for sample in batch.groups[0].samples] == [16, 16]


def test_a_row_without_a_prompt_begins_with_what_is_appended(train):
    async def episode(conversation, row):
        with pytest.raises(InvalidInput, match="no prompt"):
            await conversation.generate()
        await conversation.append([user("Hi")])
        return (await conversation.generate()).prompt_ids == encode(
            "<s>user: Hi<|end|>\nassistant: "
        )

    assert train(episode).rewards.tolist() == [1, 1]


async def one_turn(conversation):
    return len((await conversation.generate(ignore_eos=True)).output_ids)


@pytest.mark.parametrize("start", [asyncio.ensure_future, asyncio.run, asyncio.create_task])
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_a_plain_function_is_called_once(train, start):
    calls = []

    def episode(conversation, row):
        calls.append(row)
        return start(one_turn(conversation))

    if start is asyncio.create_task:
        with pytest.raises(RolloutError, match="no running event loop"):
            train(episode, rows=[[5]], n=1)
    else:
        assert train(episode, rows=[[5]], n=1).rewards.tolist() == [8]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("sent", "continues"),
    [
        ({"content": " A\n"}, True),
        ({"content": "A", "reasoning": "Hm."}, True),
        ({"content": "A", "reasoning_content": "Edited."}, False),
        ({"content": "B"}, False),
    ],
)
def test_reasoning_may_be_left_out_but_not_changed(sent, continues):
    history, reply = History(), {"role": "assistant", "content": "A", "reasoning_content": "Hm."}
    history.record(history.match(Chat([user("Q")])), turn := object(), reply)
    match = history.match(Chat([user("Q"), {"role": "assistant"} | sent, user("R")]))
    assert (match.parent, len(match.new)) == ((turn, 1) if continues else (None, 3))
