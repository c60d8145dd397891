"""A field that SGLang honours is honoured here, or refused by name."""

import base64
import decimal
import enum
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from rollout import Settings, cli
from rollout.dialects.common import UNSUPPORTED
from rollout.frontend.model import resolve_model
from rollout.protocol.generation import Chat
from tests.support.families import EXPERT_FAMILIES
from tests.support.models import encode, make_model, random_ids, save_model, tokenizer
from tests.support.server import Server, finish, pairs

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
TEMPLATE = (
    "{{ reasoning_effort }},{{ enable_thinking }},"
    "{% for m in messages %}{{ m.content }};{% endfor %}{{ '>' if add_generation_prompt }}"
)


def choice_of(server, **body):
    return server.ok(CHAT, **{"messages": HI, "max_tokens": 4, "seed": 1} | body)["choices"][0]


def prompt_of(server, **body):
    ids = choice_of(server, **body, return_prompt_token_ids=True)["prompt_token_ids"]
    assert server.ok("/tokenize", **{"messages": HI} | body)["tokens"] == ids
    return tokenizer().decode(ids)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    model = make_model("qwen3_moe", **EXPERT_FAMILIES["qwen3_moe"])
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.5)
    (folder / "mine.jinja").write_text(TEMPLATE + "\r\n", "utf-8-sig")
    flags = ["--chat-template", folder / "mine.jinja", "--sampling-defaults", "model"]
    with Server(save_model(model, folder), *flags, "--served-model-name", "org:tiny") as running:
        yield running


def test_input_ids_and_meta_info_are_those_of_generate(server):
    prompt = random_ids(9)
    expected = server.generate(prompt, max_new_tokens=4, sampling_seed=1)
    choice = choice_of(server, input_ids=prompt, logprobs=True, return_meta_info=True)
    assert pairs(choice) == pairs(expected) and choice["meta_info"]["weight_version"] == "a"
    assert "stream" in server.post(CHAT, messages=HI, return_meta_info=True, stream=True).text


def test_min_tokens_and_matched_stop(server):
    biased = {"logit_bias": {"2": 99, encode("z")[0]: 50}, "return_token_ids": True}
    choice = choice_of(server, min_tokens=2, **biased)
    assert (choice["matched_stop"], len(choice["response_token_ids"])) == (2, 3)
    body = {"prompt": "a", "logit_bias": {encode("z")[0]: 50}, "stop": "zz"}
    assert server.ok("/v1/completions", **body)["choices"][0]["matched_stop"] == "zz"


def test_tool_choice_decides_which_tools_the_template_sees(server):
    assert prompt_of(server, tools=TOOLS).startswith("[f][g]<s>")
    assert prompt_of(server, tools=TOOLS, tool_choice="none").startswith("<s>")
    assert prompt_of(server, tools=TOOLS, tool_choice=TOOLS[1]).startswith("[g]<s>")


def test_what_shapes_the_prompt(experts):
    begun = [*HI, {"role": "assistant", "content": "Well"}]
    assert prompt_of(experts) == ",,Hi;>"
    assert prompt_of(experts, messages=begun, continue_final_message=True) == ",,Hi;>Well"
    assert prompt_of(experts, add_generation_prompt=False) == ",,Hi;"
    assert prompt_of(experts, reasoning_effort="low") == "low,True,Hi;>"
    assert prompt_of(experts, reasoning={"effort": "none"}) == "none,False,Hi;>"
    assert prompt_of(experts, thinking={"type": "disabled"}) == ",False,Hi;>"


def test_a_template_that_reads_parts_gets_them_unjoined(a, tmp_path):
    path = tmp_path / "parts.jinja"
    path.write_text(
        "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text }}|{% endfor %}{% endif %}{% endfor %}"
    )
    ours = resolve_model(Settings(model_path=a.path, chat_template=str(path))).tokenizer
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert ours.encode(Chat([{"role": "user", "content": parts}])) == encode("a|b|")
    for text in ("chatml", "{% for"):
        path.write_text(text)
        with pytest.raises(ValueError, match="--chat-template"):
            resolve_model(Settings(model_path=a.path, chat_template=str(path)))


def test_the_model_s_sampling_defaults_apply_to_chat_alone(experts):
    def texts(route, **body):
        reply = experts.ok(
            route, model="org:tiny", n=8, max_tokens=4, return_token_ids=True, **body
        )
        return len({str(choice["token_ids"]) for choice in reply["choices"]})

    assert texts(CHAT, messages=HI) == 1 < texts(CHAT, messages=HI, top_k=-1)
    assert texts("/v1/completions", prompt="Hi") > 1
    assert "no adapter 'x'" in experts.post(CHAT, model="org:tiny:x", messages=HI).text


