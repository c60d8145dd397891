"""The same messages give the same ids on every path. The oracle is transformers' own rendering."""

import asyncio
import csv
import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollout.data.prompts import for_template
from rollout.protocol.generation import Chat
from rollout.text.tokenizer import Tokenizer
from tests.support.models import END_TURN, EOS, encode, save_model
from tests.support.server import Server
from trainer_bridge import AsyncRolloutClient, Conversation, RolloutClient, RolloutStream

# Like many real ones, it passes over a role that it does not know.
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "{{ m.role }}: {{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}<|end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {{ '(quick)' if quick }}{% endif %}"
)
QUICK = {"quick": True}


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "integer"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def said(role, content):
    return {"role": role, "content": content}


def history(arguments, system="system", user="user"):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    asked = said("assistant", "") | {"tool_calls": [call]}
    return [said(system, "Be brief."), said(user, "Add."), asked, said("tool", "3")]


@pytest.fixture(scope="module")
def path(a, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    save_model(a.model, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return str(folder)


@pytest.fixture(scope="module")
def templated(path):
    with Server(path, "--tool-call-parser", "hermes", "--max-batch-size", "3") as running:
        yield running


@pytest.fixture(scope="module")
def oracle(path):
    auto = AutoTokenizer.from_pretrained(path)
    return lambda messages, tools=None, **variables: auto.apply_chat_template(
        messages, tools, add_generation_prompt=True, return_dict=False, **variables
    )


def run(server, source, output, *flags):
    command = [sys.executable, "-m", "rollout", "run", "--server", server.url, "--n", "1"]
    command += ["--input", source, "--output", output, "--max-new-tokens", "1", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return [json.loads(line)["prompt_ids"] for line in output.read_text().splitlines()]


def test_chat_tokenize_and_the_bridge_agree(templated, oracle):
    tools, messages = [tool("f", "x")], history('{"x": 1}', "developer", "Human")
    expected = oracle(history({"x": 1}), tools, quick=True)
    body = {"messages": messages, "tools": tools, "chat_template_kwargs": QUICK}
    assert templated.ok("/tokenize", **body)["tokens"] == expected
    reply = templated.ok("/v1/chat/completions", **body, max_tokens=1, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == expected
    with RolloutClient(templated.url) as client:
        assert client.tokenize(messages, tools=tools, chat_template_kwargs=QUICK) == expected
        for rows, variables in (([body], None), ([{"prompt": messages, "tools": tools}], QUICK)):
            options = {"n": 1, "max_new_tokens": 1, "chat_template_kwargs": variables}
            with RolloutStream(client, rows, lambda *_: 0, **options) as stream:
                assert stream.next_batch(groups=1).groups[0].samples[0].prompt_ids == expected


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_every_file_format_agrees(templated, oracle, tmp_path, kind):
    names = "xyzvw"
    rows = [{"messages": history({name: 1}), "tools": [tool("f", name)]} for name in names]
    expected = [oracle(row["messages"], row["tools"], quick=True) for row in rows]
    source = tmp_path / f"rows.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), source)
    elif kind == "csv":
        with source.open("w", newline="") as file:
            cells = [[json.dumps(row["messages"]), repr(row["tools"])] for row in rows]
            csv.writer(file).writerows([["messages", "Tools"], *cells])
    else:
        for row, name in zip(rows, names, strict=True):
            row["messages"] = history(json.dumps({name: 1}), user="human")
        source.write_text("\n".join(map(json.dumps, rows)))
    flags = ["--chat-template-kwargs", json.dumps(QUICK)]
    assert run(templated, source, tmp_path / "out.jsonl", *flags) == expected


def test_a_role_that_would_vanish_is_refused(templated):
    response = templated.post("/tokenize", messages=[said("user", "a"), said("critic", "b")])
    assert response.status_code == 400 and "role 'critic'" in response.text


def converse(server, oracle, ending, *additions):
    """The reply, and the conversation's ids after the additions."""

    async def main():
        async with AsyncRolloutClient(server.url) as client:
            prompt = oracle([said("user", "Hi")])
            conversation = Conversation(client, prompt)
            bias = {encode("z")[0]: 50} if ending is None else {encode("z")[0]: 50, ending: 99}
            reply = await conversation.generate(logit_bias=bias, min_new_tokens=2, max_new_tokens=3)
            await asyncio.gather(*map(conversation.append, additions))
            assert conversation.sample().output_ids == reply.output_ids
            ids = conversation.ids
            await conversation.generate(max_new_tokens=1)
            sample = conversation.sample()
            assert sample.prompt_ids + sample.output_ids[:-1] == ids
            return reply, ids, sum(sample.loss_mask)

    return asyncio.run(main())


@pytest.mark.parametrize(("ending", "trained"), [(END_TURN, 4), (EOS, 4), (None, 4)])
def test_a_conversation_is_what_the_template_gives(templated, oracle, ending, trained):
    results = [said("tool", "1")], [said("tool", "2")]
    reply, ids, sampled = converse(templated, oracle, ending, *results)
    turns = [said("user", "Hi"), said("assistant", reply.text), *results[0], *results[1]]
    expected = oracle(turns)
    if ending == EOS:  # the sampled token stays, where the template has its own
        expected[len(oracle(turns[:1])) + 2] = EOS
    assert ids == expected and sampled == trained


def test_template_variables_reach_later_turns_and_early_messages_join_the_prompt(templated, oracle):
    async def episode(conversation, row):
        await conversation.append([said("user", "More")])
        await conversation.generate()
        await conversation.append([said("tool", "1")])
        await conversation.generate()

    options = {"episode": episode, "chat_template_kwargs": QUICK, "n": 1, "max_new_tokens": 1}
    with (
        RolloutClient(templated.url) as client,
        RolloutStream(client, [[said("user", "Hi")]], lambda *_: 0, **options) as stream,
    ):
        (sample,) = stream.next_batch(groups=1).groups[0].samples
    assert sample.prompt_ids == oracle([said("user", "Hi"), said("user", "More")], quick=True)
    ending = encode("tool: 1<|end|>\nassistant: (quick)")
    assert sample.output_ids[:-1][-len(ending) :] == ending


@pytest.mark.parametrize("style", ["first", "always", "normalizer"])
def test_appended_text_gains_no_space_with_sentencepiece(tmp_path, style):
    pieces = ["<s>", "</s>", "▁", *"abuser:ntio\n", "▁b"]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "b")]))
    if style == "normalizer":
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(pieces[:2])
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n</s>{% endfor %}b"
    auto = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    auto.save_pretrained(tmp_path)
    ours = Tokenizer(str(tmp_path), 1000)
    for text in ("b", " b", "b</s>b", "</s>b"):
        assert ours.encode("a") + ours.encode(text, after_reply=True) == auto.encode("a" + text)
    turns = [said("user", "a"), said("assistant", "a"), said("tool", "b")]
    added = ours.encode(Chat(turns[2:]), after_reply=True)
    whole = auto.apply_chat_template(turns, return_dict=False)
    assert whole[-len(added) - 1 :] == [pieces.index("a"), *added]


def test_a_message_with_calls_or_without_content_does_not_vanish(templated, oracle):
    messages = history({"x": 1})
    messages[3]["content"] = ""
    renamed = [*messages[:2], messages[2] | {"role": "gpt"}, messages[3] | {"role": "function"}]
    for index in (2, 3):
        sent = [*messages[:index], renamed[index], *messages[index + 1 :]]
        assert templated.ok("/tokenize", messages=sent)["tokens"] == oracle(messages)


def test_tools_are_found_in_each_form_that_rows_have_them():
    def tools_of(value):
        return for_template([said("user", "a")], {"tools": value}, None, False).tools

    one, padded = tool("f", "x"), tool("f", "x")
    padded["function"]["parameters"]["properties"]["y"] = None
    for value in (one, json.dumps(one), [json.dumps(one)], json.dumps([json.dumps(one)]), [padded]):
        assert tools_of(value) == [one]
    assert tools_of(["python"]) == tools_of(None) == tools_of("[]") == []
    with pytest.raises(ValueError, match="tools"):
        tools_of([len])
