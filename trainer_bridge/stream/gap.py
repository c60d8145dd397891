"""Log-probabilities under the current weights, for a batch whose tokens are all older.

Without them, an asynchronous run could not tell that trainer and sampler disagree.
"""

import asyncio
import logging
from dataclasses import dataclass, field

from torch import Tensor

from rollout.client.sampling import FleetSampler
from rollout.errors import RolloutError
from rollout.protocol.replay import Numerics
from rollout.protocol.sampling import scoring_temperature
from trainer_bridge.stream.group import Group

log = logging.getLogger(__name__)

SCORED_TOKENS = 256  # of one sample's output, from its first sampled one
WAIT_SECONDS = 30.0


@dataclass(frozen=True)
class Rescored:
    group: int  # its id
    sample: int
    start: int  # the column of the output's first token
    logprobs: list[float]  # of the output's first tokens, under the model's own distribution
    numerics: Numerics
    # For each call of `Policy`: what it returned for this row, and the row's values under the
    # model's own distribution. Both are [columns], on the host.
    of_policy: list[tuple[Tensor, Tensor]] = field(default_factory=list)


async def rescore_one(
    sampler: FleetSampler, groups: list[Group], version: int, temperature: float
) -> Rescored | None:
    """Score one row, unless the batch has current tokens. The groups take turns at it."""
    if any(version in group.versions for group in groups):
        return None
    group = groups[version % len(groups)]
    number = max(range(len(group.samples)), key=lambda k: len(group.samples[k].output_ids))
    sample = group.samples[number]
    temperature = scoring_temperature(temperature)
    try:
        async with asyncio.timeout(WAIT_SECONDS):
            first = next((k for k, is_own in enumerate(sample.loss_mask or ()) if is_own), 0)
            # An agent's images may come anywhere, and a server needs the tokens of all.
            output = sample.output_ids[: None if sample.images else first + SCORED_TOKENS]
            (server, *_) = await sampler.fleet.current()
            info = await server.connection.call("GET", "/server_info")
            if info["state"] in ("paused", "released"):
                return None
            scored = await sampler.score(
                sample.prompt_ids, output, temperature, group.images_of(sample), skips_queue=True
            )
    except (RolloutError, TimeoutError) as error:
        log.warning("this step has no logprob_gap, as no server scored a row: %r", error)
        return None
    if scored.version != str(version):
        return None
    return Rescored(group.id, number, len(sample.prompt_ids), scored.logprobs, scored.numerics)
