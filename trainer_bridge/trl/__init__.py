"""TRL's trainers, sampling from rollout. docs/trl.md describes them.

TRL ties its importance correction, and the figures that go with it, to `use_vllm` and to the
object `vllm_generation`. Its constructor would need vLLM for that object. So the constructor runs
with `use_vllm` off, and afterwards we turn it on and put in an object of our own.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rollout.errors import missing_extra
from trainer_bridge.trl.generation import TrlGeneration
from trainer_bridge.trl.settings import check_config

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
        """

        def __init__(
            self,
            model: Any,
            reward_funcs: Any = None,
            args: Any = None,
            *others: Any,
            servers: str | Sequence[str] | None = None,
            **options: Any,
        ) -> None:
            if args is not None:
                check_config(args, has_servers=servers is not None)
            with _without_vllm(args):
                super().__init__(model, reward_funcs, args, *others, **options)
            self.use_vllm = True
            self.vllm_mode = "server"  # in which every rank takes part in every `generate`
            self.vllm_generation = TrlGeneration(self, servers)
            self._last_loaded_step = -1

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
