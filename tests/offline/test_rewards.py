"""`rollout run`: several rewards, failures, scoring again, a larger n, and damaged lines."""

import json
import re

import pytest

import rollout
from rollout.cli import main
from tests.support.offline import lines_of, odd

pytestmark = pytest.mark.usefixtures("files")
ODD = f"{odd.__module__}:odd"
BOTH = ["--reward", f"odd={ODD}", f"rank={__name__}:rank", "--reward-weights", "rank=0.5"]
is_down = False


@rollout.group_reward
def rank(samples, row):
    firsts = sorted(sample.output_ids[0] for sample in samples)
    return [{"reward": firsts.index(s.output_ids[0]), "size": len(samples)} for s in samples]


def flaky(sample, row):
    return 1 / (not (is_down and row.get("topic") and sample.output_ids[0] % 2))


@pytest.fixture
def made(request, tmp_path):
    """Runs with these flags into a file of this name, and returns its bytes."""

    def make(name, *flags):
        assert request.getfixturevalue("run")(*flags, "--output", str(tmp_path / name)) == 0
        return (tmp_path / name).read_bytes()

    return make


def rescore(source, target, *flags):
    return main(["run", "--rescore", "--input", str(source), "--output", str(target), *flags])


def test_the_summary_gives_each_part(made, server, tmp_path, capsys):
    capsys.readouterr()  # what loading transformers has printed
    made("a", *BOTH)
    figures = summary_of(capsys)
    lines = lines_of(tmp_path / "a")
    assert all(x["reward"] == x["output_ids"][0] % 2 + x["reward_parts"]["rank"] / 2 for x in lines)
    assert figures["reward/odd"] == sum(x["output_ids"][0] % 2 for x in lines) / 16
    assert figures["reward/rank/size"] == 4
    (tmp_path / "c.yaml").write_text(
        f"reward: {{odd: '{ODD}', rank: '{__name__}:rank'}}\nreward_weights: {{rank: 0.5}}"
    )
    assert made("b", "--config", str(tmp_path / "c.yaml")) == (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("rewards", [[], BOTH])
def test_a_larger_n_samples_only_the_new_ones(made, server, rewards):
    whole = made("whole", *rewards, "--ignore-eos")
    made("grown", *rewards, "--ignore-eos", "--n", "3")
    before = server.info()["totals"]["output_tokens"]
    assert made("grown", *rewards, "--ignore-eos") == whole
    assert server.info()["totals"]["output_tokens"] - before == 4 * 12


def test_scoring_again_gives_the_file_of_a_run_with_those_rewards(made, tmp_path, capsys):
    whole, plain = made("whole", *BOTH), made("plain", "--reward", ODD)
    lines = plain.splitlines(keepends=True)
    (tmp_path / "resaved").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(plain.splitlines()[::-1]))
    for name in ("plain", "resaved"):
        assert rescore(tmp_path / name, tmp_path / f"{name}.new", *BOTH) == 0
        assert (tmp_path / f"{name}.new").read_bytes() == whole
    (tmp_path / "cut").write_bytes(b"".join(lines[:-1]))
    (tmp_path / "bad").write_bytes(b"".join([*lines, b"notes\n"]))
    for source, flags, cause in [
        ("cut", BOTH, "whole groups"),
        ("bad", BOTH, "line 17"),
        ("plain", [*BOTH, "--n", "2"], "drop 'n'"),
        ("plain", [], "needs --reward"),
        ("plain", [*BOTH, "--output", str(tmp_path / "plain")], "another --output"),
    ]:
        assert rescore(tmp_path / source, tmp_path / "refused", *flags) == 2
        assert cause in capsys.readouterr().err and not (tmp_path / "refused").exists()


def test_a_training_step_s_samples_can_be_scored_again(tmp_path, request):
    step = request.config.rootpath / "tests/compatibility/releases/71a87a8/log/samples/000002.jsonl"
    assert rescore(step, tmp_path / "new", *BOTH) == 0
    for old, new in zip(lines_of(step), lines_of(tmp_path / "new"), strict=True):
        assert old | {"reward": 0} == {key: new[key] for key in old} | {"reward": 0}
        assert new["reward_figures"] == {"rank/size": 2}


@pytest.mark.parametrize("rewards", [[], BOTH])
def test_damaged_lines_are_made_again_and_kept_aside(made, tmp_path, rewards):
    lines = (whole := made("a", *rewards)).splitlines(keepends=True)
    lines[0], lines[5], lines[9] = b"\0" * 9 + b"\n", lines[5][:50] + b"\n", b'{"index": 2}\n'
    (tmp_path / "a").write_bytes(b"".join(lines))
    assert made("a", *rewards) == whole
    assert (tmp_path / "a.damaged").read_bytes() == lines[0] + lines[5] + lines[9]


