"""The life of a request: forms, refusals, ids, interrupts and lost clients."""

import json
import socket

import pytest

from tests.support.models import BOS, VOCAB, gap, logprobs_of, random_ids, tokenizer
from tests.support.server import ENDLESS, finish, pairs, wait_until

PROMPT = random_ids(40)
SHORT = {"max_new_tokens": 5, "ignore_eos": True, "sampling_seed": 1}


def test_messages_templated_text_and_ids_are_one_prompt(server):
    messages = [{"role": "user", "content": "answer 世界"}]
    text = tokenizer().apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer().encode(text, add_special_tokens=False)
    assert ids.count(BOS) == 1
    assert server.ok("/tokenize", messages=messages)["tokens"] == ids
    reply = server.generate(text, {"return_prompt_token_ids": True}, **SHORT)
    assert reply["prompt_token_ids"] == ids
    assert pairs(reply) == pairs(server.generate(ids, **SHORT))
    assert server.ok("/tokenize", prompt="plain")["tokens"] == tokenizer().encode("plain")


def test_a_batch_is_one_flat_list_prompt_by_prompt(server):
    params = [SHORT | {"n": 2}, SHORT | {"n": 2, "max_new_tokens": 3}]
    body = {"text": ["a", "long"], "sampling_params": params, "return_logprob": [True, False]}
    metas = [reply["meta_info"] for reply in server.ok("/generate", **body, rid="r")]
    shapes = [(m["id"], m["prompt_tokens"], m["completion_tokens"]) for m in metas]
    assert shapes == [("r_0", 2, 5), ("r_1", 2, 5), ("r_2", 5, 3), ("r_3", 5, 3)]
    assert ["output_token_logprobs" in meta for meta in metas] == [True, True, False, False]
    assert isinstance(server.generate([[5]], **SHORT), list)


def test_what_trainers_send_is_accepted(server):
    params = {
        "top_k": 10**8,
        "stop": None,
        "stop_token_ids": [],
        "spaces_between_special_tokens": False,
    }
    fields = {"image_data": [], "lora_path": None, "stream": False, "unknown": False, "priority": 1}
    assert finish(server.generate(PROMPT, fields, **params, **SHORT)) == "length"


BAD_PARAMS = [
    ("temperature", -1),
    ("top_p", 0),
    ("top_k", 0),
    ("top_k", "5"),
    ("min_p", 2),
    ("n", 0),
    ("max_new_tokens", -1),
    ("max_new_tokens", 10**6),
    ("min_new_tokens", 129),
    ("repetition_penalty", 0),
    ("presence_penalty", 3),
    ("sampling_seed", 2**64),
    ("stop", ["x"] * 33),
    ("stop_regex", "("),
    ("stop_token_ids", [VOCAB]),
    ("logit_bias", {str(VOCAB): 1}),
    ("logit_bias", {"x": 1}),
    ("json_schema", "{"),
    ("regex", "("),
    ("ebnf", "root ::= missing"),
    ("beam_width", 4),
    ("temprature", 1),
]
BAD_FIELDS = [
    ("input_ids", []),
    ("input_ids", [VOCAB]),
    ("input_ids", [-1]),
    ("input_ids", [2**70]),
    ("input_ids", [[1], 2]),
    ("input_ids", [[1], []]),
    ("input_ids", [1] * 65536),
    ("input_ids", None),
    ("text", "both"),
    ("rid", ["a", "b"]),
    ("resumed_tokens", 41),
    ("logprob_start_len", 41),
    ("top_logprobs_num", VOCAB + 1),
    ("token_ids_logprob", [VOCAB]),
    ("image_data", "abc"),
    ("lora_path", "adapter"),
    ("sampling_params", 5),
]


