"""The calls of miles and slime, in their order. `make conformance` runs their own clients."""

import copy

import peft
import pytest

from tests.support.models import gap, logprobs_of
from tests.support.server import finish, pairs
from tests.support.training import adapted
from tests.support.updates import PROMPT

BUCKET = "/update_weights_from_distributed"
ADAPTER = "/load_lora_adapter_from_distributed"


def begin(server, mode):
    server.ok("/pause_generation", mode=mode)
    server.ok("/begin_weight_update", selector="all")


def end(server, version):
    before = server.info()["weight_version"]
    server.ok("/update_weight_version", new_version=version, abort_all_requests=False)
    assert server.info()["weight_version"] == before
    server.ok("/end_weight_update")
    server.ok("/continue_generation")


def second_span(server, running, versions):
    """The ids up to some tokens after the switch, and those tokens' log-probabilities."""
    server.await_tokens()
    server.ok("/interrupt")
    spans = running.result()["meta_info"]["weight_versions"]
    assert [span["version"] for span in spans] == versions
    ids, logprobs = pairs(running.result())
    start = spans[1]["start"]
    return ids[: start + 5], logprobs[start : start + 5]


@pytest.mark.parametrize(
    ("mode", "flushes", "is_exact"),
    [("retract", False, True), ("in_place", True, True), ("in_place", False, False)],
)
def test_frozen_requests_go_on_after_the_end(server, trainer, b, mode, flushes, is_exact):
    running = server.start_endless(PROMPT)
    begin(server, mode)
    assert trainer.send(b.weights, BUCKET, flush_cache=flushes, weight_version="1").is_success
    end(server, "1")
    ids, logprobs = second_span(server, running, ["a", "1"])
    assert (gap(logprobs, logprobs_of(b.model, PROMPT, ids)[-5:]) < 1e-3) == is_exact


def test_outside_a_pause_the_end_interrupts_and_an_abort_drops_the_label(server, trainer, b):
    running = server.start_endless(PROMPT)
    for last, version in (("/abort_weight_update", "a"), ("/end_weight_update", "1")):
        server.ok("/begin_weight_update")
        trainer.send(b.weights, BUCKET)
        server.ok("/update_weight_version", new_version="1", abort_all_requests=False)
        assert not running.done()
        server.ok(last)
        assert server.info()["weight_version"] == version
    assert finish(running.result()) == "abort"


def send_adapter(trainer, model, **changes):
    tensors = peft.get_peft_model_state_dict(model)
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "target_modules": "all-linear"}
    return trainer.send(tensors, ADAPTER, lora_name="m", config_dict=config | changes)


def test_an_adapter_is_replaced_with_its_version_under_the_requests_that_use_it(server, trainer, a):
    old, new = adapted(a.model), adapted(a.model)
    begin(server, "retract")
    assert send_adapter(trainer, old).is_success
    end(server, "1")
    running = server.start_endless(PROMPT, {"lora_path": "m"})
    begin(server, "in_place")
    server.ok("/unload_lora_adapter", lora_name="m")
    held = server.start_held(PROMPT, {"lora_path": "m"}, max_new_tokens=4)
    assert "use_dora" in send_adapter(trainer, new, use_dora=True).text  # and the group lives on
    assert send_adapter(trainer, new).is_success
    end(server, "2")
    ids, logprobs = pairs(held.result())
    assert gap(logprobs, logprobs_of(new, PROMPT, ids)) < 1e-3
    ids, logprobs = second_span(server, running, ["1", "2"])
    assert gap(logprobs, logprobs_of(new, PROMPT, ids)[-5:]) < 1e-3

    begin(server, "retract")
    send_adapter(trainer, old)
    server.ok("/abort_weight_update")
    server.ok("/continue_generation")
    for model, expected in (("anything:m", new), ("m", new), ("anything", a.model)):
        body = {"model": model, "prompt": PROMPT, "logprobs": 0, "return_token_ids": True}
        (choice,) = server.ok("/v1/completions", **body)["choices"]
        theirs = logprobs_of(expected, PROMPT, choice["token_ids"])
        assert gap(choice["logprobs"]["token_logprobs"], theirs) < 1e-3
    assert server.get("/v1/models/m")["parent"] == server.get(f"/v1/models/{a.path}")["id"]
    server.ok("/unload_lora_adapter", lora_name="m")
    assert "no adapter 'm'" in server.post("/v1/completions", model="x:m", prompt=[5]).text
    assert server.http.get("/v1/models/m").status_code == 404


def test_the_checker_finds_a_tensor_that_a_push_missed(server, a):
    def check(action, **more):
        return server.post("/weights_checker", action=action, **more)

    before = check("checksum").json()
    assert before["checksum"] == server.checksum()
    assert before["ranks"][0]["checksums"].keys() == a.weights.keys()
    assert check("snapshot").is_success
    assert check("reset_tensors", skip_tensor_list=["embed"]).is_success
    after = check("checksum").json()
    same = before["ranks"][0]["checksums"].items() & after["ranks"][0]["checksums"].items()
    assert [name for name, _ in same] == ["model.embed_tokens.weight"]
    assert after["weight_version"] == "a"
    weights = copy.copy(a.weights)
    del weights["model.norm.weight"]
    server.upload(weights, partial=True)
    assert check("compare").json()["message"].endswith("snapshot: 'model.norm.weight'")
    assert check("compare", skip_tensor_list=["model.norm"]).is_success
    server.upload(a.weights)
    assert check("compare").is_success


def test_routers_find_the_load_and_the_workers(server):
    running = server.start_endless(PROMPT, {"rid": "lora::1"})
    server.ok("/pause_generation", mode="in_place")
    held = server.start_held([5] * 9, {"rid": "other::1"}, max_new_tokens=1)
    (load,) = server.get("/v1/loads")["loads"]
    tokens = load["num_used_tokens"] + 9
    assert load["num_total_tokens"] == tokens > 70
    assert server.get("/get_load") == [
        {"dp_rank": 0, "num_reqs": 2, "num_waiting_reqs": 1, "num_tokens": tokens}
    ]
    server.ok("/abort_request", rid="lora::", prefix=True)
    server.ok("/continue_generation")
    assert finish(running.result()) == "abort" != finish(held.result())
    server.http.post("/add_worker", params={"url": "http://me:1"}).raise_for_status()
    assert server.get("/list_workers") == {"urls": ["http://me:1"]}
    server.http.post("/remove_worker", params={"url": "http://me:1"}).raise_for_status()
    assert server.get("/list_workers") == {"urls": [server.url]}


@pytest.mark.parametrize("route", ["/pull_weights", "/post_process_weights"])
def test_routes_that_we_lack_say_what_to_use(server, route):
    response = server.post(route)
    assert response.status_code == 400 and "_weight" in response.json()["message"].partition(":")[2]
