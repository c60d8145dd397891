"""Weight updates: which transaction a trainer's call belongs to, and when that one commits.

At most one transaction is open. `states.py` has its states and their transitions.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from msgspec import convert
from msgspec.structs import replace

from rollout.errors import Conflict, InvalidInput, RolloutError
from rollout.frontend.adapters import AdapterRegistry, StagedAdapters
from rollout.frontend.replicas.engine import Replicas
from rollout.frontend.updates.options import BucketCall, Source, UpdatePolicy
from rollout.frontend.updates.states import Event, Kind, State
from rollout.frontend.updates.transaction import Transaction
from rollout.protocol import commands, messages, weight_commands
from rollout.protocol.commands import Switched


class Updates:
    def __init__(
        self,
        engine: Replicas,
        adapters: AdapterRegistry,
        model_path: str,
        timeout: float,
        on_stall: Callable[[float], None],
    ) -> None:
        self.model_path = model_path
        # Held to read or to replace the live weights, or to move their memory.
        self.live_weights = asyncio.Lock()
        self._engine = engine
        self._adapters = adapters
        self._timeout = timeout
        self._on_stall = on_stall
        self._latest: Transaction | None = None
        self._known_groups: set[str] = set()
        self._continuing = asyncio.Lock()
        # Why the last gathering update failed. Its later buckets must not begin a new one, which
        # the first buckets of the next version would complete.
        self._gathering_failure: str | None = None

    def _current(self, *kinds: Kind) -> Transaction | None:
        """Return the transaction that is not closed yet, if it has one of these kinds."""
        latest = self._latest
        if latest and latest.state is not State.CLOSED and latest.kind in (kinds or Kind):
            return latest
        return None

    def _open(self, kind: Kind, takes_deltas: bool = False) -> Transaction:
        self._latest = Transaction(
            kind, self._engine, self._adapters, self._timeout, self._note_failure, takes_deltas
        )
        return self._latest

    def _note_failure(self, transaction: Transaction) -> None:
        if transaction.kind is Kind.GATHERING:
            self._gathering_failure = self._gathering_failure or transaction.failure

    def _require_token(self, token: str | None) -> None:
        if token is not None and not ((current := self._current()) and current.token == token):
            raise InvalidInput(
                "transaction_id: that update has ended, or this server has restarted"
            )

    def describe(self) -> dict[str, str | None] | None:
        current = self._current()
        return {"kind": current.kind.value, "failure": current.failure} if current else None

    @contextlib.asynccontextmanager
    async def bucket(
        self, is_sglang_bucket: bool = False, token: str | None = None
    ) -> AsyncIterator[BucketCall]:
        """Stage the bucket on leaving the block, and switch if that completes an update.

        Its transaction is fixed on entering, before a long upload: if that transaction ends
        meanwhile, the bucket is refused and not taken for a new update. With the `token` from
        `begin`, that also holds for a bucket that is late, or finds a restarted server.
        """
        bucket = BucketCall()
        transaction = refusal = None
        is_sent = is_remainder = False
        try:
            transaction = self._admit(is_sglang_bucket, token)
        except RolloutError as error:
            refusal = error  # raised once the call is read, since its sender must be unblocked
        try:
            yield bucket
            if transaction is None:
                raise refusal or AssertionError
            await transaction.accept(bucket)
            is_sent = True
            await self._engine.call(weight_commands.Stage(transaction.id, bucket.source))  # type: ignore[arg-type]
            if transaction.kind is Kind.GATHERING:
                is_remainder = await self._note_coverage(transaction, bucket)
            transaction.require_receiving()
        except BaseException as error:
            if transaction:
                transaction.fail(str(error) or "a bucket was cut off")
            if bucket.group is not None and not is_sent:
                await self.unblock_sender(bucket.group, bucket.source)
            raise
        finally:
            if transaction:
                transaction.end_bucket()
        is_last = transaction.state is State.WAITING
        if transaction.kind is Kind.SINGLE:
            bucket.switched = await self._commit(transaction, bucket.policy)
        elif is_last and transaction.is_complete:
            policy = replace(transaction.policy, in_flight=bucket.policy.in_flight)
            bucket.switched = await self._commit(transaction, policy)
        elif is_last and is_remainder:
            transaction.move(Event.CLOSE)
        elif bucket.policy.frozen and bucket.policy.in_flight == "abort":  # as SGLang's routes ask
            await self._engine.call(commands.Interrupt())

    def _admit(self, is_sglang_bucket: bool, token: str | None) -> Transaction:
        self._require_token(token)
        if (current := self._current()) is None:
            current = self._open(Kind.GATHERING if is_sglang_bucket else Kind.SINGLE)
        elif current.kind is Kind.SINGLE or not (is_sglang_bucket or current.kind is Kind.EXPLICIT):
            raise current.refusal()
        current.begin_bucket()
        is_paused = self._engine.status.paused_since and not self._continuing.locked()
        if current.kind is Kind.GATHERING and is_paused:  # from now on, the pause's end decides
            current.kind = Kind.IMPLICIT
        return current

    async def _note_coverage(self, transaction: Transaction, bucket: BucketCall) -> bool:
        """Note whether a gathering update is complete.

        Return whether it holds only leftover tensors of the update that has just switched.
        """
        found = convert(
            await self._engine.call(weight_commands.StagedCoverage()), weight_commands.Coverage
        )
        # A checksum describes the result, and `partial` says that no more will come.
        if not found.missing or bucket.policy.partial or bucket.policy.checksum is not None:
            transaction.is_complete = True
        elif found.is_remainder:
            return True
        elif self._gathering_failure:
            raise InvalidInput(
                f"{self._gathering_failure}. That failed the update which this bucket may belong "
                "to. Call /abort_weight_update, and send it all again"
            )
        bucket.missing = found.missing
        return False

    async def unblock_sender(self, group: str, source: Source | None) -> None:
        """Receive and drop a refused bucket. Unread, it would be taken for the trainer's next."""
        with contextlib.suppress(RolloutError):
            await self._engine.call(
                weight_commands.Stage(None, source) if source else weight_commands.LeaveGroup(group)
            )

    def begin(self, takes_deltas: bool = False) -> str:
        if current := self._current():
            if not (current.failure or current.may_be_orphaned):
                raise current.refusal()
            current.move(Event.CLOSE)
        return self._open(Kind.EXPLICIT, takes_deltas).token

    @contextlib.asynccontextmanager
    async def ending(self, token: str | None) -> AsyncIterator[None]:
        """Wrap the handling of `/end_weight_update`, so that any refusal closes the transaction."""
        self._require_token(token)
        current = self._current(Kind.EXPLICIT)
        try:
            yield
        except RolloutError:
            if current:
                current.move_if_allowed(Event.CLOSE)
            raise

    async def end(
        self, policy: UpdatePolicy, check_only: bool, names_in_flight: bool
    ) -> Switched | None:
        """Commit. Requests that a pause has frozen go on, unless the caller names `in_flight`."""
        if (current := self._current(Kind.EXPLICIT)) is None:
            raise InvalidInput("no update is open: call /begin_weight_update first")
        if self._engine.status.paused_since and not names_in_flight:
            policy = replace(policy, in_flight="wait", frozen=current.policy.frozen or "recompute")
        return await self._commit(current, policy, check_only)

    def staged_adapters(self) -> StagedAdapters | None:
        """Return where adapters wait for the switch, as they do in a paused explicit update."""
        if (current := self._current(Kind.EXPLICIT)) and self._engine.status.paused_since:
            current.move(Event.AMEND)
            return current.adapters
        return None

    def abort(self, token: str | None = None) -> bool:
        """Drop the transaction, and return whether there was one."""
        if current := self._current():
            if token not in (None, current.token):
                return False
            if current.state is State.COMMITTING:
                raise Conflict("the update is being checked or switched, and cannot be aborted")
            current.move(Event.CLOSE)
        self._gathering_failure = None
        return current is not None

    async def pause(self, mode: messages.PauseMode) -> int:
        if (current := self._current(Kind.IMPLICIT)) and current.state is State.FAILED:
            current.move(Event.CLOSE)
        return await self._engine.call(commands.Pause(mode))

    async def unpause(self, partial: bool = False) -> None:
        async with self._continuing:
            if current := self._current(Kind.IMPLICIT):
                policy = replace(current.policy, partial=partial or current.policy.partial)
                await self._commit(current, policy)
            await self._engine.call(commands.Continue())

    async def relabel(self, version: str, interrupt: bool) -> None:
        async with self._continuing:
            if (current := self._current()) is None or current.kind is Kind.SINGLE:
                return await self._engine.call(commands.Relabel(version, interrupt))
            if current.kind is Kind.EXPLICIT:
                current.move(Event.AMEND)
            current.version = version  # it is meant for the weights that have yet to switch
            current.is_relabelled = True
            if interrupt:
                await self._engine.call(commands.Interrupt())

    async def join(self, command: weight_commands.JoinGroup) -> None:
        """Join a group. A known name means a restarted trainer, whose old transaction is void."""
        if command.name in self._known_groups:
            self._gathering_failure = None
            if (current := self._current()) and current.state is not State.COMMITTING:
                current.may_be_orphaned = True
                if current.failure or command.name in current.groups:
                    current.move(Event.CLOSE)
        self._known_groups.add(command.name)
        await self._engine.call(command)

    async def _commit(
        self, transaction: Transaction, policy: UpdatePolicy, check_only: bool = False
    ) -> Switched | None:
        if transaction.state is State.RECEIVING:
            transaction.fail(reason := "the update was ended while a bucket was still arriving")
            raise InvalidInput(reason)
        transaction.move(Event.COMMIT)
        try:
            if transaction.kind is Kind.EXPLICIT:
                transaction.label(policy.weight_version)
            async with self.live_weights:
                changes_base = await transaction.check(policy)
                if check_only:
                    return None
                switched = await transaction.switch(policy, changes_base)
        except RolloutError as error:
            transaction.fail(str(error))
            raise
        finally:
            transaction.move_if_allowed(Event.NOT_SWITCHED)
        self.model_path = transaction.model_path or self.model_path
        self._gathering_failure = None
        switched.stall_seconds = await self._engine.call(commands.AwaitStall())
        self._on_stall(switched.stall_seconds)
        return switched
