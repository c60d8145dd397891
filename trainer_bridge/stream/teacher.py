"""A second model that scores the sampled tokens, for on-policy distillation."""

import asyncio
import contextlib
import os
from collections.abc import Sequence

from rollout.client.client import AsyncRolloutClient
from rollout.client.monitor import ServerInfo
from rollout.data.sample import Sample
from rollout.errors import InvalidInput
from rollout.protocol.sampling import scoring_temperature
from trainer_bridge.client import RolloutClient
from trainer_bridge.fleets.local_fleet import LocalFleet

TeacherSource = RolloutClient | str | os.PathLike[str] | Sequence[str]
TOKENS_AT_ONCE = 8192  # that are compared in one call


def is_url(teacher: str) -> bool:
    return teacher.startswith(("http://", "https://"))


async def _spellings(client: AsyncRolloutClient, count: int) -> list[str]:
    found = []
    for start in range(0, count, TOKENS_AT_ONCE):
        ids = [[token] for token in range(start, min(start + TOKENS_AT_ONCE, count))]
        body = {"tokens": ids, "skip_special_tokens": False}
        found += (await client.sampler.router.post("/detokenize", body))["text"]
    while found and not found[-1]:  # models pad their vocabularies to different sizes
        found.pop()
    return found


class Teacher:
    def __init__(self, source: TeacherSource) -> None:
        """Create it on every rank. A folder or a hub name gets a server of its own."""
        with contextlib.ExitStack() as stack:
            if isinstance(source, os.PathLike) or (isinstance(source, str) and not is_url(source)):
                source = stack.enter_context(LocalFleet(1, source, ["--log-level=warning"])).urls
            if not isinstance(source, RolloutClient):
                source = stack.enter_context(RolloutClient(source))
            self._client = source
            self.close = stack.pop_all().close

    async def check(self, student: AsyncRolloutClient, info: ServerInfo, longest: int) -> None:
        """Refuse a teacher that reads ids otherwise, or that cannot hold `longest` tokens."""
        client, on_its_loop = self._client.inner, self._client.loop.start
        own = await asyncio.wrap_future(on_its_loop(client.fleet.model_info()))
        ours: Sequence[int | str]
        theirs: Sequence[int | str]
        if own["skip_tokenizer_init"] or info["skip_tokenizer_init"]:
            ours, theirs = list(range(info["vocab_size"])), list(range(own["vocab_size"]))
        else:
            ours = await _spellings(student, info["vocab_size"])
            theirs = await asyncio.wrap_future(on_its_loop(_spellings(client, own["vocab_size"])))
        if ours != theirs:
            pairs = enumerate(zip(ours, theirs, strict=False))
            differences = (
                f"its token {k} is {b!r}, and not {a!r}" for k, (a, b) in pairs if a != b
            )
            why = next(differences, f"it has {len(theirs)} tokens, and not {len(ours)}")
            raise InvalidInput(f"the teacher has another vocabulary: {why}")
        if own["token_limit"] < longest:
            raise InvalidInput(
                f"the teacher takes {own['token_limit']} tokens, but a sample may have {longest}: "
                "set max_prompt_tokens, and max_new_tokens or max_episode_tokens"
            )

    async def score(self, sample: Sample, temperature: float, images: list[str]) -> list[float]:
        """The log-probability of each output token, and 0 for those that were not sampled."""
        temperature = scoring_temperature(temperature)
        scoring = self._client.inner.sampler.score(
            sample.prompt_ids, sample.output_ids, temperature, images
        )
        values = (await asyncio.wrap_future(self._client.loop.start(scoring))).logprobs
        return [
            0.0 if version is None else x
            for x, version in zip(values, sample.versions, strict=True)
        ]
