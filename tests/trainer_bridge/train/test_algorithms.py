"""Each loss and its gradient, against TRL's loss or the paper's formula."""

import dataclasses

import pytest
import torch
import trl
from datasets import Dataset

from tests.support.models import make_model, tokenizer
from trainer_bridge.train.algorithms import (
    ALGORITHMS,
    LossInputs,
    Objective,
    UpdateSize,
    overlong_penalty,
    step_loss,
)

ROWS, WIDTH, GROUP = 8, 6, 4


@pytest.fixture
def data():
    generator = torch.Generator().manual_seed(0)
    mask = torch.arange(WIDTH) < torch.randint(1, WIDTH + 1, (ROWS, 1), generator=generator)
    noise = [torch.randn(ROWS, WIDTH, generator=generator) * mask for _ in range(4)]
    proximal = -noise[0].abs()
    # Some rows are near the proximal policy, so that GSPO's narrow range holds some of them.
    current = (
        proximal + noise[1] * torch.tensor([1.0, 1e-4]).repeat(ROWS // 2)[:, None]
    ).requires_grad_()
    rewards = torch.rand(ROWS // GROUP, GROUP, generator=generator)
    centred = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
    spreads = rewards.std(1).repeat_interleave(GROUP)[:, None]
    inputs = LossInputs(current, proximal, mask, centred, spreads, GROUP, 0, 0)
    return inputs, proximal + noise[2], proximal + 0.3 * noise[3], rewards


def ours(name, x, sampled, reference=None, teacher=None, rows=slice(None)):
    algorithm = ALGORITHMS[name]
    size = UpdateSize(ROWS, int(x.mask.sum()))
    own = {k: v[rows] for k, v in vars(x).items() if isinstance(v, torch.Tensor)}
    x = dataclasses.replace(x, clip_low=algorithm.clip_low, clip_high=algorithm.clip_high, **own)
    others = (None if each is None else each[rows] for each in (sampled, reference, teacher))
    return step_loss(Objective(algorithm, 2.0, 0.04, 1.0, WIDTH), x, size, *others)


def assert_same(x, loss, expected):
    gradients = [torch.autograd.grad(each, x.logprobs)[0] * x.mask for each in (loss, expected)]
    assert gradients[1].abs().max() > 1e-3
    torch.testing.assert_close((loss, gradients[0]), (expected, gradients[1]))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("grpo", {"loss_type": "grpo"}),
        ("dr_grpo", {"loss_type": "dr_grpo"}),
        ("dapo", {"loss_type": "dapo", "epsilon_high": 0.28}),
        (
            "gspo",
            {
                "loss_type": "grpo",
                "importance_sampling_level": "sequence",
                "epsilon": 3e-4,
                "epsilon_high": 4e-4,
            },
        ),
        ("cispo", {"loss_type": "cispo", "epsilon_high": 5.0}),
    ],
)
def test_a_loss_is_trl_s(data, tmp_path, name, settings):
    x, sampled, reference, _ = data
    config = trl.GRPOConfig(
        tmp_path,
        max_completion_length=WIDTH,
        use_cpu=True,
        report_to=[],
        use_bias_correction_kl=False,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=2.0,
        **settings,
    )
    rows = Dataset.from_dict({"prompt": ["a"]})
    trainer = trl.GRPOTrainer(
        make_model(), lambda **_: 0, config, rows, processing_class=tokenizer()
    )
    trainer.use_vllm, trainer.beta, trainer.current_gradient_accumulation_steps = True, 0.04, 1
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (
        x.logprobs,
        x.logprobs.detach(),
        None,
    )
    ids = torch.ones(ROWS, WIDTH, dtype=torch.int64)
    inputs = {
        "prompt_ids": ids,
        "prompt_mask": ids,
        "completion_ids": ids,
        "completion_mask": x.mask.long(),
    }
    inputs |= {"old_per_token_logps": x.proximal_logprobs, "sampling_per_token_logps": sampled}
    inputs |= {"ref_per_token_logps": reference, "num_items_in_batch": x.mask.sum()}
    inputs["advantages"] = x.centred_rewards / (1 if name == "dr_grpo" else x.spreads + 1e-4)
    assert_same(x, ours(name, x, sampled, reference), trainer.compute_loss(trainer.model, inputs))


def test_rloo_is_reinforce_with_the_other_samples_as_its_baseline(data):
    x, _, _, rewards = data
    x = dataclasses.replace(x, proximal_logprobs=x.logprobs.detach())
    others = (rewards.sum(1, keepdim=True) - rewards) / (GROUP - 1)
    expected = -((rewards - others).flatten() * (x.logprobs * x.mask).sum(1)).mean()
    found = ours("rloo", x, x.proximal_logprobs)
    torch.testing.assert_close(
        *(torch.autograd.grad(each, x.logprobs) for each in (found, expected))
    )


def test_distillation_follows_the_reverse_kl(data):
    x, _, teacher, _ = data
    x = dataclasses.replace(x, proximal_logprobs=x.logprobs.detach(), centred_rewards=0 * x.spreads)
    (gradient,) = torch.autograd.grad(
        ours("dapo", x, x.proximal_logprobs, teacher=teacher), x.logprobs
    )
    torch.testing.assert_close(gradient, (x.logprobs.detach() - teacher) / x.mask.sum())


@pytest.mark.parametrize("name", ALGORITHMS)
def test_micro_batches_add_up_to_the_whole(data, name):
    x, sampled, reference, _ = data
    shares = (ours(name, x, sampled, reference, rows=rows) for rows in (slice(3), slice(3, None)))
    assert_same(x, sum(shares), ours(name, x, sampled, reference))


def test_the_overlong_penalty_is_dapo_s():
    lengths = (100, 16384, 18432, 20480)
    assert [overlong_penalty(each, 20480, 0.2) for each in lengths] == pytest.approx(
        [0, 0, -0.5, -1]
    )
