"""TRL's trainers, sampling from rollout. docs/guides/trl.md describes them.

TRL ties its importance correction, and the figures that go with it, to `use_vllm` and to the
object `vllm_generation`. Its constructor would need vLLM for that object. So the constructor runs
with `use_vllm` off, and afterwards we turn it on and put in an object of our own.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.errors import InvalidInput, missing_extra
from trainer_bridge.policy.policy import Policy
from trainer_bridge.trl.generation import TrlGeneration
from trainer_bridge.trl.log import TrlCompletions, TrlLog
from trainer_bridge.trl.settings import check_config, check_exact, check_inexact

try:
    import trl
except ImportError:
    raise missing_extra("trainer_bridge.trl", "trl", "trl") from None

__all__ = ["GRPOTrainer", "RLOOTrainer"]

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def _without_vllm(config: Any) -> Iterator[None]:
    """`generation_kwargs` go too, or transformers would check them as its own."""
    if config is None:
        yield
        return
    before = config.use_vllm, config.generation_kwargs
    config.use_vllm, config.generation_kwargs = False, None
    try:
        yield
    finally:
        config.use_vllm, config.generation_kwargs = before


def _completions(values: Tensor, is_token: Tensor, width: int) -> Tensor:
    """From a batch's [rows, columns] to TRL's [rows, width], which has only the completions."""
    columns = is_token[:, :-width].sum(1, keepdim=True) + torch.arange(width, device=values.device)
    return torch.nn.functional.pad(values, (0, width)).gather(1, columns)


def _sampling_from_rollout(base: type) -> Any:
    class Trainer(base):
        """Takes the arguments of TRL's trainer of this name, and `servers`: their URLs. Without
        those it starts a server for each `train` or `evaluate`, and ends it afterwards.
        Its log-probabilities come from `Policy` wherever that applies. `exact_logprobs=True`
        insists on it, and `False` keeps TRL's forward pass.
        `run_log=False` writes no folder for `rollout view`.
        """

        def __init__(
            self,
            model: Any,
            reward_funcs: Any = None,
            args: Any = None,
            *others: Any,
            servers: str | Sequence[str] | None = None,
            exact_logprobs: bool | None = None,
            run_log: bool = True,
            **options: Any,
        ) -> None:
            if args is not None:
                check_config(args, has_servers=servers is not None)
            with _without_vllm(args):
                super().__init__(model, reward_funcs, args, *others, **options)
            self.use_vllm = True
            self.vllm_mode = "server"  # in which every rank takes part in every `generate`
            # One for each model that TRL passes: the bare one, a wrapper, the reference.
            self._policy_of = functools.cache(Policy)
            if obstacle := self._obstacle_to_policy(exact_logprobs):
                check_inexact(self.args, obstacle)
            else:
                self._get_per_token_logps_and_entropies = self._exact_values
            self.vllm_generation = TrlGeneration(self, servers, is_exact=not obstacle)
            self._last_loaded_step = -1
            self._run_log = TrlLog(self) if run_log else None
            if self._run_log:
                self.add_callback(self._run_log)

        def _obstacle_to_policy(self, is_wanted: bool | None) -> str | None:
            if is_wanted is False:
                return "exact_logprobs is False"
            try:
                check_exact(self)
                self._policy_of(self.model)  # it refuses what it cannot run
            except InvalidInput as error:
                if is_wanted:
                    raise
                logger.warning("TRL's own forward pass is used, so the gap is not 0: %s", error)
                return str(error)
            return None

        def _exact_values(
            self,
            model: Any,
            input_ids: Tensor,
            attention_mask: Tensor,
            logits_to_keep: int,
            batch_size: int | None = None,
            compute_entropy: bool = False,
            sampling_mask: Tensor | None = None,
            **_: Any,  # for images and the routers' loss, which have been refused
        ) -> tuple[Tensor, Tensor | None, None]:
            policy, replies = self._policy_of(model), self.vllm_generation.replies
            size, logprobs, entropies = batch_size or len(input_ids), [], []
            for rows in (slice(start, start + size) for start in range(0, len(input_ids), size)):
                is_token = attention_mask[rows]
                tickets = None if sampling_mask is None else sampling_mask[rows]
                batch = replies.batch_of(input_ids[rows], is_token, logits_to_keep, tickets)
                with self.accelerator.autocast():
                    out = policy(batch, entropy="unmasked" if compute_entropy else False)
                logprobs.append(_completions(out.logprobs, is_token, logits_to_keep))
                if out.entropy is not None:
                    entropies.append(_completions(out.entropy, is_token, logits_to_keep))
            return torch.cat(logprobs), torch.cat(entropies) if entropies else None, None

        def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
            began, made = time.monotonic(), super()._generate(prompts)
            if self._run_log:
                more = (made[2], made[4]) if base is trl.GRPOTrainer else ()
                completions = TrlCompletions(made[0], made[1], *more)
                self._run_log.note_completions(completions, time.monotonic() - began)
            return made

        def _calculate_rewards(self, inputs: list[Any], *others: Any) -> Tensor:
            rewards = super()._calculate_rewards(inputs, *others)
            if self._run_log:
                self._run_log.note_rewards(inputs, rewards)
            return rewards

        def _tool_call_loop(self, *args: Any, **options: Any) -> Any:
            with self.vllm_generation.tool_turns():
                return super()._tool_call_loop(*args, **options)

        @contextlib.contextmanager
        def _connected(self) -> Iterator[None]:
            with self.vllm_generation.session() as is_outermost:
                if is_outermost:  # a checkpoint may have been loaded since the last push
                    self._last_loaded_step = -1
                yield

        def train(self, *args: Any, **options: Any) -> Any:
            with self._connected():
                return super().train(*args, **options)

        def evaluation_loop(self, *args: Any, **options: Any) -> Any:
            with self._connected():
                self.vllm_generation.begin_evaluation()
                output = super().evaluation_loop(*args, **options)
            if self._run_log:
                self._run_log.end_evaluation(options.get("metric_key_prefix", "eval"))
            return output

    Trainer.__name__ = Trainer.__qualname__ = base.__name__
    return Trainer


GRPOTrainer = _sampling_from_rollout(trl.GRPOTrainer)
RLOOTrainer = _sampling_from_rollout(trl.RLOOTrainer)
