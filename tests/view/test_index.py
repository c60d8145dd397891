"""The kept index, and the files that it opens."""

import gzip
import json
import math
import os
import shutil
from pathlib import Path
from threading import Event

import pandas
import pytest

from rollout.cli import main
from rollout.view.index import files
from rollout.view.index.table import SampleTable
from rollout.view.runs import find_run
from tests.support.models import tokenizer
from tests.support.server import wait_until
from tests.support.viewer import line_of, viewing, write_lines

RELEASES = Path(__file__).parents[1] / "compatibility/releases"
LINES = [line_of(f"answer {k}", index=k // 2, sample=k % 2, reward=k / 4) for k in range(6)]


def written_at(cache):
    return {path: path.stat().st_mtime_ns for path in cache.glob("rollout/view/*/*.0")}


def test_it_is_kept_extended_and_made_again_where_stale_or_damaged(tmp_path):
    run, cache = tmp_path / "run", tmp_path / "cache"
    steps = [write_lines(run / f"samples/{step:06}.jsonl", LINES) for step in range(5)]
    with viewing(run, cache=cache) as first, viewing(run, cache=cache) as second:
        assert first.total(text="answer 3") == second.total(text="answer 3") == 5
    assert len(before := written_at(cache)) == 5
    assert (cache / "rollout/view").stat().st_mode & 0o077 == 0
    with viewing(run, cache=cache) as viewer:
        assert viewer.total() == 30 and written_at(cache) == before
    write_lines(steps[0], [line_of("answer 3", index=9)], "a")
    steps[1].write_text(steps[1].read_text().replace("answer 3", "answer 7"))
    steps[2].unlink()
    with viewing(run, cache=cache) as viewer:
        assert (viewer.total(), viewer.total(text="answer 3")) == (25, 4)
        assert len(written_at(cache).items() & before.items()) == 2 and len(written_at(cache)) == 4
    cut, in_rows, in_text, _ = written_at(cache)
    cut.write_bytes(cut.read_bytes()[:9])
    in_rows.write_bytes(in_rows.read_bytes().replace(b"stop", b"stap"))
    in_text.write_bytes(in_text.read_bytes().replace(b"answer", b"ANSWER"))
    with viewing(run, cache=cache) as viewer:
        assert viewer.total(finish="stop") == 25
        wait_until(lambda: viewer.total(text="answer") == 25)
        shutil.rmtree(cache)
        wait_until(lambda: viewer.total(text="answer 1") == 4)
    assert [path.name for path in run.iterdir()] == ["samples"]


def test_an_index_goes_with_its_run_and_needs_no_cache_that_can_be_written(tmp_path):
    gone, kept = (write_lines(tmp_path / name, LINES) for name in ("gone", "kept"))
    for path in (gone, kept):
        with viewing(path, cache="/proc/none", TMPDIR=str(tmp_path)) as viewer:
            assert viewer.total(text="answer") == 6
        gone.unlink(missing_ok=True)
    assert [x.name[:4] for x in tmp_path.glob("rollout-view-*/*")] == ["kept"]


def test_a_file_that_grows_by_any_pieces_gives_each_line_once(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PART_BYTES", 900)
    monkeypatch.setattr(files, "SMALL_PART_BYTES", 500)
    lines = [line_of(f"text {k}.", index=k // 8, sample=k % 4, sampling_seed=k) for k in range(40)]
    content = write_lines(path := tmp_path / "samples/000000.jsonl", lines).read_bytes()
    path.write_bytes(b"")
    table = SampleTable(find_run(str(path)), tmp_path / "index", None)
    for start in range(0, len(content), 211):
        with path.open("ab") as file:
            file.write(content[start : start + 211])
        if start % 5 == 0:
            table = SampleTable(table.run, tmp_path / "index", None)
        table.refresh(Event())
    rows = table.query("SELECT * FROM samples ORDER BY serial", {}).to_pylist()
    assert [json.loads(line) for _, line in table.lines_of(rows)] == lines
    assert [row["grp"] for row in rows] == [k // 4 + 1 for k in range(40)] and table.serial == 40
    assert table.search("TEXT 17.", table.files()).tolist() == [rows[17]["id"]]
    assert not table.files()[0].broken()


def test_a_file_saved_by_another_program_gives_the_same_samples(tmp_path):
    lines = [line | {"data": {"id": 2**62 + 1}} for line in LINES]
    lines[1] |= {"text": "007", "reward_parts": {"a": 1.0}, "loss_mask": [1, 0, 1]}
    plain, frame = write_lines(tmp_path / "0.jsonl", lines).read_text(), pandas.DataFrame(lines)
    saved = {
        "array.json": json.dumps(lines, indent=2).encode(),
        "utf16.jsonl": plain.encode("utf-16"),
        "windows.jsonl": plain.replace("\n", "\r\n").encode("utf-8-sig"),
        "mac.jsonl": plain.replace("\n", "\r").encode(),
        "floats.jsonl": plain.replace("[1, 0,", "[1.0, 0.0,").encode(),
        "unended.jsonl": plain.rstrip().encode(),
        "packed.jsonl.gz": gzip.compress(plain.encode()),
        "pandas.jsonl": frame.to_json(orient="records", lines=True).encode(),
        "pandas.parquet": frame.to_parquet(),
        "pandas.csv": frame.to_csv(index=False).encode(),
    }
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content)
    with viewing(*sorted(tmp_path.iterdir())) as viewer:

        def shown(run):
            found = viewer.get("samples", run=run["id"], text="0")
            assert not found["broken"]["count"], run["label"]
            samples = [viewer.get("sample", run=run["id"], id=row["id"]) for row in found["rows"]]
            return [(x["row"]["id"], x["row"]["length"], x["stored"], x["data"]) for x in samples]

        first, *others = viewer.get("runs")
        assert len(expected := shown(first)) == 2 and str(2**62 + 1) in expected[0][3]
        for run in others:
            assert shown(run) == expected, run["label"]


def test_nan_is_kept_and_broken_lines_are_named(tmp_path):
    odd = [line_of("a", reward=math.nan), line_of("b", logprobs=[-math.inf], logprob_gap=math.inf)]
    odd += [line_of("c", logprobs=[None], trainer_logprobs=[None], reward=1)]
    path = write_lines(
        tmp_path / "run.jsonl", [*odd, line_of(reward="good"), line_of(format_version=2)]
    )
    path.write_bytes(b"[INFO] started\n" + path.read_bytes() + b'{"format_ver')
    os.utime(path, (0, 0))
    (tmp_path / "cut.gz").write_bytes(gzip.compress(path.read_bytes())[:-30])
    with viewing(path, tmp_path / "cut.gz") as viewer:
        found = viewer.get("overview")
        assert (found["samples"], found["reward"], found["troubles"]["not_finite"]) == (3, 1, 3)
        causes = ["line 1: it is not valid", "5: its reward is not", "newer release", "is cut off"]
        for line, cause in zip(found["broken"]["lines"], causes, strict=True):
            assert cause in line
        (row,) = viewer.get("samples", text="b")["rows"]
        assert viewer.get("sample", id=row["id"])["stored"]["logprobs"] == ["-Infinity"]
        assert viewer.total(min_reward=0) == 1
        assert "cannot read" in viewer.get("overview", run=viewer.run(1))["broken"]["lines"][0]


def test_linked_and_compressed_steps_and_a_folder_that_fills(tmp_path):
    (run := tmp_path / "run").mkdir()
    with viewing(run) as viewer:
        assert viewer.total() == 0
        step = write_lines(tmp_path / "elsewhere/000000.jsonl", LINES)
        step.with_name("000001.jsonl.gz").write_bytes(gzip.compress(step.read_bytes()))
        (run / "samples").symlink_to(step.parent)
        wait_until(lambda: viewer.total() == 12)
        assert viewer.get("samples", text="2 + 2")["lacks_prompts"]
        tokenizer().save_pretrained(run / "model")
        wait_until(lambda: viewer.total(text="2 + 2") == 12)


def test_what_earlier_releases_wrote_opens_whole():
    paths = [*RELEASES.glob("*/*samples.jsonl"), *RELEASES.glob("*/log"), *RELEASES.glob("*/grpo")]
    with viewing(*paths) as viewer:
        for path, run in zip(paths, viewer.get("runs"), strict=True):
            own = [path] if path.is_file() else path.glob("samples/*")
            assert viewer.total(run=run["id"]) == sum(x.read_text().count("\n") for x in own) > 0
        assert len({run["label"] for run in viewer.get("runs")}) == len(paths)


@pytest.mark.parametrize(("inside", "advice"), [("notes.txt", "RunLog"), ("a/samples", "/a")])
def test_a_foreign_folder_is_named(tmp_path, capsys, inside, advice):
    (tmp_path / inside).mkdir(parents=True)
    assert main(["view", str(tmp_path)]) == 2
    assert "is no run" in (said := capsys.readouterr().err) and advice in said
