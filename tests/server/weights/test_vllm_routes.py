"""vLLM's routes and fields, against transformers' values."""

import json

import pytest
import torch

from tests.support.models import gap, logprobs_of
from tests.support.server import Server, background, wait_until
from tests.support.training import adapted
from tests.support.updates import PROMPT, assert_refused

GENERATE = "/inference/v1/generate"
ASK = [{"role": "user", "content": "Hi"}]


def generate(server, outer=None, **params):
    params = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0, "seed": 1} | params
    return server.ok(GENERATE, token_ids=PROMPT, sampling_params=params, **outer or {})


def pairs(choice):
    return choice["token_ids"], [entry["logprob"] for entry in choice["logprobs"]["content"]]


@torch.no_grad()
def table(model, ids, temperature=1.0, top_k=None):
    """Each position's log-probabilities of the next token."""
    logits = model(torch.tensor([ids])).logits[0] / temperature
    if top_k:
        logits[logits < logits.topk(top_k).values[:, -1:]] = -torch.inf
    return logits.log_softmax(-1)


def start_endless(server):
    running = background.submit(generate, server, max_tokens=None)
    server.await_tokens()
    return running


def test_token_ids_come_with_the_distribution_that_was_sampled(server, a):
    reply = generate(server, n=2, temperature=0.7, top_k=4, logprobs=2, prompt_logprobs=3)
    assert len(reply["choices"]) == 2 and reply["usage"]["completion_tokens"] == 12
    for choice in reply["choices"]:
        ids, logprobs = pairs(choice)
        expected = table(a.model, PROMPT + ids, 0.7, 4)[len(PROMPT) - 1 : -1]
        assert gap(logprobs, expected[range(6), ids].tolist()) < 1e-3
        assert choice["weight_versions"] == [{"version": "a", "start": 0, "end": 6}]
        for token, entry, row in zip(ids, choice["logprobs"]["content"], expected, strict=True):
            assert (entry["token_id"], entry["token"]) == (token, f"token_id:{token}")
            top = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
            assert top.keys() == {token, *row.topk(2).indices.tolist()}
            assert gap(list(top.values()), row[list(top)].tolist()) < 1e-3
    first, *scored = reply["prompt_logprobs"]
    assert first is None
    for token, entries, row in zip(PROMPT[1:], scored, table(a.model, PROMPT[:-1]), strict=True):
        assert next(iter(entries)) == str(token)
        by_rank = sorted(entries, key=lambda key: entries[key]["rank"])
        assert list(map(int, by_rank[:3])) == row.topk(3).indices.tolist()
        assert abs(entries[str(token)]["logprob"] - row[token]) < 1e-3


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = {"token_ids": PROMPT, "stream": True, "sampling_params": {"max_tokens": 6, "seed": 1}}
    *events, last = server.post(GENERATE, **body).text.strip().split("\n\n")
    ids = [k for x in events for k in json.loads(x[6:])["choices"][0]["token_ids"]]
    assert (
        last == "data: [DONE]"
        and ids == generate(server, ignore_eos=False)["choices"][0]["token_ids"]
    )


@pytest.mark.parametrize(
    ("outer", "params", "cause"),
    [
        ({"model": "an-evicted-adapter"}, {}, "neither"),
        ({"features": {"mm_hashes": {}}}, {}, "content_parts"),
        ({"output_mode": "text"}, {}, "output_mode"),
        ({}, {"bad_words": ["a"]}, "bad_words"),
        ({}, {"allowed_token_ids": [5]}, "allowed_token_ids"),
        ({}, {"logprobs": -1}, "logprobs"),
        ({}, {"structured_outputs": {"regex": "a", "choice": ["b"]}}, "one kind"),
    ],
)
def test_what_would_not_be_applied_is_refused(server, outer, params, cause):
    assert_refused(server.post(GENERATE, token_ids=PROMPT, sampling_params=params, **outer), cause)


def test_the_fields_on_openai_s_routes(server, a):
    ours = {"return_token_ids": True, "return_tokens_as_token_ids": True, "top_k": 0}
    body = {"prompt": PROMPT, "logprobs": 0, "prompt_logprobs": 0, "min_tokens": 16}
    (choice,) = server.ok("/v1/completions", **ours | body)["choices"]
    names = [f"token_id:{token}" for token in choice["token_ids"]]
    assert (
        choice["logprobs"]["tokens"]
        == names
        == [min(x) for x in choice["logprobs"]["top_logprobs"]]
    )
    found = [
        x[str(k)]["logprob"] for k, x in zip(PROMPT[1:], choice["prompt_logprobs"][1:], strict=True)
    ]
    assert gap(found, logprobs_of(a.model, PROMPT[:1], PROMPT[1:])) < 1e-3
    body = {
        "messages": ASK,
        "logprobs": True,
        "structured_outputs": {"choice": ["<a.b>\n", "c|東"]},
    }
    reply = server.ok("/v1/chat/completions", **ours | body)
    assert reply["choices"][0]["message"]["content"] in ("<a.b>\n", "c|東")
    tokens = server.ok("/tokenize", messages=ASK, return_token_strs=True)
    assert reply["prompt_token_ids"] == tokens["tokens"] and tokens["token_strs"][0] == "<s>"
    texts = server.ok("/detokenize", tokens=tokens["tokens"])
    assert texts["prompt"].startswith("<s>user: Hi") and texts["text"].startswith("user: Hi")


