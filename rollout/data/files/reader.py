"""Rows from a file as people and tools save them. The content decides the format."""

import contextlib
import gzip
import io
import itertools
import json
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from rollout.data.files.formats import HEAD_BYTES, FileFormat, encoding_of, format_of
from rollout.data.files.table import table_rows
from rollout.data.prompts import PROMPT_KEYS, find_column
from rollout.errors import InvalidInput, name_some

BLOCK = 2**16
BLANK = " \t\r\n\ufeff\x1a"  # around a line; files joined by `cat` keep their BOMs
_SEPARATORS = re.compile(r"[\s,\ufeff]*")
_OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
_JSON = json.JSONDecoder(strict=False)  # raw tabs in strings are common and harmless


@dataclass(frozen=True)
class Entry:
    """A row, or the problem that kept it from being read. Blank rows give no entry."""

    value: Any
    line: int | None = None
    problem: str | None = None
    is_from_arrow: bool = False


def read_entries(path: str, prompt_key: str | None, encoding: str | None) -> Iterator[Entry]:
    keys = [prompt_key] if prompt_key else list(PROMPT_KEYS)
    try:
        with _open_seekable(path) as file:
            head = _head(file)
            kind = format_of(head, path, encoding)
            if kind is FileFormat.PARQUET:
                yield from _parquet(file)
                return
            if kind in (FileFormat.ARCHIVE, FileFormat.GZIP):
                raise InvalidInput(f"it is {kind.value}: save it as CSV")
            # Bad bytes survive as surrogates, so that their rows can be named.
            codec = encoding or encoding_of(head)
            text = io.TextIOWrapper(file, codec, errors="surrogateescape", newline="")
            if kind is FileFormat.TABLE:
                yield from (Entry(*row) for row in table_rows(text, keys))
            else:
                parse = _json_lines if kind is FileFormat.JSON_LINES else _json_values
                yield from _unwrap(parse(text), keys)
    except (OSError, EOFError, LookupError, ValueError, zlib.error) as error:
        raise InvalidInput(f"cannot read {path}: {error}") from None


@contextlib.contextmanager
def _open_seekable(path: str) -> Iterator[Any]:
    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(open(path, "rb"))
        if not file.seekable():  # a pipe
            shutil.copyfileobj(file, file := stack.enter_context(tempfile.TemporaryFile()))
            file.seek(0)
        is_gzip = format_of(_head(file), path) is FileFormat.GZIP
        yield stack.enter_context(gzip.open(file)) if is_gzip else file


def _head(file: IO[bytes]) -> bytes:
    head = file.read(HEAD_BYTES)
    file.seek(0)
    return head


def _parquet(file: IO[bytes]) -> Iterator[Entry]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(batch_size=256, use_threads=False):
            rows = batch.to_pylist()
            yield from (
                Entry(row, is_from_arrow=True)
                for row in rows
                if any(v is not None for v in row.values())
            )
    except pyarrow.ArrowException as error:
        raise InvalidInput(f"not a whole Parquet file ({error})") from None


def _unwrap(entries: Iterator[Entry], keys: list[str]) -> Iterator[Entry]:
    """A file that holds only `{"data": [...]}` stands for the rows in that list."""

    def is_row(value: Any) -> bool:
        return isinstance(value, dict) and any(find_column(value, key) for key in keys)

    head = list(itertools.islice(entries, 2))
    if len(head) == 1 and isinstance(only := head[0].value, dict) and not is_row(only):
        lists = [key for key, v in only.items() if isinstance(v, list) and v and is_row(v[0])]
        if len(lists) > 1:
            raise InvalidInput(f"it holds several lists of rows, {name_some(lists)}: keep one")
        head = list(map(Entry, only[lists[0]])) if lists else head
    return itertools.chain(head, entries)


def json_line(text: str, number: int | None = None) -> Entry:
    try:
        return Entry(_JSON.decode(text.removesuffix(",")), number)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too deep or too large")
        return Entry(None, number, f"it is not valid JSON: {reason}")


def _json_lines(file: IO[str]) -> Iterator[Entry]:
    for number, line in enumerate(file, 1):
        if line := line.strip(BLANK):
            yield json_line(line, number)


def _json_values(file: IO[str]) -> Iterator[Entry]:
    """Stream the items of an array, or values that follow each other.

    ijson and its like give no line numbers, and refuse a whole file for one NaN, raw tab, trailing
    comma or lone surrogate. So this feeds the standard decoder one block at a time.
    """
    text = ""
    at = 0
    line = 1
    in_array = None
    while True:
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        line = line + text.count("\n", at, start)
        at = start
        mark = text[at : at + 1]
        if mark and in_array is None:
            in_array = mark == "["
            at += in_array
            continue
        if mark == "]" and in_array:
            in_array = None
            at = at + 1
            continue
        try:
            value, end = _JSON.raw_decode(text, at)
        except RecursionError:
            raise InvalidInput(f"line {line} is nested too deeply") from None
        except json.JSONDecodeError as error:
            # An error near the end of what has been read may only mean that more is to come.
            is_cut = len(text) - error.pos < 16 or _OPEN_STRING.match(text, error.pos)
            if is_cut and (more := file.read(max(BLOCK, len(text) - at))):
                text = text[at:] + more
                at = 0
                continue
            if not mark and not in_array:
                return
            line += text.count("\n", at, error.pos)
            reason = error.msg if mark else "the file ends inside its array"
            raise InvalidInput(f"line {line} is not valid JSON: {reason}") from None
        if value is not None:
            yield Entry(value, line)
        line = line + text.count("\n", at, end)
        at = end
