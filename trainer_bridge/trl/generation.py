"""What TRL's trainers call in place of their `VLLMGeneration`."""

import contextlib
import dataclasses
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence, Sized
from typing import Any

from msgspec.structs import replace

from rollout.data.sample import Sample
from rollout.errors import InvalidInput
from rollout.protocol.messages import TransportName
from rollout.protocol.sampling import derive_seed
from rollout.runtime.tasks import gather_or_cancel
from trainer_bridge import ranks
from trainer_bridge.client import RolloutClient
from trainer_bridge.fleets.local_fleet import LocalFleet
from trainer_bridge.origin import Origin
from trainer_bridge.stream.batch import with_numerics_of
from trainer_bridge.trl import settings
from trainer_bridge.trl.replies import GeneratedReplies
from trainer_bridge.weights.source import WeightSource
from trainer_bridge.weights.sync import WeightSync

_EVALUATION = -1  # stands for the step in the seeds, so that evaluations can be compared
_PROMPTS_AT_ONCE = 256  # that are tokenised to find the longest

Completion = tuple[Sample, list[list[int]] | None]  # with each token's kept ids, if TRL needs them


class TrlGeneration:
    """Every method is collective."""

    def __init__(self, trainer: Any, servers: str | Sequence[str] | None, is_exact: bool) -> None:
        if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
            raise InvalidInput('FSDP1 is not supported: set "version": 2 in fsdp_config')
        self._dtype = WeightSource(trainer.model).weights()[0].base.dtype  # refuses quantized ones
        self._trainer = trainer
        self._servers = servers
        self._is_exact = is_exact
        params = settings.sampling_params(trainer.args)
        stops = {*(params.stop_token_ids or ()), *trainer.eos_token_ids} - {None}
        self._params = replace(params, stop_token_ids=sorted(stops))
        self._corrects = settings.corrects(trainer.args)
        self._reports_kept = self._corrects and not is_exact and settings.needs_kept_sets(params)
        self._replies: dict[bool, GeneratedReplies] = {}  # the latest of training and of evaluation
        self._open = contextlib.ExitStack()
        self._asleep = contextlib.ExitStack()  # holds the servers released, between two `generate`s
        self._is_in_session = False
        self._sync: WeightSync | None = None
        self._calls: dict[int, int] = {}  # counts `generate`s in this step and this evaluation
        self._is_in_tool_turns = False
        self._first_replies: list[Sample] = []
        self._push_seconds = 0.0

    @contextlib.contextmanager
    def session(self) -> Iterator[bool]:
        """Sessions nest. The outermost ends the connection, and the servers that we started."""
        if self._is_in_session:
            yield False
            return
        self._is_in_session = True
        try:
            with self._open, self._asleep:
                yield True
        finally:
            self._is_in_session = False
            self._sync = None
            self._calls.clear()

    def begin_evaluation(self) -> None:
        self._calls.pop(_EVALUATION, None)

    @contextlib.contextmanager
    def tool_turns(self) -> Iterator[None]:
        """Have TRL drop a tool result that leaves no room in the servers' context.

        With servers, TRL takes that limit from the model's config. No forward pass runs meanwhile.
        """
        config = self._trainer.model.config.get_text_config()
        own = config.max_position_embeddings
        config.max_position_embeddings, self._is_in_tool_turns = self._token_limit, True
        try:
            yield
        finally:
            config.max_position_embeddings, self._is_in_tool_turns = own, False

    def _longest_prompt(self) -> int | None:
        """The most tokens of any prompt, or None if the data sets cannot be read beforehand."""
        trainer = self._trainer
        held_out = trainer.eval_dataset
        held_out = list(held_out.values()) if isinstance(held_out, dict) else [held_out]
        sets = [each for each in (trainer.train_dataset, *held_out) if each is not None]
        has_environments = getattr(trainer, "environment_factories", None)  # they add to prompts
        if has_environments or not all(isinstance(each, Sized) for each in sets):
            return None
        longest = 0
        for each in sets:
            prompts = (row["prompt"] for row in each)
            while batch := list(itertools.islice(prompts, _PROMPTS_AT_ONCE)):
                longest = max(longest, *map(len, trainer._tokenize_prompts(batch)[0]))
        return longest

    def _require_room(self, prompt_tokens: int | None) -> None:
        """Only the context may end a completion early, and not a KV pool that is smaller."""
        pool, most = self._token_limit, self._params.max_new_tokens
        tokens, need = self._context_length, f"the context of {self._context_length}"
        if prompt_tokens is not None and most is not None and prompt_tokens + most < tokens:
            tokens = prompt_tokens + most
            need = f"a prompt of {prompt_tokens} and max_completion_length {most}"
        if tokens > pool:
            advice = (
                "raise vllm_gpu_memory_utilization, or lower vllm_max_model_length"
                if self._servers is None
                else "start it with a larger --max-total-tokens, or a smaller --context-length"
            )
            raise InvalidInput(
                f"a server's KV pool of {pool} tokens would cut completions short, since it cannot "
                f"hold {need}: {advice}"
            )

    def _start_servers(self) -> list[str]:
        trainer, config = self._trainer, self._trainer.args
        folder = self._open.enter_context(tempfile.TemporaryDirectory(prefix="rollout-trl-"))
        for part in (trainer.model.config, trainer.processing_class):
            part.save_pretrained(folder)
        gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if config.device.type == "cuda" else 1
        count = max(gpus // config.vllm_tensor_parallel_size, 1)
        fleet = LocalFleet(
            count, folder, settings.server_flags(config, self._dtype), share_gpus=True
        )
        return self._open.enter_context(fleet).urls

    def sync_weights(self) -> None:
        if self._sync:
            self._push_seconds += self._sync.push().seconds
            return
        trainer = self._trainer
        urls = self._start_servers() if self._servers is None else self._servers
        client = RolloutClient(urls, timeout=trainer.args.vllm_server_timeout)
        self._client = self._open.enter_context(client)
        infos = ranks.on_rank_zero(lambda: client.loop.run(client.fleet.infos()))
        self._token_limit = min(info["token_limit"] for info in infos)
        self._context_length = min(info["context_length"] for info in infos)
        if self._token_limit < self._context_length:
            self._require_room(ranks.on_rank_zero(self._longest_prompt))
        transport: TransportName = "shared" if self._servers is None else "distributed"
        self._sync = WeightSync(client, trainer.model, transport, version=trainer.state.global_step)
        self._open.callback(self._sync.close)
        self._origin = Origin.of(infos[0], trainer.temperature, has_adapter=False)

    @property
    def replies(self) -> GeneratedReplies:
        """Those that TRL is now training on, or evaluating. A `rollout_func` leaves none."""
        return self._replies.get(self._trainer.model.training) or GeneratedReplies(self._origin, 0)

    def take_latest(self) -> tuple[list[Sample], float]:
        """Since the last call: this rank's first replies, and the seconds spent in pushes."""
        latest = self._first_replies, self._push_seconds
        self._first_replies, self._push_seconds = [], 0.0
        return latest

    def _tickets_for(self, made: list[Completion], own: list[Completion]) -> list[list[list[int]]]:
        assert self._sync is not None
        if not self._is_in_tool_turns:
            origin = dataclasses.replace(self._origin, trainer=self._sync.trainer_weights())
            self._replies[self._trainer.model.training] = GeneratedReplies(
                origin, self._sync.version
            )
        replies = self.replies
        known = replies.origin.numerics if self._is_in_tool_turns else []
        origin = with_numerics_of(replies.origin, [sample for sample, _ in made])
        replies.origin = dataclasses.replace(
            origin, numerics=[*dict.fromkeys(known + origin.numerics)]
        )
        return [replies.add(sample) for sample, _ in own]

    def generate(
        self,
        prompts: list[list[int]],
        images: list[Any] | None = None,
        num_generations: int = 1,
        profiler: Any = None,
    ) -> tuple[Any, ...]:
        """TRL lists a prompt once for each of its samples, so `num_generations` is not needed."""
        gathered = ranks.all_gather((prompts, any(images or ())))
        if any(has_images for _, has_images in gathered):
            raise InvalidInput("images are not supported: the bridge sends only token ids")
        if self._sync is None:
            self.sync_weights()
        everyone = [list(prompt) for own, _ in gathered for prompt in own]
        if not self._is_in_tool_turns:  # whose tokens count towards max_completion_length
            self._require_room(max(map(len, everyone), default=0))
        seed = self._next_seed()
        loop = self._client.loop
        self._asleep.close()
        with profiler or contextlib.nullcontext():
            if ranks.on_rank_zero(lambda: loop.run(self._has_lost_its_servers())):
                assert self._sync is not None
                self._sync.push_again()
            made = ranks.on_rank_zero(lambda: loop.run(self._complete(everyone, seed)))
        if self._trainer.args.vllm_enable_sleep_mode:
            self._asleep.enter_context(self._client.released())
        start = sum(len(own) for own, _ in gathered[: ranks.rank()])
        own = made[start : start + len(prompts)]
        if not self._is_in_tool_turns:
            self._first_replies = [sample for sample, _ in own]
        kept = [each for _, each in own] if self._reports_kept else None
        return (
            prompts,
            [list(sample.output_ids) for sample, _ in own],
            [[[value] for value in sample.logprobs] for sample, _ in own],
            [[[token] for token in sample.output_ids] for sample, _ in own],
            self._tickets_for(made, own) if self._is_exact else kept,
        )

    def _next_seed(self) -> int:
        """The seed follows from the step, so a resumed run samples what the unbroken one did."""
        trainer = self._trainer
        step = trainer.state.global_step if trainer.model.training else _EVALUATION
        call = self._calls.get(step, 0)
        self._calls = {k: n for k, n in self._calls.items() if step == _EVALUATION} | {
            step: call + 1
        }
        return derive_seed(trainer.args.seed, step, call)

    async def _has_lost_its_servers(self) -> bool:
        await self._client.fleet.monitor.refresh()
        return not self._client.fleet.monitor.current

    async def _complete(self, prompts: list[list[int]], seed: int) -> list[Completion]:
        sampler = self._client.inner.sampler
        limit = self._token_limit
        # Without its correction, TRL trains on the model's own distribution.
        unmasked = self._is_exact and not self._corrects and self._params.reshapes

        async def complete(index: int, prompt: list[int]) -> Completion:
            most = self._params.max_new_tokens
            params = replace(
                self._params,
                sampling_seed=derive_seed(seed, index),
                max_new_tokens=None if most is None or len(prompt) + most > limit else most,
            )
            kept: list[list[int]] | None = [] if self._reports_kept else None
            with sampler.router.member_of(group := hash(tuple(prompt))):
                sample = await sampler.sample(
                    prompt, params, group, unmasked=unmasked, kept=kept, replay=self._is_exact
                )
            if len(sample.prompt_ids) < len(prompt):
                raise InvalidInput("a server has cut a prompt short (--allow-auto-truncate)")
            return sample, kept

        return await gather_or_cancel(complete(*each) for each in enumerate(prompts))
