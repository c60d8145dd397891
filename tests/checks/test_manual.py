import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from checks.manual import reference, tutorial
from rollout.cli import build_parser

ROOT = Path(__file__).parents[2]


def test_the_reference_is_that_of_the_source():
    for path, text in reference.pages().items():
        assert path.read_text() == text, "run `make docs`"


def test_the_site_builds_and_its_links_hold(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    readme = (ROOT / "README.md").read_text()
    assert len(readme.splitlines()) <= 80
    for link, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", readme):
        page = tmp_path / link.removeprefix("docs/").removesuffix(".md") / "index.html"
        assert (ROOT / link).exists() and (not anchor or f'id="{anchor}"' in page.read_text())


@pytest.mark.parametrize("name", ["no_stop_trim", "ignore_eos"])
def test_a_switch_does_what_the_reference_says(name):
    for prefix, value in (("--", True), ("--no-", False)):
        flags = build_parser().parse_args(["run", prefix + name.replace("_", "-")])
        assert getattr(flags, name) is value


@pytest.mark.slow
def test_the_tutorial_trains_a_better_model(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    before, after = tutorial.follow(Path(sys.executable).parent, tmp_path, environment)
    assert 0 < before < after
