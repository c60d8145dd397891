"""Logit processors that give a test control over a step."""

import os
import time


def gate(logits, tokens, params):
    """Slows every step until a file exists, and then ends the sample."""
    if os.path.exists(params["file"]):
        logits[params["stop"]] += 1e4
    else:
        logits[params["stop"]] = -float("inf")
        time.sleep(0.002)


def stall(logits, tokens, params):
    time.sleep(params["seconds"])


def break_the_step(logits, tokens, params):
    """A processor's own failure ends only its request, so this breaks what comes after it."""
    from rollout.engine.execution import sampler

    sampler.PendingTokens = None
