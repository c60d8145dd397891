"""Published chat templates, as TRL installs them, against transformers' own rendering."""

import functools
import json
import re

import pytest
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from rollout.errors import InvalidInput
from rollout.protocol.generation import Chat, LastReply
from rollout.text.tokenizer import Tokenizer
from tests.support.chats import TEMPLATES, said
from tests.support.models import make_model, scripted, tokenizer
from tests.support.server import Server
from trainer_bridge import RolloutClient, RolloutStream

DEEPSEEK_END = "<\N{FULLWIDTH VERTICAL LINE}end\N{LOWER ONE EIGHTH BLOCK}of\N{LOWER ONE EIGHTH BLOCK}sentence\N{FULLWIDTH VERTICAL LINE}>"  # noqa: E501
# The token that each model samples to end a plain reply, and to end a call.
ENDS = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_coder", "qwen3_6"), ("<|im_end|>",) * 2),
    **dict.fromkeys(("deepseekv3", "deepseekv3_v4", "deepseekv3_v5"), (DEEPSEEK_END,) * 2),
    **dict.fromkeys(("glm4moe", "glm4_7"), ("<|user|>", "<|observation|>")),
    "llama3_1": ("<|eot_id|>",) * 2,
    "gptoss": ("<|return|>", "<|call|>"),
    "gemma3": ("<end_of_turn>", None),
    "mistral_v3": ("</s>", None),
}
TOOL = {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {}}}


def calling(name):
    """DeepSeek's templates take arguments as text."""
    arguments = json.dumps({"at": "ARGUMENT"}) if "deepseek" in name else {"at": "ARGUMENT"}
    call = {"id": "a" * 9, "type": "function", "function": {"name": "look", "arguments": arguments}}
    return said("assistant", "", tool_calls=[call])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(name):
        template = (TEMPLATES / f"{name}.jinja").read_text()
        backend = Backend.from_str(tokenizer().backend_tokenizer.to_str())
        marks = re.findall(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<\w+_of_turn>", template)
        backend.add_special_tokens(sorted(set(marks)))
        auto = PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
        )
        auto.save_pretrained(folder := tmp_path_factory.mktemp(name))
        return auto, Tokenizer(str(folder), 10**6)

    return load


def after(auto, messages, marker):
    text = auto.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return text.partition(marker)[2]


def sampled_then_appended(load, name, reply, message, is_cut=False):
    auto, ours = load(name)
    ends = [auto.convert_tokens_to_ids(each) for each in ("</s>", *filter(None, ENDS[name]))]
    ids = auto.encode(reply, add_special_tokens=False)
    return reply + auto.decode(ours.encode_after(LastReply(ids, is_cut), Chat([message]), ends))


@pytest.mark.parametrize("name", ENDS)
def test_a_user_s_turn_follows_a_reply_however_that_ended(load, name):
    message, end = said("user", "More."), ENDS[name][0]
    expected = after(
        load(name)[0], [said("user", "Hi"), said("assistant", "REPLY"), message], "REPLY"
    )
    assert sampled_then_appended(load, name, "z", message, is_cut=True) == "z" + expected
    # gpt-oss samples <|return|> where a history has <|end|>, and GLM has no such token at all.
    closing = "" if "glm" in name else "<|end|>" if name == "gptoss" else end
    next_message = expected.removeprefix(closing)
    assert sampled_then_appended(load, name, "z</s>", message) == "z</s>" + next_message
    assert sampled_then_appended(
        load, name, "z" + end, message
    ) == "z" + end + next_message.removeprefix(end)


@pytest.mark.parametrize("name", [name for name, ends in ENDS.items() if ends[1]])
def test_a_tool_s_result_follows_a_call(load, name):
    result, end = said("tool", "A door.", tool_call_id="a" * 9), ENDS[name][1]
    auto = load(name)[0]
    whole = auto.apply_chat_template(
        [said("user", "QUESTION"), calling(name), result],
        add_generation_prompt=True,
        tokenize=False,
    ).partition("QUESTION")[2]
    reply = whole[: whole.index(end, whole.index("ARGUMENT"))] + end
    assert sampled_then_appended(load, name, reply, result) == whole


def test_glm_s_tool_role_is_written_after_a_sampled_user_role(load):
    text = sampled_then_appended(load, "glm4moe", "z<|user|>", said("tool", "1"))
    assert text.startswith("z<|user|><|observation|>")


@pytest.mark.parametrize(
    ("name", "chat", "dropped"),
    [
        ("deepseekv3_v3", Chat([said("user", "a")], [TOOL]), "the tool 'look'"),
        ("smollm2", Chat([said("user", "a"), calling("")]), "the earlier call of 'look'"),
        (
            "deepseekv3_v3",
            Chat([said("user", "a"), calling("")]),
            "the earlier call of 'look'",
        ),
        (
            "gptoss",
            Chat([said("user", "a"), calling("") | {"tool_calls": calling("")["tool_calls"] * 2}]),
            "the earlier call of 'look'",
        ),
    ],
)
def test_what_a_template_drops_is_refused_by_name(load, name, chat, dropped):
    with pytest.raises(InvalidInput, match=f"would drop {dropped}"):
        load(name)[1].encode(chat)


def test_a_later_system_message_that_would_move_to_the_top_is_shown_as_the_user_s(load):
    as_system, as_user = (
        sampled_then_appended(load, "deepseekv3", "z", said(role, "Be brief."))
        for role in ("system", "user")
    )
    assert as_system == as_user and "Be brief." in as_system


def test_gpt_oss_takes_a_tool_s_result_in_an_episode_and_at_its_address(load, tmp_path):
    import openai

    auto, _ = load("gptoss")
    auto.add_tokens([header := " to=functions.look"])
    pieces = ["t", header, "<|channel|>", "c", "<|message|>", "{", "}", "<|call|>"]
    script = auto.convert_tokens_to_ids(pieces)
    model = make_model()
    model.load_state_dict(scripted(model, script))
    model.generation_config.eos_token_id = [script[-1]]
    for part in (model, auto):
        part.save_pretrained(tmp_path)
    result = said("tool", "A door.")

    async def by_conversation(conversation, row):
        while True:
            await conversation.generate()
            await conversation.append([result])

    async def by_address(conversation, row):
        messages = list(row["messages"])
        async with openai.AsyncOpenAI(base_url=f"{conversation.url}/v1", api_key="k") as client:
            while True:
                reply = await client.chat.completions.create(
                    model="m", messages=messages, tools=[TOOL]
                )
                message = reply.choices[0].message
                messages += [message, result | {"tool_call_id": message.tool_calls[0].id}]

    call = "".join(pieces[1:])
    between = after(auto, [said("user", "a"), calling(""), result], "<|call|>")
    rows = [{"messages": [said("user", "Hi")], "tools": [TOOL]}]
    with (
        Server(tmp_path, "--tool-call-parser", "gpt-oss") as server,
        RolloutClient(server.url) as client,
    ):
        for episode in (by_conversation, by_address):
            options = {"episode": episode, "n": 1, "temperature": 0, "max_episode_tokens": 120}
            with RolloutStream(client, rows, lambda *_: 0, **options) as stream:
                (sample,) = stream.next_batch(1).groups[0].samples
            assert auto.decode(sample.output_ids) == call + between + call
            assert sum(sample.loss_mask) == 14 and sample.finish_reason == "length"
