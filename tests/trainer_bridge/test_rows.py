"""Prompts as lists, data sets, iterables and files, and what a position restores of each."""

import itertools
import json
import threading
from collections import UserList

import pandas as pd
import pytest
from datasets import Dataset

from rollout import RolloutError
from rollout.data.files.indexed import index_file
from rollout.data.files.reader import read_entries
from rollout.protocol.sampling import derive_seed
from tests.support.training import ROWS, parity
from trainer_bridge import RolloutStream, WeightSync
from trainer_bridge.stream.rows import shuffled

SHORT = {"n": 2, "max_new_tokens": 2, "ignore_eos": True}


@pytest.fixture
def client(client, policy):
    WeightSync(client, policy, "tensor")
    return client


def take(client, prompts, batches, **options):
    """The groups by their numbers, and the position after them."""
    with RolloutStream(client, prompts, parity, **SHORT | options) as stream:
        groups = [group for _ in range(batches) for group in stream.next_batch(3).groups]
        made = {
            g.id: (g.index, g.data, [s.prompt_ids + s.output_ids for s in g.samples])
            for g in groups
        }
        return made, json.loads(json.dumps(stream.position()))


@pytest.mark.parametrize(("rows", "seed", "epoch"), [(1, 0, 0), (300, -5, 2), (20_000, 11, 1)])
def test_the_shuffle_is_that_of_the_first_release(rows, seed, epoch):
    order = sorted(range(rows), key=lambda row: derive_seed(seed, -1, epoch, row))
    assert shuffled(rows, seed, epoch).tolist() == order


def test_every_container_gives_the_same_groups(client, tmp_path):
    data = Dataset.from_list(ROWS)
    data.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, ROWS)))
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1), "utf-16")
    in_order, saved = take(client, ROWS, 4)
    for prompts in (data, pd.DataFrame(ROWS), *tmp_path.glob("a.*"), str(tmp_path / "a.jsonl")):
        assert take(client, prompts, 4)[0] == in_order
        take(client, prompts, 1, position=saved)
    assert take(client, data.to_iterable_dataset(), 4)[0] == take(client, ROWS, 4, shuffle=False)[0]


@pytest.mark.parametrize(
    "content",
    [
        b'\xef\xbb\xbf{"prompt": "a"}\r\n{"prompt": "b"}\r\n \r\n'
        b'\xef\xbb\xbf{"prompt": "c"}\r\n\x1a',
        b'\n{"prompt": "a"}\n{"prompt": \n  {"prompt": "caf\xe9"},\n"bare"\n\n\n'
        b'{"prompt": "\xe2\x80\xa8"}',
        b'{"prompt": "a"}\n{"prompt": "b"}\r{"prompt": "c"}\r',
    ],
)
def test_a_file_s_rows_are_numbered_as_rollout_run_does(tmp_path, content):
    (path := tmp_path / "a.jsonl").write_bytes(content)
    indexed = index_file(str(path), None)
    found = [(indexed[k].value, indexed[k].problem) for k in range(len(indexed))]
    assert found == [(each.value, each.problem) for each in read_entries(str(path), None, None)]


def test_of_ten_million_rows_only_a_few_are_read(client):
    class Huge:
        reads = 0

        def __len__(self):
            return 10**7

        def __getitem__(self, index):
            self.reads += 1
            return {"input_ids": [5 + index % 200], "row": index}

    made, _ = take(client, rows := Huge(), 2)
    assert all(data == {"row": index} for index, data, _ in made.values()) and rows.reads < 50


def test_an_endless_generator_is_read_as_needed_and_resumes(client):
    def endless(first=0):
        for number in itertools.count(first):
            read.append(threading.current_thread().name)
            yield {"input_ids": [5 + number], "number": number}

    read = []
    unbroken, _ = take(client, endless(), 4)
    assert len(read) == 12 and "client" not in read
    first, saved = take(client, endless(), 1, max_staleness=2)
    assert len(saved["unconsumed"]) == 6
    assert first | take(client, endless(), 3, position=saved)[0] == unbroken
    with pytest.raises(ValueError, match="other prompts"):
        take(client, endless(1), 1, position=saved)


