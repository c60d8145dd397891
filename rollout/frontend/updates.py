"""Transactions: which buckets belong to one update, and when that update switches.

A `single` transaction is one call. An `explicit` one lies between begin and end. Nothing marks the
last of the buckets that a trainer sends through SGLang's routes. During a pause they form an
`implicit` transaction, which switches when generation is continued. Outside a pause they form a
`gathering` one, which switches once it holds every tensor.
"""

import asyncio
import contextlib
import itertools
import logging
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta, Struct, convert
from msgspec.structs import replace

from rollout.errors import Conflict, InvalidInput, RolloutError
from rollout.frontend.adapters import AdapterRegistry, StagedAdapters
from rollout.frontend.replicas.engine import Replicas
from rollout.protocol import commands, messages, weight_commands
from rollout.protocol.commands import Switched
from rollout.protocol.messages import InFlight
from rollout.protocol.weight_commands import Broadcast, Files, Scramble, SharedBucket

log = logging.getLogger(__name__)

Label = Annotated[str, Meta(min_length=1, max_length=256)]
Source = Files | Broadcast | SharedBucket | Scramble
Kind = Literal["single", "explicit", "implicit", "gathering"]


class UpdateOptions(Struct, frozen=True, kw_only=True):
    weight_version: Label | None = None
    in_flight: InFlight = "abort"
    partial: bool = False
    checksum: str | None = None
    default_lora: Label | None = None  # a loaded adapter, for the requests that name none


class UpdatePolicy(UpdateOptions, frozen=True, kw_only=True):
    """The options, and what SGLang's routes add to them."""

    frozen: Literal["recompute", "keep"] | None = None  # what `wait` does with paused requests
    interrupted_as: Literal["abort", "length"] = "abort"


@dataclass(eq=False)
class _Transaction:
    id: int
    kind: Kind
    opened: asyncio.Future[None]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    version: str | None = None
    model_path: str | None = None
    policy: UpdatePolicy = field(default_factory=UpdatePolicy)  # gathered from its buckets
    is_complete: bool = False  # a gathering one has its last bucket
    groups: set[str] = field(default_factory=set)
    has_buckets: bool = False
    adapters: StagedAdapters = field(default_factory=dict)
    is_relabelled: bool = False
    buckets_in_flight: int = 0
    is_ending: bool = False
    may_be_orphaned: bool = False
    failure: str | None = None
    timer: asyncio.TimerHandle | None = None


@dataclass
class Bucket:
    """One update call. The caller fills it in as it reads the call, the source first."""

    group: str | None = None
    source: Source | None = None
    model_path: str | None = None
    policy: UpdatePolicy = field(default_factory=UpdatePolicy)
    switched: Switched | None = None  # afterwards, unless the bucket was only staged
    missing: list[str] = field(default_factory=list)  # what a gathering update still waits for


