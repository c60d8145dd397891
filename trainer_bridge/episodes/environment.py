"""A verifiers environment as a stream's rows, episodes and rewards.

Its agents call an episode's address as they would any provider, so their tokens are recorded there.
"""

import asyncio
import importlib.util
import statistics
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

from rollout.data.prompts import Row
from rollout.errors import InvalidInput, checks_keywords, missing_extra
from rollout.runtime.loop_thread import LoopThread
from trainer_bridge.episodes.conversation import Conversation
from trainer_bridge.episodes.stream_conversation import StreamConversation


class EnvironmentFailed(Exception):
    def __init__(self, error: Any) -> None:
        super().__init__(f"{error.type}: {error.message[-600:]}" if error else "no cause is known")
        self.status_code = error and error.status_code  # by which a full context is recognised


def _load(name: str, options: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The environment, and its tasks."""
    from verifiers.v1.configs.agent import AgentConfig, agent_config_fields
    from verifiers.v1.configs.select import SelectConfig
    from verifiers.v1.runtimes import DockerConfig
    from verifiers.v1.utils.loaders import load_environment, resolve_env_config

    selection = SelectConfig.model_validate(options.pop("select", {}))
    config = resolve_env_config(options | {"taskset": options.get("taskset", {}) | {"id": name}})
    for role, agent in agent_config_fields(config).items():
        # verifiers' own default rents sandboxes in a cloud, and opens a tunnel to this host.
        if agent.runtime == AgentConfig().runtime and "runtime" not in options.get(role, {}):
            setattr(config, role, agent.model_copy(update={"runtime": DockerConfig()}))
    environment = load_environment(config)
    if not (tasks := environment.taskset.select(selection)).bounded:
        raise ValueError('its tasks never end: give a number as {"select": {"limit": 10000}}')
    return environment, list(tasks)


def _figures(traces: list[Any]) -> dict[str, float]:
    """The mean of each named reward and metric, over the agents that have it."""
    named = [{k: x.score for k, x in own.rewards.items() if x} | own.metrics for own in traces]
    names = {name for own in named for name, value in own.items() if value is not None}
    return {
        name: statistics.fmean(own[name] for own in named if own.get(name) is not None)
        for name in sorted(names)
    }


class VerifiersEnv:
    """>>> RolloutStream(client, VerifiersEnv("reverse-text"), n=8)"""

    @checks_keywords
    def __init__(
        self, name: str, options: Mapping[str, Any] | None = None, *, held_out: int = 0
    ) -> None:
        """`name` is an installed task set's. `options` are verifiers' `[env]` settings, and its
        `select`. The last `held_out` tasks are not among the `rows`, and are for `evaluate`.
        """
        if not importlib.util.find_spec("verifiers"):
            raise missing_extra("an environment", "verifiers", "verifiers")
        try:
            self._environment, self._tasks = _load(name, dict(options or {}))
        except (ImportError, ValueError, TypeError, AttributeError) as error:
            reason = " ".join(str(error).split())[:800]
            raise InvalidInput(f"the environment {name!r} cannot be loaded: {reason}") from error
        if not 0 <= held_out < len(self._tasks):
            raise InvalidInput(f"{name} has {len(self._tasks)} tasks, and {held_out} are held out")
        rows = [{"task": k, "name": task.data.name} for k, task in enumerate(self._tasks)]
        self.rows, self.held_out = rows[: len(rows) - held_out], rows[len(rows) - held_out :]
        self._playing = weakref.WeakSet[Any]()  # the episodes' tasks
        self._starting = threading.Lock()
        self._loop: LoopThread | None = None  # its servers need all episodes on one event loop

    async def _serve(self, is_up: Future[None]) -> None:
        self._serving: Any = asyncio.current_task()
        try:
            async with self._environment.serving():
                is_up.set_result(None)
                await asyncio.Event().wait()
        except Exception as error:
            if is_up.done():
                raise
            is_up.set_exception(error)

    async def _run(self, task: Any, conversation: StreamConversation, sessions: list[str]) -> Any:
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import EvalClientConfig

        def begin(trace: Any) -> None:
            sessions.append(trace.id)
            conversation.open_session(trace.id, trace.agent.trainable)

        self._playing.add(asyncio.current_task())
        await asyncio.shield(asyncio.wrap_future(self._is_up))
        url = f"{conversation.sessions_url}/v1"
        client = EvalClientConfig(base_url=url, api_key_var="ROLLOUT_ADDRESSES_NEED_NO_KEY")
        (slot,) = self._environment.slots(task)
        return await self._environment.run_slot(
            slot, ModelContext("policy", client), on_trace=begin
        )

    async def episode(self, conversation: Conversation, row: Row) -> dict[str, float]:
        """Play the row's task. The reward is the mean over the agents that are trained."""
        if not isinstance(conversation, StreamConversation) or "task" not in row:
            raise InvalidInput("an environment plays only its own rows, in a RolloutStream")
        with self._starting:
            if (loop := self._loop) is None:
                loop = self._loop = LoopThread("environment")
                self._is_up = Future[None]()
                loop.start(self._serve(self._is_up))
        sessions: list[str] = []
        running = loop.start(self._run(self._tasks[row["task"]], conversation, sessions))
        played = await asyncio.wrap_future(running)
        trained = {trace.id: trace for trace in played.traces if trace.agent.trainable}
        for session in sessions:  # also those of a judge, a simulated user or a failed attempt
            if session not in trained or len(trained) > 1:
                conversation.settle_session(
                    session, trained[session].reward if session in trained else None
                )
        if not self._environment.complete(played):
            errors = [*played.errors, *(x for trace in played.traces for x in trace.errors)]
            raise EnvironmentFailed(errors[-1] if errors else None)
        if not trained:
            raise InvalidInput("the environment has no agent that is trained")
        reward = statistics.fmean(trace.reward for trace in trained.values())
        return _figures(list(trained.values())) | {"reward": reward}

    async def _stop(self) -> None:
        """The episodes end first, since they need the servers to tear down their sandboxes."""
        for tasks in (list(self._playing), [self._serving]):
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def close(self) -> None:
        """Stop its servers. A later episode starts them again."""
        with self._starting:
            loop, self._loop = self._loop, None
        if loop:
            loop.close(self._stop())
