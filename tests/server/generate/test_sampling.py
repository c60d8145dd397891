"""What `/generate` samples and reports, against transformers."""

import base64

import numpy as np
import pytest
import torch

from tests.support.models import (
    EOS,
    VOCAB,
    gap,
    logits_of,
    logprobs_of,
    random_ids,
    tokenizer,
)
from tests.support.server import background, finish, pairs

PROMPT = random_ids(40)
FIXED = {"max_new_tokens": 30, "ignore_eos": True, "sampling_seed": 5}


@pytest.mark.parametrize("temperature", [0.6, 1, 1.5])
def test_logprobs_are_after_temperature_and_before_filters(server, a, temperature):
    ids, logprobs = pairs(server.generate(PROMPT, temperature=temperature, top_p=0.5, **FIXED))
    assert len(ids) == 30
    assert gap(logprobs, logprobs_of(a.model, PROMPT, ids, temperature)) < 1e-3


def test_greedy_takes_the_best_and_reports_plain_logprobs(server, a):
    ids, logprobs = pairs(server.generate(PROMPT, temperature=0, **FIXED))
    assert ids == logits_of(a.model, PROMPT, ids).argmax(-1).tolist()
    assert gap(logprobs, logprobs_of(a.model, PROMPT, ids)) < 1e-3


