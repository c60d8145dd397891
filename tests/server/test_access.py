"""Keys, and pages of other sites."""

import json
import logging
import os
import socket
import subprocess
import sys

import httpx
import pytest

from rollout import RolloutError, cli
from rollout.cli.terminal import OneLineFormatter
from tests.support.server import Server
from trainer_bridge import RolloutClient, WeightSync

USER, ADMIN = "user-5f1c", "admin-90ae"
OPEN = {"/health", "/health_generate", "/metrics"}
FOR_USERS = """
    /v1/responses /v1/messages /v1/messages/count_tokens
    /generate /vertex_generate /v1/completions /v1/chat/completions /tokenize /encode /classify
    /v1/embeddings /open_session /close_session /parse_function_call /separate_reasoning
    /model_info /server_info /v1/models /v1/loads /get_memory_pool_size /weights_checksum
    /get_weight_version /get_load /detokenize /v1/models/{name}
    /inference/v1/generate /version /get_world_size /weight_info /is_paused /is_sleeping
"""


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def locked(a):
    flags = ("--api-key", USER, "--log-level", "debug", "--log-requests")
    with Server(a.path, *flags, env=os.environ | {"ROLLOUT_ADMIN_API_KEY": ADMIN}) as running:
        yield running
        assert USER not in running.log() and ADMIN not in running.log()


def test_every_route_needs_its_key(locked):
    paths = locked.get("/openapi.json")["paths"]
    assert len(paths) > 40 and paths.keys() >= OPEN | set(FOR_USERS.split())
    for path, methods in paths.items():
        for method in methods:

            def status(headers, method=method, path=path):
                return locked.http.request(method, path, headers=headers, content=b"!").status_code

            for headers in ({}, bearer(USER[:-1]), bearer(ADMIN + "x"), {"authorization": USER}):
                assert status(headers) == (200 if path in OPEN else 401), path
            assert (status(bearer(USER)) != 401) == (path in OPEN or path in FOR_USERS.split())
            assert status(bearer(ADMIN)) != 401
    for alias in ("/flush_cache", "/weights_checker", "/get_weights_by_name"):
        assert locked.http.get(alias, headers=bearer(USER)).status_code == 401
    locked.http.post("/abort_weight_update", headers=bearer(ADMIN)).raise_for_status()


def test_no_reply_shows_a_key(locked):
    refusal = locked.http.post("/interrupt", headers={"authorization": b"Bearer \xff"})
    assert refusal.headers["www-authenticate"] == "Bearer" and "--admin-api-key" in refusal.text
    for route in ("/server_info", "/model_info", "/metrics", "/openapi.json"):
        text = locked.http.get(route, headers=bearer(ADMIN)).raise_for_status().text
        assert USER not in text and ADMIN not in text


def test_the_bridge_sends_its_key(locked, b, monkeypatch):
    with RolloutClient(locked.url) as client, pytest.raises(RolloutError, match="--api-key"):
        client.generate([5])
    monkeypatch.setenv("ROLLOUT_ADMIN_API_KEY", ADMIN)
    with RolloutClient(locked.url, api_key=USER) as client:
        assert client.generate([5], max_new_tokens=3, ignore_eos=True).finish_reason == "length"
        with pytest.raises(RolloutError, match="--admin-api-key"):
            client.interrupt()
    with RolloutClient(locked.url) as client:
        version = WeightSync(client, b.model, transport="tensor").push().weight_version
        assert client.generate([5], max_new_tokens=1).weight_version == version


def test_rollout_run_needs_only_the_plain_key(locked, tmp_path, capsys):
    (prompts := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n')
    command = ["run", "--server", locked.url, "--input", str(prompts), "--max-new-tokens", "2"]
    command += ["--output", str(tmp_path / "out.jsonl")]
    assert cli.main(command) == 1 and "--api-key" in capsys.readouterr().err
    assert cli.main([*command, "--api-key", USER]) == 0
    assert len(list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))) == 8
    assert not any(USER in path.read_text() for path in tmp_path.iterdir())


def test_a_mistake_at_start_up_shows_no_key(tmp_path, capsys):
    (config := tmp_path / "serve.yaml").write_text(f"api_key: {USER}: x\n")
    assert cli.main(["serve", "--config", str(config)]) == 2
    assert cli.main(["serve", "--model-path", "m", "--api-key", f"{USER} x"]) == 2
    with pytest.raises(SystemExit):
        cli.main(["serve", "--apikey", USER])
    for text in (f"api_key: *{USER}", "admin_api_key:"):
        config.write_text(f"model_path: m\n{text}\n")
        assert cli.main(["serve", "--config", str(config)]) == 2
    errors = capsys.readouterr().err
    assert (
        "line 1" in errors and "--apikey" in errors and "not empty" in errors and USER not in errors
    )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", ""])
