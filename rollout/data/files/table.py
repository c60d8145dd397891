"""Rows from CSV and its relatives: any common delimiter, and a header that need not come first."""

import csv
import itertools
from collections.abc import Iterator
from typing import IO, Any

from rollout.data.prompts import SemicolonRow, column_key, parse_literal
from rollout.errors import InvalidInput, name_some

HEADER_WITHIN_LINES = 50
DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # in a table of one column, commas are text


def _find_header(file: IO[str], keys: list[str]) -> tuple[list[str], str, bool, int]:
    """The column names, the delimiter, whether spaces follow it, and the header's line."""
    wanted = set(map(column_key, keys))
    first = None
    for number, line in enumerate(itertools.islice(file, HEADER_WITHIN_LINES), 1):
        first = first or line.strip()
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip(" \t\ufeff\xa0") for cell in cells]
            if wanted & set(map(column_key, names)):
                is_spaced = f"{delimiter} " in line
                return names, delimiter if len(names) > 1 else _NO_DELIMITER, is_spaced, number
    if not first:
        raise InvalidInput("it is empty")
    raise InvalidInput(
        f"no column is called {' or '.join(keys)} (the file begins {first[:80]!r}): "
        "name the column with prompt_key"
    )


def _structured(name: str, cell: str) -> Any:
    """A cell can hold messages or ids, as JSON or as pandas prints them."""
    is_list = column_key(name) in ("messages", "input_ids") and cell.lstrip().startswith("[")
    if is_list or (cell.lstrip().startswith("[") and ("'role'" in cell or '"role"' in cell)):
        try:
            return parse_literal(cell, name)
        except InvalidInput:
            if is_list or cell.lstrip().startswith("[{"):
                raise InvalidInput(f"{name} is not a JSON list") from None
    return cell


def _row(names: list[str], cells: list[str], keys: set[str]) -> dict[str, Any]:
    is_fence = len(cells) == 1 and cells[0].strip() == "```"
    if is_fence or any(cell.strip() for cell in cells[len(names) :]):
        raise InvalidInput(f"it has {len(cells)} cells for {len(names)} columns: check its quotes")
    pairs = itertools.zip_longest(names, cells[: len(names)], fillvalue="")
    return {
        name or f"column_{index + 1}": _structured(name, cell) if column_key(name) in keys else cell
        for index, (name, cell) in enumerate(pairs)
        if name or cell.strip()
    }


def table_rows(file: IO[str], keys: list[str]) -> Iterator[tuple[Any, int, str | None]]:
    """Each row that is not blank, its line, and its problem if it has one."""
    csv.field_size_limit(2**31 - 1)
    names, delimiter, is_spaced, offset = _find_header(file, keys)
    used = [column_key(name) for name in names if name]
    if twice := sorted({name for name in used if used.count(name) > 1}):
        raise InvalidInput(f"the header has {name_some(twice)} twice")
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        line = offset + reader.line_num + 1
        try:
            cells = next(reader, None)
            if cells is None:
                return
            stripped = [cell.strip(" \t\ufeff\xa0\x1a") for cell in cells]
            if any(stripped) and stripped != names:  # joined files repeat the header
                row = _row(names, cells, set(map(column_key, keys)))
                yield SemicolonRow(row) if delimiter == ";" else row, line, None
        except csv.Error as error:
            yield None, line, f"its quotes are broken: {error}"
        except InvalidInput as error:
            yield None, line, str(error)
