"""The client for asyncio: samples that outlast interrupts and servers, and control by hand."""

import contextlib
import os
from collections.abc import AsyncIterator, Hashable, Sequence
from typing import Any, Self

from msgspec.structs import replace

from rollout.client.fleet import Fleet
from rollout.client.holds import Holds
from rollout.client.sampling import FleetSampler
from rollout.client.transaction import FleetTransaction, Push
from rollout.data.prompts import Prompt, as_prompt, as_prompts
from rollout.data.sample import Sample
from rollout.errors import InvalidInput, checks_keywords, refuse_unknown
from rollout.protocol.generation import Chat
from rollout.protocol.keys import Keys
from rollout.protocol.messages import InFlight, PauseMode
from rollout.protocol.sampling import SamplingParams, checked_params, seeds_for
from rollout.protocol.validation import convert
from rollout.runtime.system import allow_many_connections
from rollout.runtime.tasks import gather_or_cancel

_SAMPLING = SamplingParams.__struct_fields__


class AsyncRolloutClient:
    @checks_keywords
    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        timeout: float = 60.0,
        max_retries: int = 5,
        max_in_flight: int = 4096,
        api_key: str | None = None,
        admin_api_key: str | None = None,
    ) -> None:
        """`timeout` is how long a server may be silent, and how long to wait for a usable one.

        A request is sent again at most `max_retries` times in a row after losing its server.
        Without either key, ROLLOUT_API_KEY and ROLLOUT_ADMIN_API_KEY are read.
        """
        if timeout <= 0 or max_retries < 0 or max_in_flight < 1:
            raise InvalidInput(
                "timeout and max_in_flight must be positive, max_retries not negative"
            )
        key = Keys(api_key=api_key, admin_api_key=admin_api_key).for_a_client()
        self.fleet = Fleet([urls] if isinstance(urls, str) else list(urls), timeout, key)
        self.sampler = FleetSampler(self.fleet, max_retries, max_in_flight)
        self.holds = Holds(self.fleet)
        allow_many_connections()

    async def tokenize(
        self,
        prompt: Prompt,
        *,
        after_reply: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[int]:
        """A prompt's ids. With `after_reply`, the ids that follow a reply of the model's."""
        checked: Any = as_prompt(prompt, "the prompt")
        if isinstance(checked[0], dict):
            checked = Chat(checked, tools or [], chat_template_kwargs or {})
        elif tools or chat_template_kwargs:
            raise InvalidInput("tools and chat_template_kwargs apply only to messages")
        return await self.sampler.tokenize(checked, after_reply)

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        /,
        *,
        resume: bool = True,
        group: Hashable = None,
        unmasked_logprobs: bool = False,
        **sampling: Any,
    ) -> Sample:
        """One sample. After an interrupt it goes on exactly, unless `resume` is false.

        Samples in flight under one `group` go to one server. `unmasked_logprobs` gives the values
        before grammars, penalties and bias, which a plain trainer computes.
        """
        refuse_unknown(sampling, [*_SAMPLING, "resume", "group", "unmasked_logprobs"])
        params = checked_params(params, sampling)
        if params.n != 1:
            raise InvalidInput("generate returns one sample: use generate_many for n above 1")
        (seed,) = seeds_for(params)
        group = object() if group is None else group
        with self.sampler.router.member_of(group):
            ids = await self.tokenize(prompt)
            seeded = replace(params, sampling_seed=seed)
            return await self.sampler.sample(ids, seeded, group, resume, unmasked_logprobs)

    async def generate_many(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | None = None,
        /,
        *,
        resume: bool = True,
        **sampling: Any,
    ) -> list[Sample]:
        """`n` samples of each prompt, all at once. The result is flat, one prompt after another."""
        refuse_unknown(sampling, [*_SAMPLING, "resume"])
        checked = checked_params(params, sampling)
        encoded = await gather_or_cancel(map(self.tokenize, as_prompts(prompts)))
        groups = [(ids, object()) for ids in encoded]
        return await gather_or_cancel(
            self.generate(
                ids, replace(checked, n=1, sampling_seed=seed), resume=resume, group=group
            )
            for ids, group in groups
            for seed in seeds_for(checked)
        )

    async def score(
        self, prompt: Prompt, output_ids: Sequence[int], *, temperature: float = 1.0
    ) -> list[float]:
        """The log-probability of each of these tokens after the prompt, as the servers have it."""
        output = convert(list(output_ids), list[int], "output_ids")
        return (await self.sampler.score(await self.tokenize(prompt), output, temperature)).logprobs

    async def interrupt(self, *, pause: bool = False) -> int:
        """End the requests in flight on all servers, and return how many there were."""
        return await self.holds.interrupt(pause)

    async def pause(self, mode: PauseMode = "abort") -> None:
        await self.holds.pause(mode)

    async def resume(self) -> None:
        await self.holds.resume()

    @contextlib.asynccontextmanager
    async def paused(self, mode: PauseMode = "abort") -> AsyncIterator[None]:
        """Pause for a block, and resume even if it raises."""
        try:
            await self.pause(mode)
            yield
        finally:
            await self.resume()

    @contextlib.asynccontextmanager
    async def released(self) -> AsyncIterator[None]:
        """Hold the samples in flight and free the servers' memory, until the block ends."""
        try:
            await self.holds.release()
            yield
        finally:
            await self.holds.restore()

    async def add_server(self, url: str) -> None:
        """It gets requests once it holds the weights last pushed."""
        self._require_awake()
        self.fleet.monitor.add(url)

    async def remove_server(self, url: str) -> None:
        """It gets no more requests or pushes. Its samples finish there, or resume on another."""
        self._require_awake()
        self.fleet.monitor.remove(url)

    def _require_awake(self) -> None:
        if self.holds.is_held:
            raise InvalidInput("servers cannot be added or removed while paused or released")

    async def update_weights(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | None = None,
        in_flight: InFlight = "abort",
        checksum: str | None = None,
    ) -> Push:
        """Switch all servers to a checkpoint that they can read, or none of them."""
        transaction = FleetTransaction(self.fleet, await self.fleet.survey())
        switches = max(info["totals"]["switches"] for info in transaction.servers.values())
        version = str(switches + 1 if weight_version is None else weight_version)
        try:
            await transaction.begin()
            await transaction.stage({"model_path": os.fspath(model_path)})
            return await transaction.commit(version, in_flight, checksum)
        except BaseException:
            await transaction.abort()
            raise

    async def close(self) -> None:
        self.holds.close()
        await self.fleet.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
