import contextlib
import os
import subprocess
import sys


def test_a_viewer_removes_the_index_of_a_killed_one_and_no_other(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    (scratch := tmp_path / "scratch").mkdir()
    line = [sys.executable, "-m", "rollout", "view", tmp_path, "--port", "0"]
    with contextlib.ExitStack() as stack:

        def start():
            before = set(scratch.iterdir())
            environment = os.environ | {"TMPDIR": str(scratch)}
            viewer = subprocess.Popen(line, stdout=subprocess.PIPE, env=environment)
            stack.enter_context(viewer)
            stack.callback(viewer.kill)
            assert viewer.stdout.readline()
            (folder,) = set(scratch.iterdir()) - before
            return viewer, folder

        (_, alive), (killed, _) = start(), start()
        killed.kill()
        killed.wait()
        _, newest = start()
        assert set(scratch.iterdir()) == {alive, newest}
