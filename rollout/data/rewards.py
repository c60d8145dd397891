"""Reward functions: the built-in ones, and finding a user's."""

import importlib.util
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar, Generic, TypeVar

from rollout.data.answers import marked_answer
from rollout.data.expressions import gives_expression, is_expression
from rollout.data.numbers import final_number, is_close, lone_number, marked_number
from rollout.data.prompts import Row, SemicolonRow, find_column
from rollout.data.replies import reply_of
from rollout.data.sample import Sample
from rollout.errors import InvalidInput, missing_extra
from rollout.runtime.plugins import load_function

Reward = Callable[[Any, Row], Any]  # docs/guides/rewards.md says what it takes and may return
Rewards = Reward | str | Mapping[str, Reward | str]
Expected = TypeVar("Expected")

ANSWER_KEYS = ("answer", "reward_model.ground_truth")  # the second is verl's

_TUPLE_OR_SET = re.compile(r"[(\[][^;]*?[)\]]|(?:^|\\)\{[^;]*?\}")
_DECIMAL_COMMA = re.compile(r"(?<![\d,])\d+,\d+(?!\d|[,.]\d)")


@dataclass(frozen=True)
class GroupReward:
    function: Any

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.function(*args, **options)

    def __get__(self, instance: object, owner: type) -> "GroupReward":
        """As a method, it is bound like the function."""
        bind = getattr(self.function, "__get__", None)
        return GroupReward(bind(instance, owner)) if bind else self


def group_reward(function: Callable[..., Any]) -> Reward:
    """Mark a reward that takes all samples of a prompt, and returns a value for each."""
    return GroupReward(function)


def is_group_reward(function: Any) -> bool:
    if isinstance(function, partial):
        return is_group_reward(function.func)
    return isinstance(function, GroupReward) or isinstance(function.__call__, GroupReward)


@dataclass(frozen=True)
class AnswerReward(ABC, Generic[Expected]):
    """1 if a sample gives its row's answer, else 0. Its reasoning does not count."""

    key: str | None = None
    reads_numbers: ClassVar[bool] = True

    @abstractmethod
    def _read(self, answer: str) -> Expected: ...

    @abstractmethod
    def _gives(self, text: str, expected: Expected) -> bool: ...

    def expected(self, row: Row) -> Expected:
        """Raises `InvalidInput` for a row on which no sample could score."""
        answer = answer_in(row, self.key)
        if isinstance(answer, float):  # pandas writes whole numbers as floats, and gaps as NaN
            if not math.isfinite(answer):
                answer = None
            elif answer.is_integer():
                answer = int(answer)
        if not isinstance(answer, str | int | float):
            raise InvalidInput(
                f"it has no {self.key or ANSWER_KEYS[0]}: name the column with answer_key"
            )
        answer = str(answer).strip()
        if self.reads_numbers and isinstance(row, SemicolonRow):
            _refuse_decimal_comma(answer)
        return self._read(answer)

    def __call__(self, sample: Sample, row: Row) -> float:
        if sample.text is None:
            raise InvalidInput("this reward reads text, but there is no tokenizer")
        expected = self.expected(row)
        # A test of the user's may pass any object with a text.
        reply = reply_of(sample.text, getattr(sample, "reasoning_length", 0))
        return float(bool(reply.strip()) and self._gives(reply, expected))


def _refuse_decimal_comma(answer: str) -> None:
    final = marked.text if (marked := marked_answer(answer)) else answer
    if found := _DECIMAL_COMMA.search(_TUPLE_OR_SET.sub(" ", final)):
        whole, rest = found[0].split(",")
        raise InvalidInput(
            f"its answer {final!r:.60} may have a decimal comma, since the file has semicolons: "
            f"write a number as {whole}.{rest}, with no comma, and a list as '{whole}, {rest}'"
        )


class ExactMatchReward(AnswerReward[str]):
    reads_numbers = False

    def _read(self, answer: str) -> str:
        return answer

    def _gives(self, text: str, expected: str) -> bool:
        return text.strip() == expected


class NumericReward(AnswerReward[Fraction]):
    def _read(self, answer: str) -> Fraction:
        # Only a marked answer may be prose: of "3,5" or "2 or 3", no one number is the answer.
        number = marked_number(answer) if marked_answer(answer) else lone_number(answer)
        if number is None:
            raise InvalidInput(
                f"its answer {answer!r:.60} is not one number, like 1234.5: see the math reward"
            )
        return number

    def _gives(self, text: str, expected: Fraction) -> bool:
        return is_close(final_number(text), expected)


class MathReward(AnswerReward[str]):
    needs_process = True  # its timeouts work only on a process's main thread

    def _read(self, answer: str) -> str:
        expression = marked.text if (marked := marked_answer(answer)) else answer
        if not is_expression(expression):
            raise InvalidInput(f"its answer {answer!r:.60} is no formula, and marks none")
        return expression

    def _gives(self, text: str, expected: str) -> bool:
        return gives_expression(text, expected)


_BUILT_IN: dict[str, type[AnswerReward[Any]]] = {
    "exact_match": ExactMatchReward,
    "numeric": NumericReward,
    "math": MathReward,
}


def _look_up(row: Row, path: str) -> Any:
    value: Any = row
    for name in [path] if find_column(row, path) else path.split("."):
        key = find_column(value, name) if isinstance(value, Mapping) else None
        value = None if key is None else value[key]
    return value


def answer_in(row: Row, key: str | None) -> Any:
    """A row's answer, or None. Without `key`, it is in one of the usual columns."""
    values = (_look_up(row, each) for each in ([key] if key else ANSWER_KEYS))
    return next((value for value in values if value not in (None, "")), None)


def find_reward(name: str, answer_key: str | None = None) -> Reward:
    """A built-in one, or `module:function` with the working folder on the path."""
    if name == "math" and not importlib.util.find_spec("math_verify"):
        raise missing_extra("the math reward", "math-verify", "math")
    if built_in := _BUILT_IN.get(name.replace("-", "_")):
        return built_in(answer_key)
    if ":" not in name:
        raise InvalidInput(f"reward {name!r}: use {', '.join(_BUILT_IN)} or module:function")
    return load_function(name, "reward")