def test_vllm_s_flags(a):
    flags = "--return-tokens-as-token-ids", "--return-sampling-mask"
    with Server(a.path, *flags, "--logprobs-mode", "processed_logprobs") as server:
        (choice,) = generate(server, top_k=3)["choices"]
        rows = table(a.model, PROMPT + choice["token_ids"], top_k=3)[len(PROMPT) - 1 : -1]
        assert list(map(set, choice["sampling_mask"])) == [
            set(x.topk(3).indices.tolist()) for x in rows
        ]
        body = {"prompt": PROMPT, "max_tokens": 6, "ignore_eos": True, "seed": 1, "logprobs": 0}
        (plain,) = server.ok("/v1/completions", **body, top_k=3)["choices"]
        assert gap(plain["logprobs"]["token_logprobs"], pairs(choice)[1]) < 1e-5
        config = server.get("/server_info?config_format=json")["vllm_config"]
        assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
        assert server.get("/get_world_size") == {"world_size": 1}


@pytest.mark.parametrize("query", ["mode=keep&clear_cache=false", "mode=keep"])
@pytest.mark.parametrize("in_a_transaction", [False, True])
def test_a_sample_goes_on_exactly_under_the_new_weights(server, a, b, query, in_a_transaction):
    running = start_endless(server)
    server.ok(f"/pause?{query}")
    assert server.get("/is_paused") == {"is_paused": True}
    if in_a_transaction:
        server.ok("/start_weight_update")
        server.ok("/update_weights", update_info={"weight_dir": b.path})
        assert server.get("/weight_info") == {"weight_version": "a"}
        server.ok("/finish_weight_update", weight_version="b")
    else:
        server.ok("/update_weights", weight_dir=b.path)
    server.ok("/resume")
    server.await_tokens()
    server.ok("/abort_requests")
    (choice,) = running.result()["choices"]
    (ids, logprobs), (old, new) = pairs(choice), choice["weight_versions"]
    cut = old["end"]
    assert (old["version"], new["version"]) == ("a", server.info()["weight_version"])
    assert gap(logprobs[:cut], logprobs_of(a.model, PROMPT, ids[:cut])) < 1e-3
    later = logprobs_of(b.model, PROMPT + ids[:cut], ids[cut : cut + 20])
    assert gap(logprobs[cut : cut + 20], later) < 1e-3


def test_a_pause_that_waits_lets_requests_end_and_holds_new_ones(server):
    running = server.start_endless(PROMPT, {"rid": "long"})
    pausing = background.submit(server.ok, "/pause?mode=wait")
    server.await_tokens(200)
    late = background.submit(generate, server)
    server.await_tokens(200)
    assert not (pausing.done() or late.done())
    server.ok("/abort_requests", request_ids=["long"])
    pausing.result(), running.result()
    wait_until(lambda: server.info()["num_held_reqs"])
    server.ok("/resume")
    assert late.result()["choices"][0]["finish_reason"] == "length"


def test_sleep_and_the_cache(server):
    expected, running = pairs(generate(server)["choices"][0]), start_endless(server)
    assert server.ok("/reset_prefix_cache")["success"] is False
    assert server.ok("/reset_prefix_cache?reset_running_requests=true")["success"]
    server.await_tokens()
    server.ok("/sleep?level=2")
    assert running.result()["choices"][0]["finish_reason"] == "abort"
    assert server.ok("/wake_up?tags=weights")["status"] == "sleeping"
    assert server.get("/is_sleeping") == {"is_sleeping": True}
    assert server.ok("/wake_up?tags=kv_cache")["status"] == "awake"
    assert pairs(generate(server)["choices"][0]) == expected


def test_an_adapter_from_a_folder(server, a, tmp_path):
    model = adapted(a.model, tmp_path)
    server.ok("/v1/load_lora_adapter", lora_name="v1", lora_path=str(tmp_path), load_inplace=False)
    ids, logprobs = pairs(generate(server, {"model": "v1"})["choices"][0])
    assert gap(logprobs, logprobs_of(model, PROMPT, ids)) < 1e-3
    server.ok("/v1/unload_lora_adapter", lora_name="v1")


def test_private_transfers_are_refused_and_leave_the_weights(server, serving):
    for route in ("/init_weight_transfer_engine", "/init_broadcaster", "/fetch_weights"):
        assert_refused(server.post(route), "own communicator")
    assert_refused(server.post("/awex/init"), "AReaL")
    assert_refused(server.post("/collective_rpc", method="update_weights_ipc"), "pickled")
    server.ok("/collective_rpc", method="skyrl_start_weight_update")
    sent = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]]}
    assert_refused(server.post("/update_weights", update_info=sent), "own communicator")
    assert server.post("/finish_weight_update").status_code >= 400 and serving() == "A"
