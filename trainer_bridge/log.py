"""What it takes to debug a reward collapse: each step's figures and samples, on disk and in W&B."""

import itertools
import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import msgspec

from rollout.client.transaction import Push
from rollout.data.prompts import without_surrogates
from rollout.data.sample import FORMAT_VERSION, StoredSample
from rollout.errors import InvalidInput, missing_extra, name_some
from rollout.text.source import note_tokenizer
from trainer_bridge import ranks
from trainer_bridge.stream.batch import Batch
from trainer_bridge.stream.group import Group

SAMPLES_IN_WANDB = 16  # per step; the files have all
_PUSH_FIGURES = {
    "push_seconds": "seconds",
    "stall_seconds": "stall_seconds",
    "push_bytes": "bytes_sent",
    "changed_share": "changed_share",
}
_RESERVED = {"format_version", "step", "version", "not_finite", "samples"}
_ENCODER = msgspec.json.Encoder(enc_hook=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v))

Compared = dict[tuple[int, int], tuple[Any, float | None]]  # by a group's id and a sample


def _compared(batch: Batch) -> Compared:
    """Collective: what the trainer gave `compare` on all ranks."""
    own = {key: (values.numpy(), gap) for key, (values, gap) in batch._compared.items()}
    return {place: each for theirs in ranks.all_gather(own) for place, each in theirs.items()}


def _records(group: Group, compared: Compared) -> Iterator[dict[str, Any]]:
    data = without_surrogates(group.data)
    scored = itertools.zip_longest(
        group.samples, group.rewards, group.reward_parts, group.reward_figures
    )
    for number, (sample, reward, parts, figures) in enumerate(scored):
        score: dict[str, Any] = {"reward": reward, "reward_parts": parts, "reward_figures": figures}
        if group.rewards != group.episode_rewards:
            episode = group.episodes[number]
            score |= {"episode": episode, "episode_reward": group.episode_rewards[episode]}
        if (group.id, number) in compared:
            values, gap = compared[group.id, number]
            own = values[len(sample.prompt_ids) :][: len(sample.output_ids)]
            score |= {"trainer_logprobs": own.tolist(), "logprob_gap": gap}
        if group.teacher_logprobs:
            score["teacher_logprobs"] = group.teacher_logprobs[number]
        score |= {"input": group.input, "answer_key": group.answer_key}
        yield StoredSample.of(sample, group.index, number, data, **score).record()


def _with_more(figures: dict[str, Any], more: dict[str, float]) -> dict[str, Any]:
    if taken := sorted(more.keys() & (figures.keys() | _RESERVED)):
        raise InvalidInput(f"the log has its own {name_some(taken)}: give your figure another name")
    return figures | {name: float(value) for name, value in more.items()}


def _step_of(line: bytes) -> float:
    """A line that a kill tore, or that is not ours, counts as later than any step."""
    try:
        return float(json.loads(line)["step"]) if line.endswith(b"\n") else math.inf
    except (ValueError, LookupError, TypeError):
        return math.inf


