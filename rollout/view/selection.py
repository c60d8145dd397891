"""Which samples a view asks for, from what a user has typed. It reaches SQL only as parameters."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollout.data.scoring import PASSING_REWARD
from rollout.errors import InvalidInput, refuse_unknown
from rollout.view.index.table import Record

OWN = "FROM samples WHERE evaluation = $evaluation"  # training's samples, or one evaluation's
_PROMPTS = (
    f"(input, prompt) IN (SELECT (input, prompt) {OWN} AND NOT isnan(episode_reward) "
    "GROUP BY input, prompt HAVING {}(episode_reward) {} $solved_at)"
)
# Each kind's condition, and what is counted.
TROUBLES = {
    "no_signal": (
        f"(step, input, grp) IN (SELECT (step, input, grp) {OWN} GROUP BY step, input, grp "
        "HAVING count(*) > 1 AND min(reward) = max(reward))",
        "DISTINCT (step, input, grp)",
    ),
    "cut_off": ("finish != 'stop'", "*"),
    "repetitive": ("repeats", "*"),
    "not_finite": ("NOT (isfinite(reward) AND isfinite(gap))", "*"),
    "never_solved": (_PROMPTS.format("max", "<"), "DISTINCT (input, prompt)"),
    "always_solved": (_PROMPTS.format("min", ">="), "DISTINCT (input, prompt)"),
}
_SORTS = {name: name for name in ("step", "input", "prompt", "reward", "finish", "length", "gap")}
_SORTS["version"] = "(try_cast(version AS BIGINT), version)"
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+")


def _number(text: str) -> float:
    """People type `.5`, and copy `1,024` from the table."""
    text = text.strip().replace("\u2212", "-").replace("∞", "inf")
    if math.isnan(value := float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)):
        raise ValueError
    return value


def _whole(text: str) -> int:
    if (
        not (value := _number(text.strip().removeprefix("#"))).is_integer()
        or not 0 <= value < 2**53
    ):
        raise ValueError
    return int(value)


def _among(*choices: str) -> tuple[Callable[[str], str], str]:
    return lambda text: choices[choices.index(text)], f"one of {', '.join(choices)}"


_NUMBER = _number, "a number, such as 0.5"
_WHOLE = _whole, "a whole number from 0 up"
_WORD = str.strip, ""
_ID = (lambda text: int(text, 16) % 2**63), "as a link gives it"
_REWARD = "(reward {0}= ${1} AND NOT isnan(reward) OR shown_reward = ${1})"
# Each field's name on the page, how it is read, and its condition.
_FIELDS: dict[str, tuple[str, tuple[Callable[[str], Any], str], str]] = {
    "min_step": ("Step from", _WHOLE, "step >= $min_step"),
    "max_step": ("Step to", _WHOLE, "step <= $max_step"),
    "input": ("Input", _WORD, "input = $input"),
    "prompt": ("Prompt", _WHOLE, "prompt = $prompt"),
    "finish": ("Finish", _WORD, "finish = $finish"),
    "version": ("Last version", _WORD, "version = $version"),
    "min_reward": ("Reward from", _NUMBER, _REWARD.format(">", "min_reward")),
    "max_reward": ("Reward to", _NUMBER, _REWARD.format("<", "max_reward")),
    "min_length": ("Length from", _WHOLE, "length >= $min_length"),
    "max_length": ("Length to", _WHOLE, "length <= $max_length"),
    "text": ("Text", (str, ""), "id IN (SELECT id FROM matched)"),
    "upto": ("The export's last row", _WHOLE, "serial <= $upto"),
    "total": ("The export's size", _WHOLE, ""),
    "evaluation": ("Samples of", (str, ""), ""),
    "trouble": ("Trouble", _among(*TROUBLES), ""),
    "solved_at": ("Solved from reward", _NUMBER, ""),
    "sort": ("The order", _among(*_SORTS), ""),
    "descending": ("Descending", _among("true", "false"), ""),
    "page": ("The page", _WHOLE, ""),
    "id": ("The sample's name", _ID, ""),
}


@dataclass(frozen=True)
class Selection:
    values: Record

    @classmethod
    def typed(cls, given: Mapping[str, str]) -> "Selection":
        refuse_unknown(given, _FIELDS)
        values: Record = {"evaluation": "", "solved_at": PASSING_REWARD, "sort": "step", "page": 0}
        for name, text in given.items():
            label, (read, expected), _ = _FIELDS[name]
            try:
                values |= {name: read(text)} if text.strip() else {}
            except ValueError:
                raise InvalidInput(f"“{label}” must be {expected}, not “{text[:40]}”.") from None
        return cls(values)

    def where(self) -> str:
        conditions = [_FIELDS[name][2] for name in self.values]
        conditions += [TROUBLES[self.values["trouble"]][0]] if "trouble" in self.values else []
        return " AND ".join([OWN, *filter(None, conditions)])

    def order(self) -> str:
        """It never depends on a file's order of lines, which a run changes when it ends."""
        direction = "DESC" if self.values.get("descending") == "true" else "ASC"
        return f"{_SORTS[self.values['sort']]} {direction} NULLS LAST, step, grp, sample, id"
