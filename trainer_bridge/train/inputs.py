"""The run's inputs. Each has a stream of its own, and a share of every batch."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from msgspec.structs import asdict

from rollout.errors import InvalidInput
from rollout.protocol.validation import convert, parse_json
from rollout.runtime.plugins import load_function
from trainer_bridge import ranks
from trainer_bridge.client import RolloutClient
from trainer_bridge.episodes.conversation import Conversation
from trainer_bridge.episodes.environment import VerifiersEnv
from trainer_bridge.stream.batch import (
    Batch,
    build_batch,
    describe_groups,
    groups_for_rank,
    with_numerics_of,
)
from trainer_bridge.stream.group import Group
from trainer_bridge.stream.stream import RolloutStream
from trainer_bridge.train.curriculum import Curriculum
from trainer_bridge.train.options import TrainOptions
from trainer_bridge.train.plan import Plan

_AS_THE_STREAM_TAKES_THEM = (
    *("seed", "prompt_key", "skip_invalid", "answer_key", "reward_timeout", "reward_processes"),
    *("on_error", "error_retries", "max_error_share", "max_staleness", "max_prompt_tokens"),
    *("max_episode_tokens", "episode_timeout"),
)


def _is_function(source: str) -> bool:
    return not os.path.exists(source) and source.rpartition(":")[2].isidentifier() and ":" in source


def _episode(options: TrainOptions) -> Callable[..., Any] | None:
    if not options.agent:
        return load_function(options.episode, "--episode") if options.episode else None
    agent = load_function(options.agent, "--agent")

    def episode(conversation: Conversation, row: dict[str, Any]) -> Any:
        return agent(conversation.url, row)

    return episode


@functools.cache
def _environment(name: str, options: str, held_out: int) -> VerifiersEnv:
    """It is loaded once, for the check and for the run."""
    settings = convert(parse_json(options, "--env-options"), dict[str, Any], "--env-options")
    return VerifiersEnv(name, settings, held_out=held_out)


def _environment_of(options: TrainOptions) -> VerifiersEnv | None:
    return (
        _environment(options.env, options.env_options, options.env_held_out)
        if options.env
        else None
    )


def check_sources(plan: Plan) -> None:
    """Import the user's functions and look for the files, before any server starts."""
    for options in plan.inputs.values():
        _episode(options), _environment_of(options)
        for flag, source in (("--input", options.input), ("--eval-input", options.eval_input)):
            if source and _is_function(source):
                load_function(source, flag)
            elif source and not os.path.isfile(source):
                raise InvalidInput(f"{flag} {source!r} is neither a file nor module:function")


def next_mixed_batch(streams: Mapping[str, tuple[RolloutStream, int]]) -> Batch:
    """Collective. Each named stream gives so many groups, and gets figures under its name."""
    if len(streams) == 1:
        ((stream, count),) = streams.values()
        return stream.next_batch(count)
    groups, figures, rescored = list[Group](), dict[str, float](), None
    for place, (name, (stream, count)) in enumerate(streams.items()):
        taken, own_rescored, origin = stream.take_groups(count)
        # Each stream counts its groups from 0, so the streams take turns at the batch's ids.
        groups += [
            dataclasses.replace(x, id=x.id * len(streams) + place, input=name) for x in taken.groups
        ]
        if own_rescored:
            rescored = dataclasses.replace(
                own_rescored, group=own_rescored.group * len(streams) + place
            )
        own = describe_groups(taken.groups, taken.version) | taken.counts
        figures |= {f"{name}/{key}": value for key, value in own.items()}
        for key in taken.counts.keys() - {"equal_reward_groups"}:
            figures[key] = figures.get(key, 0) + taken.counts[key]
    origin = with_numerics_of(origin, [sample for group in groups for sample in group.samples])
    own_groups = groups_for_rank(groups, ranks.rank(), ranks.count())
    return build_batch(own_groups, groups, taken.version, figures, rescored, origin)


class Inputs:
    """Create it and call it on every rank."""

    def __init__(
        self,
        plan: Plan,
        client: RolloutClient,
        teacher: RolloutClient | None,
        saved: dict[str, Any],
    ) -> None:
        """`saved` is what `saved()` returned, or is empty."""
        self._options = plan.inputs
        self._streams: dict[str, RolloutStream] = {}
        self._curricula: dict[str, Curriculum] = {}
        self._held_out: dict[str, Any] = {}
        keep = attrgetter("has_signal") if plan.objective.algorithm.dynamic_sampling else None
        with contextlib.ExitStack() as stack:
            for name, options in plan.inputs.items():
                state, sampling = saved.get(name, {}), asdict(options.sampling())
                del sampling["sampling_seed"]
                environment = _environment_of(options)
                stream = RolloutStream(
                    client,
                    environment or self._rows(name, options.input, state.get("curriculum")),
                    options.rewards(),
                    reward_weights=options.weights(),
                    encoding=options.encoding,
                    chat_template_kwargs=options.template_variables(),
                    episode=_episode(options),
                    keep=keep,
                    teacher=teacher,
                    position=state.get("position"),
                    unmasked_logprobs=plan.spec.uses_transformers,  # which `Policy` does not run
                    **{key: getattr(options, key) for key in _AS_THE_STREAM_TAKES_THEM} | sampling,
                )
                self._streams[name] = stack.enter_context(stream)
                if source := options.eval_input:
                    is_function = _is_function(source)
                    self._held_out[name] = (
                        list(load_function(source, "")()) if is_function else source
                    )
                elif environment and environment.held_out:
                    self._held_out[name] = environment.held_out
                stream.check(*[self._held_out[name]] if options.evaluates else [])
            self.close = stack.pop_all().close
        self._positions = {name: stream.position() for name, stream in self._streams.items()}

    def _rows(self, name: str, source: str, saved: dict[str, Any] | None) -> Any:
        if not _is_function(source):
            return source
        function = load_function(source, "--input")
        parameters = inspect.signature(function).parameters.values()
        if not any(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in parameters):
            return function()
        self._curricula[name] = Curriculum(function, saved)
        return self._curricula[name].rows()

    def next_batch(self) -> Batch:
        return next_mixed_batch({k: (x, self._options[k].groups) for k, x in self._streams.items()})

    def note_trained(self, step: int, batch: Batch) -> None:
        """Only now does a batch count as consumed, so a run that stops sooner samples it again."""
        self._positions = {name: stream.position() for name, stream in self._streams.items()}
        for name, curriculum in self._curricula.items():
            reward = batch.stats.get(f"{name}/reward", batch.stats["reward"])
            curriculum.note_step(step, reward, self._positions[name])

    def evaluate(self) -> dict[str, Batch]:
        """The held-out batches, each under the name that the log gives it."""
        return {
            f"eval_{name}" if name else "eval": self._streams[name].evaluate(
                rows, n=self._options[name].eval_n
            )
            for name, rows in self._held_out.items()
        }

    def interrupt(self) -> None:
        for stream in self._streams.values():
            stream.interrupt()

    def saved(self) -> dict[str, Any]:
        states = {name: {"position": position} for name, position in self._positions.items()}
        for name, curriculum in self._curricula.items():
            states[name]["curriculum"] = curriculum.saved()
        return states
