"""`rollout run`, with an engine of its own and, where that is quicker, on the shared server."""

import json
import subprocess
import sys

import pytest

from tests.support.models import gap, logprobs_of, tokenizer
from tests.support.offline import lines_of
from tests.support.server import background, pairs, wait_until


def test_lines_and_summary(run, server, a, tmp_path, capsys):
    assert run("--temperature", "0.8", "--reward", "tests.support.offline:odd") == 0
    lines, summary = lines_of(tmp_path / "out.jsonl"), capsys.readouterr().out.splitlines()
    assert [(x["index"], x["sample"]) for x in lines] == [divmod(i, 4) for i in range(16)]
    assert [x["data"] for x in lines[::4]] == [{"topic": "a"}, {}, {}, {"nested": {"x": [1]}}]
    assert lines[4]["prompt_ids"] == lines[8]["prompt_ids"]
    assert len({line["sampling_seed"] for line in lines}) == 16
    for line in lines:
        prompt, ids = line["prompt_ids"], line["output_ids"]
        assert gap(line["logprobs"], logprobs_of(a.model, prompt, ids, 0.8)) < 1e-3
        assert line["text"] == tokenizer().decode(ids, skip_special_tokens=True)
    replay = server.generate(
        prompt, temperature=0.8, max_new_tokens=12, sampling_seed=line["sampling_seed"]
    )
    assert pairs(replay) == (ids, line["logprobs"])
    figures = {name: float(value) for name, value in map(str.split, summary)}
    assert figures["reward_mean"] == figures["pass@1"] == sum(x["reward"] for x in lines) / 16
    assert figures["pass@4"] == len({x["index"] for x in lines if x["reward"]}) / 4


@pytest.mark.slow
def test_a_killed_run_finishes_with_the_same_lines(run, a, files, tmp_path):
    flags, output = ["--n", "24", "--max-new-tokens", "150"], tmp_path / "out.jsonl"
    assert run(*flags, "--output", str(tmp_path / "unbroken.jsonl")) == 0
    command = [sys.executable, "-m", "rollout", "run", "--model-path", a.path, *files, *flags]
    command += ["--threads", "1", "--max-running-requests", "2"]
    with subprocess.Popen(command) as process:
        wait_until(lambda: output.exists() and output.read_bytes().count(b"\n") > 3)
        assert run(*flags) == 2  # it is locked
        process.kill()
    assert output.read_bytes().count(b"\n") < 96
    output.write_bytes(output.read_bytes()[:-20])
    subprocess.run(command, check=True)
    assert [x | {"weight_version": "a"} for x in lines_of(output)] == lines_of(
        tmp_path / "unbroken.jsonl"
    )


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_write_cut_at_any_byte_is_made_good(run, tmp_path, kept):
    run()
    whole = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(whole[:kept])
    assert run() == 0 and (tmp_path / "out.jsonl").read_bytes() == whole


def test_other_settings_prompts_or_weights_are_not_mixed_in(run, server, b, tmp_path, capsys):
    run()
    whole = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "other.jsonl").write_text('{"prompt": "other"}')
    for flags, cause in [
        (["--top-p", "0.5"], "--top-p"),
        (["--seed", "1"], "--seed (0, now 1)"),
        (["--input", str(tmp_path / "other.jsonl")], "other prompts"),
    ]:
        assert run(*flags) == 2 and cause in capsys.readouterr().err
    server.ok("/update_weights", model_path=b.path, weight_version="a")
    assert run() == 2 and "other weights" in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    "content",
    [b"notes", b'{"prompt": "a"}\n', b"\xff\n", b"[]\n", b'{"format_version": 1, "rows": 3}'],
)
def test_an_unrelated_file_is_left_alone(run, tmp_path, content):
    (tmp_path / "out.jsonl").write_bytes(content)
    assert run() == 2 and (tmp_path / "out.jsonl").read_bytes() == content


def test_all_bad_rows_are_named_before_anything_is_generated(run, server, tmp_path, capsys):
    rows = [{"prompt": "fine"}, {"prompt": " "}, {"input_ids": [1] * 65530}, {"input_ids": [999]}]
    rows += [{"messages": [{"content": "a"}]}, {"\x1b[2J": 1}, {"prompt": 5}, {"prompt": "fine"}]
    content = "\n".join(map(json.dumps, rows)).encode() + b'\n\n{"prompt": \n{"prompt": "caf\xe9"}'
    (tmp_path / "in.jsonl").write_bytes(content)
    before = server.info()["totals"]
    assert run() == 2
    *named, _ = (error := capsys.readouterr().err).splitlines()
    assert [line.split()[1] for line in named] == ["1", "2", "3", "4", "5", "6", "8", "9"]
    assert "row 8 (line 10)" in error and "--encoding" in error and "\x1b" not in error
    assert server.info()["totals"] == before and not (tmp_path / "out.jsonl").exists()
    assert run("--skip-invalid") == 0
    assert {line["index"] for line in lines_of(tmp_path / "out.jsonl")} == {0, 7}


def test_a_reward_that_raises_stops_the_run(run, capsys):
    assert run("--reward", "operator:add") == 1
    assert "the reward raised TypeError" in capsys.readouterr().err


def test_flags_win_over_the_config_and_wandb_gets_the_summary(server, files, tmp_path):
    (tmp_path / "run.yaml").write_text(
        f"n: 2\nmax-new-tokens: 50\nserver: ['{server.url}']\nwandb: true\n"
    )
    command = [
        sys.executable,
        "-m",
        "rollout",
        "run",
        "--config",
        "run.yaml",
        *files,
        "--max-new-tokens",
        "1",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert [len(line["output_ids"]) for line in lines_of(tmp_path / "out.jsonl")] == [1] * 8
    (stored,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"length_mean" in stored.read_bytes()


def test_an_update_under_the_same_label_stops_a_run(run, server, b, capsys):
    server.ok("/pause_generation")
    running = background.submit(run)
    wait_until(lambda: server.info()["num_held_reqs"])
    server.ok("/update_weights", model_path=b.path, weight_version="a")
    server.ok("/continue_generation")
    assert running.result() == 1 and "weights have changed" in capsys.readouterr().err
