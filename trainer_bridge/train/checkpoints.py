"""DeepSpeed's checkpoints, each with the inputs' positions and the settings that led to it.

A checkpoint gets its name only once all ranks have written it, so a kill leaves the one before.
"""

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
# These define the run or the layout of its checkpoints, so they cannot change when it resumes.
_FIXED = {
    *("model_path", "random_weights", "seed", "lora_rank", "lora_alpha", "dtype", "zero_stage"),
    *("ranks", "input", "inputs", "prompt_key", "reward", "reward_weights", "answer_key"),
    *("agent", "episode", "env", "env_held_out", "teacher", "algorithm"),
}
_PATHS = {"model_path", "input", "eval_input", "teacher"}
_FUNCTIONS = {"reward", "agent", "episode", "algorithm"}


@dataclass(frozen=True)
class SavedRun:
    step: int = 0  # the next to train
    inputs: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def _absolute(key: str, value: Any) -> Any:
    """A path, `file.py:function` or `NAME=file.py:function` in one spelling.

    An algorithm's or a reward's name is no path, even beside a folder of that name.
    """
    if isinstance(value, list):
        return [_absolute(key, each) for each in value]
    if not isinstance(value, str) or key not in _PATHS | _FUNCTIONS:
        return value
    if key in _PATHS and os.path.exists(value):
        return os.path.abspath(value)
    return re.sub(r"[^=]+\.py(?=:)", lambda file: os.path.abspath(file[0]), value)


def _settings(plan: Plan) -> dict[str, Any]:
    """The settings as they took effect. Each of several inputs has its own under its name."""
    found = asdict(plan.options) | {"dtype": plan.dtype, "zero_stage": plan.zero_stage}
    found |= {"learning_rate": plan.learning_rate, "inputs": list(plan.inputs)}
    found |= {key: x for key, x in vars(plan.objective.algorithm).items() if key in found}
    found |= {"nproc": plan.ranks, "ranks": plan.ranks if plan.zero_stage else None}
    for name, own in plan.inputs.items():
        changed = {k: v for k, v in asdict(own).items() if v != getattr(plan.options, k)}
        found |= {f"{name}.{key}": value for key, value in changed.items()}
    named = [x.rpartition("=")[2] for own in plan.inputs.values() for x in own.reward or ()]
    found["reward_code"] = code_digest(named)
    ignored = ("output", "wandb_options", "server_flags")  # the last two may hold keys
    return {k: _absolute(k.rpartition(".")[2], v) for k, v in found.items() if k not in ignored}


class Checkpoints:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._settings = _settings(plan)  # now, while the reward's files are as they were imported
        self._folder = Path(plan.options.output) / "checkpoints"

    def last(self) -> SavedRun:
        if not (latest := self._folder / "latest").exists():
            names = {path.name for path in self._folder.glob("*")} - {_UNFINISHED}
            if names and "latest.new" not in names:  # which a kill in the first save may leave
                raise InvalidInput(f"{self._folder} holds other files: choose another --output")
            return SavedRun()
        files = sorted((self._folder / latest.read_text().strip()).glob("*model_states.pt"))
        if not files:
            raise InvalidInput(f"{latest} names a checkpoint that is not there")
        state = torch.load(files[0], map_location="cpu", mmap=True, weights_only=False)
        # The example of earlier releases saved the position of its one stream, and no settings.
        inputs = state.get("inputs") or {"": {"position": state["position"]}}
        return SavedRun(state["next_step"], inputs, state.get("settings", {}))

    def changes_since(self, saved: SavedRun) -> list[str]:
        """Name each setting that has changed. Raises for those that would change the past."""
        old, new = saved.settings, self._settings
        keys = [
            key for key in old | new if old.get(key) != new.get(key) and (key in old or "." in key)
        ]
        named = {
            key: f"{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in keys if old
        }
        if "reward_code" in named:  # allowed, or a reward that has crashed could not be mended
            named["reward_code"] = "the reward's code"
        refused = [text for key, text in named.items() if key.rpartition(".")[2] in _FIXED]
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

    def save(self, engine: Any, step: int, inputs: dict[str, Any]) -> None:
        """Collective."""
        ranks.on_rank_zero(lambda: shutil.rmtree(self._folder / _UNFINISHED, ignore_errors=True))
        state = {"next_step": step, "settings": self._settings}
        state["inputs"] = ranks.on_rank_zero(lambda: inputs)  # only rank 0 reads a curriculum
        engine.save_checkpoint(self._folder, _UNFINISHED, state, save_latest=False)
        ranks.all_gather(None)
        ranks.on_rank_zero(lambda: self._publish(step))

    def _publish(self, step: int) -> None:
        shutil.rmtree(self._folder / (name := f"step-{step}"), ignore_errors=True)  # left by a kill
        (new := self._folder / "latest.new").write_text(name)
        for path in [*(self._folder / _UNFINISHED).iterdir(), new]:  # to outlast a power cut too
            with path.open("rb") as file:
                os.fsync(file.fileno())
        (self._folder / _UNFINISHED).rename(self._folder / name)
        new.replace(self._folder / "latest")
        ours = (x for x in self._folder.iterdir() if re.fullmatch(r"step-\d+", x.name))
        others = sorted((x for x in ours if x.name != name), key=os.path.getmtime, reverse=True)
        for older in others[self._plan.options.keep_checkpoints - 1 :]:
            shutil.rmtree(older)