class Updates:
    """The one transaction that may be open, and the calls that move it on."""

    def __init__(
        self,
        engine: Replicas,
        adapters: AdapterRegistry,
        model_path: str,
        timeout: float,
        on_stall: Callable[[float], None],
    ) -> None:
        self._adapters = adapters
        self._on_stall = on_stall
        self.model_path = model_path
        # Held to read or to replace the live weights, or to move their memory.
        self.live_weights = asyncio.Lock()
        self._engine = engine
        self._timeout = timeout
        self._ids = itertools.count(1)
        self._current: _Transaction | None = None
        self._known_groups: set[str] = set()
        self._continuing = asyncio.Lock()
        # Why the last gathering update failed. Its later buckets must not begin a new one, which
        # the first buckets of the next version would complete.
        self._gathering_failure: str | None = None

    def describe(self) -> dict[str, str | None] | None:
        current = self._current
        return None if current is None else {"kind": current.kind, "failure": current.failure}

    @contextlib.asynccontextmanager
    async def bucket(
        self, is_sglang_bucket: bool = False, token: str | None = None
    ) -> AsyncIterator[Bucket]:
        """Stage the bucket on leaving the block, and switch if it is an update of its own.

        Its transaction is fixed on entering, before a long upload: if that transaction ends
        meanwhile, the bucket is refused and not taken for a new update. With the `token` from
        `begin`, that also holds for a bucket that is late, or finds a restarted server.
        """
        bucket = Bucket()
        is_sent = is_remainder = False
        transaction, refusal = self._admit(is_sglang_bucket, token)
        try:
            yield bucket
            if transaction is None:
                raise refusal or AssertionError
            await self._prepare(transaction, bucket)
            is_sent = True
            await self._engine.call(weight_commands.Stage(transaction.id, bucket.source))  # type: ignore[arg-type]
            if transaction.kind == "gathering":
                is_remainder = await self._note_coverage(transaction, bucket)
            self._require_open(transaction)
        except BaseException as error:
            if transaction:
                self._fail(transaction, str(error) or "a bucket was cut off")
            if bucket.group is not None and not is_sent:
                await self.unblock_sender(bucket.group, bucket.source)
            raise
        finally:
            if transaction:
                transaction.buckets_in_flight -= 1
                self._watch_for_silence(transaction)
        if transaction.kind == "single":
            bucket.switched = await self._commit(transaction, bucket.policy)
        elif transaction.is_complete and not transaction.buckets_in_flight:
            policy = replace(transaction.policy, in_flight=bucket.policy.in_flight)
            bucket.switched = await self._commit(transaction, policy)
        elif is_remainder and not transaction.buckets_in_flight:
            self._close(transaction)
        elif bucket.policy.frozen and bucket.policy.in_flight == "abort":  # as SGLang's routes ask
            await self._engine.call(commands.Interrupt())

    async def _note_coverage(self, transaction: _Transaction, bucket: Bucket) -> bool:
        """Note whether a gathering update is complete. Returns whether it only trails the last."""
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

    def _admit(
        self, is_sglang_bucket: bool, token: str | None
    ) -> tuple[_Transaction | None, RolloutError | None]:
        current = self._current
        if token is not None and (current is None or current.token != token):
            return None, _not_open()
        joinable = ("explicit", "implicit", "gathering") if is_sglang_bucket else ("explicit",)
        if current is None:
            current = self._open("gathering" if is_sglang_bucket else "single")
        elif current.failure:
            return None, _has_failed(current)
        elif current.is_ending or current.kind not in joinable:
            return None, _under_way(current)
        is_paused = self._engine.status.paused_since and not self._continuing.locked()
        if current.kind == "gathering" and is_paused:  # from now on, the pause's end decides
            current.kind = "implicit"
        current.buckets_in_flight += 1
        self._watch_for_silence(current)
        return current, None

    async def _prepare(self, transaction: _Transaction, bucket: Bucket) -> None:
        policy = bucket.policy
        if isinstance(bucket.source, Broadcast):
            transaction.groups.add(bucket.source.group)
        is_ended_later = transaction.kind in ("explicit", "implicit")
        for name in ("checksum", "default_lora") if is_ended_later else ():
            if getattr(policy, name) is not None:
                raise InvalidInput(f"{name} covers the whole update: give it to /end_weight_update")
        transaction.has_buckets = True
        self._label(transaction, policy.weight_version)
        transaction.model_path = bucket.model_path or transaction.model_path
        earlier = transaction.policy  # one bucket that asks for a flush, or is partial, is enough
        transaction.policy = replace(
            policy,
            in_flight="wait",
            frozen="recompute" if earlier.frozen == "recompute" else policy.frozen,
            partial=earlier.partial or policy.partial,
            checksum=policy.checksum if earlier.checksum is None else earlier.checksum,
        )
        await asyncio.shield(transaction.opened)
        self._require_open(transaction)

    def begin(self, takes_deltas: bool = False) -> str:
        current = self._current
        if current and (current.is_ending or not (current.failure or current.may_be_orphaned)):
            raise _under_way(current)
        self._close(current)
        self._watch_for_silence(transaction := self._open("explicit", takes_deltas))
        return transaction.token

    @contextlib.asynccontextmanager
    async def ending(self, token: str | None) -> AsyncIterator[None]:
        """Wraps the handling of `/end_weight_update`. A refusal closes the transaction."""
        current = self._current
        if token is not None and (current is None or current.token != token):
            raise _not_open()
        try:
            yield
        except RolloutError:
            if current and current.kind == "explicit" and not current.is_ending:
                self._close(current)
            raise

    async def end(
        self, policy: UpdatePolicy, check_only: bool, names_in_flight: bool
    ) -> Switched | None:
        """Unless the caller names `in_flight`, requests that a pause has frozen go on."""
        current = self._current
        if current is None or current.kind != "explicit":
            raise InvalidInput("no update is open: call /begin_weight_update first")
        if current.is_ending:
            raise _under_way(current)
        if self._engine.status.paused_since and not names_in_flight:
            policy = replace(policy, in_flight="wait", frozen=current.policy.frozen or "recompute")
        return await self._commit(current, policy, check_only)

    def staged_adapters(self) -> StagedAdapters | None:
        """Between begin and end during a pause, adapters change with the switch."""
        current = self._current
        if current is None or current.kind != "explicit" or not self._engine.status.paused_since:
            return None
        self._require_changeable(current)
        return current.adapters

    def _require_changeable(self, transaction: _Transaction) -> None:
        self._require_open(transaction)
        if transaction.is_ending:
            raise _under_way(transaction)
        self._watch_for_silence(transaction)

    def abort(self, token: str | None = None) -> bool:
        """Drop the transaction, and say whether there was one."""
        if self._current and token not in (None, self._current.token):
            return False
        if (current := self._current) and current.is_ending:
            raise Conflict("the update is being checked or switched, and cannot be aborted")
        self._close(current)
        self._gathering_failure = None
        return current is not None

    async def pause(self, mode: messages.PauseMode) -> int:
        if (current := self._current) and current.kind == "implicit" and current.failure:
            self._close(current)
        return await self._engine.call(commands.Pause(mode))

    async def unpause(self, partial: bool = False) -> None:
        async with self._continuing:
            if (current := self._current) and current.kind == "implicit":
                policy = replace(current.policy, partial=partial or current.policy.partial)
                await self._commit(current, policy)
            await self._engine.call(commands.Continue())

    async def relabel(self, version: str, interrupt: bool) -> None:
        async with self._continuing:
            if (current := self._current) is None or current.kind == "single":
                return await self._engine.call(commands.Relabel(version, interrupt))
            if current.kind == "explicit":
                self._require_changeable(current)
            current.version = version  # it is meant for the weights that have yet to switch
            current.is_relabelled = True
            if interrupt:
                await self._engine.call(commands.Interrupt())

    async def join(self, command: weight_commands.JoinGroup) -> None:
        """A second join under one name is a restarted trainer, whose old transaction is void."""
        current = self._current
        if current and not current.is_ending and command.name in self._known_groups:
            current.may_be_orphaned = True
            if current.failure or command.name in current.groups:
                self._close(current)
        if command.name in self._known_groups:
            self._gathering_failure = None
        self._known_groups.add(command.name)
        await self._engine.call(command)

    async def _commit(
        self, transaction: _Transaction, policy: UpdatePolicy, check_only: bool = False
    ) -> Switched | None:
        try:
            self._require_open(transaction)
            if transaction.buckets_in_flight:
                raise InvalidInput("the update was ended while a bucket was still arriving")
            self._label(
                transaction, policy.weight_version if transaction.kind == "explicit" else None
            )
            transaction.is_ending = True
            self._watch_for_silence(transaction)
            await transaction.opened
            async with self.live_weights:
                has_others = (
                    policy.default_lora or transaction.adapters or transaction.is_relabelled
                )
                changes_base = transaction.has_buckets or not has_others
                if changes_base:
                    await self._check(policy, transaction.kind)
                elif policy.checksum:
                    raise InvalidInput("checksum: the update holds no weights")
                self._adapters.require_loaded(policy.default_lora)
                if check_only:
                    return None
                switched = await self._switch(transaction, policy, changes_base)
        except RolloutError as error:
            self._fail(transaction, str(error))
            if transaction.kind == "explicit":
                self._close(transaction)
            raise
        finally:
            transaction.is_ending = False
            self._watch_for_silence(transaction)
        self._close(transaction)
        self.model_path = transaction.model_path or self.model_path
        self._gathering_failure = None
        self._on_stall(switched.stall_seconds)
        log.info("serving weight version %r", switched.weight_version)
        return switched

    async def _switch(
        self, transaction: _Transaction, policy: UpdatePolicy, changes_base: bool
    ) -> Switched:
        default = policy.default_lora or (None if changes_base else self._adapters.default)
        with self._adapters.switching(default, transaction.adapters) as adapters:
            in_flight = policy.in_flight, policy.frozen, policy.interrupted_as
            switch = commands.Switch(transaction.version, *in_flight, adapters, changes_base)
            return convert(await self._engine.call(switch), Switched)

    async def _check(self, policy: UpdatePolicy, kind: Kind) -> None:
        command = weight_commands.CheckStaged(
            policy.partial,
            with_digest=policy.checksum is not None,
            may_lack_buffers=kind == "implicit",
        )
        found = convert(await self._engine.call(command), weight_commands.Digest)
        if policy.checksum is not None and found.checksum != policy.checksum.lower():
            raise InvalidInput(
                f"the weights would have checksum {found.checksum}, not {policy.checksum!r}"
            )

    def _open(self, kind: Kind, takes_deltas: bool = False) -> _Transaction:
        number = next(self._ids)
        self._current = _Transaction(
            number, kind, self._engine.call(weight_commands.OpenStaging(number, takes_deltas))
        )
        return self._current

    def _close(self, transaction: _Transaction | None) -> None:
        if transaction and transaction is self._current:
            self._current = None
            self._drop_staged(transaction)

    def _fail(self, transaction: _Transaction, reason: str) -> None:
        """A failed transaction with an end stays current, so that its later buckets are refused."""
        if transaction is self._current and not transaction.failure:
            log.warning("a weight update failed: %r", reason)
            transaction.failure = reason
            if transaction.kind == "gathering":
                self._gathering_failure = self._gathering_failure or reason
            if transaction.kind in ("single", "gathering"):
                self._current = None
            self._drop_staged(transaction)

    def _drop_staged(self, transaction: _Transaction) -> None:
        self._watch_for_silence(transaction)
        if not self._engine.stopped.done():
            self._engine.send(weight_commands.OpenStaging(None))
            self._adapters.discard(transaction.adapters)

    def _watch_for_silence(self, transaction: _Transaction) -> None:
        """Run the update timeout only while we wait for the trainer."""
        if transaction.timer:
            transaction.timer.cancel()
        is_busy = transaction.buckets_in_flight or transaction.is_ending
        if transaction is self._current and not is_busy and not transaction.failure:
            reason = f"nothing came for {self._timeout:g} seconds (--weight-update-timeout)"
            loop = asyncio.get_running_loop()
            transaction.timer = loop.call_later(self._timeout, self._fail, transaction, reason)

    def _require_open(self, transaction: _Transaction) -> None:
        if transaction.failure:
            raise _has_failed(transaction)
        if transaction is not self._current:
            raise InvalidInput("the update that this bucket belongs to has ended")

    @staticmethod
    def _label(transaction: _Transaction, version: str | None) -> None:
        if version and transaction.version not in (None, version):
            raise InvalidInput(
                f"weight_version: two labels, {transaction.version!r} and {version!r}"
            )
        transaction.version = version or transaction.version


def _not_open() -> InvalidInput:
    return InvalidInput("transaction_id: that update has ended, or this server has restarted")


def _has_failed(transaction: _Transaction) -> InvalidInput:
    anew = "/pause_generation" if transaction.kind == "implicit" else "/begin_weight_update"
    return InvalidInput(
        f"this update has failed, and the old weights stay: {transaction.failure}. "
        f"Start again with {anew}, or call /abort_weight_update"
    )


def _under_way(transaction: _Transaction) -> Conflict:
    hints = {
        "explicit": ": finish it with /end_weight_update or /abort_weight_update",
        "implicit": ": finish it with /continue_generation or /abort_weight_update",
        "gathering": ": send its other buckets, or call /abort_weight_update",
    }
    return Conflict(f"another weight update is under way{hints.get(transaction.kind, '')}")
