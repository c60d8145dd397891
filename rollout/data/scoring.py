"""From a group's samples to their rewards: the parts, their weights, and the figures to log."""

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollout.data.failures import Failures, GroupFailed
from rollout.data.prompts import Row, without_surrogates
from rollout.data.reward_runners import Runners
from rollout.data.reward_worker import RewardFailed
from rollout.data.rewards import AnswerReward, Rewards, find_reward, is_group_reward
from rollout.data.sample import Figures, Sample
from rollout.errors import InvalidInput, name_some
from rollout.runtime.tasks import gather_or_cancel

ONLY = ""  # the name of a reward that is not one of several
VALUE_KEYS = ("reward", "score")  # the second is verl's
PASSING_REWARD = 1.0  # for pass@k
DEEPEST_FIGURE = 16  # levels of lists and dicts, which also ends one that holds itself


@dataclass(frozen=True)
class PartScore:
    value: float | None  # None: it does not apply
    figures: Figures = field(default_factory=dict)


PartScores = dict[str, PartScore]


@dataclass(frozen=True)
class Score:
    reward: float
    parts: dict[str, float | None]  # before their weights; empty for a single function
    figures: Figures  # as `part/figure`, or as `figure` for a single function


def _number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(value, str) and math.isfinite(float(value)):
            return float(value)
    return None


