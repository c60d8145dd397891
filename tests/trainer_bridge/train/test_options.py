"""A mistake is named before any server starts or any model loads."""

import pytest

from trainer_bridge.train.__main__ import main


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--algorithm", "grp"], "did you mean 'grpo'"),
        (["--algorithm", "absent:loss"], "ModuleNotFoundError"),
        (["--groups", "3", "--nproc", "2"], "multiple of 2"),
        (["--n", "1"], "--n 1"),
        (["--learning-rate", "-1"], "--learning-rate"),
        (["--lora-alpha", "8"], "needs --lora-rank"),
        (["--agent", "a:b", "--episode", "a:b"], "not both"),
        (["--eval-input", "absent.jsonl"], "neither a file"),
        (["--reward", "second"], "NAME=REWARD"),
        (["--model-path", "/absent"], "config.json"),
        (["--servers", "localhost:1", "--tp-size", "2"], "drop '--tp-size'"),
        (["--eval-input", "", "--eval-n", "4"], "--eval-n needs --eval-input"),
        (["--share", "2"], "needs --inputs"),
        (["--zero-options", '{"ofload": 1}'], "ofload"),
        (["--input", "", "--eval-input", "", "--inputs", '{"a": {"reward": "math"}}'], "no effect"),
        (["--delta"], "--transport"),
        (["--inputs", '{"a": {"input": "a"}}'], "its own `input`"),
        (["--input", "", "--eval-input", "", "--inputs", '{"a": {"shares": 1}}'], "mean 'share'"),
    ],
)
def test_a_bad_setting_is_refused_by_name(toy, tmp_path, capsys, flags, message):
    assert main([*map(str, toy.flags), "--output", str(tmp_path / "out"), *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_misspelt_flag_or_key_gets_the_nearest_name(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["--learning-rat", "1"])
    (config := tmp_path / "a.yaml").write_text("max_stalenes: 1")
    assert main(["--config", str(config)]) == 2
    errors = capsys.readouterr().err
    assert "'--learning-rate'" in errors and "'max_staleness'" in errors