def test_a_group_that_fails_is_left_out_until_the_next_start(made, monkeypatch, tmp_path, capsys):
    flags = ["--reward", f"{__name__}:flaky", "--on-error", "drop", "--error-retries", "0"]
    whole = made("whole", *flags)
    monkeypatch.setitem(globals(), "is_down", True)
    made("a", *flags)
    assert [line["index"] for line in lines_of(tmp_path / "a")] == sorted([1, 2, 3] * 4)
    assert re.search(r"dropped_groups +1", capsys.readouterr().out)
    monkeypatch.setitem(globals(), "is_down", False)
    assert made("a", *flags) == whole


def test_every_sampling_parameter_is_a_flag(made, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    flags = set(re.findall(r"--([a-z-]+)", capsys.readouterr().out))
    names = {name.replace("_", "-") for name in rollout.SamplingParams.__struct_fields__}
    assert names - flags == {"sampling-seed"}
    made("a", "--regex", "[ab]{5}", "--stop-regex", "a")
    assert all(re.fullmatch("b*", line["text"]) for line in lines_of(tmp_path / "a"))
    for _ in range(2):
        made("b", "--logit-bias", json.dumps({7: 100}))
    assert all(line["output_ids"] == [7] * 12 for line in lines_of(tmp_path / "b"))


def worth(sample, row):
    return 1 / row["divisor"] if "divisor" in row else len(sample.text)


def summary_of(capsys):
    return {k: float(v) for k, v in map(str.split, capsys.readouterr().out.splitlines())}


def sample_file(path, lines):
    usual = {"format_version": 1, "index": 0, "sample": 0, "prompt_ids": [5], "output_ids": [6]}
    usual |= {"logprobs": [-1.0], "text": "", "finish_reason": "stop", "sampling_seed": 0}
    usual |= {"weight_version": "0", "data": {}}
    path.write_text("".join(json.dumps(usual | line) + "\n" for line in lines))
    return path


WORTH = ["--reward", f"{__name__}:worth"]


def test_scoring_again_follows_an_edit_of_its_input(tmp_path, capsys):
    for divisor in (1, 4):
        rows = [{"data": {"divisor": 1}}, {"index": 1, "data": {"divisor": divisor}}]
        source = sample_file(tmp_path / "in", [row | {"run": {"input": "x"}} for row in rows])
        assert rescore(source, tmp_path / "out", *WORTH) == 0
        assert [line["reward"] for line in lines_of(tmp_path / "out")] == [1, 1 / divisor]
        assert summary_of(capsys)["resumed_samples"] == (divisor == 4)


def test_an_episode_is_scored_again_on_its_last_line(tmp_path, capsys):
    texts = [(0, "a"), (0, "bbb"), (1, "cc"), (1, "")]
    lines = [
        {"sample": k, "episode": episode, "text": text, "episode_reward": 9.0}
        for k, (episode, text) in enumerate(texts)
    ]
    flags = ["--reward", f"worth={__name__}:worth", f"rank={__name__}:rank"]
    assert rescore(sample_file(tmp_path / "in", lines), tmp_path / "out", *flags) == 0
    found = [(x["reward"], x["episode_reward"]) for x in lines_of(tmp_path / "out")]
    assert found == [(3, 3), (3, 3), (0, 0), (0, 0)]
    summary = summary_of(capsys)
    assert (summary["reward/rank/size"], summary["pass@2"]) == (2, 1) and "pass@4" not in summary


def test_groups_that_always_fail_stay_a_small_share_when_run_again(tmp_path, capsys):
    rows = [{"index": k, "data": {"divisor": k % 20}} for k in range(6000)]
    flags = [*WORTH, "--on-error", "drop", "--error-retries", "0"]
    for _ in range(2):
        assert rescore(sample_file(tmp_path / "in", rows), tmp_path / "out", *flags) == 0
        assert summary_of(capsys)["dropped_groups"] == 300


def test_a_group_dropped_from_a_larger_run_is_not_in_its_summary(made, monkeypatch, capsys):
    flags = ["--reward", f"{__name__}:flaky", "--on-error", "drop", "--error-retries", "0"]
    made("a", *flags, "--n", "1")
    monkeypatch.setitem(globals(), "is_down", True)
    made("a", *flags, "--n", "8")
    summary = summary_of(capsys)
    assert (summary["dropped_groups"], summary["prompts"], summary["pass@8"]) == (1, 3, 1)
