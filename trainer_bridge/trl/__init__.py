"""TRL's trainers, sampling from rollout. docs/trl.md describes them.

TRL ties its importance correction, and the figures that go with it, to `use_vllm` and to the
object `vllm_generation`. Its constructor would need vLLM for that object. So the constructor runs
with `use_vllm` off, and afterwards we turn it on and put in an object of our own.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rollout.errors import missing_extra
from trainer_bridge.policy.policy import Policy
from trainer_bridge.trl.generation import TrlGeneration
from trainer_bridge.trl.settings import check_config, check_exact

try:
    import trl
except ImportError:
    raise missing_extra("trainer_bridge.trl", "trl", "trl") from None

__all__ = ["GRPOTrainer", "RLOOTrainer"]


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


def _sampling_from_rollout(base: type) -> Any:
    class Trainer(base):
        """Takes the arguments of TRL's trainer of this name, and `servers`: their URLs. Without
        those it starts a server for each `train` or `evaluate`, and ends it afterwards.
        With `exact_logprobs`, its log-probabilities come from `Policy`.
        """

        def __init__(
            self,
            model: Any,
            reward_funcs: Any = None,
            args: Any = None,
            *others: Any,
            servers: str | Sequence[str] | None = None,
            exact_logprobs: bool = False,
            **options: Any,
        ) -> None:
            if args is not None:
                check_config(args, has_servers=servers is not None)
            with _without_vllm(args):
                super().__init__(model, reward_funcs, args, *others, **options)
            self.use_vllm = True
            self.vllm_mode = "server"  # in which every rank takes part in every `generate`
            self.vllm_generation = TrlGeneration(self, servers, exact_logprobs)
            self._last_loaded_step = -1
            if exact_logprobs:
                check_exact(self.args, self.aux_loss_enabled)
                # One for each model that TRL passes: the bare one, a wrapper, the reference.
                self._policy_of = functools.cache(Policy)
                self._policy_of(self.model)  # it refuses what it cannot run
                self._get_per_token_logps_and_entropies = self._exact_values

        def _exact_values(
            self,
            model: Any,
            input_ids: Tensor,
            attention_mask: Tensor,
            logits_to_keep: int,
            batch_size: int | None = None,
            compute_entropy: bool = False,
            **_: Any,  # for images, kept sets and the routers' loss, which have been refused
        ) -> tuple[Tensor, Tensor | None, None]:
            policy, origin = self._policy_of(model), self.vllm_generation.origin
            scored = attention_mask.clone()
            scored[:, :-logits_to_keep] = 0
            splits = (x.split(batch_size or len(x)) for x in (input_ids, attention_mask, scored))
            outputs = [
                policy(
                    input_ids=ids, attention_mask=tokens, loss_mask=mask, origin=origin,
                    entropy=compute_entropy,
                )
                for ids, tokens, mask in zip(*splits, strict=True)
            ]  # fmt: skip

            def completions(name: str) -> Tensor:
                return torch.cat([getattr(out, name)[:, -logits_to_keep:] for out in outputs])

            return (
                completions("logprobs"),
                completions("entropy") if compute_entropy else None,
                None,
            )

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
                return super().evaluation_loop(*args, **options)

    Trainer.__name__ = Trainer.__qualname__ = base.__name__
    return Trainer


GRPOTrainer = _sampling_from_rollout(trl.GRPOTrainer)
RLOOTrainer = _sampling_from_rollout(trl.RLOOTrainer)
