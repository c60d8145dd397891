"""One weight transaction: its state, its timeout, and its staging copy in the engine."""

import asyncio
import itertools
import logging
import uuid
from collections.abc import Callable

from msgspec import convert
from msgspec.structs import replace

from rollout.errors import Conflict, InvalidInput, RolloutError
from rollout.frontend.adapters import AdapterRegistry, StagedAdapters
from rollout.frontend.replicas.engine import Replicas
from rollout.frontend.updates.options import BucketCall, UpdatePolicy
from rollout.frontend.updates.states import TRANSITIONS, Event, Kind, State
from rollout.protocol import weight_commands
from rollout.protocol.commands import Switch, Switched

log = logging.getLogger(__name__)

_ids = itertools.count(1)
_HOW_TO_FINISH = {
    Kind.SINGLE: "",
    Kind.EXPLICIT: ": finish it with /end_weight_update or /abort_weight_update",
    Kind.IMPLICIT: ": finish it with /continue_generation or /abort_weight_update",
    Kind.GATHERING: ": send its other buckets, or call /abort_weight_update",
}


class Transaction:
    def __init__(
        self,
        kind: Kind,
        engine: Replicas,
        registry: AdapterRegistry,
        timeout: float,
        on_failure: Callable[["Transaction"], None],
        takes_deltas: bool,
    ) -> None:
        self.kind = kind
        self.id = next(_ids)  # names it to the engine
        self.token = uuid.uuid4().hex  # names it to the trainer
        self.failure: str | None = None
        self.version: str | None = None
        self.model_path: str | None = None
        self.policy = UpdatePolicy()  # merged from its buckets
        self.adapters: StagedAdapters = {}
        self.groups: set[str] = set()  # the broadcast groups that sent its buckets
        self.is_relabelled = False
        self.is_complete = False  # a gathering one has its last bucket
        self.may_be_orphaned = False  # a trainer has restarted since it was opened
        self._has_buckets = False
        self._buckets_arriving = 0
        self._engine = engine
        self._registry = registry
        self._timeout = timeout
        self._on_failure = on_failure
        self._timer: asyncio.TimerHandle | None = None
        self._opened = engine.call(weight_commands.OpenStaging(self.id, takes_deltas))
        self._enter(State.WAITING)

    def move(self, event: Event) -> None:
        if event not in TRANSITIONS[self.state]:
            raise self.refusal()
        self._enter(TRANSITIONS[self.state][event])

    def move_if_allowed(self, event: Event) -> None:
        if event in TRANSITIONS[self.state]:
            self.move(event)

    def _enter(self, state: State) -> None:
        self.state = state
        if self._timer:
            self._timer.cancel()
        if state is State.WAITING:
            reason = f"nothing came for {self._timeout:g} seconds (--weight-update-timeout)"
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self.fail, reason)
        elif state in (State.FAILED, State.CLOSED) and not self._engine.stopped.done():
            self._engine.send(weight_commands.OpenStaging(None))
            self._registry.discard(self.adapters)

    def refusal(self) -> RolloutError:
        """Return the error for a call that cannot run in the present state."""
        if self.failure:
            route = "/pause_generation" if self.kind is Kind.IMPLICIT else "/begin_weight_update"
            return InvalidInput(
                f"this update has failed, and the old weights stay: {self.failure}. "
                f"Start again with {route}, or call /abort_weight_update"
            )
        if self.state is State.CLOSED:
            return InvalidInput("the update that this bucket belongs to has ended")
        return Conflict(f"another weight update is under way{_HOW_TO_FINISH[self.kind]}")

    def fail(self, reason: str) -> None:
        if Event.FAIL not in TRANSITIONS[self.state]:
            return
        log.warning("a weight update failed: %r", reason)
        self.failure = reason
        self.move(Event.FAIL)
        if self.kind in (Kind.SINGLE, Kind.GATHERING):  # no later call would close these
            self.move(Event.CLOSE)
        self._on_failure(self)

    def begin_bucket(self) -> None:
        self.move(Event.BUCKET_BEGAN)
        self._buckets_arriving += 1

    def end_bucket(self) -> None:
        self._buckets_arriving -= 1
        if not self._buckets_arriving:
            self.move_if_allowed(Event.BUCKETS_ENDED)

    def require_receiving(self) -> None:
        """Refuse a bucket whose transaction has failed or was closed while it arrived."""
        if self.state is not State.RECEIVING:
            raise self.refusal()

    def label(self, version: str | None) -> None:
        if version and self.version not in (None, version):
            raise InvalidInput(f"weight_version: two labels, {self.version!r} and {version!r}")
        self.version = version or self.version

    async def accept(self, bucket: BucketCall) -> None:
        """Merge a bucket's options into the transaction's, and wait until it can be staged."""
        policy, earlier = bucket.policy, self.policy
        if isinstance(bucket.source, weight_commands.Broadcast):
            self.groups.add(bucket.source.group)
        for name in ("checksum", "default_lora"):
            if self.kind in (Kind.EXPLICIT, Kind.IMPLICIT) and getattr(policy, name) is not None:
                raise InvalidInput(f"{name} covers the whole update: give it to /end_weight_update")
        self._has_buckets = True
        self.label(policy.weight_version)
        self.model_path = bucket.model_path or self.model_path
        self.policy = replace(  # one bucket that asks for a flush, or is partial, is enough
            policy,
            in_flight="wait",
            frozen="recompute" if earlier.frozen == "recompute" else policy.frozen,
            partial=earlier.partial or policy.partial,
            checksum=policy.checksum if earlier.checksum is None else earlier.checksum,
        )
        await asyncio.shield(self._opened)
        self.require_receiving()

    async def check(self, policy: UpdatePolicy) -> bool:
        """Check what is staged. Return whether the switch would change the base weights."""
        await self._opened
        changes_others = policy.default_lora or self.adapters or self.is_relabelled
        changes_base = self._has_buckets or not changes_others  # so an empty update fails below
        if changes_base:
            command = weight_commands.CheckStaged(
                policy.partial,
                with_digest=policy.checksum is not None,
                may_lack_buffers=self.kind is Kind.IMPLICIT,
            )
            found = convert(await self._engine.call(command), weight_commands.Digest).checksum
            if policy.checksum is not None and found != policy.checksum.lower():
                raise InvalidInput(
                    f"the weights would have checksum {found}, not {policy.checksum!r}"
                )
        elif policy.checksum:
            raise InvalidInput("checksum: the update holds no weights")
        self._registry.require_loaded(policy.default_lora)
        return changes_base

    async def switch(self, policy: UpdatePolicy, changes_base: bool) -> Switched:
        default = policy.default_lora or (None if changes_base else self._registry.default)
        with self._registry.switching(default, self.adapters) as adapters:
            in_flight = policy.in_flight, policy.frozen, policy.interrupted_as
            command = Switch(self.version, *in_flight, adapters, changes_base)
            switched = convert(await self._engine.call(command), Switched)
        self.move(Event.SWITCHED)
        log.info("serving weight version %r", switched.weight_version)
        return switched
