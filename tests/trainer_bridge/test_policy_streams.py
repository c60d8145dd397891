"""A stream's batches through `Policy`: what was sampled from, what is owed, and what raises."""

import copy
import dataclasses
import re
import warnings

import openai
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from rollout import RolloutError
from tests.support.device import DEVICE
from tests.support.families import WITH_TOWERS
from tests.support.images import (
    PICTURE,
    PLACEHOLDERS,
    SLOT,
    encoded,
    noise,
    processor,
    save_with_images,
)
from tests.support.models import END_TURN, EOS, VOCAB, encode, random_ids
from tests.support.policy import PROMPTS, flat, tiny
from tests.support.server import Server, background
from tests.support.training import FinishedGroups, adapted, enable_checkpointing, nudge, parity
from trainer_bridge import Policy, RolloutClient, RolloutStream, WeightSync, origin

LETTERS = [token for letter in "bcd" for token in encode(letter)]
WAYS = {
    "top-p": {"top_p": 0.8},
    "a large top-p": {"top_p": 0.995},
    "top-k": {"top_k": 5},
    "min-p": {"min_p": 0.1},
    "a grammar": {"regex": "[b-d]{40}"},
    "penalties": {"frequency_penalty": -0.9, "presence_penalty": -2, "repetition_penalty": 1.2},
    "a bias": {"logit_bias": {9: 3.0, 10: -1.0}},
    "min_new_tokens": {"min_new_tokens": 6, "logit_bias": {EOS: 5.0}},
}
WAYS["several"] = WAYS["penalties"] | WAYS["a grammar"] | {"top_k": 2, "logit_bias": {9: 3.0}}


@pytest.fixture
def model(b):
    return copy.deepcopy(b.model).to(DEVICE)


def first_batch(client, rows=PROMPTS, **options):
    with RolloutStream(client, rows, parity, **{"n": 2, "max_new_tokens": 9} | options) as stream:
        return stream.next_batch(len(rows)).to(DEVICE)


def distribution(logits, earlier, way):
    """The log-probabilities that one token is drawn from, with transformers' own filters."""
    counts = torch.bincount(earlier, minlength=VOCAB)
    seen = logits - counts * way.get("frequency_penalty", 0) - way.get("presence_penalty", 0)
    factor = way.get("repetition_penalty", 1)
    logits = torch.where(counts > 0, torch.where(seen < 0, seen * factor, seen / factor), logits)
    added = torch.full_like(logits, -torch.inf if "regex" in way else 0)
    added[LETTERS] = 0
    for token, bias in way.get("logit_bias", {}).items():
        added[token] += bias
    if len(earlier) < way.get("min_new_tokens", 0):
        added[[EOS, END_TURN]] = -torch.inf
    scores = (logits + added)[None] / 0.7
    filters = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for name in filters.keys() & way:
        scores = filters[name](way[name])(None, scores)
    return scores[0].log_softmax(0)


def gradient_of(model, value):
    return flat(torch.autograd.grad(value, [x for x in model.parameters() if x.requires_grad]))


@pytest.mark.parametrize("name", WAYS)
def test_values_and_gradients_are_those_of_the_sampled_distribution(client, model, name):
    WeightSync(client, model, "tensor")
    batch = first_batch(client, temperature=0.7, **WAYS[name])
    logits, logprobs, entropies = model(batch.input_ids).logits, [], []
    for row, column in batch.loss_mask.nonzero().tolist():
        earlier = batch.input_ids[row, :column][batch.loss_mask[row, :column]]
        table = distribution(logits[row, column - 1], earlier, WAYS[name])
        logprobs.append(table[batch.input_ids[row, column]])
        entropies.append(torch.distributions.Categorical(logits=table[table.isfinite()]).entropy())
    expected = torch.stack(logprobs), torch.stack(entropies)
    out = Policy(model)(batch, entropy=True)
    assert torch.equal(out.logprobs, batch.logprobs) and torch.equal(batch.exact, batch.loss_mask)
    found = out.logprobs[batch.loss_mask], out.entropy[batch.loss_mask]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    ours, theirs = (gradient_of(model, (x - 0.3 * y).sum()) for x, y in (found, expected))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()

    unmasked = first_batch(client, temperature=0.7, unmasked_logprobs=True, **WAYS[name])
    plain = Policy(model)(input_ids=batch.input_ids, loss_mask=batch.loss_mask, temperature=0.7)
    assert torch.equal(unmasked.logprobs, plain.logprobs)
    assert torch.equal(Policy(model)(unmasked).logprobs, plain.logprobs)
    assert not torch.equal(plain.logprobs, batch.logprobs)


