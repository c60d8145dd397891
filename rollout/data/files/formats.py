"""Tell a file's format from its first bytes, for prompts and for the viewer alike."""

import codecs
import json
import re
from enum import Enum

HEAD_BYTES = 2**18
_ARRAY = re.compile(r"""\[\s*(["{\[]|null|[\d\s,]*(\]|$))""")  # and not `[INFO] started`
_LIST_PER_LINE = re.compile(r"\[[^\n]*\]\s*\n\s*\[")
_ONE_LINE_OBJECT = re.compile(r"[^\n]*\}\s*(\n|$)")


class FileFormat(Enum):
    """Each value completes "the file is"."""

    GZIP = "compressed with gzip"
    PARQUET = "a Parquet file"
    ARCHIVE = "a workbook or an archive"
    JSON_LINES = "JSONL"
    JSON_ARRAY = "a JSON array"
    JSON_OBJECTS = "JSON with objects that span lines"
    TABLE = "a table"


_MAGIC = {
    b"\x1f\x8b": FileFormat.GZIP,
    b"PAR1": FileFormat.PARQUET,
    b"PK\x03\x04": FileFormat.ARCHIVE,
    b"\xd0\xcf\x11\xe0": FileFormat.ARCHIVE,
}


def encoding_of(head: bytes) -> str:
    return "utf-8-sig" if head.startswith(codecs.BOM_UTF8) else json.detect_encoding(head[:4])


def format_of(head: bytes, name: str, encoding: str | None = None) -> FileFormat:
    """Return the format. The file's name decides only where its content leaves a doubt."""
    for magic, found in _MAGIC.items():
        if head.startswith(magic):
            return found
    text = head.decode(encoding or encoding_of(head), "replace").lstrip(" \t\r\n\ufeff")
    name = name.lower().removesuffix(".gz")
    is_jsonl = name.endswith((".jsonl", ".ndjson"))
    if text.startswith("[") and not name.endswith((".csv", ".tsv")):
        is_lines = _LIST_PER_LINE.match(text) or (is_jsonl and not _ARRAY.match(text))
        return FileFormat.JSON_LINES if is_lines else FileFormat.JSON_ARRAY
    if text.startswith("{"):
        spans_lines = re.match(r"\{\s*\n", text) or not (is_jsonl or _ONE_LINE_OBJECT.match(text))
        return FileFormat.JSON_OBJECTS if spans_lines else FileFormat.JSON_LINES
    return FileFormat.JSON_LINES if is_jsonl or name.endswith(".json") else FileFormat.TABLE


def obstacle_to_seeking(head: bytes, name: str) -> str | None:
    """Say why rows cannot be read by offset. Return None for JSONL in UTF-8."""
    if (found := format_of(head, name)) is not FileFormat.JSON_LINES:
        return found.value
    return None if encoding_of(head).startswith("utf-8") else f"in {encoding_of(head)[:6].upper()}"