def test_routed_experts_from_a_position_on(experts):
    def routes(text):
        return np.frombuffer(base64.b64decode(text), "<i4").reshape(-1, 3, 3).tolist()

    prompt, wanted = random_ids(40), {"return_routed_experts": True}
    reply = experts.generate(prompt, wanted, max_new_tokens=4, top_k=1, ignore_eos=True)
    whole = routes(reply["meta_info"]["routed_experts"])
    body = wanted | {"input_ids": prompt, "max_tokens": 4, "ignore_eos": True}
    assert (
        len(whole) == 43 and routes(experts.ok(CHAT, **body)["sglext"]["routed_experts"]) == whole
    )
    for start, first in ((17, 17), (40, 40), (-1, 39)):
        choice = choice_of(experts, **body, routed_experts_start_len=start, return_meta_info=True)
        assert routes(choice["meta_info"]["routed_experts"]) == whole[first:]
    assert "start_len" in experts.post(CHAT, **body, routed_experts_start_len=41).text


def test_hidden_states_and_ids_beside_the_choices(server):
    wanted = {"return_hidden_states": True}
    expected = server.generate([5, 6], wanted, max_new_tokens=3, top_k=1, ignore_eos=True)
    body = {"prompt": [5, 6], "max_tokens": 3, "top_k": 1, "ignore_eos": True}
    reply = server.ok("/v1/completions", **body, **wanted, return_output_ids_in_sglext=True)
    assert reply["choices"][0]["hidden_states"] == expected["meta_info"]["hidden_states"][-1]
    assert reply["sglext"] == {"output_ids": [expected["output_ids"]]}


def test_a_cache_salt_keeps_prompts_apart(server):
    def cached(**fields):
        return server.generate(random_ids(40), fields, max_new_tokens=1)["meta_info"][
            "cached_tokens"
        ]

    first = [cached(), cached(cache_salt="a"), cached(extra_key="a")]
    assert first == [0, 0, 0] and cached(cache_salt="a") >= 32


def test_unsupported_fields_are_refused_by_name_but_their_defaults_pass(server):
    for route, body in (("/generate", {"text": "a"}), (CHAT, {"messages": HI, "max_tokens": 1})):
        for name in UNSUPPORTED:
            assert server.post(route, **body, **{name: 1}).json()["message"].startswith(name)
        assert server.post(route, **body, **dict.fromkeys(UNSUPPORTED, False)).is_success
    assert "routed_dp_rank" in server.post("/generate", text="a", routed_dp_rank=1).text
    docs = (Path(__file__).parents[4] / "docs/reference/sglang.md").read_text()
    assert [name for name in UNSUPPORTED if f"`{name}`" not in docs] == []


def test_classes_in_a_regex_are_ascii(server):
    favoured = dict.fromkeys(encode("\N{ARABIC-INDIC DIGIT THREE}é\N{NO-BREAK SPACE}"), 50)
    reply = server.generate("a", regex=r"\d\w[\d]\s/é", logit_bias=favoured)
    assert re.fullmatch(r"\d\w\d\s/é", reply["text"], re.ASCII)


class Colour(enum.Enum):
    red = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Order(pydantic.BaseModel):
    tags: set[bool]
    secret: pydantic.SecretStr
    counts: dict[Colour, bool]
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    price: decimal.Decimal


def test_pydantic_s_schemas_are_served(server):
    closing = dict.fromkeys(encode('"]},'), 30)
    form = {"type": "json_schema", "schema": Order.model_json_schema()}
    choice = choice_of(server, response_format=form, max_tokens=200, logit_bias=closing)
    order = json.loads(choice["message"]["content"])
    jsonschema.validate(order, form["schema"])
    assert order.keys() >= Order.model_fields.keys() and "kind" in order["pet"]


def test_a_streaming_session_goes_on_from_its_last_whole_turn(server):
    session = {"session_params": {"id": server.ok("/open_session", streaming=True)}}

    def turn(ids, **params):
        fields = {"session_params": session["session_params"] | params, "rid": "same"}
        reply = server.generate(ids, fields | {"return_prompt_token_ids": True}, max_new_tokens=2)
        return reply["prompt_token_ids"], reply["prompt_token_ids"] + reply["output_ids"]

    _, history = turn([5])
    running = server.start_endless([6], session | {"rid": "same"})
    assert "under way" in server.post("/generate", input_ids=[7], **session).text
    server.ok("/abort_request", abort_all=True)
    assert finish(running.result()) == "abort"
    assert server.post("/generate", input_ids=[10**6], **session).status_code == 400
    assert turn([8], offset=-1)[0] == [*history[:-1], 8]
    prompt, longer = turn([9])
    assert prompt == [*history, 9] and turn([4])[0] == [*longer, 4]
    server.ok("/close_session", session_id=session["session_params"]["id"])


def test_lists_are_tokenised_and_detokenised(server):
    reply = server.ok("/v1/tokenize", prompt=["é", "answer"])
    assert reply["tokens"] == tokenizer()(["é", "answer"]).input_ids and reply["count"] == [3, 2]
    assert server.ok("/detokenize", tokens=reply["tokens"])["text"] == ["é", "answer"]
    one = server.ok("/detokenize", tokens=reply["tokens"][0], skip_special_tokens=False)
    assert one["text"] == "<s>é" and "tokens" in server.post("/detokenize", tokens=[-1]).text


def test_sglang_s_short_flags():
    given = vars(cli.build_parser().parse_args(["serve", "--model", "m", "--tp", "2", "--dp", "3"]))
    assert given.items() >= {"model_path": "m", "tp_size": "2", "dp_size": "3"}.items()
