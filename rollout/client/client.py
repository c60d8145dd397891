"""The client for asyncio: samples that outlast interrupts and servers, and control by hand."""

import asyncio
import contextlib
import os
import random
from collections.abc import AsyncIterator, Hashable, Sequence
from typing import Any, Self

from msgspec.structs import replace

from rollout.client.fleet import Fleet, gather_or_cancel, on_each
from rollout.client.server import ServerLost
from rollout.client.transaction import FleetTransaction, Push
from rollout.data.prompts import Messages, Prompt, as_prompt, as_prompts
from rollout.data.sample import Sample
from rollout.errors import Conflict, InvalidInput, Overloaded
from rollout.protocol.keys import Keys
from rollout.protocol.messages import InFlight, PauseMode
from rollout.protocol.sampling import SamplingParams, checked_params, seeds_for
from rollout.runtime.system import allow_many_connections


class AsyncRolloutClient:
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
        self._fleet = Fleet([urls] if isinstance(urls, str) else list(urls), timeout, key)
        self._max_retries = max_retries
        self._slots = asyncio.Semaphore(max_in_flight)
        allow_many_connections()

    async def _post(self, route: str, body: dict[str, Any], group: Hashable = None) -> Any:
        """Send to a current server, and to another if that one is lost."""
        retries = 0
        while True:
            server = await self._fleet.choose(group)
            # With its id, a server refuses the request if it has restarted since it was checked.
            known = (
                {"server_id": server.id, "lora_path": expected.adapter}
                if (expected := self._fleet.expected)
                else {}
            )
            server.load += 1
            try:
                return await server.call("POST", route, body | known)
            except Overloaded:  # it is alive and working, so this is a wait and no failure
                await asyncio.sleep(random.SystemRandom().uniform(0.5, 1.5))
            except (ServerLost, Conflict) as error:
                if isinstance(error, Conflict) and known.get("server_id") == server.id:
                    server.set_aside("it has restarted")
                if (retries := retries + 1) > self._max_retries:
                    raise
            finally:
                server.load -= 1

    async def tokenize(self, prompt: Prompt, *, after_reply: bool = False) -> list[int]:
        """A prompt's ids. With `after_reply`, the ids that follow a reply of the model's."""
        checked: Any = as_prompt(prompt, "the prompt")
        if isinstance(checked[0], int):
            return checked
        given: dict[str, str | Messages] = {
            "prompt" if isinstance(checked, str) else "messages": checked
        }
        async with self._slots:
            return (await self._post("/tokenize", given | {"after_reply": after_reply}))["tokens"]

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
        params = checked_params(params, sampling)
        if params.n != 1:
            raise InvalidInput("generate returns one sample: use generate_many for n above 1")
        (seed,) = seeds_for(params)
        group = object() if group is None else group
        with self._fleet.member_of(group):
            ids = await self.tokenize(prompt)
            async with self._slots:
                return await self._sample(
                    ids, replace(params, sampling_seed=seed), resume, group, unmasked_logprobs
                )

    async def _sample(
        self,
        prompt: list[int],
        params: SamplingParams,
        resume: bool,
        group: Hashable,
        unmasked: bool,
    ) -> Sample:
        """After an interrupt, ask for the rest with the same seed, until the sample has ended."""
        ids: list[int] = []
        logprobs: list[float] = []
        versions: list[str | None] = []
        key = "output_token_unmasked_logprobs" if unmasked else "output_token_logprobs"
        most = params.max_new_tokens
        cached = None
        while True:
            left = None if most is None else most - len(ids)
            body = {
                "input_ids": prompt + ids,
                "sampling_params": replace(params, max_new_tokens=left),
                "resumed_tokens": len(ids),
                "return_logprob": True,
                "return_resumed_text": True,
                "return_unmasked_logprob": unmasked,
            }
            reply = await self._post("/generate", body, group)
            meta = reply["meta_info"]
            ids += reply["output_ids"]
            logprobs += [entry[0] for entry in meta[key]]
            for span in meta["weight_versions"]:
                versions += [span["version"]] * (span["end"] - span["start"])
            cached = meta["cached_tokens"] if cached is None else cached
            reason = meta["finish_reason"]["type"]
            if reason == "length" and len(ids) < (most or 0):
                reason = "abort"  # an update with `allow_interrupt` calls it a length
            if reason != "abort" or not resume:
                return Sample(
                    prompt_ids=prompt,
                    output_ids=ids,
                    logprobs=logprobs,
                    versions=versions,
                    text=reply.get("text"),
                    finish_reason=reason,
                    sampling_seed=meta["sampling_seed"],
                    weight_version=versions[-1] or "" if versions else meta["weight_version"],
                    cached_tokens=cached,
                )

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

    async def _on_all(self, route: str, **body: Any) -> list[Any]:
        """Call every server that answers. A refusal is raised once the others have been served."""
        servers = await self._fleet.survey()
        replies, failed = await on_each(servers, lambda server: server.call("POST", route, body))
        refusals = [error for error in failed.values() if not isinstance(error, ServerLost)]
        if refusals or not replies:
            raise (refusals or list(failed.values()))[0]
        return list(replies.values())

    async def interrupt(self, *, pause: bool = False) -> int:
        """End the requests in flight on all servers, and return how many there were."""
        replies = await self._on_all("/interrupt", pause=pause)
        return sum(reply["num_interrupted_requests"] for reply in replies)

    async def pause(self, mode: PauseMode = "abort") -> None:
        await self._on_all("/pause_generation", mode=mode)

    async def resume(self) -> None:
        await self._on_all("/continue_generation")

    @contextlib.asynccontextmanager
    async def paused(self, mode: PauseMode = "abort") -> AsyncIterator[None]:
        """Pause for a block, and resume even if it raises."""
        try:
            await self.pause(mode)
            yield
        finally:
            await self.resume()

    async def update_weights(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | None = None,
        in_flight: InFlight = "abort",
        checksum: str | None = None,
    ) -> Push:
        """Switch all servers to a checkpoint that they can read, or none of them."""
        transaction = FleetTransaction(self._fleet, await self._fleet.survey())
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
        await self._fleet.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def fleet_of(client: AsyncRolloutClient) -> Fleet:
    """For our own code. As a public attribute, it would become part of the stable API."""
    return client._fleet
