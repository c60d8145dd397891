"""Where a run's samples come from: an engine of its own, or servers."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Protocol

from msgspec.structs import asdict, replace

from rollout.api import generate_samples
from rollout.client.client import AsyncRolloutClient
from rollout.client.monitor import held_weights
from rollout.client.records import HeldWeights
from rollout.data.pipeline import ModelLimits, PromptEncoder
from rollout.data.sample import Sample
from rollout.errors import InvalidInput, RolloutError, Unavailable
from rollout.frontend.frontend import Frontend
from rollout.offline.earlier_digests import earlier_digests
from rollout.protocol.generation import Chat, PromptCall
from rollout.protocol.keys import Keys
from rollout.protocol.model_spec import ModelSpec
from rollout.protocol.sampling import SamplingParams
from rollout.protocol.settings import Settings
from rollout.protocol.validation import convert
from rollout.text.source import TokenizerSource

SAMPLES_PER_SERVER = 512


@dataclass(frozen=True)
class SamplerInfo:
    checksum: str
    config_digest: str
    earlier_digests: list[str]  # what earlier releases wrote in its place
    context_length: int
    limits: ModelLimits
    capacity: int  # samples to keep in flight
    tokenizer: TokenizerSource | None
    earlier_checksum: Callable[[str], str] = str  # from `checksum`; it may read the model's files


class Sampler(PromptEncoder, Protocol):
    served: SamplerInfo

    async def sample(self, prompt: list[int], seed: int, images: list[str]) -> Sample: ...


@dataclass
class _Local:
    served: SamplerInfo
    frontend: Frontend
    params: SamplingParams

    async def tokenize_many(self, prompts: list[str | Chat]) -> list[list[int] | InvalidInput]:
        return list(map(self._encode, prompts))

    def _encode(self, prompt: str | Chat) -> list[int] | InvalidInput:
        try:
            return self.frontend.builder.encode(prompt)
        except InvalidInput as error:
            return error

    async def tokenize(self, prompt: str | list[int] | Chat, *, images: list[str]) -> list[int]:
        return (await self.frontend.expand(prompt, images)).prompt

    async def sample(self, prompt: list[int], seed: int, images: list[str]) -> Sample:
        call = PromptCall(prompt, replace(self.params, sampling_seed=seed))
        expanded = await self.frontend.expand(prompt, images) if images else None
        requests = self.frontend.builder.requests(call, expanded)
        return (await generate_samples(self.frontend, requests))[0]


@contextlib.asynccontextmanager
async def local_sampler(settings: Settings, params: SamplingParams) -> AsyncIterator[Sampler]:
    frontend = Frontend(settings)
    try:
        await frontend.start()
        frontend.builder.check_params(params)
        spec = frontend.model.spec
        served = SamplerInfo(
            checksum=(await frontend.checksum())[0],
            config_digest=frontend.model.config_digest,
            earlier_digests=earlier_digests(spec, asdict(settings)),
            context_length=spec.context_length,
            limits=ModelLimits(frontend.builder.limit, spec.vocab_size, spec.has_vision),
            capacity=2 * settings.max_running_requests * settings.dp_size,
            tokenizer=TokenizerSource.of_server(asdict(settings)),
            earlier_checksum=frontend.model.earlier_checksum,
        )
        yield _Local(served, frontend, params)
    finally:
        frontend.close()


@dataclass
class _Remote:
    served: SamplerInfo
    client: AsyncRolloutClient
    params: SamplingParams
    weights: HeldWeights
    _looking: asyncio.Lock = field(default_factory=asyncio.Lock)
    _looked_at: float = 0.0

    async def tokenize_many(self, prompts: list[str | Chat]) -> list[list[int] | InvalidInput]:
        return await self.client.sampler.tokenize_many(prompts)

    async def tokenize(self, prompt: str | list[int] | Chat, *, images: list[str]) -> list[int]:
        return await self.client.sampler.tokenize(prompt, images=images)

    async def sample(self, prompt: list[int], seed: int, images: list[str]) -> Sample:
        sampler, params = self.client.sampler, replace(self.params, sampling_seed=seed)
        with sampler.router.member_of(group := hash((*prompt, *images))):
            sample = await sampler.sample(prompt, params, group, images=images)
        versions = {sample.weight_version, *sample.versions}
        if versions != {self.weights.version} or not await self._unchanged():
            raise RolloutError("the server's weights have changed during the run")
        return sample

    async def _unchanged(self) -> bool:
        """An update may keep its label. One look at the checksums serves all samples before it."""
        fleet = self.client.fleet
        now = time.monotonic()
        async with self._looking:
            if self._looked_at < now:
                began = time.monotonic()
                for server in fleet.monitor.current:
                    with contextlib.suppress(Unavailable):
                        known, (server_id, held) = server.id, await held_weights(server)
                        if server_id == known and held != self.weights:  # a restart is no change
                            return False
                self._looked_at = began
        return True


@contextlib.asynccontextmanager
async def remote_sampler(
    urls: list[str], keys: Keys, params: SamplingParams
) -> AsyncIterator[Sampler]:
    async with AsyncRolloutClient(urls, timeout=20, **asdict(keys)) as client:
        weights = await client.fleet.expect_what_they_hold()
        infos = await client.fleet.infos()
        if len({info["config_digest"] for info in infos}) > 1:
            raise InvalidInput("the servers hold different models")
        served = SamplerInfo(
            checksum="+".join(filter(None, [weights.checksum, weights.adapter])),
            config_digest=infos[0]["config_digest"],
            earlier_digests=earlier_digests(convert(infos[0]["spec"], ModelSpec), infos[0]),
            context_length=min(info["context_length"] for info in infos),
            limits=ModelLimits.of_servers(infos),
            capacity=SAMPLES_PER_SERVER * len(infos),
            tokenizer=TokenizerSource.of_server(infos[0]),
        )
        yield _Remote(served, client, params, weights)
