"""The wheel's contents, and missing extras. `make package-check` installs it and runs it."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rollout import RolloutError, cli
from trainer_bridge import RayFleet, RunLog

ROOT = Path(__file__).parents[1]
PACKAGES = ("rollout", "trainer_bridge")


def test_the_wheel_holds_every_module_and_nothing_else(tmp_path):
    for name in (*PACKAGES, "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    modules = {str(p.relative_to(ROOT)) for name in PACKAGES for p in ROOT.glob(f"{name}/**/*.py")}
    tables = {str(path.relative_to(ROOT)) for path in ROOT.glob("rollout/**/tables/*.json")}
    page = {str(path.relative_to(ROOT)) for path in ROOT.glob("rollout/view/page/*")}
    assert tables and page
    assert shipped == modules | tables | page | {f"{name}/py.typed" for name in PACKAGES}


def test_a_missing_extra_says_what_to_install(monkeypatch, tmp_path, capsys):
    for name in ("ray", "wandb"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(RolloutError, match=r"pip install ray.*`ray` extra"):
        RayFleet(1, "model")
    with pytest.raises(RolloutError, match=r"pip install wandb.*`train` extra"):
        RunLog(tmp_path, wandb={})
    assert cli.main(["run", "--model-path", "m", "--input", "a", "--output", "b", "--wandb"]) == 2
    assert "pip install wandb" in capsys.readouterr().err
