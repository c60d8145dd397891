import json
import re

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollout.engine.scheduling.grammars import Grammars, forced_token
from rollout.protocol.messages import Grammar
from tests.support.models import (
    END_TURN,
    EOS,
    encode,
    gap,
    logits_of,
    logprobs_of,
    random_ids,
    tokenizer,
)
from tests.support.server import background, finish, pairs, wait_until

PROMPT = random_ids(20)
FORM = r"[0-9]{3} is what I would like to tell you: [x-z]{3}"
SCHEMA = {
    "type": "object",
    "properties": {
        "number": {"type": "integer", "minimum": 0, "maximum": 99},
        "ok": {"type": "boolean"},
    },
    "required": ["number", "ok"],
    "additionalProperties": False,
}


def test_each_kind_of_grammar(server):
    def texts(**grammar):
        replies = server.generate(PROMPT, n=6, sampling_seed=0, **grammar)
        assert {finish(reply) for reply in replies} == {"stop"}
        return [reply["text"] for reply in replies]

    assert all(re.fullmatch(FORM, text) for text in texts(regex=FORM))
    assert all(
        0 <= json.loads(text)["number"] <= 99 for text in texts(json_schema=json.dumps(SCHEMA))
    )
    nested = 'root ::= "(" root ")" | "世"'
    assert all(t == "(" * t.count(")") + "世" + ")" * t.count(")") for t in texts(ebnf=nested))


def test_logprobs_are_after_the_mask_and_the_unmasked_ones_are_the_trainers(server, a):
    reply = server.generate(
        PROMPT, {"return_unmasked_logprob": True}, regex="[0-9]{4}", temperature=0.7
    )
    (ids, masked), digits = pairs(reply), encode("0123456789")
    unmasked = [entry[0] for entry in reply["meta_info"]["output_token_unmasked_logprobs"]]
    assert gap(unmasked, logprobs_of(a.model, PROMPT, ids, 0.7)) < 1e-3
    rows, allowed = logits_of(a.model, PROMPT, ids) / 0.7, [digits] * 4 + [[EOS, END_TURN]]
    expected = [
        float(row[i] - torch.logsumexp(row[s], 0))
        for row, i, s in zip(rows, ids, allowed, strict=True)
    ]
    assert gap(masked, expected) < 1e-3


def test_forced_tokens_take_no_steps_and_change_nothing(server):
    def run(fields):
        events = server.stream(PROMPT, fields, regex=FORM, sampling_seed=1, presence_penalty=0.5)
        return pairs(events[-1]), [event["meta_info"]["completion_tokens"] for event in events]

    (fast, lengths), (one_by_one, _) = run({}), run({"top_logprobs_num": 1})
    assert fast == one_by_one and fast[1].count(0) > 25
    assert not [length for length in lengths if 3 <= length < 30]


@pytest.mark.parametrize("cut", [1, 3, 10, 38])
def test_a_constrained_sample_resumes_exactly(server, cut):
    ids, logprobs = pairs(server.generate(PROMPT, regex=FORM, sampling_seed=2))
    rest = server.generate(PROMPT + ids[:cut], {"resumed_tokens": cut}, regex=FORM, sampling_seed=2)
    assert pairs(rest) == (ids[cut:], logprobs[cut:])


def test_across_a_real_interrupt_and_beside_bad_grammars(server):
    params = {
        "regex": "([a-c]{5} then )+x{9000}",
        "logit_bias": {encode("x")[0]: -99},
        "sampling_seed": 3,
    }
    running = background.submit(server.generate, PROMPT, max_new_tokens=50000, **params)
    wait_until(lambda: server.info()["num_running_reqs"])
    for fields, bad in [
        ({}, {"regex": "("}),
        ({"resumed_tokens": 20}, {"regex": "a"}),
        ({}, {"regex": "a", "ebnf": "b"}),
    ]:
        response = server.post("/generate", **server.body(PROMPT, fields, **bad))
        assert response.status_code == 400 and "regex" in response.text
    server.await_tokens()
    server.ok("/interrupt")
    ids = running.result()["output_ids"]
    rest = server.generate(PROMPT + ids, {"resumed_tokens": len(ids)}, max_new_tokens=30, **params)
    assert (
        ids + rest["output_ids"]
        == server.generate(PROMPT, max_new_tokens=len(ids) + 30, **params)["output_ids"]
    )


def test_processors_are_chosen_by_name_and_fail_alone(server):
    bystander, script = server.start_endless(PROMPT), {"script": [7, 8, EOS]}
    reply = server.generate(PROMPT, {"custom_logit_processor": "recite"}, custom_params=script)
    assert reply["output_ids"] == [7, 8, EOS]
    for name, status in [("broken", 500), ('{"callable": "80049500"}', 400), ("os:getcwd", 400)]:
        assert (
            server.post(
                "/generate", **server.body(PROMPT, {"custom_logit_processor": name})
            ).status_code
            == status
        )
    assert not bystander.done() and "'broken' raised ValueError" in server.log()


def test_grammars_that_could_harm_others_are_refused_alone(server):
    chain = {
        f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i + 1}"}} for i in range(2000)
    }
    deep = json.dumps({"$defs": chain | {"d2000": {}}, "$ref": "#/$defs/d0"})
    assert (
        server.post(
            "/generate", **server.body(PROMPT, json_schema=deep, max_new_tokens=3)
        ).status_code
        < 500
    )
    endless = server.post("/generate", **server.body(PROMPT, ebnf='root ::= "a" x\nx ::= x'))
    assert endless.status_code == 400 and "\n" not in endless.json()["message"]
    huge = server.body(PROMPT, {"custom_logit_processor": "recite"}, custom_params={"x": 2**70})
    assert server.post("/generate", **huge).status_code == 400


def test_a_grammar_can_spell_added_and_special_tokens():
    backend = Tokenizer.from_str(tokenizer().backend_tokenizer.to_str())
    backend.add_tokens(["<think>"])
    text, ids = "<think>a<s>b<|end|>", []
    constraint = Grammars(backend.to_str(), 300, [EOS]).start(Grammar("regex", re.escape(text)), [])
    while (token := forced_token(constraint.mask)) != EOS:
        assert constraint.push([token]) is None
        ids.append(token)
    assert backend.decode(ids) == text and ids[0] == backend.token_to_id("<think>")


def test_a_tokenizer_that_puts_a_space_before_text_adds_none_to_a_grammar():
    pieces = ["</s>", "▁", "a", "b", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = models.BPE(
        dict(map(reversed, enumerate(pieces))), [("▁", "a"), ("a", "b")], byte_fallback=True
    )
    backend = Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.add_special_tokens(["</s>"])
    constraint = Grammars(backend.to_str(), len(pieces), [0]).start(Grammar("regex", "ab a世"), [])
    ids = []
    while (token := forced_token(constraint.mask)) != 0:
        assert constraint.push([token]) is None
        ids.append(token)
    assert backend.decode(ids) == "ab a世"
