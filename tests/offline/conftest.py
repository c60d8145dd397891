"""Fixtures that start `rollout run` against the shared server."""

import json

import pytest

from rollout.cli import main
from tests.support.offline import ROWS


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n\n".join(map(json.dumps, ROWS)))
    return ["--input", str(tmp_path / "in.jsonl"), "--output", str(tmp_path / "out.jsonl")]


@pytest.fixture
def run(server, files):
    return lambda *flags: main(
        ["run", "--server", server.url, *files, "--n", "4", "--max-new-tokens", "12", *flags]
    )
