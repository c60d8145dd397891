import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from rollout.data.files.reader import read_entries
from rollout.data.prompts import split_row
from rollout.errors import InvalidInput

ROWS = [
    {"prompt": 'Say "hi"; then, 世界\u2028', "answer": "1"},
    {"prompt": "two\nlines", "answer": "007"},
    {"prompt": [{"role": "user", "content": "chat"}], "answer": ""},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "answer"), spell=json.dumps):
    text = io.StringIO()
    cells = [(p if isinstance(p, str) else spell(p), a) for p, a in map(dict.values, ROWS)]
    csv.writer(text, delimiter=delimiter).writerows([header, *cells])
    return text.getvalue()


def read(tmp_path, name, content, key=None, encoding=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_entries(str(tmp_path / name), key, encoding))


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl", "\r\n" + LINES.replace("\n", "\r\n \r\n")),
        ("a.json", LINES.rstrip()),
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
        ("a", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.csv", table()),
        ("a.csv", "sep=;\r\n" + table(";") + ";\r\n\r\n"),
        ("a.txt", table("\t", spell=repr)),
        ("a.csv", "My prompts,\r\n,\r\n" + table(header=(" Prompt ", "answer"))),
    ],
    ids=lambda value: repr(value[:8]),
)
def test_the_same_rows_however_they_are_saved(tmp_path, name, text, codec):
    found = [split_row(entry.value) for entry in read(tmp_path, name, text.encode(codec))]
    assert found == [(row["prompt"], {"answer": row["answer"]}) for row in ROWS]


def test_gzip_another_encoding_and_one_column(tmp_path):
    assert [e.value for e in read(tmp_path, "a.jsonl.gz", gzip.compress(LINES.encode()))] == ROWS
    (entry,) = read(
        tmp_path, "a.csv", "Question\ncafé, please\n".encode("cp1252"), "question", "cp1252"
    )
    assert split_row(entry.value, "question") == ("café, please", {})


def test_parquet_as_verl_writes_it(tmp_path):
    chats = [[{"role": "user", "content": "a"}], [{"role": "tool", "content": "b", "name": "t"}]]
    rows = [{"prompt": chat, "reward_model": {"ground_truth": "1"}} for chat in chats]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    found = [split_row(e.value) for e in read_entries(str(tmp_path / "a.parquet"), None, None)]
    assert found == [(chat, {"reward_model": {"ground_truth": "1"}}) for chat in chats]


@pytest.mark.parametrize(
    ("name", "text", "lines"),
    [
        ("a.jsonl", '{"prompt": "cut\n\n{"prompt": "a"}\nnonsense\n', [1, 4]),
        ("a.csv", 'prompt,answer\n"two\nlines",1\na,b,c\nok,1\n"open,1\nlost,2\n', [4, 6]),
    ],
)
def test_broken_rows_are_named_by_line(tmp_path, name, text, lines):
    assert [entry.line for entry in read(tmp_path, name, text) if entry.problem] == lines


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps(ROWS, indent=1)[:-2], "ends inside its array"),
        ("a.json", '[{"prompt": "a"},\n{prompt: 1}]', "line 2"),
        ("a.csv", "question,answer\n1,2\n", "with prompt_key"),
        ("a.csv", "prompt,Prompt\n1,2\n", "twice"),
        ("a.csv", "", "empty"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "several lists"),
        ("a.xlsx", b"PK\x03\x04...", "save it as CSV"),
        ("a.parquet", b"PAR1 cut short", "Parquet"),
    ],
)
def test_unreadable_files_say_why(tmp_path, name, content, cause):
    with pytest.raises(InvalidInput, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_a_file_is_never_held_whole(tmp_path, name):
    rows = [{"prompt": f"{index} " + "é" * 997} for index in range(5000)]
    texts = {
        "a.json": json.dumps(rows),
        "a.jsonl": "\n".join(map(json.dumps, rows)),
        "a.csv": "\n".join(["prompt", *(row["prompt"] for row in rows)]),
    }
    (tmp_path / name).write_text(texts[name], "utf-8")
    tracemalloc.start()
    entries = read_entries(str(tmp_path / name), None, None)
    are_equal = all(entry.value == row for entry, row in zip(entries, rows, strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert are_equal and peak < (tmp_path / name).stat().st_size / 5


def test_cells_and_nested_rows_are_not_misread(tmp_path):
    text = "prompt,n\n    return x,1\n"
    text += """"[{'role': 'a', 'content': 'b'}\n {'role': 'c', 'content': 'd'}]",2"""
    indented, printed = (entry.value["prompt"] for entry in read(tmp_path, "a.csv", text))
    assert indented == "    return x" and [message["role"] for message in printed] == ["a", "c"]
    row = {"question": "q", "examples": ROWS}
    assert [e.value for e in read(tmp_path, "a.jsonl", f"{json.dumps(row)}\n" * 2)] == [row, row]


def test_an_array_opens_with_what_python_and_people_write_into_it(tmp_path):
    text = '[\n{"prompt": "a\tb", "x": NaN},\n{"prompt": "\\ud83d", "x": 1' + "0" * 30 + "},\n]"
    first, second = read(tmp_path, "a.json", text)
    assert (first.line, first.value["prompt"], str(first.value["x"])) == (2, "a\tb", "nan")
    assert (second.line, second.value) == (3, {"prompt": "\ud83d", "x": 10**30})


def test_a_stray_first_line_spoils_only_itself(tmp_path):
    stray, *entries = read(tmp_path, "a.jsonl", "[INFO] started\n" + LINES)
    assert stray.problem and [entry.value for entry in entries] == ROWS
