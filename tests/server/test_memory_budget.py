"""Calls that are each within their limits cannot exhaust memory together."""

import json
import socket

import psutil
import pytest

from tests.support.server import ENDLESS, Server, background, finish, wait_until

BUDGET = 64 * 2**20
LONG = [299] * 60000  # about 10 MB once it waits as objects in two processes


@pytest.fixture(scope="module")
def _tight(a):
    with Server(a.path, "--max-pending-bytes", str(BUDGET)) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def tight(_tight, a):
    _tight.reset(a.path)
    return _tight


def is_overloaded(reply):
    has_cause = "--max-pending-bytes" in reply.text and "retry-after" in reply.headers
    return reply.status_code == 503 and has_cause


def resident(server):
    return psutil.Process(server.process.pid).memory_info().rss + server.worker.memory_info().rss


def test_held_prompts_stay_within_the_budget_and_control_gets_through(tight, b):
    tight.ok("/pause_generation")
    before, body = resident(tight), json.dumps(tight.body(LONG, max_new_tokens=1))
    calls = [background.submit(tight.http.post, "/generate", content=body) for _ in range(60)]
    wait_until(lambda: tight.info()["num_held_reqs"] + sum(x.done() for x in calls) == len(calls))
    assert resident(tight) - before < BUDGET
    assert 0 < (held := tight.info()["num_held_reqs"]) < 10
    tight.ok("/update_weights", model_path=b.path)
    tight.ok("/abort_request", abort_all=True, padding=" " * 2**20)
    replies = [call.result() for call in calls]
    assert sum(map(is_overloaded, replies)) == len(calls) - held
    assert [finish(x.json()) for x in replies if x.is_success] == ["abort"] * held


def test_half_sent_bodies_count_until_their_clients_leave(tight):
    def probe():
        return tight.post("/tokenize", prompt="a" * 2**15)

    head = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 60000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", tight.port)) as client:
        client.sendall(head)
        assert probe().is_success  # what is only declared holds nothing
        client.sendall(b" " * (BUDGET // 2))
        wait_until(lambda: is_overloaded(probe()) or client.sendall(b" " * 2**20))
        tight.ok("/interrupt")
    wait_until(lambda: probe().is_success)


def test_long_texts_take_turns_and_none_is_refused(tight):
    calls = [background.submit(tight.ok, "/tokenize", prompt="a" * 50000) for _ in range(24)]
    assert {call.result()["count"] for call in calls} == {50001}


def test_a_reply_outgrows_the_budget_only_if_it_is_alone(tight):
    body = tight.body([5], {"top_logprobs_num": 300}, max_new_tokens=420, ignore_eos=True, n=8)
    other = background.submit(tight.post, "/generate", **tight.body([6], **ENDLESS))
    tight.await_tokens()
    replies = [tight.post("/generate", **body)]
    tight.ok("/abort_request", abort_all=True)
    assert any(map(is_overloaded, [*replies, other.result()]))
    with tight.http.stream("POST", "/generate", json=body) as reply:
        assert reply.status_code == 200


def test_sessions_count_until_they_are_closed(tight):
    def turn(session, **params):
        body = tight.body(
            [5] * 500, {"session_params": {"id": session}}, max_new_tokens=0, **params
        )
        return tight.post("/generate", **body)

    sessions = [tight.ok("/open_session") for _ in range(5)]
    assert [turn(session, n=64).status_code for session in sessions] == [200] * 4 + [503]
    for session in sessions[:4]:
        tight.ok("/close_session", session_id=session)
    assert turn(sessions[4]).is_success
    tight.ok("/close_session", session_id=sessions[4])
