"""How a server ends: by a drain, or because its engine has failed."""

import socket
import subprocess
import sys

import psutil
import pytest

from tests.support.group import free_port
from tests.support.models import EOS
from tests.support.server import Server, background, finish, has_ended, pairs, wait_until
from trainer_bridge import RolloutClient

HOOKS = [f"{name}=tests.server.hooks:{name}" for name in ("gate", "stall", "break_the_step")]
SEEDED = {"sampling_seed": 3, "ignore_eos": True}


def terminate(server):
    """As systemd does it: to every process."""
    for process in (server.worker, server.process):
        process.terminate()


def test_a_drain_finishes_what_runs_and_refuses_the_rest(a, b, tmp_path):
    with Server(a.path, "--drain-timeout", "100", "--logit-processors", *HOOKS) as server:
        gate = {"file": str(tmp_path / "open"), "stop": EOS}
        running = server.start_endless(
            [5], {"custom_logit_processor": "gate"}, custom_params=gate, ignore_eos=False,
            logit_bias={2: -100},
        )  # fmt: skip
        update = background.submit(server.post, "/update_weights_from_disk", model_path=b.path)

        def find_a_held_one():  # the update holds new requests while it waits for the running one
            call = background.submit(server.post, "/generate", **server.body([6], max_new_tokens=1))
            wait_until(lambda: call.done() or server.info()["num_held_reqs"])
            return not call.done() and call

        held = wait_until(find_a_held_one)
        terminate(server)
        assert held.result().status_code == 503 and "shutting down" in held.result().text
        terminate(server)
        assert server.info()["state"] == "draining"
        assert server.http.get("/health").status_code == 503
        assert server.post("/generate", **server.body([5])).status_code == 503
        assert server.post("/generate", stream=True, **server.body([5])).status_code == 503
        assert not running.done()

        (tmp_path / "open").touch()
        assert finish(running.result()) == "stop"
        assert running.result()["meta_info"]["weight_version"] == "0"
        assert update.result().status_code in (200, 503)
        assert server.process.wait() == 0 and has_ended(server.worker)
        assert "Traceback" not in server.log()


def test_frozen_requests_end_at_once_and_a_half_sent_upload_gets_a_503(a):
    with Server(a.path, "--drain-timeout", "1000") as server:
        frozen = server.start_endless([5], **SEEDED)
        server.ok("/pause_generation", mode="in_place")
        upload = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        head = "POST /update_weights HTTP/1.1\r\nhost: localhost\r\ncontent-length: 99\r\n"
        upload.sendall(f"{head}content-type: application/octet-stream\r\n\r\nhalf".encode())
        wait_until(lambda: server.info()["weight_update"])
        terminate(server)
        assert finish(frozen.result()) == "abort" and len(frozen.result()["output_ids"]) >= 20
        with upload:
            assert upload.recv(4096).startswith(b"HTTP/1.1 503")
        assert server.process.wait() == 0 and "Traceback" not in server.log()


def test_a_stuck_engine_does_not_hold_up_the_drain(a):
    with Server(a.path, "--drain-timeout", "0") as server:
        waiter = server.start_endless([5])
        server.worker.suspend()
        server.process.terminate()
        with pytest.raises(AssertionError, match="503"):
            waiter.result()
        assert server.process.wait() == 0 and has_ended(server.worker)


def test_what_outlasts_the_drain_goes_on_elsewhere_and_loses_nothing(a, server):
    expected = pairs(server.generate([5], max_new_tokens=6000, **SEEDED))
    with (
        Server(a.path, "--drain-timeout", "0.3") as leaving,
        RolloutClient([leaving.url, server.url], timeout=1) as client,
    ):
        client.tokenize("so that both are known to answer")
        sample = background.submit(client.generate, [5], max_new_tokens=6000, **SEEDED)
        leaving.await_tokens()
        terminate(leaving)
        assert leaving.process.wait() == 0
        assert (sample.result().output_ids, sample.result().logprobs) == expected
        assert sorted(set(sample.result().versions)) == ["0", "a"]


@pytest.mark.slow
def test_every_node_works_through_a_drain_and_exits_with_0(a):
    layout = ["--tp-size", "2", "--nnodes", "2", "--dist-init-addr", f"127.0.0.1:{free_port()}"]
    layout += ["--drain-timeout", "100"]
    command = [sys.executable, "-m", "rollout", "serve", "--model-path", a.path, "--threads", "1"]
    with subprocess.Popen([*command, *layout, "--node-rank", "1"]) as other:
        try:
            with Server(a.path, *layout) as server:
                running = server.start_endless([5], {"rid": "last"})
                for process in psutil.Process(other.pid).children():
                    process.terminate()
                other.terminate()
                terminate(server)
                wait_until(lambda: server.info()["state"] == "draining")
                server.await_tokens(100)
                server.post("/abort_request", rid="last")
                assert finish(running.result()) == "abort"
                assert (server.process.wait(), other.wait()) == (0, 0)
        finally:
            other.kill()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("kill", "signal 9"), ("stall", "stuck"), ("break_the_step", "exited with status 1")],
)
@pytest.mark.slow
def test_a_failed_engine_fails_its_waiters_and_the_server(a, fault, cause):
    def call(hook, **params):
        fields = {"custom_logit_processor": hook}
        body = server.body([5], fields, custom_params=params, max_new_tokens=4, ignore_eos=True)
        return server.post("/generate", **body)

    with Server(a.path, "--watchdog-timeout", "3", "--logit-processors", *HOOKS) as server:
        if fault == "stall":  # neither slow steps nor a long pause are faults
            assert call("stall", seconds=1).status_code == 200
            server.ok("/pause_generation")
            with pytest.raises(TimeoutError):
                server.start_held([5]).result(timeout=4)
            assert server.http.get("/health").status_code == 200
            server.ok("/continue_generation")
        waiter = server.start_endless([5])
        if fault == "kill":
            server.worker.kill()
        else:
            assert call(fault, seconds=1000).status_code == 503
        with pytest.raises(AssertionError, match=cause):
            waiter.result()
        assert server.process.wait() == 1 and has_ended(server.worker)