def test_an_open_address_needs_more_than_an_admin_key(host, capsys):
    assert cli.main(["serve", "--model-path", "m", "--admin-api-key", ADMIN, "--host", host]) == 2
    assert "--allow-unauthenticated" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["serve", "--model-path", "m"], ["view", "."]])
@pytest.mark.parametrize(
    ("flags", "environment", "listens"),
    [
        ([], {}, False),
        ([], {"ROLLOUT_ALLOW_UNAUTHENTICATED": "0"}, False),
        ([], {"ROLLOUT_ALLOW_UNAUTHENTICATED": "1"}, True),
        ([], {"ROLLOUT_API_KEY": USER}, True),
        (["--api-key", USER], {}, True),
        (["--allow-unauthenticated"], {}, True),
    ],
)
def test_a_key_or_a_waiver_opens_an_address(command, flags, environment, listens, tmp_path):
    """The address is reserved for documentation, so binding it fails and nothing is exposed."""
    (tmp_path / "metrics.jsonl").touch()
    line = [sys.executable, "-m", "rollout", *command, "--host", "192.0.2.1", *flags]
    ran = subprocess.run(
        line, env=os.environ | environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert ("cannot listen" if listens else "--allow-unauthenticated") in ran.stderr


def test_a_server_without_a_key_answers_only_to_its_own_names(server, locked):
    paths = [*server.get("/openapi.json")["paths"], "/docs", "/openapi.json"]
    for path in [*paths, "/get_weights_by_name?name=model.norm.weight"]:
        for method in ("GET", "POST"):
            reply = server.http.request(method, path, headers={"host": "rebound.test:30000"})
            assert reply.status_code == 403 and "--allowed-hosts" in reply.text, path
    for host in ("LOCALHOST:1", "[::1]:1", "10.0.0.1", socket.gethostname()):
        assert server.http.get("/health", headers={"host": host}).status_code == 200
    named = bearer(USER) | {"host": "sampler.test"}
    assert locked.http.get("/server_info", headers=named).status_code == 200


def test_a_get_changes_nothing(server):
    before = server.checksum()
    routes = "release_memory_occupation resume_memory_occupation open_session close_session"
    for route in f"{routes} start_profile stop_profile configure_logging".split():
        assert server.http.get(f"/{route}").status_code == 405, route
    for action, status in (("reset_tensors", 400), ("snapshot", 400), ("checksum", 200)):
        assert server.http.get("/weights_checker", params={"action": action}).status_code == status
    assert server.http.get("/flush_cache").status_code == 200
    assert (server.checksum(), server.info()["state"]) == (before, "serving")


def test_the_viewer_asks_a_browser_for_its_key(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    line = [sys.executable, "-m", "rollout", "view", tmp_path, "--port", "0", "--api-key", USER]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, env=environment) as viewer:
        try:
            url = viewer.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
                for path in ("/", "/main.js", "/api/runs"):
                    for wrong in (None, (USER, ""), ("me", ADMIN)):
                        refusal = http.get(path, auth=wrong)
                        assert refusal.status_code == 401
                        assert refusal.headers["www-authenticate"].startswith("Basic ")
                    assert http.get(path, auth=("me", USER)).status_code == 200
                    assert http.get(path, headers=bearer(USER)).status_code == 200
        finally:
            viewer.terminate()


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://other.test"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"referer": "http://other.test/page"},
        {"origin": "http://rebound.test:30000", "host": "rebound.test:30000"},
    ],
)
def test_other_sites_are_refused(server, headers):
    for method, route in (("POST", "/pause_generation"), ("GET", "/flush_cache")):
        reply = server.http.request(method, route, headers=headers)
        assert reply.status_code == 403 and "access-control-allow-origin" not in reply.headers
    assert server.info()["state"] == "serving"


def test_the_servers_own_page_may_call_it(server):
    own = {"origin": server.url, "referer": f"{server.url}/docs", "sec-fetch-site": "same-origin"}
    assert server.http.post("/interrupt", headers=own).status_code == 200


def test_no_log_message_can_forge_a_line():
    record = logging.makeLogRecord({"msg": "%s", "args": ("a\nERROR b\x1b[2J\r\u2028\x9b é",)})
    assert OneLineFormatter().format(record) == r"a\nERROR b\x1b[2J\r\u2028\x9b é"


def test_a_server_without_a_key_can_be_given_more_names(a):
    with Server(a.path, "--allowed-hosts", "Sampler.test") as server:
        for host, status in (("sampler.test:1", 200), ("a.sampler.test", 403)):
            assert server.http.get("/health", headers={"host": host}).status_code == status
