"""The Ray actor that verl's agent loops call: it keeps one server running, and samples from it."""

import asyncio
from dataclasses import dataclass
from typing import Any

from verl.workers.config import RolloutConfig
from verl.workers.rollout.replica import TokenOutput

from rollout.client.client import AsyncRolloutClient
from rollout.client.connection import with_key
from rollout.client.records import HeldWeights
from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.sampling import SamplingParams, checked_params
from trainer_bridge.fleets.keeper import Keeper, fleet_keys, free_port, key_variables, url_of

_OUR_NAMES = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "seed": "sampling_seed",
}


@dataclass(frozen=True)
class ServerLaunch:
    python: str
    flags: list[str]
    gpus: list[str]
    host: str


class VerlServer:
    def __init__(self, config: RolloutConfig, eos_id: int | None, launch: ServerLaunch) -> None:
        self._config, self._eos_id = config, eos_id
        flags, keys = fleet_keys(launch.flags)
        variables = key_variables(keys) | {"CUDA_VISIBLE_DEVICES": ",".join(launch.gpus)}
        port = free_port(launch.host)
        self._keeper = Keeper(flags, variables, launch.host, port, launch.python)
        self._url = with_key(url_of(launch.host, port), str(keys.strongest))
        self._client = AsyncRolloutClient(self._url)

    async def started(self) -> str:
        """Wait for the server, and return its URL, which brings its key along."""
        if failure := await asyncio.to_thread(self._keeper.await_start):
            raise RolloutError(f"a server did not start: {failure}")
        return self._url

    async def expect(self, weights: HeldWeights) -> None:
        """Sample only from these weights. A server that has restarted holds random ones."""
        self._client.fleet.monitor.expect(weights, {}, is_own_push=False)

    async def generate(
        self, request_id: str, prompt_ids: list[int], sampling_params: dict[str, Any], **others: Any
    ) -> TokenOutput:
        if given := [name for name, value in others.items() if value]:
            raise InvalidInput(f"rollout takes only text from verl, and got {', '.join(given)}")
        prompt, asked = list(map(int, prompt_ids)), dict(sampling_params)
        wants_logprobs = asked.pop("logprobs", False)
        params = await self._params(len(prompt), asked)
        # verl resumes an aborted sample itself. With `replay`, the log-probabilities are
        # normalised over what top-k and top-p kept, as `processed_logprobs` asks.
        sample = await self._client.sampler.sample(
            prompt, params, request_id, resume=False, replay=params.cuts
        )
        return TokenOutput(
            token_ids=sample.output_ids,
            log_probs=sample.logprobs if wants_logprobs else None,
            stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
            extra_fields={
                "global_steps": int(sample.weight_version),
                "num_cached_tokens": sample.cached_tokens,
            },
        )

    async def _params(self, prompt_length: int, asked: dict[str, Any]) -> SamplingParams:
        config = self._config
        # The later turns of an episode have what its earlier ones left of verl's row.
        left = config.prompt_length + config.response_length - prompt_length
        fields = {
            "max_new_tokens": max(min(config.response_length, left), 1),
            "ignore_eos": config.ignore_eos,
        } | {_OUR_NAMES.get(name, name): value for name, value in asked.items()}
        room = (await self._client.fleet.model_info())["token_limit"] - prompt_length
        fields["max_new_tokens"] = min(fields["max_new_tokens"], max(room, 1))
        if self._eos_id is not None and not fields["ignore_eos"]:  # the server may lack a tokenizer
            fields["stop_token_ids"] = [*(fields.get("stop_token_ids") or ()), self._eos_id]
        if (params := checked_params(None, fields)).n != 1:
            raise InvalidInput("sampling_params.n must be 1, since verl takes one sample a call")
        return params
