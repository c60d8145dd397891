"""Drafts change the number of steps and nothing else."""

import gc

import pytest

from rollout.engine.scheduling import speculation
from rollout.engine.scheduling.draft_switch import HOLD_STEPS, TRIAL_STEPS
from rollout.engine.scheduling.speculation import PATIENCE, Guesser, Siblings
from rollout.engine.scheduling.tokens import Tokens
from rollout.kernels.cpu import CpuKernels
from rollout.protocol.commands import Switch
from rollout.protocol.messages import Logprobs
from tests.support.device import DEVICE, cpu_only
from tests.support.local import Local, ids, values
from tests.support.models import gap, logprobs_of, random_ids, tokenizer

PROMPT = random_ids(21)
SEEDED = {"sampling_seed": 5, "max_new_tokens": 120}


@pytest.fixture(scope="module")
def plain(a):
    return Local(a.path, speculative_algorithm="NONE", skip_tokenizer_init=False)


@pytest.fixture
def local(a):
    return Local(a.path, speculative_algorithm="NGRAM", skip_tokenizer_init=False)


def test_drafts_may_reach_past_a_prompt_s_copied_page(local, plain):
    prompt = random_ids(15)
    expected = plain.generate(prompt, **SEEDED)
    leader = local.submit(prompt, stream_interval=1, **SEEDED)
    while len(local.tokens.get(leader, ())) < 100:
        local.run(steps=1)
    assert local.generate(prompt, **SEEDED) == expected


def straggler(local, logprobs=None, **params):
    """It starts as a sibling with its seed is about to end, so that all of it can be quoted."""
    leader = local.submit(PROMPT, stream_interval=1, **SEEDED | params | {"stop": None})
    while len(local.tokens.get(leader, ())) < 100:
        local.run(steps=1)
    key = local.submit(PROMPT, logprobs, **SEEDED | params)
    local.run()
    return local.tokens[key], local.last[key]


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0.6, "top_p": 0.9}, {"top_k": 5}, {"logit_bias": {9: 1.0}}]
)
def test_a_straggler_quotes_a_sibling_that_has_ended(local, plain, params):
    wanted = Logprobs(top=2, ids=(4,), kept=True)
    tokens, output = straggler(local, wanted, **params)
    assert tokens == plain.generate(PROMPT, logprobs=wanted, **SEEDED | params)
    assert 0 < output.verifications < 30
    assert local.core.scheduler.totals.accepted_tokens > 80
    assert plain.core.scheduler.totals.drafted_tokens == 0


def test_a_sample_quotes_itself_and_wrong_drafts_leave_no_trace(local, plain, a):
    params = SEEDED | {"logit_bias": {7: 12.0, 8: 10.5}}
    tokens = local.generate(PROMPT, **params)
    assert tokens == plain.generate(PROMPT, **params)
    totals = local.core.scheduler.totals
    assert 0 < totals.accepted_tokens < totals.drafted_tokens

    longer = PROMPT + ids(tokens)
    following = local.generate(longer)  # from the pages that the drafts were written to
    assert totals.cached_tokens >= 128
    assert gap(values(following), logprobs_of(a.model, longer, ids(following))) < 1e-4


def test_a_stop_inside_a_draft_ends_the_sample_there(local, plain):
    whole = ids(plain.generate(PROMPT, **SEEDED))
    texts = [tokenizer().decode(whole[start : start + 2]) for start in range(40, 90)]
    stop = next(text for text in texts if len(text) > 1 and text.isascii())
    tokens, output = straggler(local, stop=stop)
    assert tokens == plain.generate(PROMPT, **SEEDED, stop=stop)
    assert output.finish.matched == stop and output.verifications > 0


def test_stops_are_banned_by_each_draft_s_own_position(local, plain):
    params = {"ignore_eos": False, "min_new_tokens": 105, "logit_bias": {1: 30.0}}
    tokens, _ = straggler(local, **params)
    assert len(tokens) == 106
    assert tokens == plain.generate(PROMPT, **SEEDED | params)


def test_penalties_are_never_drafted_past(local, plain):
    tokens, output = straggler(local, frequency_penalty=0.5)
    assert tokens == plain.generate(PROMPT, **SEEDED, frequency_penalty=0.5)
    assert output.verifications == 0


def test_drafted_tokens_carry_the_version_that_drew_them(local, b):
    key = local.submit(PROMPT, **SEEDED, logit_bias={7: 30.0})
    local.run(steps=14)
    made = local.core.scheduler.totals.output_tokens
    local.staging.open(1)
    with local.staging.bucket(1) as put:
        for name, tensor in b.weights.items():
            put(name, tensor)
    local.core.switch(Switch("b", "keep"))
    local.run()
    assert 14 < made < 120
    assert [(s.version, s.end) for s in local.last[key].spans] == [("0", made), ("b", 120)]


