"""What a request brings is stored, sent and uploaded once, and not for each sample or step."""

import tracemalloc

import msgspec

from rollout import SamplingParams
from rollout.engine.execution import logit_biases
from rollout.protocol.commands import Submit
from rollout.protocol.generation import PromptCall
from rollout.protocol.messages import Processor
from tests.support.local import Local, ids
from tests.support.models import VOCAB, random_ids


def test_a_group_s_samples_share_their_prompt(a):
    processors = ["recite=tests.server.generate.agents.processors:recite"]
    local = Local(a.path, max_total_tokens=32768, logit_processors=processors)
    prompt, params = random_ids(30000), SamplingParams(n=200)
    calls = [PromptCall(prompt, params, processor=each) for each in (None, Processor("recite", {}))]
    command = Submit.of([request for call in calls for request in local.builder.requests(call)])
    tracemalloc.start()
    local.core.submit(command.requests)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert local.core.status().queued == 400
    assert peak < 20 * 8 * len(prompt)


def test_a_bias_is_uploaded_once_and_later_plans_do_not_carry_it(a, monkeypatch):
    local, uploads, sizes = Local(a.path), [], []
    upload, launch = logit_biases.upload, local.core.runner.launch
    monkeypatch.setattr(logit_biases, "upload", lambda *x: uploads.append(x) or upload(*x))
    local.core.runner.launch = lambda plan: (
        sizes.append(len(msgspec.msgpack.encode(plan))) or launch(plan)
    )
    for seed in range(2):
        local.submit([5], logit_bias=dict.fromkeys(range(VOCAB), 0.5), sampling_seed=seed)
    local.run()
    assert [len(x[0]) for x in uploads].count(VOCAB) == 2  # its ids and its values
    assert len(sizes) > 10 and max(sizes[1:]) < 8 * VOCAB < sizes[0]


def test_a_bias_follows_its_sequence_to_another_slot(a):
    local = Local(a.path, speculative_algorithm="NONE", chunked_prefill_size=16)
    keys = {token: local.submit(random_ids(20, token), logit_bias={token: 99}) for token in (7, 8)}
    local.run(steps=6)
    before = [sequence.slot for sequence in local.core.scheduler.running]
    local.core.pause("retract")
    waiting = local.core.scheduler.waiting
    for sequence in list(waiting):
        waiting.put_first(sequence)
    local.core.unpause()
    local.run(steps=6)
    assert [sequence.slot for sequence in local.core.scheduler.running] == before == [0, 1]
    local.run()
    assert all(ids(local.tokens[key]) == [token] * 24 for token, key in keys.items())
