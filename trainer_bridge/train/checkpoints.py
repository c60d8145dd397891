"""DeepSpeed's checkpoints, each with the inputs' positions and the settings that led to it.

A checkpoint gets its name only once all ranks have written it, so a kill leaves the one before.
"""

import itertools
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from msgspec.structs import asdict

from rollout.errors import InvalidInput
from rollout.offline.reward_code import code_digest
from trainer_bridge import ranks
from trainer_bridge.train.plan import Plan

_UNFINISHED = "unfinished"
# With other values, the steps that were trained would not be this command's, or would not load.
_OF_THE_PAST = {
    *("model_path", "random_weights", "seed", "lora_rank", "lora_alpha", "dtype", "zero_stage"),
    *("ranks", "input", "inputs", "prompt_key", "reward", "reward_weights", "answer_key"),
    *("agent", "episode", "teacher", "algorithm"),
}


@dataclass(frozen=True)
class SavedRun:
    step: int = 0  # the next to train
    inputs: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    has_model: bool = False  # `model/` holds these weights


def _settings(plan: Plan) -> dict[str, Any]:
    """The settings as they took effect. Each of several inputs has its own under its name."""

    def plain(value: Any) -> Any:
        return os.path.abspath(value) if isinstance(value, str) and os.path.exists(value) else value

    found = asdict(plan.options) | {"dtype": plan.dtype, "zero_stage": plan.zero_stage}
    found |= {"learning_rate": plan.learning_rate, "inputs": list(plan.inputs)}
    found["ranks" if plan.zero_stage else "unsharded_ranks"] = plan.ranks
    for name, own in plan.inputs.items():
        changed = {k: v for k, v in asdict(own).items() if v != getattr(plan.options, k)}
        found |= {f"{name}.{key}": value for key, value in changed.items()}
    named = [x.rpartition("=")[2] for own in plan.inputs.values() for x in own.reward or ()]
    found["reward_code"] = code_digest(named)
    paths = ("model_path", "input", "eval_input", "teacher")
    ignored = ("output", "nproc", "wandb_options", "server_flags")  # the last two may hold keys
    return {
        k: plain(v) if k.rpartition(".")[2] in paths else v
        for k, v in found.items()
        if k not in ignored
    }


class Checkpoints:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._folder = Path(plan.options.output) / "checkpoints"

    def last(self) -> SavedRun:
        if not (latest := self._folder / "latest").exists():
            return SavedRun()
        files = sorted((self._folder / latest.read_text().strip()).glob("*model_states.pt"))
        if not files:
            raise InvalidInput(f"{latest} names a checkpoint that is not there")
        state = torch.load(files[0], map_location="cpu", mmap=True, weights_only=False)
        # The example of earlier releases saved the position of its one stream, and no settings.
        inputs = state.get("inputs") or {"": {"position": state["position"]}}
        return SavedRun(
            state["next_step"], inputs, state.get("settings", {}), state.get("has_model", False)
        )

    def changes_since(self, saved: SavedRun) -> list[str]:
        """Name each setting that has changed. Raises for those that would change the past."""
        old, new = saved.settings, _settings(self._plan)
        keys = [
            key for key in old | new if old.get(key) != new.get(key) and (key in old or "." in key)
        ]
        named = {
            key: f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in keys if old
        }
        refused = [text for key, text in named.items() if key.rpartition(".")[2] in _OF_THE_PAST]
        if self._plan.options.steps < saved.step:
            refused.append(f"steps is {self._plan.options.steps}")
        if refused:
            raise InvalidInput(
                f"{self._folder.parent} holds {saved.step} trained steps, which these settings "
                f"would change: {'; '.join(refused)}. Choose another --output"
            )
        return list(named.values())

    def load(self, engine: Any) -> None:
        engine.load_checkpoint(self._folder)

    def save(self, engine: Any, step: int, inputs: dict[str, Any], has_model: bool = False) -> None:
        """Collective."""
        ranks.on_rank_zero(lambda: shutil.rmtree(self._folder / _UNFINISHED, ignore_errors=True))
        state = {"next_step": step, "settings": _settings(self._plan), "has_model": has_model}
        state["inputs"] = ranks.on_rank_zero(lambda: inputs)  # only rank 0 reads a curriculum
        engine.save_checkpoint(self._folder, _UNFINISHED, state, save_latest=False)
        ranks.all_gather(None)
        ranks.on_rank_zero(lambda: self._publish(step))

    def _publish(self, step: int) -> None:
        """A step that is saved again gets another name, so that `latest` is whole at all times."""
        names = (f"step-{step}" + f"-{again}" * bool(again) for again in itertools.count())
        name = next(each for each in names if not (self._folder / each).exists())
        (new := self._folder / "latest.new").write_text(name)
        for path in [*(self._folder / _UNFINISHED).iterdir(), new]:  # to outlast a power cut too
            with path.open("rb") as file:
                os.fsync(file.fileno())
        (self._folder / _UNFINISHED).rename(self._folder / name)
        new.replace(self._folder / "latest")
        ours = (x for x in self._folder.iterdir() if re.fullmatch(r"step-\d+(-\d+)?", x.name))
        others = sorted((x for x in ours if x.name != name), key=os.path.getmtime, reverse=True)
        for older in others[self._plan.options.keep_checkpoints - 1 :]:
            shutil.rmtree(older)