class RunLog:
    """Writes `metrics.jsonl` and each record's samples. Create it and call it on every rank.

    It never overwrites or deletes a record.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        resume_at: int | None = None,
        wandb: dict[str, Any] | None = None,
    ) -> None:
        """With `resume_at`, the records of that step and later ones move to `dropped/`.

        `wandb` holds the arguments of `wandb.init`, such as `project`.
        """
        self._folder = Path(folder)
        self._metrics = self._folder / "metrics.jsonl"
        self._board: Any = None
        ranks.on_rank_zero(lambda: self._open(resume_at, wandb))

    def _open(self, resume_at: int | None, wandb_options: dict[str, Any] | None) -> None:
        (self._folder / "samples").mkdir(parents=True, exist_ok=True)
        self._metrics.touch()
        if self._metrics.stat().st_size and resume_at is None:
            raise InvalidInput(
                f"{self._metrics} is another run's: resume it, or use another folder"
            )
        has_lost_steps = self._set_aside(resume_at or 0)
        if wandb_options is not None:
            self._open_wandb(wandb_options, resume_at is not None, has_lost_steps)

    def _set_aside(self, first: int) -> bool:
        """Move the steps from `first` on into a new run folder. Returns whether any had figures."""
        lines = self._metrics.read_bytes().splitlines(keepends=True)
        dropped = [line for line in lines if _step_of(line) >= first]
        files = [*self._folder.glob("samples/*.jsonl"), *self._folder.glob("evaluations/*/*.jsonl")]
        files = [path for path in files if path.stem.isdecimal() and int(path.stem) >= first]
        if not dropped and not files:
            return False
        names = (self._folder / "dropped" / str(number) for number in itertools.count(1))
        aside = next(path for path in names if not path.exists())
        aside.mkdir(parents=True)
        (aside / self._metrics.name).write_bytes(b"".join(dropped))
        for path in files:
            (target := aside / path.relative_to(self._folder)).parent.mkdir(
                parents=True, exist_ok=True
            )
            path.replace(target)
        kept = self._metrics.with_suffix(".kept")  # renamed, so that a kill here loses no line
        kept.write_bytes(b"".join(line for line in lines if _step_of(line) < first))
        kept.replace(self._metrics)
        return bool(dropped)

    def _open_wandb(self, given: dict[str, Any], resumes: bool, has_lost_steps: bool) -> None:
        """W&B cannot take rows back, and ignores a step that it has. So where steps were dropped,
        a new run follows the killed one, and begins with the figures that were kept.
        """
        try:
            import wandb
        except ImportError:
            raise missing_extra("W&B", "wandb", "train") from None
        options: dict[str, Any] = {"dir": str(self._folder)} | given
        named = given.get("id") or os.environ.get("WANDB_RUN_ID")
        successor = self._folder / "wandb_id"
        rewinds = "resume_from" in given or "fork_from" in given
        is_same_run = bool(named or given.get("resume"))
        is_new = resumes and not rewinds and (has_lost_steps or not is_same_run)
        if is_new and is_same_run:
            successor.write_text(f"{named or 'run'}-{uuid.uuid4().hex[:8]}")
        if resumes and not rewinds and successor.exists():
            options |= {"id": successor.read_text(), "resume": "allow"}
        self._board = wandb.init(**options)
        for text in self._metrics.read_text().splitlines() if is_new else ():
            line = json.loads(text)
            line |= {name: float(value) for name, value in line.pop("not_finite", {}).items()}
            self._board.log(line, step=line["step"])

    def step(
        self, step: int, batch: Batch, push: Push | None = None, **more: float
    ) -> dict[str, Any]:
        """Log a step once, and return its line. `more` are rank 0's figures, such as the loss."""
        gaps = [gap for own in ranks.all_gather(batch._gaps) for gap in own]
        gap = math.nan if any(map(math.isnan, gaps)) else max(gaps, default=None)
        pushed = {name: getattr(push, field, None) for name, field in _PUSH_FIGURES.items()}
        figures = batch.stats | {"logprob_gap": gap}
        figures |= {name: value for name, value in pushed.items() if value is not None}
        return self._log(step, batch, "samples", "", figures, more)

    def evaluation(
        self, step: int, batch: Batch, name: str = "eval", **more: float
    ) -> dict[str, Any]:
        """Log what `stream.evaluate` returned, as `<name>/reward` and so on. Returns the line."""
        if not re.fullmatch(r"\w[\w.-]*", name) or name == "reward":
            raise InvalidInput(
                f"an evaluation's name must be a word other than reward, not {name!r}"
            )
        return self._log(step, batch, f"evaluations/{name}", f"{name}/", batch.stats, more)

    def figures(self, step: int, /, **figures: float) -> None:
        """Log rank 0's figures without samples. A step may get any number of such lines."""
        line = _with_more({"format_version": FORMAT_VERSION, "step": step}, figures)
        ranks.on_rank_zero(lambda: self._append(line, {}))

    def _log(
        self,
        step: int,
        batch: Batch,
        folder: str,
        prefix: str,
        figures: dict[str, Any],
        more: dict[str, float],
    ) -> dict[str, Any]:
        line = {"format_version": FORMAT_VERSION, "step": step, "version": batch.version}
        line |= {prefix + name: value for name, value in _with_more(figures, more).items()}
        compared = _compared(batch)
        path = self._folder / folder / f"{step:06}.jsonl"
        ranks.on_rank_zero(lambda: self._write(line, batch, compared, path, f"{prefix}samples"))
        return line

    def _write(
        self, line: dict[str, Any], batch: Batch, compared: Compared, path: Path, table_name: str
    ) -> None:
        if path.exists():
            raise InvalidInput(
                f"{path} holds step {line['step']} already. Log each step once, and give "
                "evaluations to log.evaluation, each under its own name"
            )
        if batch._origin:
            note_tokenizer(self._folder, batch._origin.tokenizer)
        records = [record for group in batch.groups for record in _records(group, compared)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_ENCODER.encode_lines(records))
        tables = {}
        if self._board:
            import wandb

            columns: Any = ["index", "sample", "text", "reward", "finish_reason"]
            shown = records[:: max(len(records) // SAMPLES_IN_WANDB, 1)]
            rows = [[record[key] for key in columns] for record in shown]
            tables[table_name] = wandb.Table(columns, data=rows)
        self._append(line, tables)

    def _append(self, line: dict[str, Any], tables: dict[str, Any]) -> None:
        with self._metrics.open("ab") as file:
            # JSON has no NaN. As a bare null, it would look like a figure that was not measured.
            broken = {k: str(v) for k, v in line.items() if v is not None and not math.isfinite(v)}
            file.write(_ENCODER.encode_lines([line | {"not_finite": broken} if broken else line]))
        if self._board:
            self._board.log(line | tables, step=line["step"])

    def close(self) -> None:
        if self._board:
            self._board.finish()
            self._board = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
