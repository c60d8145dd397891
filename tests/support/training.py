"""Rows, a reward and a trainer's own view, for the tests of the trainer's side."""

import copy

import peft
import torch

from tests.support.models import gap, logprobs_of, random_ids
from tests.support.server import wait_until

ROWS = [{"input_ids": random_ids(5 + index, index), "level": index} for index in range(10)]


SHORT = {"n": 3, "max_new_tokens": 6, "ignore_eos": True}


def parity(sample, row):
    return sample.output_ids[0] % 2


def trainer_logprobs(model, batch, temperature=1.0):
    logits = model(batch.input_ids, attention_mask=batch.attention_mask).logits[:, :-1]
    chosen = (logits / temperature).log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0]
    return torch.nn.functional.pad(chosen, (1, 0))


def gap_to(model, client):
    prompt = random_ids(30)
    sample = client.generate(prompt, max_new_tokens=10, ignore_eos=True)
    return gap(sample.logprobs, logprobs_of(model, prompt, sample.output_ids))


@torch.no_grad()
def nudge(model):
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter) * parameter.requires_grad


class FinishedGroups:
    """A stream's `keep` that keeps every group, so that a test can wait for some."""

    def __init__(self):
        self.count = 0

    def __call__(self, group):
        self.count += 1
        return True

    def wait_for(self, count):
        wait_until(lambda: self.count >= count)


def adapted(base, folder=None, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
    nudge(model := peft.get_peft_model(copy.deepcopy(base), config))
    if folder:
        model.save_pretrained(folder)
    return model.eval()


def enable_checkpointing(model, **options):
    """Under the name that the installed transformers has for it."""
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable({"use_reentrant": False} | options)
    return model.train()
