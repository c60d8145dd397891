"""The figures of `metrics.jsonl`, as curves over steps."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout.data.files.reader import read_entries
from rollout.errors import InvalidInput
from rollout.view.runs import Run

_NOT_FIGURES = {"format_version", "step", "not_finite"}


@dataclass
class Curve:
    """`eval/reward` is the figure `reward` of the series `eval`, and shares its chart."""

    figure: str
    series: str  # an evaluation's name or an input's, or empty for all training samples
    steps: tuple[int, ...]
    values: tuple[float | None, ...]  # None where it was not measured


@dataclass
class RunCurves:
    curves: list[Curve] = field(default_factory=list)
    broken: list[str] = field(default_factory=list)
    evaluations: tuple[str, ...] = ()  # the series that are no inputs


def _figures_in(line: dict[str, Any]) -> dict[str, float | None]:
    """JSON has no NaN, so `RunLog` writes null, and names the value under `not_finite`."""
    named = {name: float(value) for name, value in (line.get("not_finite") or {}).items()}
    own = {k: x for k, x in line.items() if k not in _NOT_FIGURES}
    return {k: x if x is None else float(x) for k, x in own.items() if _is_figure(x)} | named


def _is_figure(value: Any) -> bool:
    return value is None or isinstance(value, int | float)


def _read(path: Path, evaluations: tuple[str, ...]) -> RunCurves:
    points, broken = defaultdict[str, dict[int, float | None]](dict), list[str]()
    whole_lines = (content := path.read_bytes()).count(b"\n")
    is_growing = path.suffix == ".jsonl" and not content.endswith(b"\n")
    try:
        for entry in read_entries(str(path), "step", None):
            try:
                if (step := int(entry.value["step"])) != entry.value["step"]:
                    raise ValueError
                for name, value in _figures_in(entry.value).items():
                    points[name][step] = value
            except (TypeError, ValueError, KeyError, AttributeError, OverflowError):
                if not is_growing or (entry.line or 0) <= whole_lines:
                    why = entry.problem or "it is not a step's figures"
                    broken.append(f"{path.name}, line {entry.line}: {why}")
    except InvalidInput as error:
        broken.append(str(error))
    inputs = {name.removesuffix("/reward") for name in points if name.endswith("/reward")}
    known, curves = {*evaluations, *inputs} - {"reward"}, []
    for name, own in points.items():
        series, slash, figure = name.partition("/")
        series, figure = (series, figure) if slash and series in known else ("", name)
        if any(value is not None for value in own.values()):
            curves.append(Curve(figure, series, *zip(*sorted(own.items()), strict=True)))
    return RunCurves(curves, broken, evaluations)


def metrics_stamp(run: Run) -> tuple[int, ...]:
    """It changes when the figures do."""
    try:
        status = path.stat() if (path := run.metrics_path) else None
    except OSError:
        return ()
    return (status.st_ino, status.st_size, status.st_mtime_ns) if status else ()


_latest: dict[Run, tuple[Any, RunCurves]] = {}  # with the state of the files that gave them


def curves_of(run: Run) -> RunCurves:
    if not (path := run.metrics_path):
        return RunCurves()
    state = path, metrics_stamp(run), (evaluations := tuple(run.evaluations()))
    try:
        if run not in _latest or _latest[run][0] != state:
            _latest[run] = state, _read(path, evaluations)
        return _latest[run][1]
    except OSError as error:
        return RunCurves(broken=[f"the metrics cannot be read: {error.strerror}"])
