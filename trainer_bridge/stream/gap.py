"""Log-probabilities under the current weights, for a batch whose tokens are all older.

Without them, an asynchronous run could not tell that trainer and sampler disagree.
"""

import asyncio
import logging
from dataclasses import dataclass

from rollout.client.sampling import FleetSampler
from rollout.errors import RolloutError
from rollout.protocol.sampling import GREEDY_BELOW
from trainer_bridge.stream.group import Group

log = logging.getLogger(__name__)

SCORED_TOKENS = 256  # of one sample's output, from its first sampled one
WAIT_SECONDS = 30.0


@dataclass(frozen=True)
class Rescored:
    group: int  # its id
    sample: int
    logprobs: list[float]  # of the output's first tokens


async def rescore_one(
    sampler: FleetSampler, groups: list[Group], version: int, temperature: float
) -> Rescored | None:
    """The groups take turns, so that in time the check sees prompts of every kind and length."""
    if any(version in group.versions for group in groups):
        return None
    group = groups[version % len(groups)]
    number = max(range(len(group.samples)), key=lambda k: len(group.samples[k].output_ids))
    sample = group.samples[number]
    temperature = 1.0 if temperature < GREEDY_BELOW else temperature
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            first = next((k for k, is_own in enumerate(sample.loss_mask or ()) if is_own), 0)
            output = sample.output_ids[: first + SCORED_TOKENS]
            scored = await sampler.score(
                sample.prompt_ids, output, temperature, str(version), group.images
            )
    except (RolloutError, TimeoutError) as error:
        log.warning("this step has no logprob_gap, as no server scored a row: %r", error)
        return None
    return Rescored(group.id, number, scored) if scored else None
