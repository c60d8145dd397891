"""From some lines of a file to a part of the index: a row and a text for each sample."""

import contextlib
import hashlib
import itertools
import zlib
from typing import Any

import msgspec
import numpy as np
import pyarrow
from msgspec.structs import replace

from rollout.data.files.reader import BLANK
from rollout.data.sample import StoredSample
from rollout.errors import InvalidInput
from rollout.text.detokenizer import Vocabulary
from rollout.view.index.lines import Outline, count_of, plain_list, read_outline, read_sample
from rollout.view.index.parts import Cursor, FileStamp, Part, folded
from rollout.view.runs import NO_STEP, SampleSource
from rollout.view.vocabularies import Vocabularies, has_text

_NAMES = {
    "int64": "id position size crc step grp prompt sample episode length",
    "string": "file evaluation input finish version",
    "float64": "reward shown_reward episode_reward gap",
    "bool": "repeats",
}
SCHEMA = pyarrow.schema([(name, kind) for kind, own in _NAMES.items() for name in own.split()])
_WITNESSES = 3  # of a part's samples, against whose text a tokenizer is checked
# A text counts as repetitive if its last _TAIL characters compress to under this share.
_TAIL = 1500
_REPETITIVE = 0.15


def _repeats(text: str) -> bool:
    tail = text[-_TAIL:].encode()
    return len(tail) > 200 and len(zlib.compress(tail, 1)) < _REPETITIVE * len(tail)


def _shown(reward: float | None) -> float | None:
    """As the table shows it, so that a filter can match what a reader sees.

    0.9996 keeps its digits, since 1 would read as solved.
    """
    if not reward or not abs(reward) < 1000:
        return reward and float(f"{reward:.0f}")
    rounded = (float(f"{reward:.{digits}g}") for digits in range(3, 18))
    return next(x for x in rounded if x == reward or abs(x) > 9 or not x.is_integer())


def _id_of(row: dict[str, Any], line: Outline) -> int:
    """A sample's name, which no sorting, rescoring or saving of its file changes."""
    place = [row[name] for name in ("evaluation", "step", "input", "prompt", "sample")]
    own = repr([*place, line.sampling_seed]).encode() + plain_list(line.output_ids)
    return int.from_bytes(hashlib.sha256(own).digest()[:8]) >> 1


def _decoded(vocabulary: Vocabulary | None, ids: bytes) -> str:
    with contextlib.suppress(ValueError, OverflowError):  # the sample's own view names the fault
        return vocabulary.decode(msgspec.json.decode(ids, type=list[int])) if vocabulary else ""
    return ""


def tokenizer_names(vocabularies: Vocabularies) -> list[str]:
    return list(map(repr, vocabularies.candidates()))


class PartBuilder:
    def __init__(self, source: SampleSource, start: Cursor, is_converted: bool) -> None:
        self.cursor = self._start = start
        self._source = source
        self._is_converted = is_converted
        self._rows: list[dict[str, Any]] = []
        self._lines: list[Outline] = []
        self._witnesses: list[StoredSample] = []
        self._broken: list[str] = []

    def add(self, line: bytes) -> bool:
        """Returns False for a last line that is still being written."""
        at, crc = self.cursor, zlib.crc32(line)
        try:
            self._add_sample(line, read_outline(line), crc)
        except InvalidInput as error:
            if not line.endswith(b"\n"):
                return False
            if line.decode(errors="replace").strip(BLANK):
                place = f"{'row' if self._is_converted else 'line'} {at.lines + 1}"
                self._broken.append(f"{self._source.name}, {place}: {error}"[:200])
        self.cursor = replace(
            self.cursor,
            position=at.position + len(line),
            lines=at.lines + line.endswith(b"\n"),
            last_size=len(line),
            last_crc=crc,
        )
        return True

    def _group_of(self, line: Outline) -> int:
        """A step may hold a row twice, so its groups are counted. An export names them."""
        at, member = self.cursor, (line.input or "", line.index, line.sample)
        is_next = member[:2] != at.member[:2] or member[2] <= at.member[2]
        self.cursor = replace(at, group=at.group + is_next, member=member)
        if line.group is not None:
            return line.group
        return line.index if self._source.step == NO_STEP else self.cursor.group

    def _add_sample(self, text: bytes, line: Outline, crc: int) -> None:
        source = self._source
        if len(self._witnesses) < _WITNESSES and line.text and has_text(own := read_sample(text)):
            self._witnesses.append(own)
        row: dict[str, Any] = {
            "file": source.name,
            "position": self.cursor.position,
            "size": len(text),
            "crc": crc,
            "evaluation": source.evaluation or line.evaluation or "",
            "step": line.step if source.step == NO_STEP and line.step is not None else source.step,
            "input": line.input or "",
            "grp": self._group_of(line),
            "prompt": line.index,
            "sample": line.sample,
            "length": count_of(line.output_ids) - line.untrained,
            "finish": line.finish_reason,
            "version": str(line.weight_version),
            "reward": line.reward,
            "shown_reward": _shown(line.reward),
            "episode_reward": line.reward if line.episode_reward is None else line.episode_reward,
            "gap": line.gap,
            "repeats": _repeats(line.text or ""),
        }
        name = _id_of(row, line)
        episode = name if line.episode is None else line.episode
        self._rows.append(row | {"id": name, "episode": episode})
        self._lines.append(line)

    def finish(
        self, stamp: FileStamp, is_last: bool, vocabularies: Vocabularies
    ) -> tuple[Part, bytes]:
        """Return the part and its text."""
        vocabulary = vocabularies.fitting(self._witnesses)
        texts, prompts, numbers = [], dict[bytes, int](), []
        for line in self._lines:
            is_whole = line.text is not None and not line.untrained
            decoded = "" if is_whole else _decoded(vocabulary, plain_list(line.output_ids))
            texts.append(decoded or line.text or "")
            numbers.append(prompts.setdefault(plain_list(line.prompt_ids), len(prompts)))
        texts += [_decoded(vocabulary, ids) for ids in prompts]
        encoded = [folded(text).encode() for text in texts]
        table = pyarrow.Table.from_pylist(self._rows, SCHEMA)
        with pyarrow.ipc.new_stream(sink := pyarrow.BufferOutputStream(), SCHEMA) as stream:
            stream.write_table(table)
        part = Part(
            stamp=stamp,
            start=self._start,
            end=self.cursor,
            is_last=is_last,
            is_converted=self._is_converted,
            tokenizers=None if vocabulary and self._witnesses else tokenizer_names(vocabularies),
            has_prompts=bool(vocabulary) or not self._rows,
            broken=self._broken,
            rows=sink.getvalue().to_pybytes(),
            ids=np.array([row["id"] for row in self._rows], np.int64).tobytes(),
            prompts=(np.array(numbers, np.int64) + len(self._rows)).tobytes(),
            ends=np.array([*itertools.accumulate(map(len, encoded))], np.int64).tobytes(),
        )
        return part, b"".join(encoded)