def test_a_bad_request_names_its_field_and_disturbs_no_other(server, a):
    bystander = server.start_endless(PROMPT)
    cases = [(name, {"sampling_params": {name: value}}) for name, value in BAD_PARAMS]
    for name, change in cases + [(name, {name: value}) for name, value in BAD_FIELDS]:
        response = server.post("/generate", **server.body(PROMPT) | change)
        assert response.status_code == 400, name
        assert name in response.json()["error"]["message"]
    for content in (b"{", b"[]", b"\xff", b'{"text": "\\ud800"}', b"[" * 100000, b'{"text": ""}'):
        assert server.http.post("/generate", content=content).status_code == 400
    assert server.ok("/interrupt") == {"num_interrupted_requests": 1}
    ids, logprobs = pairs(bystander.result())
    assert gap(logprobs[:500], logprobs_of(a.model, PROMPT, ids[:500])) < 1e-3


def test_an_interrupted_sample_resumes_exactly(server):
    params = {"sampling_seed": 9, "ignore_eos": True, "frequency_penalty": 0.1}
    running = server.start_endless(PROMPT, **params)
    server.ok("/interrupt")
    (ids, logprobs) = pairs(running.result())
    meta = running.result()["meta_info"]
    assert ids == running.result()["output_ids"]
    assert len(ids) == meta["completion_tokens"] == meta["weight_versions"][-1]["end"]
    reason = meta["finish_reason"]
    assert reason["type"] == "abort" and not reason["message"].startswith("Abort before prefill")
    rest = pairs(server.generate(PROMPT + ids, {"resumed_tokens": len(ids)}, **params))
    unbroken = server.generate(PROMPT, max_new_tokens=len(ids) + 128, **params)
    assert (ids + rest[0], logprobs + rest[1]) == pairs(unbroken)


def test_held_requests_survive_interrupts_but_not_aborts(server):
    assert server.ok("/interrupt", pause=True) == {"num_interrupted_requests": 0}
    kept, doomed = (server.start_held(PROMPT, {"rid": rid}, **SHORT) for rid in ("ab", "a"))
    assert server.http.post("/interrupt").json() == {"num_interrupted_requests": 0}
    server.ok("/flush_cache")
    server.ok("/abort_request", rid="a")
    empty = doomed.result()
    assert (pairs(empty), empty["text"], finish(empty)) == (([], []), "", "abort")
    assert empty["meta_info"]["weight_version"] == "a"
    assert not kept.done()
    server.ok("/continue_generation")
    assert finish(kept.result()) == "length"


def test_ids_are_exact_and_unique_while_live(server):
    group = server.start_endless(PROMPT, {"rid": "group"}, n=2)
    duplicate = server.post("/generate", **server.body(PROMPT, {"rid": "group_1"}))
    assert duplicate.status_code == 400 and "Duplicate request ID" in duplicate.text
    for rid in ("", "gro", "unknown"):
        server.ok("/abort_request", rid=rid)
    assert server.get("/v1/loads")["loads"][0]["num_reqs"] == 2
    server.ok("/abort_request", rid="group")
    assert [finish(reply) for reply in group.result()] == ["abort", "abort"]


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_frees_its_pages_and_its_id(server, stream, paused):
    body = json.dumps(server.body(PROMPT, {"rid": "same", "stream": stream}, **ENDLESS))
    gauge, before = "num_held_reqs" if paused else "num_used_tokens", server.info()["totals"]
    server.ok("/interrupt", pause=paused)
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_until(lambda: server.info()[gauge])
    wait_until(lambda: not server.info()[gauge])
    assert server.info()["totals"]["output_tokens"] - before["output_tokens"] < 60000
    server.ok("/continue_generation")
    assert finish(server.generate(PROMPT, {"rid": "same"}, **SHORT)) == "length"


def test_the_cache_serves_repeats_until_it_is_flushed(server):
    def cached():
        return server.generate(PROMPT, **SHORT)["meta_info"]["cached_tokens"]

    assert (cached(), cached()) == (0, 32)
    running = server.start_endless([5])
    assert server.http.get("/flush_cache?timeout=0.05").status_code == 400
    server.ok("/interrupt")
    running.result()
    assert server.http.get("/flush_cache").status_code == 200
    assert cached() == 0
