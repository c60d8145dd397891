"""The front end: takes calls, checks them, and runs them on the engine's processes.

The HTTP server, `rollout run` and `rollout.Engine` each own one, and use it from one event loop.
"""

import asyncio
import contextlib
import operator
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from msgspec import convert

from rollout.errors import Conflict, InvalidInput, Overloaded, Unavailable
from rollout.frontend.activity import Activity
from rollout.frontend.adapters import AdapterRegistry
from rollout.frontend.budget import SAMPLE_PROMPT_TOKEN_BYTES, SEQUENCE_BYTES, Claim, MemoryBudget
from rollout.frontend.builder import RequestBuilder
from rollout.frontend.generation import Generation
from rollout.frontend.images import expand_images
from rollout.frontend.model import resolve_model
from rollout.frontend.replicas.engine import Replicas
from rollout.frontend.requests import LiveRequest, LiveRequests, queued_bytes
from rollout.frontend.sessions import Sessions
from rollout.frontend.updates import Updates
from rollout.frontend.updates.options import UpdatePolicy
from rollout.protocol import commands, weight_commands
from rollout.protocol.commands import Switched
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.generation import Chat, Embeddings, GenerateCall, PromptCall
from rollout.protocol.messages import DRAINING, ExpandedPrompt, MemoryTag, Status
from rollout.protocol.sampling import SamplingParams
from rollout.protocol.settings import Settings
from rollout.runtime.system import free_memory

POLL_SECONDS = 0.02
INLINE_CHARACTERS = 4096  # longer texts, batches of texts and chats are encoded off the event loop
INLINE_PROMPTS = 64  # and so are larger batches of ids

Result = TypeVar("Result")


async def _work_on(call: GenerateCall, work: Callable[[], Result]) -> Result:
    prompt = call.prompts[0].prompt
    is_long_text = isinstance(prompt, str) and (call.is_batch or len(prompt) > INLINE_CHARACTERS)
    is_slow = is_long_text or isinstance(prompt, Chat) or len(call.prompts) > INLINE_PROMPTS
    return await asyncio.to_thread(work) if is_slow else work()


