import runpy
from pathlib import Path


def test_the_tool_episode_is_rescored_by_transformers(server, a, capsys):
    server.ok("/update_weight_version", new_version="0")
    example = runpy.run_path(str(Path(__file__).parents[4] / "examples/tool_episode.py"))
    example["main"](server.url, a.path)
    *samples, verdict = capsys.readouterr().out.splitlines()
    assert len(samples) == 4 and float(verdict.split()[-1]) < 1e-3