def test_other_weights_are_normalised_over_the_set_that_the_sampler_kept(client, model):
    WeightSync(client, model, "tensor")
    batch, policy = first_batch(client, top_k=4), Policy(model)
    wide = first_batch(client, top_k=270)
    kept = model(batch.input_ids).logits.roll(1, 1).topk(4).indices
    nudge(model)
    logits = model(batch.input_ids).logits.roll(1, 1)
    expected = logits.gather(2, batch.input_ids[..., None])[..., 0] - logits.gather(
        2, kept
    ).logsumexp(2)
    assert (policy(batch).logprobs - expected)[batch.loss_mask].abs().max() < 1e-3
    assert policy(wide).logprobs.isfinite().all()


def test_turns_that_sample_in_their_own_ways(client, model):
    async def episode(conversation, row):
        await conversation.generate()
        await conversation.append("so")
        await conversation.generate(regex="yes|no way", frequency_penalty=1.0)
        await conversation.append("and")
        await conversation.generate(temperature=1.5, top_k=3, presence_penalty=-2.0)

    async def agent(conversation, row):
        messages = [{"role": "user", "content": "Hi"}]
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "boolean"}}}
        async with openai.AsyncOpenAI(base_url=f"{conversation.url}/v1", api_key="none") as own:
            for more in ({}, {"response_format": form}, {}):
                reply = await own.chat.completions.create(model="m", messages=messages, **more)
                messages += [reply.choices[0].message, {"role": "user", "content": "Go on"}]

    WeightSync(client, model, "tensor")
    for each in (episode, agent):
        batch = first_batch(client, episode=each, temperature=0.8)
        plain = Policy(model)(input_ids=batch.input_ids, loss_mask=batch.loss_mask, temperature=0.8)
        assert torch.equal(Policy(model)(batch).logprobs, batch.logprobs)
        assert torch.equal(batch.exact, batch.loss_mask) and batch.compare(plain.logprobs) > 1


@pytest.mark.parametrize("in_flight", ["abort", "keep"])
def test_tokens_across_a_push_are_exact_unless_their_kv_was_kept(server, client, model, in_flight):
    sync = WeightSync(client, model, "tensor", in_flight=in_flight)
    options = {"n": 1, "max_new_tokens": 3000, "min_new_tokens": 2990, "max_staleness": 1}
    options |= {"top_p": 0.5, "frequency_penalty": 0.1}
    with RolloutStream(client, [[7]], parity, **options) as stream:
        stream.check()
        waiting = background.submit(stream.next_batch, 1)
        server.await_tokens()
        nudge(model)
        sync.push()
        batch = waiting.result().to(DEVICE)
    is_new = batch.versions == 1
    assert batch.version == 1 and is_new.any() and (batch.versions == 0).any()
    assert torch.equal(batch.exact, is_new & (in_flight == "abort"))
    with torch.no_grad():
        assert (batch.compare(Policy(model)(batch).logprobs) == 0) == (in_flight == "abort")


def test_a_stale_batch_has_no_gap_under_a_filter(client, model):
    sync, finished = WeightSync(client, model, "tensor"), FinishedGroups()
    options = {"max_new_tokens": 9, "top_k": 5, "max_staleness": 1, "keep": finished}
    with RolloutStream(client, PROMPTS, parity, **options) as stream:
        stream.next_batch(2)
        finished.wait_for(4)
        nudge(model)
        sync.push()
        batch = stream.next_batch(2).to(DEVICE)
    assert not batch.exact.any()
    ours, reference = (Policy(x)(batch).logprobs for x in (model, tiny("llama")))
    with warnings.catch_warnings(action="error"):
        assert batch.compare(ours) == 0 < batch.compare(reference)


def test_a_forgotten_push_stops_the_run_and_nothing_else_does(client, model):
    reference = torch.no_grad(Policy(tiny("llama")).__call__)
    sync, policy = WeightSync(client, model, "tensor"), Policy(model)
    with RolloutStream(client, PROMPTS, parity, n=2, max_new_tokens=5, max_staleness=1) as stream:
        first, second = (stream.next_batch(1).to(DEVICE) for _ in range(2))
        assert (
            first.compare(reference(first).logprobs)
            > 0
            < first.compare(policy(first, 0.5).logprobs)
        )
        nudge(model)  # a step, after which both batches are trained on
        assert first.compare(policy(first).logprobs) > 0 < second.compare(policy(second).logprobs)
        third = stream.evaluate(PROMPTS).to(DEVICE)
        for micro in third.micro_batches(1):
            with pytest.raises(RolloutError, match=r"5 of 5 exact tokens.* version 0 .* push\(\)"):
                policy(micro)
        nudge(model)  # as in a loop that takes its batches a step ahead
        with pytest.raises(RolloutError, match=r"push\(\)"):
            policy(third)
        assert third.compare(Policy(model, check_exact=False)(third).logprobs) > 0
        sync.push()
        fourth = stream.evaluate(PROMPTS).to(DEVICE)
    assert fourth.compare(policy(fourth).logprobs) == 0
    edited = dataclasses.replace(fourth, logprobs=fourth.logprobs.nextafter(fourth.logprobs - 1))
    with pytest.raises(RolloutError, match="weights are the pushed ones"):
        policy(edited)