@pytest.mark.parametrize("limit", [{"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.4}])
def test_filters_keep_what_transformers_keeps(server, a, limit):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    warper = warpers[next(iter(limit))](**limit)
    allowed = warper(None, logits_of(a.model, PROMPT, [0]))[0].isfinite().nonzero()[:, 0]
    replies = server.generate(PROMPT, n=600, max_new_tokens=1, sampling_seed=0, **limit)
    assert {reply["output_ids"][0] for reply in replies} == set(allowed.tolist())


def test_penalties_and_bias(server, a):
    params = {"frequency_penalty": 0.4, "presence_penalty": -1.5, "repetition_penalty": 1.3}
    ids, logprobs = pairs(server.generate(PROMPT, logit_bias={"7": 4.0}, **params, **FIXED))
    logits = logits_of(a.model, PROMPT, ids)
    for step, row in enumerate(logits):
        for token in set(ids[:step]):
            value = row[token] - 0.4 * ids[:step].count(token) + 1.5
            row[token] = value * 1.3 if value < 0 else value / 1.3
        row[7] += 4
    assert len(set(ids)) < len(ids)
    assert gap(logprobs, logits.log_softmax(-1)[range(30), ids].tolist()) < 1e-3


def test_min_new_tokens_holds_back_every_eos(server):
    reply = server.generate(PROMPT, min_new_tokens=6, logit_bias={EOS: 50})
    assert reply["output_ids"].index(EOS) == 6 == len(reply["output_ids"]) - 1


def test_prompt_top_and_chosen_logprobs(server, a):
    fields = {"logprob_start_len": 10, "top_logprobs_num": 3, "token_ids_logprob": [8, VOCAB - 1]}
    reply = server.generate(PROMPT, fields | {"return_text_in_logprobs": True}, **FIXED)
    meta, whole = reply["meta_info"], PROMPT + reply["output_ids"]
    table = logits_of(a.model, whole[:11], whole[11:]).log_softmax(-1)

    def joined(kind):
        return meta[f"input_{kind}_logprobs"] + meta[f"output_{kind}_logprobs"]

    assert joined("token")[0] == [None, PROMPT[10], tokenizer().decode(PROMPT[10])]
    assert joined("top")[0] is None and joined("token_ids")[0] is None
    assert [entry[1] for entry in joined("token")] == whole[10:]
    rows = zip(table, joined("token")[1:], joined("top")[1:], joined("token_ids")[1:], strict=True)
    for row, own, top, chosen in rows:
        assert [entry[1] for entry in top + chosen] == [*row.topk(3).indices.tolist(), 8, VOCAB - 1]
        assert all(abs(value - row[token]) < 1e-3 for value, token, _ in [own, *top, *chosen])


def test_scoring_with_no_new_tokens(server, a):
    prompt = random_ids(700)
    reply = server.generate(prompt, {"logprob_start_len": 0}, max_new_tokens=0, temperature=0.5)
    scores = [entry[0] for entry in reply["meta_info"]["input_token_logprobs"]]
    assert (reply["output_ids"], reply["text"], finish(reply)) == ([], "", "length")
    assert gap(scores[1:], logprobs_of(a.model, prompt[:1], prompt[1:])) < 1e-3


def test_a_seeded_group_differs_within_and_replays(server):
    def group():
        return [pairs(reply) for reply in server.generate(PROMPT, n=8, **FIXED)]

    first = group()
    assert first == group()
    assert len({tuple(ids) for ids, _ in first}) == 8
    third = server.generate(PROMPT, n=8, **FIXED)[3]
    replay = server.generate(
        PROMPT, **FIXED | {"sampling_seed": third["meta_info"]["sampling_seed"]}
    )
    assert pairs(replay) == pairs(third)


def test_unseeded_requests_differ(server):
    params = FIXED | {"sampling_seed": None}
    futures = [background.submit(server.generate, PROMPT, **params) for _ in range(8)]
    assert len({tuple(future.result()["output_ids"]) for future in futures}) == 8


def test_ids_past_the_tokenizer_can_be_sampled_and_sent_back(server):
    reply = server.generate(PROMPT, max_new_tokens=2, logit_bias={VOCAB - 1: 50}, stop="x")
    assert (reply["output_ids"], reply["text"]) == ([VOCAB - 1] * 2, "")
    assert finish(server.generate(PROMPT + reply["output_ids"], **FIXED)) == "length"


def test_kept_sets_give_a_ratio_of_one_with_ties_at_the_cut(server, a):
    from copy import deepcopy

    model = deepcopy(a.model)
    head = model.lm_head.weight.data
    head[1::2] = head[::2]  # every token has a twin, so every cut falls on a tie
    assert server.upload({"lm_head.weight": head}, partial=True).status_code == 200
    custom = {"return_top_p_token_ids": True}
    reply = server.generate(PROMPT, top_p=0.6, temperature=0.8, custom_params=custom, **FIXED)
    kept, offsets = (
        np.frombuffer(base64.b64decode(reply["meta_info"][key]), np.int32).tolist()
        for key in ("top_p_token_ids", "top_p_token_offsets")
    )
    ids, logprobs = pairs(reply)
    assert len(offsets) == 31
    for step, row in enumerate(logits_of(model, PROMPT, ids) / 0.8):
        own = kept[offsets[step] : offsets[step + 1]]
        assert ids[step] in own and {token ^ 1 for token in own} == set(own)
        assert 0.6 - 1e-4 < row.softmax(-1)[own].sum() < 0.7
        assert abs(row[ids[step]] - torch.logsumexp(row[own], 0) - logprobs[step]) < 1e-3


def test_logits_that_overflow_fail_that_request_alone(server, a):
    """The weights are finite. One token's embedding overflows in the first layer's norm."""
    weights = {name: tensor.clone() for name, tensor in a.weights.items()}
    weights["model.embed_tokens.weight"][:, 0] = 0
    weights["model.embed_tokens.weight"][299, 0] = 1
    weights["model.layers.0.input_layernorm.weight"][0] = 3e38
    server.upload(weights).raise_for_status()
    params = {"sampling_seed": 1, "ignore_eos": True, "logit_bias": {299: -100}}
    other = server.start_endless([5], **params)
    failure = server.post("/generate", **server.body([5] * 40 + [299] * 40))
    assert failure.status_code == 500 and "not finite" in failure.text
    server.await_tokens(100)  # into the pages that it has left
    server.ok("/interrupt")
    made = pairs(other.result())
    assert made == pairs(server.generate([5], max_new_tokens=len(made[0]), **params))