def test_a_large_batch_is_not_drafted(a):
    local = Local(a.path, speculative_algorithm="NGRAM", max_total_tokens=32768)  # all run at once
    for _ in range(speculation.COSTS[DEVICE.type].largest_batch + 1):
        local.submit(PROMPT, max_new_tokens=40, logit_bias={7: 30.0})
    local.run()
    assert local.core.scheduler.totals.drafted_tokens == 0


@pytest.mark.parametrize("device", speculation.COSTS)
def test_drafting_stops_where_guesses_fail(a, device, monkeypatch):
    """Most pairs of these 20 tokens have been seen, and none tells what follows.

    With overlap, not even the first guesses would be worth a draft.
    """
    monkeypatch.setitem(speculation.COSTS, DEVICE.type, speculation.COSTS[device])
    local = Local(a.path, speculative_algorithm="NGRAM", disable_overlap_schedule=True)
    params = {"logit_bias": dict.fromkeys(range(20, 40), 60.0), "temperature": 5}
    for seed in range(3):
        local.submit(PROMPT, max_new_tokens=1000, sampling_seed=seed, **params)
    local.run()
    assert 0 < local.core.scheduler.totals.drafted_tokens < 0.15 * 3000


class PricedSteps:
    """Stands in for the engine's clock. A step takes 1, or `draft_price` if it has drafts."""

    def __init__(self, core, draft_price):
        self.now, self.draft_price, self.drafted = 0.0, draft_price, []
        self._launch = core.runner.launch
        core.runner.launch, core.clock = self.launch, lambda: self.now

    def launch(self, plan):
        self.drafted.append(any(chunk.drafts for chunk in plan))
        self.now += self.draft_price if self.drafted[-1] else 1
        return self._launch(plan)


@pytest.mark.parametrize("overlaps", [False, True])
def test_drafting_switches_off_while_it_does_not_pay_and_changes_no_bit(a, overlaps, monkeypatch):
    monkeypatch.setattr(CpuKernels, "is_asynchronous", overlaps)
    settings = {"context_length": 2048, "disable_overlap_schedule": not overlaps}
    params = {"sampling_seed": 5, "max_new_tokens": 1200, "logit_bias": {7: 30.0}}
    local = Local(a.path, speculative_algorithm="NGRAM", speculative_num_draft_tokens=2, **settings)
    steps = PricedSteps(local.core, draft_price=5)  # for three tokens at most
    key = local.submit(PROMPT, **params)
    local.run(steps=300)
    assert any(steps.drafted[:20]) and sum(steps.drafted[30:]) <= 2 * TRIAL_STEPS

    steps.draft_price = 1.2
    local.run(steps=200)
    assert sum(steps.drafted[-80:]) > 60
    local.run()
    plain = Local(a.path, speculative_algorithm="NONE", **settings)
    assert local.tokens[key] == plain.generate(PROMPT, **params)


def test_a_new_workload_is_drafted_at_once(local):
    steps = PricedSteps(local.core, draft_price=50)
    local.submit(PROMPT, max_new_tokens=1000, logit_bias={7: 30.0})
    local.run(steps=HOLD_STEPS[0] + TRIAL_STEPS + 6)
    assert any(steps.drafted) and not any(steps.drafted[-TRIAL_STEPS - 2 :])
    local.core.interrupt()
    steps.drafted.clear()
    local.generate(PROMPT, max_new_tokens=8, logit_bias={7: 30.0})
    assert any(steps.drafted)


@pytest.mark.parametrize("length", range(26, 34))
def test_drafts_are_counted_and_cached_like_other_tokens(local, length):
    made = ids(local.generate(PROMPT, max_new_tokens=length, logit_bias={7: 30.0}))
    totals, computed = local.core.scheduler.totals, len(PROMPT) + length - 1
    assert totals.accepted_tokens > 15 and totals.computed_tokens == computed
    local.generate(PROMPT + made, max_new_tokens=1)
    assert totals.cached_tokens == computed // 16 * 16


def test_a_group_is_forgotten_with_its_last_sample(local):
    gc.disable()
    try:
        straggler(local)
        assert not local.core._speculation._groups
    finally:
        gc.enable()


@cpu_only
def test_the_reply_counts_verifications(server):
    reply = server.generate(PROMPT, max_new_tokens=100, logit_bias={7: 30.0})
    assert reply["output_ids"] == [7] * 100
    assert 10 <= reply["meta_info"]["spec_verify_ct"] <= 25


def test_a_sample_whose_guesses_keep_failing_guesses_seldom():
    tokens = Tokens([1, 2, 0])
    guesser, guesses = Guesser(tokens, 3, Siblings()), []
    for novel in range(3, 43):  # what follows 1, 2 is always new
        tokens.append(1)
        tokens.append(2)
        guesses.append(bool(guesser.guess(4)))
        tokens.append(novel)
        guesser.learn()
    assert all(guesses[:PATIENCE]) and 0 < sum(guesses[PATIENCE:]) < 12
