"""One rank's run: sample, train, push, log, and now and then evaluate and save."""

import contextlib
import fcntl
import os
import signal
import time
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from rollout.errors import InvalidInput, RolloutError
from rollout.protocol.keys import Keys
from trainer_bridge import ranks
from trainer_bridge.client import RolloutClient
from trainer_bridge.fleets.local_fleet import LocalFleet
from trainer_bridge.log import RunLog
from trainer_bridge.stream.teacher import is_url
from trainer_bridge.train.checkpoints import Checkpoints, SavedRun
from trainer_bridge.train.inputs import Inputs
from trainer_bridge.train.learner import Learner
from trainer_bridge.train.models import save_model, saved_model_step
from trainer_bridge.train.plan import Plan
from trainer_bridge.train.report import TerminalReport, say
from trainer_bridge.weights.sync import WeightSync

SIGNALS = (signal.SIGINT, signal.SIGTERM)
TEACHER_SHARE = 0.4  # of its GPU, for a teacher that we start


def _lock(folder: Path, stack: contextlib.ExitStack) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fcntl.flock(
            stack.enter_context((folder / ".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB
        )
    except BlockingIOError:
        raise InvalidInput(f"another run is writing to {folder}") from None
    except OSError as error:
        raise InvalidInput(f"--output {folder} cannot be written: {error}") from None


class TrainingRun:
    def __init__(
        self,
        plan: Plan,
        keys: Keys,
        server_flags: list[str],
        checkpoints: Checkpoints,
        saved: SavedRun,
        stack: contextlib.ExitStack,
    ) -> None:
        """The servers start first, so that rows and teacher are checked before the model loads."""
        self._plan, self._options = plan, (options := plan.options)
        self._checkpoints, self._step, self._saved_step = checkpoints, saved.step, saved.step
        self._signal, self._is_mid_step = 0, False
        enter = stack.enter_context
        teacher: Any = options.teacher
        if teacher and not is_url(teacher):
            flags = ["--log-level=warning", f"--mem-fraction-static={TEACHER_SHARE}"]
            flags += ["--skip-tokenizer-init"] if options.skip_tokenizer_init else []
            teacher = enter(LocalFleet(1, teacher, flags)).urls
        teacher = teacher and enter(RolloutClient(teacher, **asdict(keys)))
        if not (urls := options.servers):
            say("Starting the servers. Their first start on a machine compiles kernels.")
            fleet = LocalFleet(
                plan.server_count, options.model_path, server_flags, share_gpus=plan.is_colocated
            )
            urls = enter(fleet).urls
        self._client = enter(RolloutClient(urls, **asdict(keys)))
        self._inputs = enter(contextlib.closing(Inputs(plan, self._client, teacher, saved.inputs)))
        with self._with_the_gpus():
            self._learner = Learner(plan)
            if saved.step:
                self._checkpoints.load(self._learner.engine)
        transport = options.chosen_transport
        self._sync = WeightSync(
            self._client,
            self._learner.engine,
            transport,
            version=saved.step,
            in_flight=options.in_flight,
            delta=options.delta,
            folder=Path(options.output) / "pushes" if transport == "disk" else None,
        )
        stack.callback(self._sync.close)
        board = {"project": os.environ.get("WANDB_PROJECT", "rollout"), "config": asdict(options)}
        board |= options.json_object("wandb_options")
        dropped = set(Path(options.output).glob("dropped/*"))
        self._log = enter(
            RunLog(options.output, resume_at=saved.step, wandb=board if options.wandb else None)
        )
        for path in set(Path(options.output).glob("dropped/*")) - dropped:
            say(f"The log of steps that no checkpoint holds is now in {path}.")
        self._report = TerminalReport(plan)

    def _with_the_gpus(self) -> contextlib.AbstractContextManager[None]:
        """Where the servers share the trainer's GPUs, they take turns at the memory."""
        return self._client.released() if self._plan.is_colocated else contextlib.nullcontext()

    def _on_signal(self, number: int, _: object) -> None:
        if self._signal and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait
        self._signal = number
        self._inputs.interrupt()

    def _stop_signal(self) -> int:
        """Collective: the signal that any rank has had, or 0."""
        return max(ranks.all_gather(self._signal))

    def run(self) -> int:
        """Returns the exit status. If the run ends between two steps, it saves first."""
        for number in SIGNALS:
            signal.signal(number, self._on_signal)
        options = self._options
        try:
            while not self._stop_signal():
                if self._step in (0, options.steps) or self._is_due(options.eval_every):
                    for name, batch in self._inputs.evaluate().items():
                        self._report.evaluation(name, self._log.evaluation(self._step, batch, name))
                if self._step == options.steps:
                    return self._finish()
                self._train_step()
                if self._is_due(options.save_every) and self._step < options.steps:
                    self._save()
        except RolloutError:  # these are raised on every rank
            if self._is_mid_step:
                raise
            if not self._stop_signal():
                self._stop()
                raise
        self._stop()
        return 128 + self._stop_signal()

    def _stop(self) -> None:
        self._save()
        if step := self._step:
            say(
                f"Saved after {step} steps. The same command goes on, "
                f"and with --steps {step} it writes the model."
            )

    def _is_due(self, every: int) -> bool:
        return every > 0 and self._step % every == 0

    def _save(self) -> None:
        if self._step > self._saved_step:
            self._checkpoints.save(self._learner.engine, self._step, self._inputs.saved())
            self._saved_step = self._step

    def _finish(self) -> int:
        folder = Path(self._options.output)
        self._save()
        save_model(self._learner.engine, self._plan, folder / "model", self._step)
        say(f"The model is in {folder / 'model'}. To look at the run: rollout view {folder}")
        return 0

    def _train_step(self) -> None:
        began = time.monotonic()
        batch = self._inputs.next_batch()
        figures, push, failure = {"wait_seconds": time.monotonic() - began}, None, None
        with self._with_the_gpus():
            self._is_mid_step = True  # the weights are those of no step, and must not be saved
            figures |= self._learner.train(batch, self._step)
            figures["train_seconds"] = time.monotonic() - began - figures["wait_seconds"]
            self._inputs.note_trained(self._step + 1, batch)
            try:
                push = self._sync.push() if self._options.push else None
            except RolloutError as error:  # the step is trained, so it is logged and saved
                failure = error
            figures["step_seconds"] = time.monotonic() - began
            self._report.step(self._log.step(self._step, batch, push, **figures))
            self._step, self._is_mid_step = self._step + 1, False
        if failure:
            raise failure


def train(plan: Plan, keys: Keys, server_flags: list[str]) -> int:
    """Run on every rank, once the process group is there. Returns the exit status."""
    folder, checkpoints = Path(plan.options.output), Checkpoints(plan)
    with contextlib.ExitStack() as stack:
        ranks.on_rank_zero(lambda: _lock(folder, stack))
        saved = ranks.on_rank_zero(checkpoints.last)
        model_step = ranks.on_rank_zero(
            lambda: saved_model_step(plan, folder / "model", saved.step > 0)
        )
        for change in checkpoints.changes_since(saved):
            say(f"Changed: {change}")
        if model_step == saved.step == plan.options.steps:
            say(f"The run has ended after {saved.step} steps. Its model is in {folder / 'model'}.")
            return 0
        if saved.step:
            say(f"Going on after step {saved.step}.")
        return TrainingRun(plan, keys, server_flags, checkpoints, saved, stack).run()
