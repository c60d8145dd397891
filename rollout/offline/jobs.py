"""Check every row before anything is generated, and keep the good ones on disk as token ids."""

import hashlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

import msgspec
from tqdm import tqdm

from rollout.data.failures import FEWEST_GROUPS
from rollout.data.files.reader import Entry, read_entries
from rollout.data.pipeline import ModelLimits, PromptEncoder, RowReader, prepare_rows
from rollout.errors import InvalidInput, printable
from rollout.offline.options import RunOptions, with_flags

# The most rows that are tokenised in one call, and their most bytes.
ROWS_AT_ONCE = 512
BYTES_AT_ONCE = 2**20
IMAGE_ROWS_AT_ONCE = 16  # a row may name files that are far larger than itself


class Job(msgspec.Struct, omit_defaults=True):
    index: int
    prompt: list[int]
    data: dict[str, Any]
    images: list[str] = []


class Jobs:
    """The valid rows of the input, spooled to a file so that memory stays small."""

    def __init__(self, spool: IO[bytes], options: RunOptions, limits: ModelLimits) -> None:
        self._spool = spool
        self._options = options
        self._limits = limits

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    async def read(self, reader: RowReader, encoder: PromptEncoder, is_quiet: bool = False) -> None:
        """Bad rows are counted, and unless `is_quiet` also named."""
        self.rows = self.invalid = 0
        self._digest = hashlib.sha256()
        self._spool.seek(0)
        self._spool.truncate()
        with tqdm(unit=" rows", desc="reading", leave=False, disable=None) as bar:
            for entries in self._batches():
                prepared = await prepare_rows(entries, reader, encoder, self._limits)
                for entry, row in zip(entries, prepared, strict=True):
                    if not isinstance(row, InvalidInput):
                        line = msgspec.json.encode(Job(self.rows, row.ids, row.data, row.images))
                        self._digest.update(line)
                        self._spool.write(line + b"\n")
                    elif not is_quiet:
                        where = f"row {self.rows}" + (f" (line {entry.line})" if entry.line else "")
                        tqdm.write(printable(f"{where}: {with_flags(row)}"), file=sys.stderr)
                    self.invalid += isinstance(row, InvalidInput)
                    self.rows += 1
                bar.update(len(entries))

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

    def _batches(self) -> Iterator[list[Entry]]:
        options, entries, size = self._options, list[Entry](), 0
        most = IMAGE_ROWS_AT_ONCE if self._limits.has_vision else ROWS_AT_ONCE
        for entry in read_entries(options.input, options.prompt_key, options.encoding):
            try:
                size += len(msgspec.json.encode(entry.value))
            except UnicodeError:
                entry = replace(
                    entry, problem="it is not valid UTF-8: pass --encoding, such as cp1252"
                )
            except (TypeError, RecursionError) as error:
                entry = replace(entry, problem=f"it cannot be written as JSON: {error}")
            entries.append(entry)
            if len(entries) == most or size > BYTES_AT_ONCE:
                yield entries
                entries, size = [], 0
        yield entries
