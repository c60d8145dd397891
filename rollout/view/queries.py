"""What the views ask of the index. A user's words reach SQL only as parameters."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rollout.view.index import SampleIndex

PAGE_ROWS, BINS = 50, 24
_SHOWN = "step, line, position, prompt, sample, reward, finish, length, version, gap, repeats"
_PROMPTS = (
    "prompt IN (SELECT prompt FROM samples WHERE run = $1 GROUP BY prompt HAVING count(*) > 1 "
    "AND {0}(episode_reward) = (SELECT {1}(episode_reward) FROM samples WHERE run = $1 "
    "HAVING min(episode_reward) < max(episode_reward)))"
)
# Each kind's condition, and what is counted.
TROUBLES = {
    "no_signal": (
        "(step, grp) IN (SELECT (step, grp) FROM samples WHERE run = $1 AND counts GROUP BY step, "
        "grp HAVING count(*) > 1 AND min(episode_reward) = max(episode_reward))",
        "(step, grp)",
    ),
    "cut_off": ("finish != 'stop'", "(step, line)"),
    "repetitive": ("repeats", "(step, line)"),
    "never_solved": (_PROMPTS.format("max", "min"), "prompt"),
    "always_solved": (_PROMPTS.format("min", "max"), "prompt"),
}
_CONDITIONS = {
    "step": "step = {}",
    "prompt": "prompt = {}",
    "finish": "finish = {}",
    "version": "version = {}",
    "min_reward": "reward >= {}",
    "max_reward": "reward <= {}",
    "min_length": "length >= {}",
    "max_length": "length <= {}",
    "text": "contains(lowered, {})",
}

Whole = Annotated[int, Meta(ge=-1, le=2**40)]


class Selection(Struct, forbid_unknown_fields=True):
    run: Whole = 0
    step: Whole | None = None
    line: Whole | None = None
    prompt: Whole | None = None
    finish: str | None = None
    version: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    min_length: Whole | None = None
    max_length: Whole | None = None
    text: str | None = None
    trouble: Literal["no_signal", "cut_off", "repetitive", "never_solved", "always_solved", ""] = ""
    sort: Literal["step", "prompt", "reward", "finish", "length", "version", "gap"] = "step"
    descending: bool = False
    page: Annotated[int, Meta(ge=0, le=2**30)] = 0

    def where(self) -> tuple[str, list[Any]]:
        conditions, values = ["run = $1"], list[Any]([self.run])
        for name, condition in (_CONDITIONS | {"line": "line = {}"}).items():
            if (value := getattr(self, name)) is not None:
                values.append(value.lower() if name == "text" else value)
                conditions.append(condition.format(f"${len(values)}"))
        conditions += [TROUBLES[self.trouble][0]] if self.trouble else []
        return " AND ".join(conditions), values

    def order(self) -> str:
        key = "try_cast(version AS BIGINT)" if self.sort == "version" else self.sort
        return f"{key} {'DESC' if self.descending else 'ASC'} NULLS LAST, step, line"


def page_of(index: SampleIndex, chosen: Selection) -> dict[str, Any]:
    where, values = chosen.where()
    rows = index.query(
        f"SELECT {_SHOWN}, preview, count(*) OVER () AS total FROM samples WHERE {where} "
        f"ORDER BY {chosen.order()} LIMIT {PAGE_ROWS} OFFSET {chosen.page * PAGE_ROWS}",
        *values,
    )
    return {"rows": rows, "total": rows[0]["total"] if rows else 0, "page_rows": PAGE_ROWS}


def places_of(index: SampleIndex, chosen: Selection) -> list[dict[str, Any]]:
    where, values = chosen.where()
    sql = f"SELECT step, position, grp, prompt FROM samples WHERE {where} ORDER BY {chosen.order()}"
    return index.query(sql, *values)


def _histogram(index: SampleIndex, run: int, column: str) -> list[dict[str, Any]]:
    return index.query(
        f"WITH own AS (SELECT {column} AS x FROM samples WHERE run = ? AND x IS NOT NULL), "
        f"span AS (SELECT min(x) AS low, (max(x) - min(x)) / {BINS} AS width FROM own) "
        "SELECT low + width * coalesce(round((x - low) / nullif(width, 0)), 0) AS x, "
        "count(*) AS count FROM own, span GROUP BY 1 ORDER BY 1",
        run,
    )


def summary_of(index: SampleIndex, run: int) -> dict[str, Any]:
    (found,) = index.query(
        "SELECT count(*) AS samples, count(DISTINCT prompt) AS prompts, avg(length) AS length, "
        "avg(episode_reward) FILTER (counts) AS reward, max(gap) AS gap FROM samples WHERE run = ?",
        run,
    )
    sql = "SELECT count(DISTINCT {1}) AS count FROM samples WHERE run = $1 AND {0}"
    troubles = {kind: index.query(sql.format(*x), run)[0]["count"] for kind, x in TROUBLES.items()}
    histograms = {column: _histogram(index, run, column) for column in ("reward", "length")}
    return found | {"troubles": troubles, "histograms": histograms}


def group_of(index: SampleIndex, run: int, member: dict[str, Any]) -> dict[str, Any]:
    """An advantage is a reward less the mean of its group's episodes."""
    rows = index.query(
        f"SELECT {_SHOWN}, reward - avg(episode_reward) FILTER (counts) OVER () AS advantage "
        "FROM samples WHERE run = ? AND step = ? AND grp = ? ORDER BY sample LIMIT 256",
        *(run, member["step"], member["grp"]),
    )
    steps = index.query(
        "SELECT step, min(line) AS line, avg(episode_reward) FILTER (counts) AS reward, "
        "avg(length) AS length FROM samples WHERE run = ? AND prompt = ? "
        "GROUP BY step, grp ORDER BY step, line",
        *(run, member["prompt"]),
    )
    return {"samples": rows, "steps": steps}
