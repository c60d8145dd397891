"""The limit on a reply's bytes, and replies that are large enough to be written in pieces."""

import base64
import json

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.dialects import lazy_json
from rollout.dialects.lazy_json import Base64, GrowingArray
from tests.support.models import END_TURN, EOS, VOCAB, make_model, random_ids, save_model
from tests.support.server import Server, finish, wait_until

LIMIT = 200_000
LONG = random_ids(2000)
SETS = {"custom_params": {"return_top_p_token_ids": True}}
NO_END = {"logit_bias": {EOS: -99, END_TURN: -99}}
CHAT = {"messages": [{"role": "user", "content": "a"}], "logprobs": True}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    path = save_model(make_model("qwen3_moe", **experts), tmp_path_factory.mktemp("experts"))
    with Server(path, "--max-reply-bytes", str(LIMIT)) as running:
        yield running
        assert "Traceback" not in running.log()


def generate(prompt, fields=None, **params):
    return "/generate", Server.body(prompt, fields, **{"max_new_tokens": 20} | params)


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("top_logprobs_num", generate([5], {"top_logprobs_num": 100})),
        ("token_ids_logprob", generate([5], {"token_ids_logprob": list(range(100))})),
        ("the prompt's log", generate(LONG, {"logprob_start_len": 0})),
        ("the prompt, which", generate(LONG * 5, {"return_prompt_token_ids": True})),
        ("return_hidden_states", generate(LONG[:40], {"return_hidden_states": True})),
        ("return_routed_experts", generate(LONG * 2, {"return_routed_experts": True})),
        ("return_top_p_token_ids", generate([5], max_new_tokens=50, **SETS)),
        ("the tokens", generate([5], max_new_tokens=2000)),
        ("top_logprobs_num", ("/v1/completions", {"prompt": "a", "logprobs": 200})),
        ("the prompt's log", ("/v1/completions", {"prompt": LONG, "echo": True, "logprobs": 0})),
        (
            "top_logprobs_num",
            ("/v1/chat/completions", CHAT | {"top_logprobs": 50, "max_tokens": 20}),
        ),
    ],
)
def test_each_factor_counts_about_as_it_is_written_and_before_the_work(small, cause, call):
    route, body = call

    def ask(n):
        more = {"n": n, "ignore_eos": True, "sampling_seed": 0}
        if route == "/generate":
            more = {"sampling_params": body["sampling_params"] | more}
        return small.post(route, **body | more)

    size = len(ask(1).raise_for_status().content)
    assert size > LIMIT / 8
    before = small.info()["totals"]
    refusal = ask(LIMIT // size + 1)
    assert refusal.status_code == 400 and small.info()["totals"] == before
    assert "--max-reply-bytes" in refusal.text and f"mostly for {cause}" in refusal.text


def test_a_batch_counts_as_one_reply(small):
    _, body = generate([5], {"top_logprobs_num": 100})
    assert "--max-reply-bytes" in small.post("/generate", **body | {"input_ids": [[5]] * 4}).text
    vertex = {"instances": [{"input_ids": [5]}] * 4, "parameters": body}
    assert "--max-reply-bytes" in small.post("/vertex_generate", **vertex).text


def test_embeddings(a):
    with Server(a.path, "--is-embedding", "--max-reply-bytes", str(2**20)) as server:
        for route, field in (("/encode", "input_ids"), ("/v1/embeddings", "input")):
            assert "the embeddings" in server.post(route, **{field: [[5]] * 900}).text
            assert server.ok(route, **{field: [[5]] * 900}, dimensions=16)
        assert (
            server.ok("/encode", input_ids=[[5]] * 500)[-1]["embedding"]
            == (server.ok("/encode", input_ids=[5])["embedding"])
        )


@pytest.mark.parametrize(
    ("fields", "params"),
    [
        ({}, {"max_new_tokens": 32768}),
        ({"top_logprobs_num": 5}, {"max_new_tokens": None}),
        ({}, {"max_new_tokens": 2000, "top_p": 0.9} | SETS),
    ],
)
def test_samples_that_end_early_are_not_charged_for_their_limit(small, fields, params):
    replies = small.generate([5], fields, n=16, logit_bias={EOS: 9}, sampling_seed=0, **params)
    assert {finish(reply) for reply in replies} == {"stop"}


@pytest.mark.parametrize(
    ("cause", "fields", "params"),
    [
        ("the tokens", {}, {}),
        ("return_top_p_token_ids", {}, SETS | {"top_p": 0.99}),
        ("return_hidden_states", {"return_hidden_states": True}, {}),
    ],
)
def test_a_reply_that_grows_too_large_ends_its_samples(small, cause, fields, params):
    params = params | NO_END | {"n": 8, "max_new_tokens": None}
    before = small.info()["totals"]["output_tokens"]
    refusal = small.post("/generate", **small.body([5], fields, **params))
    assert refusal.status_code == 400 and "grown" in refusal.text and cause in refusal.text
    (event,) = small.stream([5], fields, stream_interval=60000, **params)
    assert "--max-reply-bytes" in event["message"]
    wait_until(lambda: small.info()["kv_pages"]["in_use"] == 0)
    assert small.info()["totals"]["output_tokens"] - before < 60000  # not one sample's worth


def test_counting_changes_neither_a_reply_nor_a_stream_s_interval(small):
    fields = {"logprob_start_len": 0, "return_routed_experts": True}
    params = {"sampling_seed": 0, "min_new_tokens": 600, "logit_bias": {EOS: 99}}
    plain = small.stream([5, 6], fields, max_new_tokens=700, **params)[-1]
    counted = small.generate([5, 6], fields, max_new_tokens=None, **params)
    (event,) = small.stream([5, 6], fields, max_new_tokens=None, stream_interval=700, **params)
    for key in ("input_token_logprobs", "output_token_logprobs", "routed_experts"):
        assert plain["meta_info"][key] == counted["meta_info"][key] == event["meta_info"][key]


def test_a_large_reply_is_the_same_in_pieces_and_takes_little_memory(server):
    fields = {"top_logprobs_num": VOCAB, "return_text_in_logprobs": True, "rid": "a\u2028"}
    params = {"max_new_tokens": 30, "ignore_eos": True, "sampling_seed": 1} | SETS
    process = psutil.Process(server.process.pid)
    before, peak, pieces = process.memory_info().rss, 0, []
    body = server.body([5], fields, n=100, **params)
    with server.http.stream("POST", "/generate", json=body) as response:
        for piece in response.iter_bytes():
            pieces.append(piece)
            peak = max(peak, process.memory_info().rss)
    text = b"".join(pieces)
    assert peak - before < len(text) and "content-length" not in response.headers
    large = json.loads(text)[-1]["meta_info"]
    params["sampling_seed"] = large["sampling_seed"]
    alone = server.post("/generate", **server.body([5], fields, **params))
    assert "content-length" in alone.headers
    longer = server.stream([5], fields, **params | {"max_new_tokens": 90, "stream_interval": 30})
    for key in ("output_top_logprobs", "output_token_logprobs"):
        assert large[key] == alone.json()["meta_info"][key] == longer[-1]["meta_info"][key][:30]
    assert large["top_p_token_ids"] == alone.json()["meta_info"]["top_p_token_ids"]


@given(st.lists(st.binary(max_size=9)), st.lists(st.lists(st.text(max_size=3))))
def test_lazy_json_is_the_plain_json(parts, batches):
    def lazy():
        growing = GrowingArray()
        for batch in batches:
            lazy_json.encode(growing)
            growing.extend(iter(batch))
        return {"bytes": Base64(parts), "all": growing, "each": ({"": iter(x)} for x in batches)}

    plain = {
        "bytes": base64.b64encode(b"".join(parts)).decode(),
        "all": [item for batch in batches for item in batch],
        "each": [{"": batch} for batch in batches],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lazy_json, "PIECE_BYTES", 4)
        assert json.loads("".join(piece.decode() for piece in lazy_json.pieces(lazy()))) == plain
        assert json.loads(lazy_json.encode(lazy())) == plain
