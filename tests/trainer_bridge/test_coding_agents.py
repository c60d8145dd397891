"""What coding agents and environments send to an episode's address."""

import itertools

import httpx
import pytest
import torch

from tests.support.images import PICTURE, PLACEHOLDERS, encoded, noise, processor, save_with_images
from tests.support.policy import tiny
from tests.support.server import Server
from tests.support.training import trainer_logprobs
from trainer_bridge import Policy, RolloutClient, RolloutStream, WeightSync

ASK = {"role": "user", "content": "Hi"}


def batch_of(client, episode, **options):
    options = {"n": 2, "max_new_tokens": 6, "ignore_eos": True} | options
    with RolloutStream(client, [{"task": 1}], episode=episode, **options) as stream:
        return stream.next_batch(1)


def post(url, **body):
    return httpx.post(url, json=body, trust_env=False, timeout=60)


def test_claude_code_s_calls_stay_in_one_row(client, policy):
    def episode(conversation, row):
        messages, url = [ASK], f"{conversation.url}/v1/messages?beta=true"
        edit = {"type": "clear_thinking_20251015", "keep": "all"}
        for turn in range(3):
            billing = f"x-anthropic-billing-header: cc_version=2.1.0; cch={turn:05};"
            system = [{"type": "text", "text": text} for text in (billing, "Be brief.")]
            reply = post(
                url, messages=messages, system=system, context_management={"edits": [edit]}
            )
            messages += [{"role": "assistant", "content": reply.json()["content"]}, ASK]
        clearing = {"edits": [edit | {"keep": {"type": "thinking_turns", "value": 1}}]}
        assert "context_management" in post(url, messages=[ASK], context_management=clearing).text
        return 1.0

    WeightSync(client, policy, "tensor")
    batch = batch_of(client, episode)
    assert batch.loss_mask.sum(1).tolist() == [18, 18]
    assert len(batch.groups[0].samples[0].prompt_ids) < 45


def test_logprobs_and_token_ids_are_those_of_the_batch(client, policy):
    replies = []

    def episode(conversation, row):
        asked = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
        reply = post(f"{conversation.url}/v1/chat/completions", messages=[ASK], **asked)
        replies.extend(reply.json()["choices"])
        return 1.0

    WeightSync(client, policy, "tensor")
    batch = batch_of(client, episode, n=1)
    (sample,), entries = batch.groups[0].samples, replies[0]["logprobs"]["content"]
    assert (replies[0]["prompt_token_ids"], replies[0]["token_ids"]) == (
        sample.prompt_ids,
        sample.output_ids,
    )
    assert [entry["logprob"] for entry in entries] == sample.logprobs
    best = policy(batch.input_ids).logits.roll(1, 1).log_softmax(2)[batch.loss_mask].topk(2).values
    found = [[each["logprob"] for each in entry["top_logprobs"]] for entry in entries]
    assert (torch.tensor(found) - best).abs().max() < 1e-3


def test_sessions_have_rewards_of_their_own_or_are_not_trained(client, policy):
    numbers = itertools.count()

    def episode(conversation, row):
        url, number = f"{conversation.sessions_url}/v1/chat/completions", next(numbers)
        for name, reward in (("first", 0.25), ("judge", None), ("second", 0.75)):
            conversation.open_session(session := f"{name}{number}")
            for _ in range(1 + (name == "second")):  # a retry gives a second row
                httpx.post(url, json={"messages": [ASK]}, headers={"X-Session-ID": session})
            conversation.settle_session(session, reward)
        assert post(url, messages=[ASK]).status_code == 404
        return 0.5

    WeightSync(client, policy, "tensor")
    batch = batch_of(client, episode)
    assert batch.groups[0].rewards == [0.25, 0.75, 0.75] * 2
    assert (trainer_logprobs(policy, batch, 1.0) - batch.logprobs)[
        batch.loss_mask
    ].abs().max() < 1e-3


def test_a_judge_is_not_trained_on_if_its_episode_never_settles_it(client, policy):
    def episode(conversation, row):
        url = f"{conversation.sessions_url}/v1/chat/completions"
        for session in ("solver", "judge"):
            conversation.open_session(session, is_trained=session == "solver")
            body = {"messages": [ASK], "max_tokens": len(session)}
            assert httpx.post(url, json=body, headers={"X-Session-ID": session}).is_success
        return 0.5

    WeightSync(client, policy, "tensor")
    assert batch_of(client, episode, n=1).loss_mask.sum(1).tolist() == [len("solver")]


def by_chat(text, image):
    return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": image}}]


def by_responses(text, image):
    return [{"type": "input_text", "text": text}, {"type": "input_image", "image_url": image}]


def by_messages(text, image):
    source = {"type": "base64", "media_type": "image/png", "data": image.partition(",")[2]}
    return [{"type": "text", "text": text}, {"type": "image", "source": source}]


APIS = {
    "chat/completions": ("messages", by_chat, lambda x: x["choices"][0]["message"]["content"]),
    "responses": ("input", by_responses, lambda x: x["output"][0]["content"][0]["text"]),
    "messages": ("messages", by_messages, lambda x: x["content"][0]["text"]),
}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    path = save_with_images(model := tiny("qwen3_vl"), tmp_path_factory.mktemp("vision"))
    with Server(path) as server, RolloutClient(server.url) as client:
        WeightSync(client, model, "tensor")
        yield client, model


@pytest.mark.parametrize("route", APIS)
def test_images_in_any_turn_stay_in_one_exact_row(seeing, route):
    (client, model), (field, content_of, text_of) = seeing, APIS[route]
    pictures = [noise(84, 56, 1), noise(56, 112, 2)]

    def episode(conversation, row):
        messages, url = [], f"{conversation.url}/v1/{route}"
        for picture in pictures:
            shown = content_of("Look.", f"data:image/png;base64,{encoded(picture)}")
            messages.append({"role": "user", "content": shown})
            reply = post(url, **{field: messages})
            assert reply.status_code == 200, reply.text
            messages.append({"role": "assistant", "content": text_of(reply.json())})
        local = [{"role": "user", "content": content_of("Look.", "/etc/passwd")}]
        assert "data URL" in post(url, **{field: local}).text
        return 1.0

    batch = batch_of(client, episode, unmasked_logprobs=True)
    assert batch.loss_mask.sum(1).tolist() == [12, 12]
    assert torch.equal(Policy(model)(batch).logprobs, batch.logprobs)
    (row, _), inputs = (
        batch.micro_batches(1),
        processor(images=batch.images[0], return_tensors="pt"),
    )
    ids, model.model.rope_deltas = row.input_ids, None
    logits = model(input_ids=ids, mm_token_type_ids=(ids == PICTURE).int(), **inputs).logits
    logits[..., PLACEHOLDERS] = -torch.inf
    expected = logits.roll(1, 1).log_softmax(2).gather(2, ids[..., None])[..., 0]
    assert (expected - row.logprobs)[row.loss_mask].abs().max() < 1e-3
