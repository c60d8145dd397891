"""No wrong score reaches a file or a batch: reasoning, decimal commas, and edited reward code."""

import copy
import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

import rollout
from rollout.cli import main
from tests.support.models import EOS, encode, save_model, scripted, tokenizer
from tests.support.server import Server
from trainer_bridge import RolloutClient, RolloutStream

SPECIAL = ["<think>", "</think>", "<|channel|>", "<|message|>", "<|start|>"]
BOX, DRAFT, FINAL = r"\boxed{31}", r" so \boxed{31}", "<|channel|>final<|message|>"
# Each is a prompt, whose last token decides the rest, and what the model then writes.
SCRIPTS = {
    "thought only": ("a", ["<think>", DRAFT, "</think>"], 0),
    "opened by the prompt": ("q<think>\n", [" 31"], 0),
    "begun by the prompt": ("q\n<think>\nLet me think about this for a while;", [" 31"], 0),
    "analysis": ("b", ["<|channel|>", "analysis", "<|message|>", " 31"], 0),
    "a reply": ("q<think>\t", ["draft 7", "[/THINK]", BOX], 1),
    "a mention": ("Use a <think> tag if you like?", [BOX], 1),
    "the final channel": ("c", ["<|channel|>analysis<|message|>", "draft 8", FINAL, BOX], 1),
}
ROWS = [{"prompt": prompt, "answer": "31"} for prompt, *_ in SCRIPTS.values()]
WANTED = [score for *_, score in SCRIPTS.values()]
REWARDS = ["--reward", "n=numeric", "m=math"]


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture(scope="module")
def thinker(a, tmp_path_factory):
    """A server that writes `SCRIPTS`. Its tags are special tokens, which a text leaves out."""
    own, model = copy.deepcopy(tokenizer()), copy.deepcopy(a.model)
    tags = [*SPECIAL, "[/THINK]", FINAL, "<|channel|>analysis<|message|>"]
    own.add_special_tokens({"additional_special_tokens": tags})
    own.add_tokens([x for _, pieces, _ in SCRIPTS.values() for x in pieces if x not in tags])
    following = {}
    for prompt, pieces, _ in SCRIPTS.values():
        script = [*encode(prompt[-1]), *own.convert_tokens_to_ids(pieces), EOS]
        following |= dict(itertools.pairwise(script))
    weights = scripted(model, [])
    for slot, (token, then) in enumerate(following.items()):
        weights["model.embed_tokens.weight"][token, slot] = 1
        weights["lm_head.weight"][then, slot] = 5
    model.load_state_dict(weights)
    own.save_pretrained(path := save_model(model, tmp_path_factory.mktemp("thinker")))
    with Server(path) as running:
        running.model_path = path
        yield running


def test_reasoning_scores_nothing_in_a_run_or_when_scored_again(thinker, tmp_path):
    write_lines(tmp_path / "in", ROWS)
    out = tmp_path / "out"
    run = ["run", "--server", thinker.url, "--input", str(tmp_path / "in"), "--output", str(out)]
    run += ["--n", "1", "--temperature", "0", *REWARDS]
    assert main(run) == 0
    whole = lines_of(out)
    assert all("31" in line["text"] and "<" not in line["text"] for line in whole)
    assert [line["reward_parts"] for line in whole] == [{"n": x, "m": x} for x in WANTED]

    # An earlier release stored no length of the reasoning, and gave all of these a 1.
    old = [{k: v for k, v in x.items() if k != "reasoning_length"} | {"reward": 2.0} for x in whole]
    for name, lines in (("new", whole), ("old", old)):
        write_lines(out, lines)
        again = ["run", "--rescore", "--input", str(out), "--output", str(tmp_path / name)]
        assert main([*again, "--reward", "numeric"]) == 0
        assert [line["reward"] for line in lines_of(tmp_path / name)] == WANTED
    write_lines(out, old[:-1])
    assert main(run) == 0 and lines_of(out) == whole


def test_reasoning_scores_nothing_in_a_stream(thinker):
    with (
        RolloutClient(thinker.url) as client,
        RolloutStream(client, ROWS, "numeric", n=1, temperature=0, shuffle=False) as stream,
    ):
        assert stream.next_batch(len(ROWS)).rewards.tolist() == WANTED


