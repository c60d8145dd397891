"""Reward functions: the built-in ones, and finding a user's."""

import math
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from rollout.data.prompts import Row, find_column
from rollout.data.sample import Sample
from rollout.errors import InvalidInput
from rollout.runtime.plugins import load_function

Reward = Callable[[Sample, Row], float | Awaitable[float]]

ANSWER_KEYS = ("answer", "reward_model.ground_truth")  # the second is verl's

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100})(?:\.\d{1,100})?|\.\d{1,100}"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}|/[1-9]\d{{0,99}})?")
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_DECORATION = re.compile(r"\\?[$%]|\\[,!]|\^\{?\\circ\}?|\\text\{[^{}\d]*\}")
_MARKER = re.compile(r"####|\\boxed\{|<answer>")


def _plain(text: str) -> str:
    text = _FRACTION.sub(r"\1/\2", text).replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    return _DECORATION.sub("", text)


def final_number(text: str) -> Fraction | None:
    """The first number after the last `####`, `\\boxed{` or `<answer>`, or else the last of all."""
    *before, marked = _MARKER.split(_plain(text))
    if before and text.rfind("\\boxed{") == max(map(text.rfind, ("####", "\\boxed{", "<answer>"))):
        marked = marked.partition("}")[0].rpartition("=")[2].strip()
        if not _NUMBER.fullmatch(marked):  # 2\pi is not 2
            return None
    if not (numbers := _NUMBER.findall(marked)):
        return None
    top, _, bottom = numbers[0 if before else -1].replace(",", "")[:400].partition("/")
    return Fraction(top) / int(bottom or 1)


@dataclass(frozen=True)
class AnswerReward:
    """1 if a sample gives its row's answer, else 0."""

    is_numeric: bool
    key: str | None = None

    def expected(self, row: Row) -> str | Fraction:
        keys = [self.key] if self.key else ANSWER_KEYS
        found = [value for key in keys if (value := _look_up(row, key)) not in (None, "")]
        answer = found[0] if found else None
        if isinstance(answer, float):  # pandas writes whole numbers as floats, and gaps as NaN
            if not math.isfinite(answer):
                answer = None
            elif answer.is_integer():
                answer = int(answer)
        if not isinstance(answer, str | int | float):
            raise InvalidInput(f"it has no {keys[0]}: name the column with --answer-key")
        if not self.is_numeric:
            return str(answer).strip()
        # Only a marked answer may be prose: of "3,5" or "2 or 3", no one number is the answer.
        is_clear = _MARKER.search(str(answer)) or _NUMBER.fullmatch(_plain(str(answer)).strip())
        if not is_clear or (number := final_number(str(answer))) is None:
            raise InvalidInput(f"its answer {answer!r:.60} is not one number, like 1234.5")
        return number

    def __call__(self, sample: Sample, row: Row) -> float:
        if sample.text is None:
            raise InvalidInput("this reward reads text, but there is no tokenizer")
        expected = self.expected(row)
        if isinstance(expected, str):
            return float(sample.text.strip() == expected)
        given = final_number(sample.text)
        is_whole = expected.denominator == 1
        return float(
            given is not None
            and abs(given - expected) <= (0 if is_whole else abs(expected) / 10**6)
        )


def _look_up(row: Row, path: str) -> Any:
    value: Any = row
    for name in [path] if find_column(row, path) else path.split("."):
        key = find_column(value, name) if isinstance(value, Mapping) else None
        value = None if key is None else value[key]
    return value


def find_reward(name: str, answer_key: str | None = None) -> Reward:
    """`exact_match`, `numeric`, or `module:function` with the working folder on the path."""
    if name.replace("-", "_") in ("exact_match", "numeric"):
        return AnswerReward(name == "numeric", answer_key)
    if ":" not in name:
        raise InvalidInput(f"--reward {name!r}: use exact_match, numeric or module:function")
    return load_function(name, "--reward")