class Frontend:
    def __init__(self, settings: Settings) -> None:
        if settings.node_rank:
            raise InvalidInput("node_rank: start the other nodes with `rollout serve`")
        self.settings = settings
        self.id = uuid.uuid4().hex  # lets clients tell a restarted server from the one they knew
        self.is_ready = self.is_draining = False
        self._door = asyncio.Lock()  # new calls wait while it is held
        self.activity = Activity(settings)
        self.limits: dict[str, int] = {}  # the scheduler's settings, if changed since the launch
        self.requests = LiveRequests(lambda c: self.engine.send(c), self.activity.note_finished)
        self.budget = MemoryBudget(settings.max_pending_bytes or free_memory() // 4)
        self.sessions = Sessions(settings.max_sessions, self.budget.session_bytes, self.requests)
        self.engine = Replicas(settings, self.requests.absorb)
        self.adapters = AdapterRegistry(self.engine, self.requests, settings.max_loaded_loras)
        self.engine.stopped.add_done_callback(self._on_stop)
        self.updates = Updates(
            self.engine,
            self.adapters,
            settings.model_path,
            settings.weight_update_timeout,
            self.activity.stall.observe,
        )

    async def start(self) -> None:
        try:
            self.model = await asyncio.to_thread(resolve_model, self.settings)
            self.started = await self.engine.start(self.model.start_command())
        except BaseException:
            self.close()
            raise
        self.vocabulary = self.model.tokenizer.vocabulary if self.model.tokenizer else None
        if self.vocabulary:
            self.activity.decode = self.vocabulary.decode_output
        self.builder = RequestBuilder(self.model, self.started.pages * PAGE_SIZE)
        self.is_ready = True

    async def drain(self) -> None:
        """Let requests finish, and interrupt those that outlast the timeout."""
        self.is_draining = True
        deadline = time.monotonic() + self.settings.drain_timeout
        await self.engine.call(commands.Drain())
        while self.requests and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        await self.interrupt()

    def close(self) -> None:
        self.engine.stop("the engine has been closed")
        self._on_stop(self.engine.stopped)

    def _on_stop(self, stopped: asyncio.Future[str]) -> None:
        self.is_ready = False
        self.requests.fail_all(Unavailable(stopped.result()))

    def require_ready(self) -> None:
        if self.engine.stopped.done():
            raise Unavailable(self.engine.stopped.result())
        if not self.is_ready:
            raise Unavailable("the server is starting")

    def require_serving(self) -> None:
        self.require_ready()
        if self.is_draining:
            raise Unavailable(DRAINING)

    def load(self) -> dict[str, int | float]:
        """How busy the engine is, under SGLang's names."""
        return self.load_of(self.engine.status, len(self.requests))

    @property
    def pool_tokens(self) -> int:
        """Of one replica. A resume or a new division with the recurrent states may change it."""
        return min(replica.status.pages.total for replica in self.engine.each) * PAGE_SIZE

    def load_of(self, status: Status, accepted: int) -> dict[str, int | float]:
        running = min(status.running, accepted)  # the status may be a step old
        return {
            "num_reqs": accepted,
            "num_running_reqs": running,
            "num_waiting_reqs": accepted - running,
            "num_used_tokens": status.pages.in_use * PAGE_SIZE,
            "max_total_num_tokens": self.pool_tokens,
            "token_usage": status.pages.in_use / status.pages.total,
        }

    def _require_room(self, samples: int) -> None:
        settings, status = self.settings, self.engine.status
        queue = settings.max_queued_requests
        batch = settings.max_running_requests * settings.dp_size
        if samples > queue + batch:
            raise InvalidInput(
                f"{samples} samples in one call can never fit the queue (--max-queued-requests)"
            )
        is_frozen = status.paused_since or status.released
        if len(self.requests) + samples > queue + (status.running if is_frozen else batch):
            raise Overloaded(f"the queue of {queue} is full (--max-queued-requests): try again")

    async def generate(self, call: GenerateCall, claim: Claim) -> Generation:
        """Start a call from any of the server's routes."""
        if call.server_id not in (None, self.id):
            raise Conflict("server_id: this server has restarted, and may hold other weights")
        async with self._door:
            self.require_serving()
        self._require_room(samples := sum(each.params.n for each in call.prompts))
        claim.admit(samples * SEQUENCE_BYTES)  # before they are built
        with (
            self.adapters.reserve({x.adapter for x in call.prompts if x.adapter}) as adapters,
            self.sessions.turn(call) as (history, lives),
        ):
            # Each prompt of a batch gets its own copy of the history.
            claim.admit(len(history) * len(call.prompts) * SAMPLE_PROMPT_TOKEN_BYTES)
            prompts = await self._encode(call, history, claim)
            lives += await _work_on(
                call, lambda: self.builder.live_requests(call, prompts, adapters)
            )
            claim.admit(queued_bytes(lives))
            generation = await self.submit(lives, claim, call.includes_resumed_text)
        claim.end_tokenising()
        return generation

    async def _encode(
        self, call: GenerateCall, history: list[int], claim: Claim | None = None
    ) -> list[ExpandedPrompt]:
        encoded = await _work_on(call, lambda: self.builder.encode_call(call, history))
        has_images = any(sources for _, sources in encoded)
        has_embeddings = isinstance(call.prompts[0].prompt, Embeddings)
        if (has_images or has_embeddings) and (call.session or self.settings.allow_auto_truncate):
            raise InvalidInput(
                "image_data and input_embeds exclude sessions and --allow-auto-truncate"
            )
        if not has_images:
            return [ExpandedPrompt(ids, []) for ids, _ in encoded]
        if has_embeddings or not self.model.spec.has_vision:
            raise InvalidInput(
                "image_data: the model takes no pictures, or input_embeds is given too"
            )
        expanded = []
        for (ids, sources), each in zip(encoded, call.prompts, strict=True):
            self.builder.check_ids("input_ids", ids)
            resumed = each.resumed_tokens
            expanded.append(await expand_images(ids, sources, resumed, self.engine, self.settings))
            if claim:  # a short URL can stand for a large file, which the engine holds too
                claim.admit(2 * sum(len(image.data) for image in expanded[-1].images))
        return expanded

    async def expand(self, prompt: str | list[int] | Chat, images: list[str]) -> ExpandedPrompt:
        """Return one prompt's ids, with all the tokens of its images."""
        call = GenerateCall([PromptCall(prompt, SamplingParams(), images=images)])
        return (await self._encode(call, []))[0]

    async def submit(
        self,
        requests: list[LiveRequest],
        claim: Claim | None = None,
        with_resumed_text: bool = False,
    ) -> Generation:
        """Start the requests. Grammars compile first, so that a bad one starts none.

        With a `claim` they are a server's call, which the queue and the memory budget limit.
        """
        constrained = [live.request for live in requests if live.request.grammar]
        for grammar, earlier in {(each.grammar, tuple(each.earlier)) for each in constrained}:
            assert grammar is not None
            await self.engine.call(commands.CompileGrammar(grammar, list(earlier)))
        self.require_serving()
        if claim:
            self._require_room(len(requests))
        spec = self.model.spec
        for live in requests:
            if live.request.routes_from is not None and not spec.experts:
                raise InvalidInput(f"return_routed_experts is not supported for {spec.model_type}")
            if spec.task != "generate" and live.request.hidden_states != "pooled":
                raise InvalidInput("this model does not generate: use /encode or /classify")
        submission = self.requests.submit(requests, claim)
        return Generation(submission, self.requests, self.vocabulary, with_resumed_text)

    @contextlib.asynccontextmanager
    async def holding_new_calls(self, until_idle: bool) -> AsyncIterator[None]:
        """With `until_idle`, the block begins once the requests in flight have ended or frozen."""

        def is_busy() -> bool:
            status = self.engine.status
            return bool(self.requests) and not (status.paused_since or status.released)

        async with self._door:
            while until_idle and is_busy():  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            yield

    async def interrupt(self, pause: bool = False) -> int:
        return await self.engine.call(commands.Pause("abort") if pause else commands.Interrupt())

    async def abort(self, name: str | None, is_prefix: bool = False) -> None:
        """End the requests under an id, or all. Unlike an interrupt, this reaches held ones."""
        await self.engine.call(commands.Abort(self.requests.keys(name, is_prefix)))

    async def flush(self, timeout: float = 0) -> None:
        deadline = time.monotonic() + timeout
        while True:
            try:
                return await self.engine.call(commands.Flush())
            except InvalidInput:
                if time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(POLL_SECONDS)

    async def release(self, tags: list[MemoryTag]) -> None:
        async with self.updates.live_weights:
            await self.engine.call(commands.Release(tags))

    async def restore(self, tags: list[MemoryTag]) -> None:
        async with self.updates.live_weights:
            await self.engine.call(commands.Restore(tags))

    async def checksum(self) -> tuple[str, str]:
        """The live weights' digest and their version."""
        async with self.updates.live_weights:
            digest = convert(
                await self.engine.call(weight_commands.Checksum()), weight_commands.Digest
            )
            return digest.checksum, self.engine.status.weight_version

    async def read_weight(self, name: str, rows: int) -> list[Any]:
        async with self.updates.live_weights:
            blocks = await self.engine.call(weight_commands.ReadWeight(name, rows))
        found: list[Any] = []
        for first_column, values in blocks:  # in rank order
            found = list(map(operator.add, found, values)) if first_column else found + values
        return found

    async def update_from_disk(self, location: str, policy: UpdatePolicy) -> Switched | None:
        async with self.updates.bucket() as bucket:
            bucket.source = await asyncio.to_thread(self.model.update_from, location)
            bucket.model_path, bucket.policy = location, policy
        return bucket.switched
