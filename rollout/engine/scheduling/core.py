"""The step loop's state: stepping, pausing and draining, and the switch of weights.

Every method runs on the step loop. With overlap, one step stays launched between calls of `step`,
so that the device works while the host plans. Any method that ends or changes requests first
collects that step.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from rollout.engine.scheduling.features import features_of
from rollout.engine.scheduling.features.time_limit import Pace
from rollout.engine.scheduling.grammars import Grammars
from rollout.engine.scheduling.kv.balance import PoolBalance
from rollout.engine.scheduling.plan import Chunk, ChunkResult
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.engine.scheduling.sequence import Sequence
from rollout.engine.scheduling.speculation import Speculation
from rollout.engine.scheduling.stall import Stall
from rollout.errors import Conflict, InvalidInput
from rollout.protocol.commands import AdapterChanges, Switch, Switched
from rollout.protocol.messages import (
    DRAINING,
    FROZEN,
    Finish,
    MemoryTag,
    Output,
    PauseMode,
    Request,
    Status,
)
from rollout.runtime.gpu_memory.plan import Pools
from rollout.text.detokenizer import Vocabulary


class StepRunner(Protocol):
    """What the core asks of `execution/runner.py`, which it cannot import without torch."""

    def launch(self, plan: list[Chunk]) -> Any: ...
    def collect(self, launched: Any) -> list[ChunkResult]: ...
    def switch_weights(self, adapters: AdapterChanges) -> None: ...
    def drop_adapter(self, key: int) -> None: ...
    def set_released(self, tags: set[MemoryTag]) -> Pools | None:
        """Returns the pools' sizes if they have come back, which may be smaller."""

    def resize(self, pools: Pools) -> Pools:
        """Returns the sizes that there was room for."""


@dataclass(slots=True)
class _Step:
    sequences: list[Sequence]
    launched: Any