def test_a_sample_s_reply_leaves_out_its_reasoning(thinker):
    with RolloutClient(thinker.url) as client:
        samples = client.generate_many([row["prompt"] for row in ROWS], temperature=0)
        assert [sample.reply for sample in samples] == [BOX * score for score in WANTED]
        assert client.generate(ROWS[1]["prompt"], regex="31").reply == "31"
    with rollout.Engine(model_path=thinker.model_path, threads=1, max_total_tokens=4096) as engine:
        assert [x.reply for x in engine.generate(ROWS, temperature=0)] == [x.reply for x in samples]


@pytest.fixture
def run(server, a, tmp_path):
    server.ok("/update_weights", model_path=a.path, weight_version="0")  # as a stream needs it
    files = ["--input", str(tmp_path / "in"), "--output", str(tmp_path / "out")]
    write_lines(tmp_path / "in", [{"prompt": "a"}, {"prompt": "b"}])
    return ["run", "--server", server.url, *files, "--n", "2"]


@pytest.mark.parametrize(
    ("reward", "answer"),
    [*(("math", x) for x in ("1,5", "-1.234,5", "2,5 km", r"\boxed{1,5}")), ("numeric", "1,500")],
)
def test_a_decimal_comma_is_named(run, client, tmp_path, capsys, reward, answer):
    (tmp_path / "in").write_text(f"prompt;answer\na;2\nb;{answer}\n")
    assert main([*run, "--reward", reward]) == 2
    assert "row 1 (line 3)" in (said := capsys.readouterr().err) and "decimal comma" in said
    with (
        pytest.raises(ValueError, match=r"row 1.*decimal comma"),
        RolloutStream(client, tmp_path / "in", reward, n=1, max_new_tokens=1) as stream,
    ):
        stream.next_batch(2)


@pytest.mark.parametrize(
    "table",
    [
        'prompt,answer\na,"1,5"',
        "prompt;answer\na;(1,5)\nb;1, 5\nc;1,2,3\nd;\\{1,5\\}\ne;[0,1)\nf;1.5,2.5",
    ],
)
def test_a_list_or_a_tuple_is_still_an_answer(run, tmp_path, table):
    (tmp_path / "in").write_text(table)
    assert main([*run, "--reward", "math", "--regex", "[a-f]"]) == 0


