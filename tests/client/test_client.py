import asyncio
import inspect

import psutil
import pytest

from rollout import RolloutError, SamplingParams
from tests.support.group import free_port
from tests.support.models import (
    BOS,
    END_TURN,
    encode,
    gap,
    logprobs_of,
    random_ids,
    scripted,
    tokenizer,
)
from tests.support.server import ENDLESS, Server, background, pairs, wait_until
from trainer_bridge import AsyncRolloutClient, Conversation, RolloutClient

PROMPT = random_ids(40)
LONG = {"max_new_tokens": 6000, "ignore_eos": True, "sampling_seed": 3, "presence_penalty": 0.2}


def made(server):
    return server.info()["totals"]["output_tokens"]


def test_both_clients_have_the_same_methods():
    def public(kind):
        return {name for name, _ in inspect.getmembers(kind) if not name.startswith("_")}

    assert public(RolloutClient) == public(AsyncRolloutClient)


@pytest.fixture(scope="module")
def unbroken(_shared_server, a):
    _shared_server.reset(a.path)
    return _shared_server.generate(PROMPT, **LONG)


def test_a_sample_outlasts_interrupts_exactly(server, client, a, unbroken):
    running = background.submit(client.generate, PROMPT, **LONG)
    for cut in range(4):
        server.await_tokens()
        if cut % 2:
            assert client.interrupt() == 1
        else:
            server.ok(
                "/update_weights_from_disk",
                model_path=a.path,
                allow_interrupt=True,
                weight_version=f"v{cut}",
            )
    sample = running.result()
    assert (sample.output_ids, sample.logprobs, sample.text) == (*pairs(unbroken), unbroken["text"])
    assert (
        list(dict.fromkeys(sample.versions)) == ["a", "v0", "v2"] and len(sample.versions) == 6000
    )

    running = background.submit(client.generate, PROMPT, resume=False, **ENDLESS)
    server.await_tokens()
    client.interrupt()
    assert running.result().finish_reason == "abort"


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_sample_outlasts_its_server_exactly(server, a, fault, unbroken):
    with Server(a.path) as doomed, RolloutClient([doomed.url, server.url], timeout=2) as client:
        running = background.submit(client.generate, PROMPT, **LONG)
        doomed.await_tokens()
        doomed.ok("/interrupt")
        doomed.await_tokens()
        getattr(psutil.Process(doomed.process.pid), fault)()
        sample = running.result()
        doomed.kill()
    assert (sample.output_ids, sample.logprobs) == pairs(unbroken)


def test_groups_stay_together_and_go_to_the_least_loaded(server, second):
    before = [made(server), made(second)]
    with RolloutClient([server.url, second.url]) as client:
        prompts = [random_ids(33, seed) for seed in range(4)]
        samples = client.generate_many(prompts, n=5, max_new_tokens=10, ignore_eos=True)
    assert [made(server) - before[0], made(second) - before[1]] == [100, 100]
    assert [sample.prompt_ids for sample in samples[::5]] == prompts
    assert sum(sample.cached_tokens for sample in samples) == 4 * 4 * 32


def test_thousands_of_requests_are_in_flight_at_once(server):
    async def run():
        async with AsyncRolloutClient(server.url) as client:
            await client.pause()
            sampling = asyncio.create_task(client.generate_many([[5]] * 250, n=8, max_new_tokens=1))
            await asyncio.to_thread(wait_until, lambda: server.info()["num_held_reqs"] == 2000)
            await client.resume()
            return await sampling

    assert len({sample.sampling_seed for sample in asyncio.run(run())}) == 2000


def test_failures_are_raised_with_their_cause(server, client):
    with pytest.raises(ValueError, match="input_ids: 999 is not a token id"):
        client.generate([999])
    with pytest.raises(ValueError, match="absent"), client.paused():
        client.update_weights("/absent")
    assert server.info()["state"] == "serving"
    with (
        RolloutClient(f"127.0.0.1:{free_port()}", timeout=0.2) as lonely,
        pytest.raises(RolloutError, match="no server was usable"),
    ):
        lonely.generate([5])


def test_an_update_by_hand_switches_all_servers_or_none(server, second, server_b, b):
    with RolloutClient([server.url, second.url]) as client:
        with pytest.raises(ValueError, match="checksum"):
            client.update_weights(b.path, checksum="0")
        assert server.info()["weight_version"] == second.info()["weight_version"] == "a"
        push = client.update_weights(b.path)
        assert push.checksum == server.checksum() == second.checksum() == server_b.checksum()
        assert client.generate(PROMPT).weight_version == push.weight_version


def converse(server, prompt, additions, params=None, **options):
    async def run():
        async with AsyncRolloutClient(server.url) as client:
            conversation = Conversation(client, prompt, params, **options)
            turns = [await conversation.generate()]
            for addition in additions:
                await conversation.append(addition)
                turns.append(await conversation.generate())
            return turns, conversation.sample()

    return asyncio.run(run())


def test_a_tool_turn_leaves_earlier_ids_as_they_were_sampled(server, a):
    split = [*encode("answ"), *encode("e"), *encode("r"), END_TURN]  # not how it would be encoded
    server.upload(scripted(a.model, [BOS, *split]))
    tool = [{"role": "tool", "content": "42"}]
    (first, second), sample = converse(server, [BOS], [tool], SamplingParams(max_new_tokens=4))
    assert first.output_ids == split != [*encode(first.text), END_TURN]
    assert second.prompt_ids[:5] == [BOS, *split]
    assert tokenizer().decode(second.prompt_ids[5:]) == "\ntool: 42<|end|>\nassistant: "
    between = len(second.prompt_ids) - 5
    assert sample.loss_mask == [1] * 4 + [0] * between + [1] * len(second.output_ids)


def test_a_conversation_rescored_as_one_sequence_matches(server, a):
    params = SamplingParams(max_new_tokens=8, ignore_eos=True, sampling_seed=1)
    additions = [[{"role": "user", "content": "more"}], "plain", [7, 8]]
    turns, sample = converse(server, PROMPT, additions, params)
    expected = logprobs_of(a.model, PROMPT, sample.output_ids)
    assert (
        gap(sample.logprobs, [x * m for x, m in zip(expected, sample.loss_mask, strict=True)])
        < 1e-3
    )
    assert sum(sample.loss_mask) == 32 and len({turn.sampling_seed for turn in turns}) == 4
    assert converse(server, PROMPT, additions, params)[1].output_ids == sample.output_ids