def _figure(value: Any, depth: int = 0) -> Any:
    """A figure as JSON can hold it. Anything else becomes text, so it never fails a sample."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if depth < DEEPEST_FIGURE and isinstance(value, Mapping):
        return {str(key): _figure(each, depth + 1) for key, each in value.items()}
    if depth < DEEPEST_FIGURE and isinstance(value, list | tuple):
        return [_figure(each, depth + 1) for each in value]
    if value is None or (depth and type(value) in (int, bool) and abs(value) < 2**63):
        return value
    return str(value) if (number := _number(value)) is None else number


def _called(name: str) -> str:
    return "the reward" if name == ONLY else f"the reward {name!r}"


def read_score(returned: Any, name: str, where: str) -> PartScore:
    """A number, or a dict with one under `reward` and figures beside it. A part may give None."""
    value, others = returned, {}
    if isinstance(returned, Mapping) and (keys := [k for k in VALUE_KEYS if k in returned]):
        value = returned[keys[0]]
        others = {str(key): each for key, each in returned.items() if key != keys[0]}
    number = _number(value)
    if number is None and (value is not None or name == ONLY):
        hint = ": give it as the dict's `reward`" if isinstance(value, Mapping) else ""
        raise GroupFailed(
            f"{_called(name)} returned {value!r:.60} on {where}, not a finite number{hint}"
        )
    figures = {key: _figure(each) for key, each in others.items()}
    return PartScore(number, without_surrogates(figures))


class RunningMeans:
    """Of parts and figures, each over the samples that have a number for it."""

    def __init__(self) -> None:
        self._sums = defaultdict[str, float](float)
        self._counts = Counter[str]()

    def add(self, named: Mapping[str, Any]) -> None:
        for name, value in named.items():
            if isinstance(value, float):
                self._sums[name] += value
                self._counts[name] += 1

    def values(self) -> dict[str, float]:
        return {f"reward/{name}": each / self._counts[name] for name, each in self._sums.items()}


def _functions(reward: Rewards, answer_key: str | None) -> dict[str, Any]:
    if isinstance(reward, Mapping):
        if not reward or not all(isinstance(name, str) and name for name in reward):
            raise InvalidInput("a dict of rewards needs at least one, and a name for each")
        if slashed := [name for name in reward if "/" in name]:
            raise InvalidInput(f"a reward's name may have no slash: {name_some(slashed)}")
    named = dict(reward) if isinstance(reward, Mapping) else {ONLY: reward}
    for name, each in named.items():
        if not isinstance(each, str) and not callable(each):
            raise InvalidInput(
                f"{_called(name)} must be a function or a built-in one's name, not {each!r:.60}; "
                "several go into a dict"
            )
    return {n: find_reward(f, answer_key) if isinstance(f, str) else f for n, f in named.items()}


def _weights(given: Mapping[str, float], names: list[str]) -> dict[str, float]:
    if not isinstance(given, Mapping):
        raise InvalidInput("reward_weights must map the rewards' names to numbers")
    if unknown := [name for name in given if name not in names]:
        raise InvalidInput(f"reward_weights: no reward is named {name_some(unknown)}")
    if bad := [name for name, weight in given.items() if _number(weight) is None]:
        raise InvalidInput(f"reward_weights: {name_some(bad)} must be a finite number")
    return {name: float(given.get(name, 1.0)) for name in names}


class Scorer:
    """Each sample is scored as it ends. Functions of a whole group run once all have."""

    def __init__(
        self,
        reward: Rewards,
        timeout: float,
        processes: int = 0,
        weights: Mapping[str, float] | None = None,
        failures: Failures | None = None,
        answer_key: str | None = None,
        on_loop: Callable[[Awaitable[Any]], Awaitable[Any]] = lambda work: work,
    ) -> None:
        """`on_loop` awaits the rewards on another event loop than the caller's."""
        self.answer_key = answer_key
        self._on_loop = on_loop
        self._functions = _functions(reward, answer_key)
        self._weights = _weights(weights or {}, list(self._functions))
        self._failures = failures or Failures()
        self._runners = Runners(self._functions, timeout, processes)
        self._timeout = timeout
        self._of_groups = [n for n, f in self._functions.items() if is_group_reward(f)]

    @property
    def needs_whole_groups(self) -> bool:
        return bool(self._of_groups)

    @property
    def has_parts(self) -> bool:
        return ONLY not in self._functions

    def check_row(self, row: Row) -> None:
        """Raises `InvalidInput` for a row on which a built-in reward could not score."""
        for function in self._functions.values():
            if isinstance(function, AnswerReward):
                function.expected(row)

    async def _call(self, name: str, subject: Any, row: Row, where: str) -> Any:
        try:
            return await self._on_loop(self._runners.run(name, subject, row))
        except RewardFailed as failure:
            raise GroupFailed(f"{_called(name)} {failure} on {where}") from failure.__cause__
        except TimeoutError:
            raise GroupFailed(
                f"{_called(name)} took over {self._timeout:g} seconds on {where}"
            ) from None

    async def score_sample(self, sample: Sample, row: Row, where: str) -> PartScores:
        async def part(name: str) -> PartScore:
            async def attempt() -> PartScore:
                return read_score(await self._call(name, sample, row, where), name, where)

            return await self._failures.retrying(attempt)

        names = [name for name in self._functions if name not in self._of_groups]
        return dict(zip(names, await gather_or_cancel(map(part, names)), strict=True))

    async def score_group(
        self, samples: Sequence[Sample], row: Row, where: str
    ) -> list[PartScores]:
        async def part(name: str) -> list[PartScore]:
            async def attempt() -> list[PartScore]:
                returned = await self._call(name, list(samples), row, where)
                values = returned.tolist() if hasattr(returned, "tolist") else returned
                if not isinstance(values, list | tuple) or len(values) != len(samples):
                    raise GroupFailed(
                        f"{_called(name)} returned {returned!r:.60} on {where}, "
                        f"not a list with a value for each of its {len(samples)} samples"
                    )
                return [read_score(value, name, where) for value in values]

            return await self._failures.retrying(attempt)

        found = await gather_or_cancel(map(part, self._of_groups))
        named = list(zip(self._of_groups, found, strict=True))
        return [{name: own[k] for name, own in named} for k in range(len(samples))]

    def total(self, parts: PartScores, where: str) -> Score:
        if ONLY in parts:
            return single_score(parts[ONLY])
        values = {name: parts[name].value for name in self._functions}
        terms = [self._weights[name] * value for name, value in values.items() if value is not None]
        if not terms:
            raise GroupFailed(f"every reward returned None on {where}: none of them applies")
        if not math.isfinite(sum(terms)):
            raise GroupFailed(f"the rewards' weighted sum is not finite on {where}")
        figures = {f"{name}/{key}": x for name in values for key, x in parts[name].figures.items()}
        return Score(sum(terms), values, figures)

    def close(self) -> None:
        self._runners.close()


def single_score(part: PartScore) -> Score:
    assert part.value is not None
    return Score(part.value, {}, part.figures)


def pass_at(k: int, passed: int, n: int) -> float:
    """The chance that k of the n samples, drawn without replacement, hold one that passed."""
    return 1 - math.comb(n - passed, k) / math.comb(n, k)


def pass_rates(groups: Iterable[Sequence[float]]) -> dict[str, float]:
    """The mean over groups of rewards, for each power of two and for the groups' size."""
    counts = Counter((sum(x >= PASSING_REWARD for x in own), len(own)) for own in groups)
    n = min(size for _, size in counts)
    return {
        f"pass@{k}": sum(pass_at(k, *own) * each for own, each in counts.items()) / counts.total()
        for k in sorted({2**power for power in range(n.bit_length())} | {n})
    }
