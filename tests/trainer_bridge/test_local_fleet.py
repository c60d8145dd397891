import contextlib
import io
import subprocess
import sys

import httpx
import psutil
import pytest

from rollout import RolloutError
from tests.support.server import has_ended, wait_until
from trainer_bridge import LocalFleet, RolloutClient, WeightSync

FLAGS = ["--threads", "1", "--max-total-tokens", "4096"]


def test_a_failed_start_has_the_server_s_last_words(a):
    with pytest.raises(RolloutError, match=r"did not start.*unrecognized arguments: --nonsense"):
        LocalFleet(2, a.path, ["--nonsense"])
    with pytest.raises(RolloutError, match="not --config"):
        LocalFleet(1, a.path, ["--config", "s.yaml"])


@pytest.mark.slow
def test_a_dead_server_returns_at_its_address(a):
    before = set(psutil.Process().children(True))
    with LocalFleet(1, a.path, FLAGS) as fleet, RolloutClient(fleet.urls) as client:
        first = client.generate([5], sampling_seed=1)
        for process in set(psutil.Process().children()) - before:
            process.kill()
        assert client.generate([5], sampling_seed=1) == first
    assert set(psutil.Process().children(True)) <= before


@pytest.mark.slow
def test_no_process_outlasts_a_killed_trainer(a):
    code = f"import trainer_bridge as t; t.LocalFleet(1, {a.path!r}, {FLAGS}); input('up\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as trainer:
        assert "up\n" in trainer.stdout
        children = psutil.Process(trainer.pid).children(True)
        trainer.kill()
    assert len(children) == 2 and wait_until(lambda: all(map(has_ended, children)))


@pytest.mark.slow
def test_a_restart_is_released_and_catches_up_with_no_request(a, b, monkeypatch):
    def info(url):
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(
                f"{url}/server_info", headers={"x-api-key": fleet.api_key}, trust_env=False
            ).json()
        return {}

    monkeypatch.setattr(sys, "stdout", io.StringIO())
    sys.stdout.close()  # as behind `| head`
    with LocalFleet(2, a.path, FLAGS) as fleet, RolloutClient(fleet.urls) as client:
        WeightSync(client, b.model, "shared", version=7)
        old = info(url := fleet.urls[1])["server_id"]
        with client.released():
            port = url.rpartition(":")[2]
            next(each for each in psutil.Process().children() if port in each.cmdline()).kill()
            wait_until(lambda: info(url).get("server_id", old) != old)
            wait_until(lambda: info(url)["state"] == "released")
        wait_until(lambda: info(url)["weight_version"] == "7")
        assert info(url)["state"] == "serving"


def test_a_fleet_makes_its_own_key_and_shows_it_nowhere(a):
    with LocalFleet(1, a.path, FLAGS) as fleet, RolloutClient(fleet.urls) as client:
        assert httpx.get(f"{fleet.urls[0]}/server_info", trust_env=False).status_code == 401
        assert client.generate([5], max_new_tokens=1).output_ids
        commands = [each.cmdline() for each in psutil.Process().children()]
        assert fleet.api_key not in repr([fleet.urls, commands])
        with RolloutClient(f"{fleet.urls[0]}", api_key=fleet.api_key) as elsewhere:
            assert elsewhere.generate([5], max_new_tokens=1).output_ids
