"""Logit processors: the operator's functions, loaded at start-up and chosen by name."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rollout.engine.scheduling.plan import ProcessorCall
from rollout.protocol.settings import Settings
from rollout.runtime.plugins import load_function

log = logging.getLogger(__name__)


class Processors:
    def __init__(self, settings: Settings | None = None) -> None:
        named = settings.processors() if settings else {}
        self._functions: dict[str, Callable[..., Any]] = {
            name: load_function(where, "--logit-processors") for name, where in named.items()
        }

    def apply(self, logits: Tensor, call: ProcessorCall) -> None:
        """If the processor raises, the logits become NaN, which fails only this request."""
        tokens = call.prompt + call.output
        try:
            changed = self._functions[call.name](logits, tokens, dict(call.params))
            if changed is not None:
                logits.copy_(changed)
        except Exception as error:
            log.error("the logit processor %r raised %r", call.name, error)
            logits.fill_(torch.nan)