def test_an_iterator_that_ends_or_fails_says_so_and_loses_no_row(client):
    with RolloutStream(client, iter(ROWS), parity, max_staleness=3, **SHORT) as stream:
        groups = stream.next_batch(4).groups + stream.next_batch(4).groups
        with pytest.raises(ValueError, match="run out after 10 rows, and 2 groups are left"):
            stream.next_batch(4)
        assert sorted(g.index for g in groups + stream.next_batch(2).groups) == list(range(10))
    with pytest.raises(RolloutError, match=r"ZeroDivisionError.* after 1 rows"):
        take(client, ([1 // k] for k in (1, 0)), 1)


def test_an_iterable_goes_on_after_a_failed_read(client):
    class Flaky:
        has_failed = False

        def __iter__(self):
            for number, row in enumerate(ROWS):
                if number == 2 and not self.has_failed:
                    self.has_failed = True
                    raise OSError("no route")
                yield row

    with RolloutStream(client, Flaky(), parity, **SHORT) as stream:
        with pytest.raises(RolloutError, match="no route"):
            stream.next_batch(4)
        assert sorted(group.index for group in stream.next_batch(4).groups) == [0, 1, 2, 3]


def test_a_read_that_hangs_ends_at_the_batch_timeout(client):
    class Stuck(UserList):
        def __getitem__(self, index):
            if is_started:
                freed.wait()
            return self.data[index]

    is_started, freed = False, threading.Event()
    with RolloutStream(client, Stuck(ROWS), parity, batch_timeout=1, **SHORT) as stream:
        is_started = True
        with pytest.raises(RolloutError, match="batch_timeout"):
            stream.next_batch(2)
        freed.set()


def test_a_position_notices_other_prompts(client):
    rows = [[5, index] for index in range(100)]
    _, saved = take(client, rows, 1)
    with pytest.raises(ValueError, match="other prompts"):
        take(client, [*rows[:50], [9], *rows[51:]], 1, position=saved)
    del saved["prompts"]
    assert list(take(client, rows[::-1], 1, position=saved)[0]) == [3, 4, 5]


@pytest.mark.parametrize("prompts", [[], "absent.jsonl", {"prompt": ["a"]}, {"a", "b"}, 5])
def test_what_holds_no_rows_is_refused_at_once(client, prompts):
    with pytest.raises(ValueError, match=r"prompts|absent.jsonl"):
        RolloutStream(client, prompts, parity)


LONG = {"prompt": "x" * 70000}


@pytest.mark.parametrize("kind", ["list", "file"])
def test_an_overlong_row_is_found_before_the_first_batch(client, tmp_path, kind):
    rows = [{"prompt": "Hi"}] * 12_000 + [LONG]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(ValueError, match=r"row 12000: .*max_prompt_tokens"):
        take(client, rows if kind == "list" else path, 1, shuffle=False)


@pytest.mark.parametrize("container", [list, iter])
def test_long_rows_are_left_out_and_counted(client, container):
    rows = [{"prompt": "Hi"}, LONG, {"prompt": "x" * 20}, {"prompt": "Ho"}]
    options = SHORT | {"max_prompt_tokens": 20, "shuffle": False}
    with RolloutStream(client, container(rows), parity, **options) as stream:
        for batch in (stream.next_batch(2), stream.evaluate(rows)):
            assert [group.index for group in batch.groups] == [0, 3]
            assert batch.stats["prompts_too_long"] == 2
    with pytest.raises(ValueError, match="all 2 prompts"):
        take(client, rows[1:3], 1, max_prompt_tokens=20)


def test_a_misspelt_option_gets_the_nearest_name(client):
    with pytest.raises(ValueError, match="did you mean 'max_staleness'"):
        RolloutStream(client, ROWS, parity, max_stalenes=1)
