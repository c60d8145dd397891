"""The way from a row to a scored group, for `rollout run` and for a trainer's stream alike.

entry --read--> prompt and data --prepare--> checked token ids --(the caller samples)--> scores
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollout.data.files.reader import Entry
from rollout.data.images import as_base64, split_with_images
from rollout.data.prompts import PROMPT_KEYS, Row, find_column, for_template
from rollout.data.sample import Sample
from rollout.data.scoring import PartScores, Score, Scorer
from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat, PromptTooLong


class RowLeftOut(InvalidInput):
    """The rules leave this row out. It is counted under `figure`, and is no failure."""

    def __init__(self, message: str, figure: str) -> None:
        super().__init__(message)
        self.figure = figure


class PromptEncoder(Protocol):
    async def tokenize_many(self, prompts: list[str | Chat]) -> list[list[int] | InvalidInput]: ...

    async def tokenize(self, prompt: str | list[int] | Chat, *, images: list[str]) -> list[int]: ...


@dataclass(frozen=True)
class RowRules:
    prompt_key: str | None = None
    template_variables: dict[str, Any] = field(default_factory=dict)
    needs_prompt: bool = True  # an agent may write its own
    max_prompt_tokens: int | None = None
    max_new_tokens: int | None = None  # if so many must fit after each prompt
    skips_invalid: bool = False

    def left_out_counts(self) -> dict[str, int]:
        """A count of 0 for each cause for which rows may be left out."""
        causes = {"prompts_too_long": self.max_prompt_tokens, "prompts_invalid": self.skips_invalid}
        return {figure: 0 for figure, applies in causes.items() if applies}


@dataclass(frozen=True)
class ModelLimits:
    token_limit: int  # of prompt and output
    vocab_size: int
    has_vision: bool
    truncates: bool = False  # `--allow-auto-truncate`

    @classmethod
    def of_servers(cls, infos: list[dict[str, Any]], truncates: bool = False) -> "ModelLimits":
        limit, first = min(info["token_limit"] for info in infos), infos[0]
        return cls(limit, first["vocab_size"], first["has_image_understanding"], truncates)


@dataclass(frozen=True)
class ReadRow:
    prompt: str | list[int] | Chat | None
    data: Row  # the other columns
    images: list[Any] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class PreparedRow:
    ids: list[int]  # empty if the row has no prompt
    chat: Chat | None  # the prompt, unless that was a text or ids
    data: Row
    images: list[str]  # as base64


def prompt_column(row: Any, prompt_key: str | None) -> Row:
    if not isinstance(row, Mapping):
        return {"prompt": row}
    names = [prompt_key] if prompt_key else PROMPT_KEYS
    return {key: row[key] for name in names if (key := find_column(row, name))}


class RowReader:
    """The checks that need no tokenizer."""

    def __init__(self, rules: RowRules, scorer: Scorer | None) -> None:
        self.rules = rules
        self._scorer = scorer

    def read(self, entry: Entry, has_vision: bool) -> ReadRow:
        if entry.problem:
            raise InvalidInput(entry.problem)
        row = self._split(entry, has_vision)
        if self._scorer:
            self._scorer.check_row(row.data)
        return row

    def _split(self, entry: Entry, has_vision: bool) -> ReadRow:
        rules = self.rules
        if not (rules.needs_prompt or rules.prompt_key or prompt_column(entry.value, None)):
            return ReadRow(None, entry.value)
        prompt, data, images = split_with_images(entry.value, rules.prompt_key, has_vision)
        variables = rules.template_variables
        return ReadRow(for_template(prompt, data, variables, entry.is_from_arrow), data, images)


async def prepare_rows(
    entries: Sequence[Entry], reader: RowReader, encoder: PromptEncoder, limits: ModelLimits
) -> list[PreparedRow | InvalidInput]:
    """Each entry as checked token ids, or why it cannot be used. Texts are tokenised together."""
    rows: dict[int, ReadRow] = {}
    encoded: dict[int, list[int] | InvalidInput] = {}
    images: dict[int, list[str]] = {}
    for place, entry in enumerate(entries):
        try:
            rows[place] = row = reader.read(entry, limits.has_vision)
            if row.images and row.prompt:
                images[place] = await asyncio.to_thread(as_base64, row.images)
                encoded[place] = await encoder.tokenize(row.prompt, images=images[place])
            elif isinstance(row.prompt, list):
                encoded[place] = row.prompt
        except InvalidInput as error:
            encoded[place] = error
    texts: dict[int, Any] = {k: x.prompt for k, x in rows.items() if x.prompt and k not in encoded}
    if texts:
        encoded |= zip(texts, await encoder.tokenize_many(list(texts.values())), strict=True)

    def prepared(place: int) -> PreparedRow | InvalidInput:
        if place not in encoded:
            return PreparedRow(
                [], Chat([], [], reader.rules.template_variables), rows[place].data, []
            )
        if isinstance(ids := _fitting(encoded[place], reader.rules, limits), InvalidInput):
            is_skipped = reader.rules.skips_invalid and not isinstance(ids, RowLeftOut)
            return RowLeftOut(str(ids), "prompts_invalid") if is_skipped else ids
        chat = prompt if isinstance(prompt := rows[place].prompt, Chat) else None
        return PreparedRow(ids, chat, rows[place].data, images.get(place, []))

    return list(map(prepared, range(len(entries))))


def _fitting(
    ids: list[int] | InvalidInput, rules: RowRules, limits: ModelLimits
) -> list[int] | InvalidInput:
    most = rules.max_prompt_tokens
    if most and (isinstance(ids, PromptTooLong) or (isinstance(ids, list) and len(ids) > most)):
        return RowLeftOut("it is above max_prompt_tokens", "prompts_too_long")
    if isinstance(ids, InvalidInput):
        return ids
    ids = ids[: limits.token_limit - 1] if limits.truncates else ids
    if not ids:
        return InvalidInput("the prompt has no tokens")
    if min(ids) < 0 or max(ids) >= limits.vocab_size:
        return InvalidInput(f"token ids must be from 0 to {limits.vocab_size - 1}")
    if len(ids) + (rules.max_new_tokens or 1) > limits.token_limit:
        reply = f"max_new_tokens {rules.max_new_tokens}" if rules.max_new_tokens else "a reply"
        return InvalidInput(
            f"its {len(ids)} tokens and {reply} exceed the limit of {limits.token_limit}, "
            "so the prompt is too long"
        )
    return ids


@dataclass(frozen=True)
class Unscored:
    """A finished sample, or the last row of an episode."""

    sample: Sample
    data: Row
    index: int  # of the row
    number: int  # in its group
    own_score: Score | None = None  # what its episode returned, which replaces the rewards

    @property
    def where(self) -> str:
        return f"row {self.index}, sample {self.number}"


async def score_as_they_end(
    sampling: Sequence[Awaitable[Unscored]], scorer: Scorer | None
) -> AsyncGenerator[tuple[int, Score | None]]:
    """Yield each sample's number and score once that is final. A failure ends all the rest.

    Rewards of one sample run as soon as it ends. A group reward holds all scores back to the end.
    """

    async def with_parts(number: int) -> tuple[int, Unscored, PartScores]:
        ended = await started[number]
        if scorer is None or ended.own_score:
            return number, ended, {}
        return number, ended, await scorer.score_sample(ended.sample, ended.data, ended.where)

    def final(ended: Unscored, parts: PartScores) -> Score | None:
        return ended.own_score or (scorer.total(parts, ended.where) if scorer else None)

    started = list(map(asyncio.ensure_future, sampling))
    tasks = [asyncio.create_task(with_parts(number)) for number in range(len(started))]
    try:
        if scorer is None or not scorer.needs_whole_groups:
            for task in asyncio.as_completed(tasks):
                number, ended, parts = await task
                yield number, final(ended, parts)
            return
        group = await asyncio.gather(*tasks)
        shared: list[PartScores] = [{}] * len(group)
        if not all(ended.own_score for _, ended, _ in group):
            samples, first = [ended.sample for _, ended, _ in group], group[0][1]
            shared = await scorer.score_group(samples, first.data, f"row {first.index}")
        for (number, ended, parts), more in zip(group, shared, strict=True):
            yield number, final(ended, parts | more)
    finally:
        for running in (*started, *tasks):
            if not running.cancel() and not running.cancelled():
                running.exception()  # only the first failure is raised, and asyncio would log these
