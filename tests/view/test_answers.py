"""What the viewer says about samples, without a browser."""

import copy
import json

import httpx
import pytest
from tokenizers import Tokenizer

from rollout.cli import main
from rollout.text.detokenizer import Vocabulary
from rollout.text.source import TokenizerSource, note_tokenizer, noted_tokenizer
from rollout.view.turns import calls_in
from tests.support.models import encode, tokenizer
from tests.support.server import wait_until
from tests.support.viewer import line_of, viewing, write_lines

CALL = '{"name": "add", "arguments": {"a": 1}}'
HERMES = f"<tool_call>{CALL}</tool_call>"
OSS = '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a": 1}<|call|>'


@pytest.mark.parametrize(
    ("special", "prompt", "reply", "count"),
    [
        ("", "", f"<think>Hm.</think>{HERMES}", 1),
        ("", "", f"<think>{HERMES}</think>No.", 0),
        ("", "<think>\n", HERMES, 0),
        ("", "", f"[{CALL}]", 0),
        ("", "", CALL.replace("arguments", "parameters"), 0),
        ("<|python_tag|>", "", CALL.replace("arguments", "parameters") + "<|eom_id|>", 1),
        ("<|python_tag|>", "", '{"name": "Ada"}', 0),
        ("<|channel|>", "", f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant{OSS}", 1),
        ("<|channel|>", "", f"<|channel|>analysis<|message|>{HERMES}<|end|>", 0),
    ],
)
def test_only_real_calls_are_calls(special, prompt, reply, count):
    backend = copy.deepcopy(tokenizer().backend_tokenizer)
    backend.add_special_tokens([special] if special else [])
    found = calls_in(Vocabulary(backend), reply, prompt)
    assert [(call.name, call.arguments) for call in found] == [("add", '{"a": 1}')] * count


def other_tokenizer(folder):
    spec = json.loads(tokenizer().backend_tokenizer.to_str())
    pieces = spec["model"]["vocab"]
    pieces["o"], pieces["u"] = pieces["u"], pieces["o"]
    folder.mkdir(parents=True)
    Tokenizer.from_str(json.dumps(spec)).save(str(folder / "tokenizer.json"))
    return folder


def test_a_run_s_own_tokenizer_wins_and_the_fallback_is_checked(tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--some--model"
    tokenizer().save_pretrained(repository / "snapshots" / ("a" * 40))
    other = other_tokenizer(repository / "snapshots" / ("b" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    noted, bare = (write_lines(tmp_path / name, [line_of()]) for name in ("noted", "bare"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    note_tokenizer(noted, TokenizerSource("some/model"))
    assert noted_tokenizer(noted) == TokenizerSource("some/model", "a" * 40)
    (repository / "refs/main").write_text("b" * 40)
    textless = write_lines(tmp_path / "textless", [line_of() | {"text": None}])
    arguments = noted, bare, textless, "--tokenizer", other
    with viewing(*arguments, HF_HUB_CACHE=str(tmp_path / "hub")) as viewer:
        own, wrong, unchecked = (
            viewer.get("sample", run=run, id=viewer.get("samples", run=run)["rows"][0]["id"])
            for run in map(viewer.run, range(3))
        )
    assert "".join(own["pieces"]) == "2 + 2 =four" and not own["caveat"]
    assert not wrong["pieces"] and "does not give this sample's stored text" in wrong["caveat"]
    assert "could not be checked" in unchecked["caveat"]


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    tokenizer().save_pretrained(root / "own")
    rewards = [[0, -0.5], [2 / 3, 0.3125], [1, 0.9996], [1, 2]]
    lines = [line_of(index=k, sample=n, reward=x[n]) for k, x in enumerate(rewards) for n in (0, 1)]
    turns = ["Call", " Die Straße\nist", " done"]
    mask = [int(k != 1) for k, turn in enumerate(turns) for _ in encode(turn)]
    lines[0] |= line_of(" done", "Ein Café", output_ids=encode("".join(turns)), loss_mask=mask)
    flat = [line_of("x" * (k + 1), index=k, reward=k / 99) for k in range(100)]
    zeros = [line_of(sample=k, reward=0) for k in range(2)]
    paths = [write_lines(root / str(k), own) for k, own in enumerate([lines, flat, zeros])]
    with viewing(*paths, "--tokenizer", root / "own") as running:
        yield running


def test_solved_follows_the_threshold(viewer):
    def counts(**values):
        found = viewer.get("overview", **values)["troubles"]
        return found["never_solved"], found["always_solved"]

    assert (counts(), counts(solved_at=".3"), counts(run=viewer.run(2))) == ((2, 1), (1, 3), (1, 0))


def test_a_reward_is_found_as_the_table_shows_it(viewer):
    for row in viewer.get("samples")["rows"]:
        shown = viewer.get(
            "samples", min_reward=row["shown_reward"], max_reward=row["shown_reward"]
        )
        assert row in shown["rows"] and {x["reward"] for x in shown["rows"]} == {row["reward"]}


def test_a_flat_spread_has_a_flat_histogram(viewer):
    for bins in viewer.get("overview", run=viewer.run(1))["histograms"].values():
        assert [each["n"] for each in bins] == [5] * 20


@pytest.mark.parametrize(
    ("typed", "shown"), [("STRASSE IST", "Straße\nist"), ("cafe\u0301", "Café"), ("call", "Call")]
)
def test_text_is_found_in_the_prompt_and_in_every_turn(viewer, typed, shown):
    (row,) = viewer.get("samples", text=typed)["rows"]
    assert row["match"][1] == shown and row.get("is_in_prompt", False) == (shown == "Café")


def test_it_serves_only_its_own_site_and_files(viewer):
    http = viewer.http
    assert "default-src 'self'" in http.get("/").headers["content-security-policy"]
    for headers in ({"origin": "http://other.test"}, {"host": "other.test"}):
        assert http.get("/api/runs", headers=headers).status_code == 403
    assert http.get("/%2e%2e/app.py").status_code == 404
    for wrong in ({"sort": "1; DROP TABLE samples"}, {"page": "1e99"}, {"min_reward": "0,5"}):
        assert http.get("/api/samples", params=wrong).status_code == 400
    assert viewer.total(text="' OR 1=1 --") == 0 and viewer.total(max_length="1,024") == 8


def test_an_export_keeps_its_groups_and_the_table_s_rows(tmp_path):
    twice = [line_of(sample=k % 2, sampling_seed=k, reward=k, data={"answer": 4}) for k in range(4)]
    for step in range(2):
        write_lines(tmp_path / f"run/samples/{step:06}.jsonl", twice)
    with viewing(tmp_path / "run") as viewer:
        table = viewer.get("samples", sort="reward")
        write_lines(tmp_path / "run/samples/000002.jsonl", twice)
        wait_until(lambda: viewer.total() == 12)
        asked = {"sort": "reward", "upto": table["upto"], "total": table["total"]}
        (export := tmp_path / "export").write_bytes(
            viewer.http.get("/api/export", params=asked).content
        )
        (tmp_path / "run/samples/000000.jsonl").unlink()
        wait_until(lambda: viewer.total() == 8)
        assert viewer.http.get("/api/export", params=asked).status_code == 409
    rescored = tmp_path / "rescored"
    flags = ["--rescore", f"--input={export}", "--reward=numeric", f"--output={rescored}"]
    assert main(["run", *flags]) == 0
    with viewing(export, rescored) as viewer:
        assert (
            viewer.http.get("/api/export", params={"sort": "reward"}).content == export.read_bytes()
        )
        for run in map(viewer.run, range(2)):
            assert viewer.total(run=run) == 8
            assert {viewer.get("group", run=run, id=x["id"])["total"] for x in table["rows"]} == {2}


def test_an_export_that_breaks_off_fails(tmp_path):
    lines = [line_of(index=k, data={"long": "x" * 2**20}) for k in range(40)]
    path = write_lines(tmp_path / "run.jsonl", lines)
    with viewing(path) as viewer, viewer.http.stream("GET", "/api/export") as response:
        path.write_bytes(b"")
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()
