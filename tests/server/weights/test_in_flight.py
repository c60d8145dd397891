"""Every source with every way to treat requests in flight, paused and not."""

import threading

import pytest
import torch

from tests.support.models import gap, logprobs_of
from tests.support.server import background, finish, pairs, wait_until
from tests.support.updates import PROBE, PROMPT

SOURCES = ["disk", "tensor", "distributed"]


@torch.no_grad()
def check_tokens(reply, a, b, kept_kv):
    """Rescore the tokens around the switch, each under the version that it names."""
    (ids, logprobs), spans = pairs(reply), reply["meta_info"]["weight_versions"]
    cut = spans[0]["end"]
    assert spans == [
        {"version": "a", "start": 0, "end": cut},
        {"version": "b", "start": cut, "end": len(ids)},
    ]
    new = ids[cut : cut + 20]
    assert gap(logprobs[:cut], logprobs_of(a.model, PROMPT, ids[:cut])) < 1e-3
    expected = logprobs_of(b.model, PROMPT + ids[:cut], new)
    if kept_kv:
        old = a.model(torch.tensor([PROMPT + ids[: cut - 1]]), use_cache=True).past_key_values
        logits = b.model(torch.tensor([[ids[cut - 1], *new[:-1]]]), past_key_values=old).logits[0]
        expected = logits.log_softmax(-1)[range(len(new)), new].tolist()
    assert gap(logprobs[cut : cut + 20], expected) < 1e-3


def await_holding(server):
    """Wait until a `wait` update holds new requests back, and return one that it holds."""
    while True:
        late = background.submit(server.generate, PROMPT, **PROBE)
        wait_until(lambda late=late: late.done() or server.info()["num_held_reqs"])
        if not late.done():
            return late


@pytest.mark.parametrize("pause", [None, "abort", "retract", "in_place"])
@pytest.mark.parametrize("in_flight", ["abort", "recompute", "keep", "wait"])
@pytest.mark.parametrize("source", SOURCES)
def test_our_route(server, server_b, serving, push_b, a, b, source, in_flight, pause):
    running, held = server.start_endless(PROMPT, {"rid": "long"}), None
    if pause:
        server.ok("/pause_generation", mode=pause)
        held = server.start_held(PROMPT, **PROBE)
    update = background.submit(push_b, source, in_flight=in_flight, weight_version="b")
    if in_flight == "wait" and not pause:
        held = await_holding(server)
        assert not update.done() and server.info()["weight_version"] == "a"
        server.ok("/abort_request", rid="long")

    response, is_frozen = update.result(), pause in ("retract", "in_place")
    assert server.info()["state"] == ("paused" if pause else "serving")
    server.ok("/continue_generation")
    if in_flight == "wait" and is_frozen:
        assert response.status_code == 409 and serving() == "A"
        return
    interrupted = int(in_flight == "abort" and pause != "abort")
    assert response.json()["num_interrupted_requests"] == interrupted
    assert response.json()["weight_version"] == "b" and serving() == "B"
    if held:
        assert pairs(held.result()) == pairs(server_b.generate(PROMPT, **PROBE))
    if in_flight in ("abort", "wait") or pause == "abort":
        assert [span["version"] for span in running.result()["meta_info"]["weight_versions"]] == [
            "a"
        ]
        return
    server.await_tokens()
    server.ok("/interrupt")
    check_tokens(running.result(), a, b, kept_kv=in_flight == "keep" and pause != "retract")


@pytest.mark.parametrize(
    ("pause", "options", "outcome"),
    [
        (None, {"abort_all_requests": True}, "aborted"),
        (None, {}, "waited"),
        ("abort", {"abort_all_requests": True}, "aborted"),
        ("in_place", {"abort_all_requests": True}, "aborted"),
        ("retract", {"flush_cache": False}, "recomputed"),
        ("in_place", {}, "recomputed"),
        ("in_place", {"flush_cache": False}, "kept"),
    ],
)
@pytest.mark.parametrize("source", SOURCES)
def test_sglangs_routes(server, serving, push_b, a, b, source, pause, options, outcome):
    running, held = server.start_endless(PROMPT, {"rid": "long"}), None
    if pause:
        server.ok("/pause_generation", mode=pause)
        held = server.start_held(PROMPT, **PROBE)
    update = background.submit(push_b, source, sglang=True, weight_version="b", **options)
    if outcome == "waited":
        held = await_holding(server)
        server.ok("/abort_request", rid="long")
    assert update.result().json()["success"]
    has_switched = source == "disk" or not pause
    assert server.get("/get_weight_version") == {"weight_version": "b" if has_switched else "a"}
    server.ok("/continue_generation")
    assert serving() == "B"
    if held:
        assert (finish(held.result()), held.result()["meta_info"]["weight_version"]) == (
            "length",
            "b",
        )
    if outcome in ("aborted", "waited"):
        assert running.result()["meta_info"]["weight_version"] == "a"
        return
    server.await_tokens()
    server.ok("/interrupt")
    check_tokens(running.result(), a, b, kept_kv=outcome == "kept")


def test_allow_interrupt_ends_requests_as_length(server, push_b):
    running = server.start_endless(PROMPT)
    assert push_b("disk", sglang=True, allow_interrupt=True).json()["num_paused_requests"] == 1
    assert finish(running.result()) == "length"


def test_old_kv_is_never_a_cache_hit_even_if_its_request_ends_later(server, server_b, push_b):
    running = server.start_endless(PROMPT)
    push_b("disk", in_flight="keep", weight_version="a")  # the label does not even change
    server.await_tokens(40)
    server.ok("/interrupt")
    prompt = PROMPT + running.result()["output_ids"]
    reply = server.generate(prompt, **PROBE)
    assert reply["meta_info"]["cached_tokens"] == 0
    assert pairs(reply) == pairs(server_b.generate(prompt, **PROBE))


@pytest.mark.slow
def test_clients_that_resend_at_once_through_a_hundred_updates(server, a, b):
    done = threading.Event()

    def client(number):
        replies = []
        while not done.is_set():
            prompt = PROMPT + (replies[-1][1]["output_ids"][:20] if replies else [number])
            replies.append((prompt, server.generate(prompt, max_new_tokens=9000, ignore_eos=True)))
        return replies

    before = server.info()["totals"]["output_tokens"]
    clients, interrupted = [background.submit(client, number) for number in range(16)], 0
    for step in range(100):
        name, path = [("b", b.path), ("a", a.path)][step % 2]
        outcome = server.ok("/update_weights", model_path=path, weight_version=f"{name}{step}")
        interrupted += outcome["num_interrupted_requests"]
        server.http.get("/flush_cache")
    done.set()
    while not all(each.done() for each in clients):
        interrupted += server.ok("/interrupt")["num_interrupted_requests"]

    replies = [reply for each in clients for reply in each.result()]
    assert len(replies) == interrupted > 100
    made = server.info()["totals"]["output_tokens"] - before
    assert sum(len(reply["output_ids"]) for _, reply in replies) == made
    assert server.info()["kv_pages"]["in_use"] == 0
    for prompt, reply in replies[::10]:
        oracle = {"a": a, "b": b}[reply["meta_info"]["weight_version"][0]]
        (ids, logprobs) = pairs(reply)
        assert gap(logprobs, logprobs_of(oracle.model, prompt, ids)) < 1e-3