class EngineCore:
    def __init__(
        self,
        runner: StepRunner,
        scheduler: Scheduler,
        vocabulary: Vocabulary | None = None,
        overlaps: bool = False,
        grammars: Grammars | None = None,
        speculation: Speculation | None = None,
        balance: PoolBalance | None = None,
    ) -> None:
        self.runner = runner
        self.scheduler = scheduler
        self.version = "0"
        self.clock: Callable[[], float] = time.perf_counter  # times steps, for speculation
        self._vocabulary = vocabulary
        self.grammars = grammars
        self._speculation = speculation
        self._balance = balance
        self._ended = 0  # samples, since the start
        self._overlaps = overlaps
        self._pace = Pace()
        self._last_group: tuple[list[int], int, int] = ([], 0, 0)  # a prompt, a length and its hash
        self._launched: _Step | None = None
        self._outputs: list[Output] = []
        self._held: list[Sequence] = []  # arrived during a pause or a switch; not yet scheduled
        self._paused_since: float | None = None
        self._released: set[MemoryTag] = set()
        self._is_draining = False
        self._waiting_switch: tuple[Switch, Future[Switched]] | None = None
        self.stall = Stall()  # of the last switch

    @property
    def _is_frozen(self) -> bool:
        return self._paused_since is not None or bool(self._released)

    @property
    def can_step(self) -> bool:
        return bool(self._launched) or not (self._is_frozen or self.scheduler.is_idle)

    def status(self) -> Status:
        return Status(
            weight_version=self.version,
            paused_since=self._paused_since,
            released=sorted(self._released),
            running=len(self.scheduler.running),
            queued=len(self.scheduler.waiting),
            held=len(self._held),
            pages=self.scheduler.cache.counts(),
            totals=self.scheduler.totals,
        )

    def take_outputs(self) -> list[Output]:
        outputs = self._outputs
        self._outputs = []
        return outputs

    def step(self) -> None:
        began, tokens_before = self.clock(), self.scheduler.totals.output_tokens
        if self._launched and not all(s.can_plan_ahead for s in self._launched.sequences):
            self._collect()
        plan = self.scheduler.plan()
        if self._speculation:
            self._speculation.extend(plan)
        step = _Step(list(plan), self.runner.launch(list(plan.values()))) if plan else None
        self._collect()
        self._launched = step
        for row, sequence in enumerate(each for each, chunk in plan.items() if chunk.sampling):
            sequence.pending_row = row
        if not self._overlaps:
            self._collect()
        if self._speculation:
            tokens = self.scheduler.totals.output_tokens - tokens_before
            self._speculation.record_step(len(plan), tokens, self.clock() - began)
        self.stall.after_step(plan)
        if self._balance:
            self._keep_balance(self._balance)
        self._resume_waiting_work()

    def _keep_balance(self, balance: PoolBalance) -> None:
        scheduler, events = self.scheduler, self._ended + self.scheduler.totals.preemptions
        in_use, running = scheduler.cache.counts().in_use, len(scheduler.running)
        if pools := balance.after_step(in_use, running, bool(scheduler.waiting), events):
            self._collect()
            scheduler.preempt_all()
            scheduler.resize(self.runner.resize(pools))

    def _collect(self) -> None:
        """Absorb the launched step's results. The version has not changed since its launch."""
        if (step := self._launched) is None:
            return
        self._launched = None
        totals = self.scheduler.totals
        ended = list[Sequence]()
        for sequence, result in zip(
            step.sequences, self.runner.collect(step.launched), strict=True
        ):
            sequence.pending_row = None
            if sequence.finish:
                continue  # it stopped in the step before, when this one was already launched
            before = sequence.tokens.count
            has_news = sequence.absorb(result, self.version)
            totals.output_tokens += sequence.tokens.count - before
            if drafts := max(len(result.sampled) - 1, 0):
                self.scheduler.publish(sequence, sequence.computed)  # there may be no next plan
                totals.computed_tokens += drafts
                totals.drafted_tokens += drafts
                totals.accepted_tokens += max(sequence.tokens.count - before - 1, 0)
            if has_news:
                self._outputs.append(sequence.report(self.version))
                ended += [sequence] if sequence.finish else []
        self._ended += len(ended)
        self.scheduler.remove(ended)

    def finish_launched_step(self) -> None:
        self._collect()
        self._resume_waiting_work()

    def submit(self, requests: list[Request]) -> None:
        for request in requests:
            try:
                features = features_of(request, self._vocabulary, self.grammars, self._pace)
            except InvalidInput as error:
                refusal = Finish("error", message=str(error), status=error.status)
                self._end([Sequence(request, [])], refusal)
                continue
            self._held.append(sequence := Sequence(request, features, self._group_of(request)))
            if self._speculation:
                self._speculation.join(sequence)
        self._resume_waiting_work()

    def _group_of(self, request: Request) -> int:
        """Samples of one prompt form a group, whether they come with `n`, apart or resumed."""
        length = len(request.prompt) - request.resumed_tokens
        if self._last_group[0] is not request.prompt or self._last_group[1] != length:
            self._last_group = request.prompt, length, hash(tuple(request.prompt[:length]))
        return self._last_group[2]

    def abort(self, keys: list[int]) -> None:
        self._collect()
        wanted = set(keys)
        sequences = [s for s in self.scheduler.sequences + self._held if s.request.key in wanted]
        self._held = [sequence for sequence in self._held if sequence.request.key not in wanted]
        self._end(sequences, Finish("abort", message="Aborted"))
        self._resume_waiting_work()

    def interrupt(self) -> int:
        """End running and queued requests. Held ones stay: they were resent and expect to wait."""
        count = self._end_all("abort")
        self._resume_waiting_work()
        return count

    def pause(self, mode: PauseMode) -> int:
        self._collect()
        self._paused_since = self._paused_since or time.time()
        if mode == "retract":
            self.scheduler.preempt_all()
        count = self._end_all("abort") if mode == "abort" else 0
        self._resume_waiting_work()
        return count

    def unpause(self) -> None:
        self._paused_since = None
        self._resume_waiting_work()

    def drain(self) -> None:
        """Let running requests finish. Held and paused ones end, since nobody would resume them."""
        self._is_draining = True
        self._resume_waiting_work()

    def flush(self) -> None:
        self._require_no_kv_in_use("flush the cache")
        self.scheduler.cache.clear()

    def release(self, tags: list[MemoryTag]) -> None:
        self._require_no_kv_in_use("release memory")
        if "kv_cache" in tags:
            self.scheduler.cache.clear()
        self._set_released(self._released | set(tags))

    def restore(self, tags: list[MemoryTag]) -> None:
        self._set_released(self._released - set(tags))

    def relabel(self, version: str, interrupt: bool) -> None:
        self._collect()
        if interrupt:
            self._end_all("abort")
        self.version = version
        self._resume_waiting_work()

    def switch(self, command: Switch) -> Future[Switched]:
        """Make the staged weights live: now, or with `wait` once nothing is in flight."""
        done: Future[Switched] = Future()
        self._waiting_switch = (command, done)
        self._resume_waiting_work()
        return done

    def _resume_waiting_work(self) -> None:
        """After any change of state: switch if a switch waits and may, then admit held requests."""
        if self._is_draining:
            self._end(self._held, Finish("error", message=DRAINING, status=503))
            self._held.clear()
            if self._is_frozen:
                self._end_all("abort")
        if self._waiting_switch:
            command, done = self._waiting_switch
            if command.in_flight == "wait" and self.can_step:
                return
            self._waiting_switch = None
            if command.may_refuse and not self.scheduler.is_idle:
                done.set_exception(Conflict(FROZEN))
            else:
                done.set_result(self._switch_now(command))
        if not self._is_frozen:
            self.scheduler.enqueue(self._held)
            self._held.clear()
        self.stall.end_unless(self.can_step)

    def _switch_now(self, command: Switch) -> Switched:
        self._collect()
        self.stall.end()
        self.stall = Stall()
        policy = command.frozen if command.in_flight == "wait" else command.in_flight
        interrupted = self._end_all(command.interrupted_as) if policy == "abort" else 0
        if policy == "recompute":
            is_default_only = not command.changes_base and not command.adapters.replaced
            self.stall.add(self.scheduler.running)
            self.scheduler.preempt_all(spares_named_adapters=is_default_only)
        # If this raises, the engine stops rather than serve a mixture.
        self.runner.switch_weights(command.adapters)
        self.scheduler.invalidate()
        totals = self.scheduler.totals
        totals.switches += command.changes_base
        counted = str(totals.switches) if command.changes_base else self.version
        self.version = command.version or counted
        return Switched(self.version, interrupted)

    def _set_released(self, tags: set[MemoryTag]) -> None:
        if pools := self.runner.set_released(tags):
            self.scheduler.resize(pools)
        self._released = tags
        self._resume_waiting_work()

    def _require_no_kv_in_use(self, action: str) -> None:
        self.finish_launched_step()
        if self.scheduler.running or self.can_step:
            raise InvalidInput(
                f"cannot {action} with {len(self.scheduler.sequences)} requests in flight: "
                "let them finish, interrupt them, or pause with mode abort or retract"
            )

    def _end_all(self, kind: Literal["abort", "length"]) -> int:
        self._collect()
        sequences = self.scheduler.sequences
        self._end(sequences, Finish(kind, message="Interrupted"))
        return len(sequences)

    def _end(self, sequences: list[Sequence], finish: Finish) -> None:
        self.scheduler.remove(sequences)
        for sequence in sequences:
            sequence.finish = finish
            self._outputs.append(sequence.report(self.version))
