"""Log-probabilities by transformers, to compare the engine's with."""

import random

import torch


def random_ids(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, 259) for _ in range(length)]


@torch.no_grad()
def logits_of(model, prompt, output):
    """[output, vocabulary]: the logits that each output token was drawn from."""
    return model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]


def logprobs_of(model, prompt, output, temperature=1.0, without=()):
    """`without` has tokens that are never sampled."""
    logits = logits_of(model, prompt, output)
    logits[:, list(without)] = -torch.inf
    table = (logits / temperature).log_softmax(-1)
    return table[range(len(output)), output].tolist()


def gap(ours, theirs):
    return max((abs(a - b) for a, b in zip(ours, theirs, strict=True)), default=0.0)
