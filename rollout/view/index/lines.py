"""A sample's line, as `RunLog` writes it or as another program has saved it."""

import ast
import codecs
import contextlib
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw, Struct

from rollout.data.files.reader import BLANK, json_line, read_entries
from rollout.data.sample import FORMAT_VERSION, StoredSample
from rollout.errors import InvalidInput
from rollout.protocol.sampling import Natural

_TEXTS = {"text", "finish_reason", "weight_version", "input", "evaluation", "answer_key"}
_REPLACED = b"\0"  # begins a converted line that only says what was wrong with the original


def plain_list(numbers: Raw) -> bytes:
    """A list of whole numbers as we write it. Other programs add spaces, quotes or `.0`."""
    return bytes(numbers).translate(None, b' "').replace(b".0", b"")


class Outline(Struct):
    """A line whose lists, which are most of its bytes, are left unparsed."""

    format_version: int
    index: Natural
    sample: Natural
    prompt_ids: Raw
    sampling_seed: int
    data: Raw
    output_ids: Raw
    logprobs: Raw
    finish_reason: str
    weight_version: str | int  # pandas makes a number of it
    text: str | None = None
    loss_mask: Raw = Raw()
    trainer_logprobs: Raw = Raw()
    reward: float | None = None
    episode: Natural | None = None
    episode_reward: float | None = None
    logprob_gap: float | None = None
    input: str | None = None
    step: Natural | None = None
    evaluation: str | None = None
    group: Natural | None = None

    @property
    def untrained(self) -> int:
        return plain_list(self.loss_mask).count(b"0")

    @property
    def gap(self) -> float | None:
        """`RunLog` writes NaN as null. The trainer's values show whether a null gap was one."""
        values = bytes(self.trainer_logprobs)
        is_lost = values.startswith(b"[") and values.count(b"null") > self.untrained
        return math.nan if self.logprob_gap is None and is_lost else self.logprob_gap


_OUTLINE = msgspec.json.Decoder(Outline, strict=False)


def count_of(items: Raw) -> int:
    text = bytes(items)
    if not text.startswith(b"["):
        raise InvalidInput("its ids or its log-probabilities are no list")
    return text.count(b",") + bool(text[1:-1].strip())


def fields_of(line: bytes) -> dict[str, Any]:
    """Parse a line as a file of prompts would be, which allows NaN."""
    if line.startswith(_REPLACED):
        raise InvalidInput(line[1:].decode().strip())
    try:
        entry = json_line(line.decode().strip(BLANK))
    except UnicodeError:
        raise InvalidInput("it is not in UTF-8") from None
    if not isinstance(entry.value, dict):
        raise InvalidInput(entry.problem or "it is not a sample")
    return entry.value


def read_sample(line: bytes) -> StoredSample:
    fields = fields_of(line)
    # pandas writes an absent field as null, or as NaN where that is no number.
    numbers = ("reward", "episode_reward", "logprob_gap")
    own = {k: x for k, x in fields.items() if x is not None and (x == x or k in numbers)}
    if missing := [x for x in ("format_version", "output_ids", "weight_version") if x not in own]:
        raise InvalidInput(f"it is not a sample, since it has no {missing[0]}")
    for name in ("logprobs", "teacher_logprobs"):
        if isinstance(own.get(name), list):
            own[name] = [math.nan if value is None else value for value in own[name]]
    own = {"text": None, "data": {}} | own | {"weight_version": str(own["weight_version"])}
    try:
        return msgspec.convert(own, StoredSample, strict=False)
    except msgspec.ValidationError as error:
        names = re.findall(r"at `\$\.(\w+)|missing required field `(\w+)", str(error))
        wrong, absent = names[-1] if names else ("content", "")
        why = f"it has no {absent}" if absent else f"its {wrong} is not as rollout writes it"
        raise InvalidInput(why) from None


def read_outline(line: bytes) -> Outline:
    try:
        found = _OUTLINE.decode(line.removeprefix(codecs.BOM_UTF8))
    except (ValueError, RecursionError):  # the slower reader takes more, or names the fault
        stored = read_sample(line)
        try:
            found = _OUTLINE.decode(msgspec.json.encode(stored))
        except (ValueError, RecursionError):
            raise InvalidInput("it holds half a character, or is nested too deeply") from None
        found.reward, found.episode_reward = stored.reward, stored.episode_reward
        found.logprob_gap = stored.logprob_gap
    if found.format_version > FORMAT_VERSION:
        raise InvalidInput(f"it is from a newer release (format {found.format_version})")
    if count_of(found.output_ids) != count_of(found.logprobs):
        raise InvalidInput("its ids and log-probabilities differ in number")
    if max(found.index, found.sample, found.step or 0, found.group or 0, found.episode or 0) >> 62:
        raise InvalidInput("its row, step or group is too large a number")
    return found


def _from_cell(name: str, cell: Any) -> Any:
    """A table holds lists and numbers as text, in JSON or as Python prints them."""
    if not isinstance(cell, str) or name in _TEXTS:
        return cell
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, RecursionError):
            return parse(cell)
    return cell or None


def converted_lines(path: str) -> Iterator[bytes]:
    """Any file that our readers open, as JSONL in UTF-8 with a line for each row."""
    for entry in read_entries(path, "format_version", None):
        if isinstance(row := entry.value, dict):
            row = {name: _from_cell(name, cell) for name, cell in row.items()}
            row |= {name: None for name in ("input", "evaluation") if row.get(name) == ""}
        line = json.dumps(row, default=str, separators=(",", ":")).encode()
        yield (_REPLACED + entry.problem.encode() if entry.problem else line) + b"\n"
