"""Stops and streams, on weights that recite a script."""

import json

import pytest

from tests.support.models import BOS, END_TURN, EOS, encode, scripted
from tests.support.server import finish, pairs

ANSWER = encode("42</answer>\nxyz")  # 4, 2, </, answer, >\n, x, y, z


@pytest.fixture
def recite(server, a):
    def program(script):
        assert server.upload(scripted(a.model, [BOS, *script])).status_code == 200
        return server

    return program


@pytest.mark.parametrize(
    ("script", "params", "length", "matched", "text"),
    [
        ([*ANSWER[:2], EOS, 9], {}, 3, EOS, "42"),
        ([*ANSWER[:2], END_TURN, 9], {}, 3, END_TURN, "42"),
        ([*ANSWER[:2], EOS], {"max_new_tokens": 3}, 3, EOS, "42"),
        ([ANSWER[0], EOS], {"no_stop_trim": True, "skip_special_tokens": False}, 2, EOS, "4</s>"),
        (ANSWER, {"stop_token_ids": [ANSWER[1]]}, 2, ANSWER[1], "4"),
        (ANSWER, {"stop": "</answer>"}, 5, "</answer>", "42"),
        (ANSWER, {"stop": ["xy", "nsw"]}, 4, "nsw", "42</a"),
        (ANSWER, {"stop": "</answer>", "no_stop_trim": True}, 5, "</answer>", "42</answer>\n"),
        (ANSWER, {"stop_regex": r"\d</\w+>"}, 5, "2</answer>", "4"),
        ([*ANSWER[:2], END_TURN, 9], {"stop": "<|end|>", "ignore_eos": True}, 3, "<|end|>", "42"),
        (ANSWER, {"stop": "</b>", "max_new_tokens": 3}, 3, None, "42</"),
        (
            [EOS, *ANSWER],
            {"ignore_eos": True, "stop_token_ids": ANSWER, "max_new_tokens": 3},
            3,
            None,
            "42",
        ),
    ],
)
def test_every_ending_keeps_its_token_and_lists_aligned(
    recite, script, params, length, matched, text
):
    server = recite(script)
    reply = server.generate([BOS], {"top_logprobs_num": 1}, **params)
    meta = reply["meta_info"]
    assert reply["output_ids"] == pairs(reply)[0] == script[:length]
    assert meta["completion_tokens"] == len(meta["output_top_logprobs"]) == length
    assert meta["weight_versions"][-1]["end"] == length
    assert meta["finish_reason"].get("matched") == matched
    assert (reply["text"], finish(reply)) == (text, "length" if matched is None else "stop")
    events = server.stream([BOS], **params)
    assert all(text.startswith(event["text"]) for event in events)
    assert (events[-1]["text"], pairs(events[-1])) == (text, pairs(reply))


@pytest.mark.parametrize("cut", [3, 4])
def test_a_stop_string_is_found_across_an_interrupt(recite, cut):
    server, prompt, fields = recite(ANSWER), [BOS, *ANSWER[:cut]], {"resumed_tokens": cut}
    reply = server.generate(prompt, fields, stop="</answer>")
    assert (reply["output_ids"], reply["text"], finish(reply)) == (ANSWER[cut:5], "", "stop")
    whole = server.generate(prompt, fields | {"return_resumed_text": True}, stop="</answer>")
    assert whole["text"] == "42"
    fresh = server.generate(prompt, stop="</answer>", max_new_tokens=4)
    assert finish(fresh) == "length"  # a prompt's own text is no part of a stop


def test_min_new_tokens_counts_resumed_tokens(server):
    params = {"min_new_tokens": 6, "logit_bias": {EOS: 50}}
    assert len(server.generate([5] * 9, {"resumed_tokens": 4}, **params)["output_ids"]) == 3


def test_streams_are_cumulative_and_carry_an_index_in_batches(server):
    params = {"max_new_tokens": 200, "ignore_eos": True, "sampling_seed": 3, "n": 2}
    events, wholes = server.stream([[5], [6]], **params), server.generate([[5], [6]], **params)
    for index, whole in enumerate(wholes):
        *earlier, last = [event for event in events if event["index"] == index]
        assert (last["text"], pairs(last)) == (whole["text"], pairs(whole))
        for event in earlier:
            assert event["meta_info"]["finish_reason"] is None
            assert whole["text"].startswith(event["text"])
            assert event["output_ids"] == whole["output_ids"][: len(event["output_ids"])]
    assert len(events) > 4


def test_a_stream_reports_a_bad_request_as_an_event(server):
    (event,) = server.stream([5], top_k=0)
    assert "top_k" in event["error"]["message"]


def test_no_character_breaks_an_event_into_lines(server):
    name = "a\x85b\u2028c\u2029d\x1ce"
    body = server.body([5], {"rid": name, "stream": True}, max_new_tokens=1)
    with server.http.stream("POST", "/generate", json=body) as response:
        event, _ = filter(None, response.iter_lines())
    assert json.loads(event.removeprefix("data: "))["meta_info"]["id"] == name
