"""The index on disk. A part is one file: a checksum, a header with the rows, and then their text.

Parts are replaced whole, by renaming. So viewers of one run can share them without a lock.
"""

import contextlib
import itertools
import os
import shutil
import stat
import struct
import tempfile
import time
import unicodedata
import zlib
from collections.abc import Container, Iterable
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
import stringzilla
from msgspec import Struct

from rollout.errors import InvalidInput
from rollout.view.runs import Run

LAYOUT = 1  # of parts. Any change to what they hold raises it, and earlier ones are made again.
_PREFIX = struct.Struct("<IQ")  # the header's checksum and its length
_OWNER = "run"  # the file of an index's folder that holds its run's path
_ABANDONED = 60  # seconds after the last write to an unfinished file


class DamagedPart(Exception):
    pass


class FileStamp(Struct, frozen=True):
    inode: int
    size: int
    changed_ns: int


class Cursor(Struct, frozen=True):
    """How far a file has been read, and what the next line's row depends on."""

    position: int = 0
    lines: int = 0
    last_size: int = 0  # of the line before `position`. If that changes, the file was rewritten.
    last_crc: int = 0
    group: int = 0
    member: tuple[str, int, int] = ("", -1, 0)  # the last sample's input, row and number


class Part(Struct):
    stamp: FileStamp
    start: Cursor
    end: Cursor
    is_last: bool  # reading stopped for want of further whole lines
    is_converted: bool  # positions are those of a copy of the file, as JSONL
    tokenizers: list[str] | None  # those that were at hand, unless one gave the stored text
    has_prompts: bool  # whether there was a tokenizer to search prompts and earlier turns
    broken: list[str]
    rows: bytes  # an Arrow stream
    # The text has each row's output, and then each distinct prompt. These three are int64.
    ids: bytes  # [rows]
    prompts: bytes  # [rows], the number of the row's prompt among the texts
    ends: bytes  # [texts], in bytes
    text_sum: int = 0


def folded(text: str) -> str:
    """Text as it is searched. The table shows a line break as a space, so that matches one."""
    return unicodedata.normalize("NFC", text).casefold().replace("\n", " ")


def _sum_of(text: bytes | memoryview) -> int:
    """A checksum at the speed of memory, since every search takes it. `text` is whole words."""
    return int(np.frombuffer(text, np.uint64).sum())


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".new", delete=False) as file:
        try:
            file.writelines(pieces)
            file.flush()
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def write_part(path: Path, part: Part, text: bytes) -> None:
    text += bytes(-len(text) % 8)
    part.text_sum = _sum_of(text)
    header = msgspec.msgpack.encode(part)
    write_whole(path, [_PREFIX.pack(zlib.crc32(header, LAYOUT), len(header)), header, text])


def _header_in(file: BinaryIO) -> Part:
    crc, size = _PREFIX.unpack(file.read(_PREFIX.size).ljust(_PREFIX.size, b"\xff"))
    header = file.read(min(size, os.fstat(file.fileno()).st_size))
    if len(header) != size or not size or zlib.crc32(header, LAYOUT) != crc:
        raise DamagedPart
    return msgspec.msgpack.decode(header, type=Part)


def read_part(path: Path) -> Part | None:
    """None if it is missing, damaged or of another layout."""
    with contextlib.suppress(OSError, DamagedPart), path.open("rb") as file:
        return _header_in(file)
    return None


def search_part(path: Path, wanted: bytes, buffer: bytearray) -> np.ndarray:
    """The ids of the rows whose output or prompt holds `wanted`. `buffer` is for reuse."""
    with path.open("rb", buffering=0) as file:
        part = _header_in(file)
        ids, prompts, ends = (
            np.frombuffer(x, np.int64) for x in (part.ids, part.prompts, part.ends)
        )
        size = -(-int(ends.max(initial=0)) // 8) * 8
        text = memoryview(buffer if size <= len(buffer) else bytearray(size))[:size]
        if file.readinto(text) != size or _sum_of(text) != part.text_sum:
            raise DamagedPart
    find, bounds = stringzilla.Str(text).find, itertools.pairwise([0, *ends.tolist()])
    holds = np.array([find(wanted, start, end) >= 0 for start, end in bounds], np.bool_)
    return ids[holds[: len(ids)] | holds[prompts]]


def _own_folder(folder: Path) -> bool:
    """It holds the samples' text, so only this user may read it."""
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid():
            folder.chmod(0o700)
            tempfile.TemporaryFile(dir=folder).close()
            return True
    return False


def index_folders(runs: list[Run]) -> list[Path]:
    """A folder for each run's parts. This also deletes the indexes of runs that have gone."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rollout/view")
    spare = Path(tempfile.gettempdir(), f"rollout-view-{os.getuid()}")
    if (home := next(filter(_own_folder, (cache, spare)), None)) is None:
        raise InvalidInput(f"the index cannot be written to {cache}: set XDG_CACHE_HOME")
    for owner in home.glob(f"*/{_OWNER}"):
        with contextlib.suppress(OSError):
            if not os.path.exists(owner.read_bytes()):
                shutil.rmtree(owner.parent)
    for run in runs:
        write_whole(home / run.id / _OWNER, [os.fsencode(run.path)])
    return [home / run.id for run in runs]


def keep_only(folder: Path, keys: Container[str]) -> None:
    """Delete the parts of other files than these, and what a killed viewer left half written."""
    for path in folder.glob("*.*"):
        with contextlib.suppress(OSError):
            is_new = path.suffix == ".new" and time.time() - path.stat().st_mtime < _ABANDONED
            if path.stem not in keys and not is_new:
                path.unlink()