def test_a_run_does_not_go_on_with_other_reward_code(run, tmp_path):
    def start(*flags):
        command = [sys.executable, "-B", "-m", "rollout", *flags, "--reward", "mine:reward"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    out, helper = tmp_path / "out", tmp_path / "parts" / "helper.py"
    helper.parent.mkdir()
    code = "def reward(sample, row):\n    from parts import helper\n    return helper.VALUE\n"
    (tmp_path / "mine.py").write_text(code)
    helper.write_text("VALUE = 1")
    assert start(*run).returncode == 0
    write_lines(out, half := lines_of(out)[:2])
    helper.write_text("VALUE = 2")
    refused = start(*run)
    assert refused.returncode == 2 and "other code for its reward" in refused.stderr
    assert lines_of(out) == half

    new = ["--output", str(tmp_path / "new")]
    assert start("run", "--rescore", "--input", str(out), *new).returncode == 0
    helper.write_text("VALUE = 2  # a comment changes nothing")
    assert start(*run, *new).returncode == 0
    assert [line["reward"] for line in lines_of(tmp_path / "new")] == [2] * 4

    for line in half:  # as the releases wrote them
        del line["run"]["reward_code"]
    write_lines(out, half)
    assert start(*run).returncode == 0 and lines_of(out) == lines_of(tmp_path / "new")


def figures(sample, row):
    if row.get("fails") and is_down:
        raise OSError
    found = {"tests": [1, True, None, 0.5], "by": {"a": (1, 2)}, "one": np.ones(1)}
    return {"reward": 1, "odd": [float("nan")]} | found


is_down = False
FIGURES = ["--reward", f"{__name__}:figures"]


def test_lists_and_dicts_among_the_figures_stay_what_they_are(run, tmp_path):
    for _ in range(2):
        assert main([*run, *FIGURES]) == 0
        assert json.dumps(lines_of(tmp_path / "out")[0]["reward_figures"]) == (
            '{"odd": ["nan"], "tests": [1, true, null, 0.5], "by": {"a": [1, 2]}, "one": [1.0]}'
        )


def test_an_old_score_that_cannot_be_made_again_is_not_kept(run, tmp_path, monkeypatch):
    write_lines(tmp_path / "in", [{"prompt": "a"}, {"prompt": "b", "fails": True}])
    run += [*FIGURES, "--on-error", "drop", "--error-retries", "0"]
    main(run)
    whole = lines_of(out := tmp_path / "out")
    old = {key: value for key, value in whole[0]["run"].items() if key != "reward_code"}
    write_lines(out, [line | {"run": old, "reward": 9.0} for line in whole])
    monkeypatch.setitem(globals(), "is_down", True)
    assert main(run) == 0 and [line.get("reward") for line in lines_of(out)] == [1, 1, None, None]
    monkeypatch.setitem(globals(), "is_down", False)
    assert main(run) == 0 and lines_of(out) == whole


def test_a_second_reward_needs_names(run, capsys):
    assert main([*run, "--reward", "numeric", *FIGURES]) == 2
    assert "NAME=REWARD" in capsys.readouterr().err


def test_outputs_may_fill_the_context_unless_the_run_began_under_the_old_default(run, tmp_path):
    run += ["--regex", "[a-c]{300}"]
    assert main(run) == 0
    out = tmp_path / "out"
    assert {len(line["text"]) for line in lines_of(out)} == {300}
    out.unlink()
    main([*run, "--max-new-tokens", "256"])
    write_lines(out, (whole := lines_of(out))[:1])
    assert main(run) == 0 and lines_of(out) == whole


@pytest.mark.parametrize("column", ["images", "image_path"])
def test_images_for_a_model_without_vision_are_refused(run, client, tmp_path, capsys, column):
    rows = [{"prompt": "a", column: ["cat.png"]}]
    write_lines(tmp_path / "in", rows)
    assert main(run) == 2 and f"{column!r} holds images" in capsys.readouterr().err
    with (
        pytest.raises(ValueError, match=r"no vision|only `images`"),
        RolloutStream(client, rows, lambda *_: 0, max_new_tokens=1) as stream,
    ):
        stream.next_batch(1)
    write_lines(tmp_path / "in", [{"prompt": "a", "image": "ubuntu", "images": 3}])
    assert main(run) == 0
    with RolloutStream(client, lines_of(tmp_path / "in"), lambda *_: 0, max_new_tokens=1) as stream:
        assert stream.next_batch(1).groups


def test_a_run_that_began_without_its_images_goes_on(run, tmp_path, monkeypatch):
    write_lines(tmp_path / "in", [{"prompt": [{"role": "user", "content": "a"}], "image": "a.png"}])
    run += ["--chat-template-kwargs", '{"unused": 1}']
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("rollout.data.images._refuse_unseen", lambda *_: None)
        assert main(run) == 0
    write_lines(out := tmp_path / "out", (whole := lines_of(out))[:1])
    assert main(run) == 0 and lines_of(out) == whole


def test_the_command_line_names_flags_and_python_names_keywords(run, client, a, tmp_path, capsys):
    for row, flags, name in [
        ({"question": "a"}, [], "--prompt-key"),
        ({"prompt": "a"}, ["--reward", "numeric"], "--answer-key"),
        ({"prompt": "a"}, ["--reward", "numerik"], "--reward 'numerik'"),
        ({"prompt": "a"}, [*FIGURES, "--reward-weights", "b=1"], "--reward-weights"),
    ]:
        write_lines(tmp_path / "in", [row])
        assert main([*run, *flags]) == 2 and name in capsys.readouterr().err
        if not flags or flags[1].startswith("numeri"):
            with pytest.raises(ValueError, match=name[2:].replace("-", "_")) as caught:
                RolloutStream(client, [row], flags[1] if flags else "numeric")
            assert "--" not in str(caught.value)
    with pytest.raises(ValueError, match=r"^tp_size 3 does not divide"):
        rollout.Engine(model_path=a.path, tp_size=3)
