"""What the views ask of a run's table."""

import math
import re
from typing import Any

import numpy as np
import pyarrow

from rollout.errors import NotFound
from rollout.view.index.files import IndexedFile
from rollout.view.index.table import Record, SampleTable
from rollout.view.runs import NO_STEP
from rollout.view.selection import OWN, TROUBLES, Selection

PAGE_ROWS = 50
BINS = 24
NAMED_LINES = 20  # of the broken ones
# An episode counts once, however many lines it has.
_EPISODES = (
    "(SELECT step, grp, min(id) AS id, any_value(episode_reward) AS reward, sum(length) AS length "
    "{} GROUP BY step, input, grp, episode)"
)
_MEANS = "avg(reward) FILTER (isfinite(reward)) AS reward, avg(length) AS length"
_GONE = "This run has no such sample. It may not be indexed yet, or a resumed run has dropped it."


class Queries:
    def __init__(self, table: SampleTable, chosen: Selection) -> None:
        self.table = table
        self.chosen = chosen

    def _ask(self, sql: str, **more: Any) -> pyarrow.Table:
        values = self.chosen.values | more
        ids = self.table.search(values["text"], self._files()) if "matched" in sql else None
        return self.table.query(sql, {x: values[x] for x in re.findall(r"\$(\w+)", sql)}, ids)

    def _files(self, **more: Any) -> list[IndexedFile]:
        """Those that may hold selected samples."""
        values = self.chosen.values | more
        low, high = values.get("min_step", 0), values.get("max_step", math.inf)
        return [
            file
            for file in self.table.files()
            if (own := file.source).step == NO_STEP
            or (own.evaluation == values["evaluation"] and low <= own.step <= high)
        ]

    def broken(self, **more: Any) -> Record:
        lines = [line for file in self._files(**more) for line in file.broken()]
        return {"count": len(lines), "lines": lines[:NAMED_LINES]}

    def lacks_prompts(self) -> bool:
        return not all(part.has_prompts for file in self._files() for part in file.parts)

    def choices(self) -> Record:
        """What the run has to filter by."""
        sql = "SELECT DISTINCT evaluation, input, finish, step >= 0 AS has_step FROM samples"
        return {name: sorted({*own}) for name, own in self._ask(sql).to_pydict().items()}

    def page(self) -> Record:
        """`upto` lets an export name exactly these rows, also once the run has grown."""
        upto = min(serial := self.table.serial, self.chosen.values.get("upto", serial))
        where = Selection(self.chosen.values | {"upto": upto}).where()
        place = self._place_among(self._ask(f"SELECT count(*) {where}", upto=upto)[0][0].as_py())
        sql = f"SELECT * {where} ORDER BY {self.chosen.order()} LIMIT $size OFFSET $first"
        return place | {"rows": self._ask(sql, upto=upto, **place).to_pylist(), "upto": upto}

    def _place_among(self, total: int) -> Record:
        """The page that was asked for, or the last one if there are fewer."""
        page = min(self.chosen.values["page"], max(total - 1, 0) // PAGE_ROWS)
        return {"total": total, "first": page * PAGE_ROWS, "size": PAGE_ROWS}

    def all_rows(self) -> pyarrow.Table:
        columns = "file, position, size, crc, evaluation, step, grp"
        return self._ask(f"SELECT {columns} {self.chosen.where()} ORDER BY {self.chosen.order()}")

    def row(self) -> Record:
        sql = "SELECT * FROM samples WHERE id = $id"
        if "id" not in self.chosen.values or not (rows := self._ask(sql).to_pylist()):
            raise NotFound(_GONE)
        return rows[0]

    def neighbours(self, row: Record) -> Record:
        """A sample's place among those that match the filter."""
        sql = f"SELECT id {self.chosen.where()} ORDER BY {self.chosen.order()}"
        ids = self._ask(sql, evaluation=row["evaluation"])["id"].to_numpy()
        if not len(places := np.flatnonzero(ids == row["id"])):
            return {}
        at = int(places[0])
        near = {"previous": at - 1, "next": at + 1}
        found = {name: f"{ids[k]:x}" for name, k in near.items() if 0 <= k < len(ids)}
        return found | {"number": at + 1, "total": len(ids), "page": at // PAGE_ROWS}

    def _histogram(self, column: str) -> list[Record]:
        """Every bin covers as many of the values that can occur, or a flat spread gets peaks."""
        sql = f"SELECT {column} AS x, count(*) AS n {OWN} AND isfinite(x) GROUP BY x ORDER BY x"
        values, counts = (each.to_numpy() for each in self._ask(sql).columns)
        if not len(values):
            return []
        # Gaps that are only rounding, as between 0.1 + 0.2 and 0.3, set no grid.
        gaps, span = np.diff(values), float(values[-1] - values[0])
        grid = float(gaps[gaps > span * 1e-7].min(initial=span or 1))
        places = np.rint((values - values[0]) / grid).astype(np.int64)
        sizes = np.arange(least := -(-(places[-1] + 1) // BINS), 2 * least)[:1000]
        size = sizes[(-(places[-1] + 1) % sizes).argmin()]  # which fills the last bin best
        bins, starts = np.unique(places // size, return_index=True)
        centres = values[0] + (bins * size + (size - 1) / 2) * grid
        lows, highs = values[starts], np.maximum.reduceat(values, starts)
        columns = {"x": centres, "low": lows, "high": highs, "n": np.add.reduceat(counts, starts)}
        return pyarrow.table(columns | {"width": np.full(len(bins), size * grid)}).to_pylist()

    def summary(self) -> Record:
        (found,) = self._ask(f"SELECT count(*) AS samples, max(gap) AS gap {OWN}").to_pylist()
        (means,) = self._ask(f"SELECT {_MEANS} FROM {_EPISODES.format(OWN)}").to_pylist()
        troubles = {
            kind: self._ask(f"SELECT count({counted}) {OWN} AND {condition}")[0][0].as_py()
            for kind, (condition, counted) in TROUBLES.items()
        }
        histograms = {column: self._histogram(column) for column in ("reward", "length")}
        return found | means | {"troubles": troubles, "histograms": histograms}

    def group(self, member: Record) -> Record:
        """An advantage is a reward less the mean of its group's episodes."""
        own = f"{OWN} AND input = $input AND step = $step AND grp = $grp"
        mean = f"(SELECT avg(reward) FROM {_EPISODES.format(own)})"
        sql = f"SELECT *, reward - {mean} AS advantage {own} ORDER BY sample, id"
        rows = self._ask(sql, **member)
        place = self._place_among(len(rows))
        episodes = _EPISODES.format(f"{OWN} AND input = $input AND prompt = $prompt")
        sql = f"SELECT step, min(id) AS id, {_MEANS} FROM {episodes} GROUP BY step, grp"
        steps = self._ask(f"{sql} ORDER BY step, grp", **member).to_pylist()
        return place | {"rows": rows.slice(place["first"], PAGE_ROWS).to_pylist(), "steps": steps}
