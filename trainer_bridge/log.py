"""What it takes to debug a reward collapse: each step's figures and samples, on disk and in W&B."""

import json
import os
from pathlib import Path
from typing import Any, Self

import msgspec

from rollout.client.transaction import Push
from rollout.data.sample import FORMAT_VERSION, as_record
from rollout.errors import InvalidInput, missing_extra
from trainer_bridge import ranks
from trainer_bridge.stream.batch import Batch

SAMPLES_IN_WANDB = 16  # per step; the files have all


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
            file.truncate(end)
        for path in (self._folder / "samples").glob("*.jsonl") if resume_at is not None else ():
            if path.stem.isdigit() and int(path.stem) >= (resume_at or 0):
                path.unlink()
        if wandb_options is not None:
            try:
                import wandb
            except ImportError:
                raise missing_extra("W&B", "wandb", "train") from None
            options: dict[str, Any] = {"dir": str(self._folder)} | wandb_options
            self._board = wandb.init(**options)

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
        line |= batch.stats | {"logprob_gap": max(gaps, default=None)}
        if push:
            line |= {"push_seconds": push.seconds, "stall_seconds": push.stall_seconds}
        line |= {name: float(value) for name, value in more.items()}
        ranks.on_rank_zero(lambda: self._write(line, batch))
        return line

    def _write(self, line: dict[str, Any], batch: Batch) -> None:
        records = [
            as_record(sample, group.index, number, reward, group.data)
            for group in batch.groups
            for number, (sample, reward) in enumerate(
                zip(group.samples, group.rewards, strict=True)
            )
        ]
        encoder = msgspec.json.Encoder(
            enc_hook=lambda v: v.tolist() if hasattr(v, "tolist") else repr(v)
        )
        (self._folder / "samples" / f"{line['step']:06}.jsonl").write_bytes(
            encoder.encode_lines(records)
        )
        with self._metrics.open("ab") as file:
            file.write(encoder.encode_lines([line]))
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
