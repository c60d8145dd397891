"""Compare an engine's log-probabilities with transformers', before and after an update."""

from rollout.protocol.commands import Switch
from rollout.protocol.messages import Logprobs
from tests.support.local import ids, values
from tests.support.models import gap, logprobs_of, make_model, random_ids

PROMPTS = [random_ids(length, length) for length in (3, 30, 70)]
SHORT = {"max_position_embeddings": 256, "pad_token_id": None}


def make(family, seed, **changes):
    model = make_model(family, seed, **SHORT | changes)
    model.set_attn_implementation("eager")  # the others ignore Gemma's cap
    return model


def batched_gap(local, oracle):
    keys = [local.submit(prompt, max_new_tokens=12, sampling_seed=1) for prompt in PROMPTS]
    local.run()
    outputs = [local.tokens[key] for key in keys]
    return max(
        gap(values(t), logprobs_of(oracle, p, ids(t)))
        for p, t in zip(PROMPTS, outputs, strict=True)
    )


def update(local, weights):
    local.staging.open(1)
    with local.staging.bucket(1) as put:
        for name, tensor in weights.items():
            put(name, tensor)
    local.staging.check(is_partial=False)
    local.core.switch(Switch(None, "abort"))


def largest_gap(local, oracle, prompt):
    key = local.submit(prompt, Logprobs(prompt_start=0), sampling_seed=1)
    local.run()
    ours = local.scores[key] + local.tokens[key]
    assert len(ours) == len(prompt) - 1 + 24
    return gap(values(ours), logprobs_of(oracle, prompt[:1], ids(ours)))
