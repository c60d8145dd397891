"""What it takes to debug a reward collapse: each step's figures and samples, on disk and in W&B."""

import json
import math
import os
import uuid
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import msgspec

from rollout.client.transaction import Push
from rollout.data.prompts import without_surrogates
from rollout.data.sample import FORMAT_VERSION, StoredSample, note_tokenizer
from rollout.errors import InvalidInput, missing_extra
from trainer_bridge import ranks
from trainer_bridge.stream.batch import Batch
from trainer_bridge.stream.group import Group

SAMPLES_IN_WANDB = 16  # per step; the files have all


Compared = dict[tuple[int, int], tuple[Any, float | None]]  # by a group's id and a sample


def _compared(batch: Batch) -> Compared:
    """Collective: what the trainer gave `compare` on all ranks."""
    groups = batch.group_ids.tolist()
    places = {
        row: (group, k - groups.index(group))
        for k, (row, group) in enumerate(zip(batch.rows.tolist(), groups, strict=True))
    }
    own = {places[k]: (x.numpy(), gap) for k, (x, gap) in batch._compared.items() if k in places}
    return {place: each for theirs in ranks.all_gather(own) for place, each in theirs.items()}


def _records(group: Group, compared: Compared) -> Iterator[dict[str, Any]]:
    data = without_surrogates(group.data)
    scored = zip_longest(group.samples, group.rewards, group.reward_parts, group.reward_figures)
    for number, (sample, reward, parts, figures) in enumerate(scored):
        score = {"reward": reward, "reward_parts": parts, "reward_figures": figures}
        if group.rewards != group.episode_rewards:
            episode = group.episodes[number]
            score |= {"episode": episode, "episode_reward": group.episode_rewards[episode]}
        if (group.id, number) in compared:
            values, gap = compared[group.id, number]
            own = values[len(sample.prompt_ids) :][: len(sample.output_ids)]
            score |= {"trainer_logprobs": own.tolist(), "logprob_gap": gap}
        yield StoredSample.of(sample, group.index, number, data, **score).record()


class RunLog:
    """Writes `metrics.jsonl` and `samples/STEP.jsonl`. Create it and call it on every rank."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        resume_at: int | None = None,
        wandb: dict[str, Any] | None = None,
    ) -> None:
        """With `resume_at`, what a killed run logged for that step and later ones is dropped.

        `wandb` holds the arguments of `wandb.init`, such as `project`.
        """
        self._folder = Path(folder)
        self._metrics = self._folder / "metrics.jsonl"
        self._board: Any = None
        ranks.on_rank_zero(lambda: self._open(resume_at, wandb))

    def _open(self, resume_at: int | None, wandb_options: dict[str, Any] | None) -> None:
        (self._folder / "samples").mkdir(parents=True, exist_ok=True)
        with self._metrics.open("a+b") as file:
            if file.tell() and resume_at is None:
                raise InvalidInput(
                    f"{self._metrics} is another run's: resume it, or use another folder"
                )
            file.seek(end := 0)
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] >= resume_at:
                    break
                end += len(line)
            has_lost_steps = file.seek(0, os.SEEK_END) > end
            file.truncate(end)
        for path in (self._folder / "samples").glob("*.jsonl") if resume_at is not None else ():
            if path.stem.isdigit() and int(path.stem) >= (resume_at or 0):
                path.unlink()
        if wandb_options is not None:
            self._open_wandb(wandb_options, resume_at is not None, has_lost_steps)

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
        """Log a step, and return its line. `more` are rank 0's own figures, such as the loss."""
        gaps = [gap for own in ranks.all_gather(batch._gaps) for gap in own]
        line: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "step": step,
            "version": batch.version,
        }
        gap = math.nan if any(map(math.isnan, gaps)) else max(gaps, default=None)
        line |= batch.stats | {"logprob_gap": gap}
        if push:
            line |= {"push_seconds": push.seconds, "stall_seconds": push.stall_seconds}
            sizes = {"push_bytes": push.bytes_sent, "changed_share": push.changed_share}
            line |= {name: value for name, value in sizes.items() if value is not None}
        line |= {name: float(value) for name, value in more.items()}
        compared = _compared(batch)
        ranks.on_rank_zero(lambda: self._write(line, batch, compared))
        return line

    def _write(self, line: dict[str, Any], batch: Batch, compared: Compared) -> None:
        if batch._origin:
            note_tokenizer(self._folder, batch._origin.tokenizer)
        records = [record for group in batch.groups for record in _records(group, compared)]
        encoder = msgspec.json.Encoder(
            enc_hook=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v)
        )
        (self._folder / "samples" / f"{line['step']:06}.jsonl").write_bytes(
            encoder.encode_lines(records)
        )
        with self._metrics.open("ab") as file:
            # JSON has no NaN. As a bare null, it would look like a figure that was not measured.
            broken = {k: str(v) for k, v in line.items() if v is not None and not math.isfinite(v)}
            file.write(encoder.encode_lines([line | {"not_finite": broken} if broken else line]))
        if self._board:
            import wandb

            columns: Any = ["index", "sample", "text", "reward", "finish_reason"]
            shown = records[:: max(len(records) // SAMPLES_IN_WANDB, 1)]
            table = wandb.Table(
                columns, data=[[record[key] for key in columns] for record in shown]
            )
            self._board.log(line | {"samples": table}, step=line["step"])

    def close(self) -> None:
        if self._board:
            self._board.finish()
            self._board = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
