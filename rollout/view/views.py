"""What each view of the page shows: rows of the table, with what their lines add."""

import bisect
import itertools
import json
import unicodedata
from collections.abc import Iterator

import msgspec

from rollout.data.rewards import answer_in
from rollout.data.sample import StoredSample
from rollout.errors import Conflict, InvalidInput
from rollout.text.detokenizer import Vocabulary
from rollout.view.index.lines import fields_of, read_sample
from rollout.view.index.parts import folded
from rollout.view.index.table import Record
from rollout.view.queries import Queries
from rollout.view.runs import NO_STEP
from rollout.view.turns import output_text, pieces_of, turns_of

PREVIEW = 240  # characters
BEFORE_A_MATCH = 24
_EXPORT_BYTES = 2**20  # that are sent at once


def _named(rows: list[Record]) -> list[Record]:
    """JavaScript would round an id."""
    return [row | {"id": f"{row['id']:x}"} for row in rows]


def _around(text: str, wanted: str) -> list[str] | None:
    """The text before the first match, the match, and the text after it."""
    text, wanted = unicodedata.normalize("NFC", text), folded(wanted)
    if (start := (searched := folded(text)).find(wanted)) < 0:
        return None
    end = start + len(wanted)
    if len(searched) != len(text):  # folding makes two letters of some, such as ß
        ends = list(itertools.accumulate(len(each.casefold()) for each in text))
        start, end = bisect.bisect_right(ends, start), bisect.bisect_left(ends, end) + 1
    before = "…" * (start > BEFORE_A_MATCH) + text[max(start - BEFORE_A_MATCH, 0) : start]
    return [before, text[start:end], text[end : end + PREVIEW]]


def _match_in(vocabulary: Vocabulary | None, stored: StoredSample, wanted: str) -> Record:
    if found := _around(output_text(vocabulary, stored), wanted):
        return {"match": found}
    prompt = vocabulary.decode(stored.prompt_ids) if vocabulary else ""
    return {"match": _around(prompt, wanted), "is_in_prompt": True}


def _expected(stored: StoredSample) -> str | None:
    answer = answer_in(stored.data, stored.answer_key or stored.run.get("answer_key"))
    return answer if isinstance(answer, str | None) else json.dumps(answer, ensure_ascii=False)


def _beside_totals(queries: Queries) -> Record:
    solved_at = queries.chosen.values["solved_at"]
    return {"choices": queries.choices(), "solved_at": solved_at, "broken": queries.broken()}


def overview(queries: Queries) -> Record:
    return queries.summary() | _beside_totals(queries)


def samples(queries: Queries) -> Record:
    page, wanted = queries.page(), queries.chosen.values.get("text")
    for row, line in queries.table.lines_of(page["rows"]):
        try:
            stored = read_sample(line)
        except InvalidInput as error:
            row["preview"] = f"(This line cannot be shown: {error})"
            continue
        row["preview"] = (stored.text or "")[:PREVIEW]
        if wanted:
            row |= _match_in(queries.table.vocabularies.fitting([stored]), stored, wanted)
    page |= {"rows": _named(page["rows"]), "lacks_prompts": wanted and queries.lacks_prompts()}
    return page | _beside_totals(queries)


def group(queries: Queries) -> Record:
    found = queries.group(member := queries.row())
    lines = queries.table.lines_of([member, *found["rows"]])
    first, *members = (read_sample(line) for _, line in lines)
    vocabulary = queries.table.vocabularies.fitting([first, *members[:3]])
    for row, stored in zip(found["rows"], members, strict=True):
        row["text"] = stored.text
        if stored.text is None:
            row["text"] = output_text(vocabulary, stored) if vocabulary else str(stored.output_ids)
    ids, step = first.prompt_ids, member["step"]
    return found | {
        "member": _named([member])[0],
        "rows": _named(found["rows"]),
        "steps": _named(found["steps"]),
        "prompt": "".join(pieces_of(vocabulary, ids)) if vocabulary else str(ids),
        "expected": _expected(first),
        "caveat": queries.table.vocabularies.caveat(first, vocabulary),
        "broken": queries.broken(evaluation=member["evaluation"], min_step=step, max_step=step),
    }


def sample(queries: Queries) -> Record:
    ((row, line),) = queries.table.lines_of([queries.row()])
    vocabulary = queries.table.vocabularies.fitting([stored := read_sample(line)])
    turns, pieces = turns_of(vocabulary, stored)
    return {
        "row": _named([row])[0],
        "stored": msgspec.structs.replace(stored, data={}),
        "data": json.dumps(stored.data, indent=2, ensure_ascii=False),  # JavaScript would round ids
        "turns": turns,
        "pieces": pieces,
        "expected": _expected(stored),
        "caveat": queries.table.vocabularies.caveat(stored, vocabulary),
        "neighbours": queries.neighbours(row),
    }


def _exported(row: Record, line: bytes) -> bytes:
    """A line gains what its file's name and its neighbours said about it."""
    line = line[line.index(b"{") : line.rindex(b"}")]
    place = {"step": row["step"], "group": row["grp"]} if row["step"] != NO_STEP else {}
    place |= {"evaluation": row["evaluation"]} if row["evaluation"] else {}
    if b'"group"' in line:  # it may be from an export
        fields = fields_of(line + b"}")
        place = {k: x for k, x in place.items() if fields.get(k) is None}
    return line + (b"," + msgspec.json.encode(place)[1:] if place else b"}") + b"\n"


def export(queries: Queries) -> Iterator[bytes]:
    """If a file changes meanwhile, this raises, and the download fails instead of ending."""
    rows = queries.all_rows()
    if queries.chosen.values.get("total", len(rows)) != len(rows):
        raise Conflict("The run's files have changed since that table was drawn. Export it again.")

    def chunks() -> Iterator[bytes]:
        chunk = bytearray()
        each = (row for batch in rows.to_batches(1024) for row in batch.to_pylist())
        for row, line in queries.table.lines_of(each):
            chunk += _exported(row, line)
            if len(chunk) > _EXPORT_BYTES:
                yield bytes(chunk)
                chunk.clear()
        yield bytes(chunk)

    pieces = chunks()
    return itertools.chain([next(pieces)], pieces)  # so that an early fault gets its message
