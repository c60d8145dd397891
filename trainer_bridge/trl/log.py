"""What TRL samples and logs, as a `RunLog` for `rollout view`."""

import hashlib
import itertools
import math
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from torch import Tensor
from transformers import TrainerCallback

from rollout.data.sample import TRL_LOG, Sample
from trainer_bridge import ranks
from trainer_bridge.log import RunLog
from trainer_bridge.stream.batch import Batch, build_batch
from trainer_bridge.stream.group import Group

_TWICE = {"reward", "reward_std"}  # TRL's means over `logging_steps`, where we have each step's
_NOT_DATA = ("prompt", "image", "images")


@dataclass
class TrlCompletions:
    """This rank's, from TRL's `_generate`. RLOO gives no masks and no log-probabilities."""

    prompts: list[list[int]]
    outputs: list[list[int]]
    masks: list[list[int]] | None = None
    logprobs: list[list[float]] | None = None


def _as_word(name: str) -> str:
    """A data set's name may have any character, and an evaluation's becomes a folder's."""
    return re.sub(r"[^\w.-]|^[.-]", "_", name)


def _number_of(prompt: Any) -> int:
    """TRL does not say which row a prompt is, so it is named by a digest."""
    return int.from_bytes(hashlib.sha256(repr(prompt).encode()).digest()[:5])


class TrlLog(TrainerCallback):
    """Every method is collective. A step's number is the count of updates before it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._log: RunLog | None = None
        self._samples: list[Sample] = []  # this rank's latest, until they are scored
        self._groups: dict[bool, list[Group]] = {True: [], False: []}  # by whether they train
        self._seconds = defaultdict[str, float](float)
        self._step_began = 0.0
        self._names: dict[str, int] = {}  # of evaluations, with the last step of each
        # Only training may replace an earlier run's log, so evaluations before it wait here.
        self._waiting: list[tuple[int, Batch, str]] = []

    def note_completions(self, made: TrlCompletions, seconds: float) -> None:
        trainer, generation = self._trainer, self._trainer.vllm_generation
        replies, pushing = generation.take_latest()
        replies = [] if getattr(trainer, "rollout_func", None) else replies  # it makes its own
        if trainer.model.training:
            self._seconds["push_seconds"] += pushing
            self._seconds["wait_seconds"] += seconds - pushing
        version, self._samples = str(trainer.state.global_step), []
        for k, (prompt, output) in enumerate(zip(made.prompts, made.outputs, strict=True)):
            mask = list(made.masks[k]) if made.masks else [1] * len(output)
            start = max((place + 1 for place, own in enumerate(mask) if not own), default=0)
            known = made.logprobs[k] if made.logprobs else replies and replies[k].logprobs
            sample = Sample(
                prompt_ids=list(prompt),
                output_ids=list(output),
                logprobs=list(known or [math.nan] * len(output)),
                versions=[version if own else None for own in mask],
                text=trainer.processing_class.decode(output[start:], skip_special_tokens=True),
                finish_reason="stop" if {*output[-1:]} & {*trainer.eos_token_ids} else "length",
                sampling_seed=replies[k].sampling_seed if replies else 0,
                weight_version=version,
                loss_mask=mask if 0 in mask else None,
            )
            if replies and replies[k].output_ids == sample.output_ids:  # as at a stop string
                sample = replace(sample, finish_reason=replies[k].finish_reason)
            self._samples.append(sample)

    def note_rewards(self, rows: list[dict[str, Any]], by_function: Tensor) -> None:
        """`rows` are this rank's. `by_function` is [samples of all ranks, reward functions]."""
        trainer, is_training = self._trainer, self._trainer.model.training
        data = [{k: x for k, x in row.items() if k not in _NOT_DATA} for row in rows]
        numbers = [_number_of(row["prompt"]) for row in rows]
        own = list(zip(self._samples, data, numbers, strict=True))
        everyone = list(itertools.chain(*ranks.all_gather(own)))
        rewards = (by_function.cpu() * trainer.reward_weights.cpu()).nansum(1).tolist()
        names = trainer.reward_func_names
        parts = [
            {k: None if math.isnan(x) else x for k, x in zip(names, each, strict=True)}
            for each in by_function.tolist()
        ]
        size = trainer.num_generations if is_training else trainer.num_generations_eval
        groups = self._groups[is_training]
        for start in range(0, len(everyone), size):
            members = slice(start, start + size)
            samples, (_, row, number) = [x for x, _, _ in everyone[members]], everyone[start]
            scores = rewards[members], parts[members], [dict[str, Any]() for _ in samples]
            groups.append(Group(len(groups), number, row, samples, *scores))

    def _take(self, is_training: bool) -> Batch | None:
        groups, self._groups[is_training] = self._groups[is_training], []
        step = self._trainer.state.global_step - is_training
        return build_batch(groups[:1], groups, step, {}) if groups else None

    def end_evaluation(self, name: str) -> None:
        step = self._trainer.state.global_step
        # A second evaluation of the same weights would repeat the first one's seeds.
        if (batch := self._take(is_training=False)) and self._names.get(name) != step:
            self._names[name] = step
            if self._log:
                self._log.evaluation(step, batch, _as_word(name))
            else:
                self._waiting.append((step, batch, _as_word(name)))

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        folder = Path(args.output_dir, TRL_LOG)
        self._log = RunLog(folder, resume_at=state.global_step)
        ranks.on_rank_zero(lambda: self._trainer._tokenizer.save_pretrained(folder / "tokenizer"))
        waiting = [each for each in self._waiting if each[0] == state.global_step]
        self._names = self._names if waiting else {}
        self._waiting, self._groups[True] = [], []
        for each in waiting:
            self._log.evaluation(*each)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step_began = time.monotonic()
        self._seconds.clear()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        assert self._log is not None
        whole = time.monotonic() - self._step_began
        seconds = {name: self._seconds[name] for name in ("wait_seconds", "push_seconds")}
        seconds |= {"train_seconds": whole - sum(seconds.values()), "step_seconds": whole}
        if batch := self._take(is_training=True):
            self._log.step(state.global_step - 1, batch, None, **seconds)
        else:  # it trained on an earlier step's samples
            self._log.figures(state.global_step - 1, **seconds)

    def on_log(self, args: Any, state: Any, *_: Any, logs: Any = None, **__: Any) -> None:
        if not self._log or "train_runtime" in logs:  # that is the summary at the end
            return
        figures = {k: x for k, x in logs.items() if isinstance(x, int | float) and k != "step"}
        step = max(state.global_step - 1, 0)
        if name := next((x for x in self._names if f"{x}_runtime" in logs), None):
            own = {k.removeprefix(f"{name}_").removeprefix("eval_"): x for k, x in figures.items()}
            figures = {f"{_as_word(name)}/{k}": x for k, x in own.items() if k not in _TWICE}
            step = state.global_step
        self._log.figures(step, **{k: x for k, x in figures.items() if k not in _TWICE})