def test_a_sync_that_holds_another_copy_of_the_model_is_named(client, model):
    sync, policy = WeightSync(client, copy.deepcopy(model), "tensor"), Policy(model)
    batch = first_batch(client)
    assert batch.compare(policy(batch).logprobs) == 0
    nudge(model)
    assert batch.compare(policy(batch).logprobs) > 0  # a second step on one batch
    sync.push()
    with pytest.raises(RolloutError, match="holds another model"):
        policy(first_batch(client))


def test_a_model_that_was_never_pushed_is_named(server, client, model):
    server.ok("/update_weight_version", new_version="0")
    batch = first_batch(client)
    with torch.no_grad():
        Policy(model)(batch)  # which may be a reference model
    with pytest.raises(RolloutError, match="no WeightSync"):
        Policy(model)(batch)


@pytest.mark.parametrize("part", ["hardware_of", "software_of"])
def test_other_numerics_mark_nothing_and_are_named_once(client, model, part, monkeypatch, caplog):
    WeightSync(client, model, "tensor")
    monkeypatch.setattr(origin, part, lambda *_: "something else")
    batch, policy = first_batch(client), Policy(model)
    assert not batch.exact.any()
    for _ in range(2):
        policy(dataclasses.replace(batch, logprobs=batch.logprobs + 1))
    assert len(re.findall("bit for bit: a server .* something else", caplog.text)) == 1


def test_an_unmerged_adapter_on_servers_of_two_layouts(server, b):
    model = adapted(b.model).to(DEVICE)
    flags = ["--tp-size=2", *["--kv-cache-dtype=bfloat16"] * (DEVICE.type == "cpu")]
    with Server(b.path, *flags) as other, RolloutClient([server.url, other.url]) as client:
        WeightSync(client, model, "tensor", adapter_only=True)
        batch = first_batch(client, PROMPTS * 3)
        numerics = other.info()["numerics"]
    sizes = torch.tensor([x.numerics[0].tp_size for group in batch.groups for x in group.samples])
    assert set(sizes.tolist()) == {1, 2} and torch.equal(batch.exact, batch.loss_mask)
    assert torch.equal(Policy(model)(batch).logprobs, batch.logprobs)
    policy = Policy(model, numerics=numerics, adapter_only=True)
    plain = policy(input_ids=batch.input_ids, loss_mask=batch.loss_mask).logprobs
    assert torch.equal((plain == batch.logprobs).all(1).cpu(), sizes == 2)


@pytest.mark.parametrize("family", WITH_TOWERS)
def test_images_are_exact_and_train_the_tower(family, tmp_path):
    model, pictures = tiny(family), [noise(140, 84, 1), noise(140, 84, 2), noise(56, 112, 3)]
    one, two = [*random_ids(20), *SLOT, *random_ids(30)], [7, *SLOT, 8, 9, *SLOT]
    shown = [(one, pictures[:1]), (one, pictures[1:2]), (two, pictures[:0:-1]), (PROMPTS[0], [])]
    rows = [{"input_ids": ids, "images": list(map(encoded, own))} for ids, own in shown]
    flags = ["--chunked-prefill-size=23", "--threads=2"]
    with Server(save_with_images(model, tmp_path), *flags) as own, RolloutClient(own.url) as client:
        nudge(model)
        WeightSync(client, model, "tensor")
        batch = first_batch(client, rows, shuffle=False)
    total = 0
    for row in batch.micro_batches(1):
        ids, images = row.input_ids, row.images[0]
        inputs = processor(images=images, return_tensors="pt").to(DEVICE) if images else {}
        model.model.rope_deltas = None
        logits = model(input_ids=ids, mm_token_type_ids=(ids == PICTURE).int(), **inputs).logits
        table = logits.roll(1, 1).index_fill(2, ids.new_tensor(PLACEHOLDERS), -1e9).log_softmax(2)
        total += table.gather(2, ids[..., None])[row.loss_mask].sum()
    expected = gradient_of(model, total)
    for each in (model, enable_checkpointing(copy.deepcopy(model))):
        out = Policy(each)(batch).logprobs
        assert torch.equal(out, batch.logprobs) and torch.equal(batch.exact, batch.loss_mask)
        assert (gradient_of(each, out.sum()) - expected).norm() < 1e-3 * expected.norm()
    lora = adapted(model, lora_dropout=0.3)
    scored = Policy(lora, check_exact=False)
    quiet = gradient_of(lora.eval(), scored(batch).logprobs.sum())
    for prepare in (lambda x: x, enable_checkpointing):
        found = gradient_of(prepare(lora.train()), scored(batch).logprobs.sum())
        assert (found - quiet).norm() < 1e-4 * quiet.norm()
    with pytest.raises(RolloutError, match="no vision tower"):
        Policy(tiny("llama"))(batch)
