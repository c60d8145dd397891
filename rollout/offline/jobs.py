"""Check every row before anything is generated, and keep the good ones on disk as token ids."""

import enum
import hashlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec
from tqdm import tqdm

from rollout.data.failures import FEWEST_GROUPS
from rollout.data.files.reader import Entry, read_entries
from rollout.data.images import UnseenImages, as_base64, split_with_images
from rollout.data.prompts import Prompt, Row, as_messages, for_template, split_row
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput, printable
from rollout.offline.options import RunOptions, with_flags
from rollout.offline.samplers import Sampler
from rollout.protocol.generation import Chat

# Of the rows that are tokenised in one call.
ROWS_AT_ONCE = 512
BYTES_AT_ONCE = 2**20


class Reading(enum.Enum):
    """How rows become prompts. A run that an earlier release began keeps that release's way."""

    CURRENT = enum.auto()
    IMAGES_AS_DATA = enum.auto()  # a row whose images the model cannot get is sampled without them
    VERBATIM = enum.auto()  # no images, and messages reach the template alone and unchanged


class Job(msgspec.Struct, omit_defaults=True):
    index: int
    prompt: list[int]
    data: dict[str, Any]
    images: list[str] = []


@dataclass
class _ReadRow:
    line: int | None
    prompt: str | Chat | list[int] | InvalidInput
    data: Row
    images: list[str] = field(default_factory=list)


class Jobs:
    """The valid rows of the input, spooled to a file so that memory stays small."""

    def __init__(
        self, spool: IO[bytes], options: RunOptions, sampler: Sampler, scorer: Scorer | None
    ) -> None:
        self._spool = spool
        self._options = options
        self._variables = options.template_variables()
        self._sampler = sampler
        self._scorer = scorer

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    async def read(self, reading: Reading = Reading.CURRENT) -> None:
        """Only the current reading names the bad rows. The others count them."""
        self.rows = self.invalid = 0
        self._digest = hashlib.sha256()
        self._spool.seek(0)
        self._spool.truncate()
        with tqdm(unit=" rows", desc="reading", leave=False, disable=None) as bar:
            for rows in self._batches(reading):
                for row in (each for each in rows if each.images):
                    await self._expand(row)
                texts = [(row, row.prompt) for row in rows if isinstance(row.prompt, str | Chat)]
                encoded = await self._sampler.encode([text for _, text in texts]) if texts else []
                for (row, _), ids in zip(texts, encoded, strict=True):
                    row.prompt = ids
                for row in rows:
                    self._add(row, is_quiet=reading is not Reading.CURRENT)
                bar.update(len(rows))

    async def _expand(self, row: _ReadRow) -> None:
        assert not isinstance(row.prompt, InvalidInput)
        try:
            row.prompt = await self._sampler.expand(row.prompt, row.images)
        except InvalidInput as error:
            row.prompt = error

    def require_valid(self) -> None:
        options = self._options
        if (
            options.on_error == "drop"
            and not options.skip_invalid
            and (self.invalid > options.max_error_share * max(self.rows, FEWEST_GROUPS))
        ):
            raise InvalidInput(
                f"{self.invalid} of {self.rows} rows are invalid, which is above "
                "--max-error-share: fix them, or pass --skip-invalid"
            )
        if self.invalid and (not options.goes_on_without_bad_rows or self.invalid == self.rows):
            hint = "" if self.invalid == self.rows else ": fix them, or pass --skip-invalid"
            raise InvalidInput(f"{self.invalid} of {self.rows} rows are invalid{hint}")
        if not self.rows:
            raise InvalidInput(f"{self._options.input} holds no rows")

    def __iter__(self) -> Iterator[Job]:
        self._spool.seek(0)
        return map(msgspec.json.Decoder(Job).decode, self._spool)

    def _batches(self, reading: Reading) -> Iterator[list[_ReadRow]]:
        options = self._options
        rows: list[_ReadRow] = []
        size = 0
        for entry in read_entries(options.input, options.prompt_key, options.encoding):
            try:
                size += len(_as_json(entry))
                rows.append(self._split(entry, reading))
                size += sum(map(len, rows[-1].images))
            except InvalidInput as error:
                rows.append(_ReadRow(entry.line, error, {}))
            if len(rows) == ROWS_AT_ONCE or size > BYTES_AT_ONCE:
                yield rows
                rows, size = [], 0
        yield rows

    def _columns(self, row: Any, reading: Reading) -> tuple[Prompt, Row, list[str]]:
        key = self._options.prompt_key
        if reading is not Reading.VERBATIM:
            try:
                prompt, data, sources = split_with_images(row, key, self._sampler.served.has_vision)
                return prompt, data, as_base64(sources)
            except UnseenImages:
                if reading is Reading.CURRENT:
                    raise
        return *split_row(row, key), []

    def _split(self, entry: Entry, reading: Reading) -> _ReadRow:
        prompt, data, images = self._columns(entry.value, reading)
        if self._scorer:
            self._scorer.check_row(data)
        if reading is Reading.VERBATIM and isinstance(prompt[0], dict):
            return _ReadRow(entry.line, Chat(as_messages(prompt, ""), is_verbatim=True), data)
        prepared = for_template(prompt, data, self._variables, entry.is_from_arrow)
        return _ReadRow(entry.line, prepared, data, images)

    def _add(self, row: _ReadRow, is_quiet: bool) -> None:
        problem = self._problem(row.prompt) if isinstance(row.prompt, list) else row.prompt
        if problem is None and isinstance(row.prompt, list):
            line = msgspec.json.encode(Job(self.rows, row.prompt, row.data, row.images))
            self._digest.update(line)
            self._spool.write(line + b"\n")
        else:
            self.invalid += 1
            where = f"row {self.rows}" + (f" (line {row.line})" if row.line else "")
            if not is_quiet:
                tqdm.write(printable(f"{where}: {with_flags(problem)}"), file=sys.stderr)
        self.rows += 1

    def _problem(self, ids: list[int]) -> str | None:
        served = self._sampler.served
        most = self._options.max_new_tokens
        if not ids:
            return "the prompt has no tokens"
        if min(ids) < 0 or max(ids) >= served.vocab_size:
            return f"token ids must be from 0 to {served.vocab_size - 1}"
        if len(ids) + (most or 1) > served.token_limit:
            output = f"--max-new-tokens {most}" if most else "one more"
            return (
                f"the prompt is too long: its {len(ids)} tokens and {output} "
                f"exceed the limit of {served.token_limit}"
            )
        return None


def _as_json(entry: Entry) -> bytes:
    if entry.problem:
        raise InvalidInput(entry.problem)
    try:
        return msgspec.json.encode(entry.value)
    except UnicodeError:
        raise InvalidInput("it is not valid UTF-8: pass --encoding, such as cp1252") from None
    except (TypeError, RecursionError) as error:
        raise InvalidInput(f"it cannot be written as JSON: {error}") from None
