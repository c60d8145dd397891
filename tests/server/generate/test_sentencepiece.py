"""An output keeps its first space, although SentencePiece's decoders drop that of a text."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout.text.detokenizer import Vocabulary
from tests.support.models import scripted
from tests.support.server import Server

PIECES = ["<s>", "</s>", "<unk>", "▁The", "▁sky", "▁is", "▁blue", "▁today", ".", "▁", "s"]
BOS, EOS, _, THE, SKY, IS, BLUE, TODAY, DOT, SPACE, S = range(len(PIECES))
PROMPT = [BOS, THE, SKY, IS]
STRIPPING = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
DECODERS = [decoders.Metaspace(), decoders.Sequence([*STRIPPING, decoders.Strip(" ", 1, 0)])]


def backend(decoder):
    made = Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], unk_id=2))
    made.pre_tokenizer = pre_tokenizers.Metaspace()
    made.decoder = decoder
    made.add_special_tokens(PIECES[:3])
    return made


@pytest.fixture(scope="module")
def server(a, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    PreTrainedTokenizerFast(
        tokenizer_object=backend(DECODERS[1]), chat_template="{{ messages[0].content }}"
    ).save_pretrained(folder)
    with Server(a.path, "--tokenizer-path", folder) as running:
        running.upload(scripted(a.model, [IS, BLUE, TODAY, DOT, EOS])).raise_for_status()
        yield running


@pytest.mark.parametrize("decoder", DECODERS)
@pytest.mark.parametrize(
    ("ids", "text"),
    [
        ([BLUE, S], " blues"),
        ([BOS, BLUE], " blue"),
        ([SPACE, BLUE], "  blue"),
        ([S], "s"),
        ([], ""),
    ],
)
def test_an_output_is_what_it_adds_to_the_prompt(decoder, ids, text):
    vocabulary = Vocabulary(backend(decoder))
    assert vocabulary.decode_output(ids, skip_special=True) == text
    assert vocabulary.decode(PROMPT + ids, skip_special=True) == "The sky is" + text


def test_whole_streamed_and_resumed(server):
    reply = server.generate(PROMPT, {"return_text_in_logprobs": True})
    texts = [text for _, _, text in reply["meta_info"]["output_token_logprobs"]]
    assert (reply["text"], texts) == (" blue today.", [" blue", " today", ".", "</s>"])
    assert all(" blue today.".startswith(event["text"]) for event in server.stream(PROMPT))
    fields = {"resumed_tokens": 1}
    assert server.generate([*PROMPT, BLUE], fields)["text"] == " today."
    whole = server.generate([*PROMPT, BLUE], fields | {"return_resumed_text": True})
    assert whole["text"] == " blue today."


@pytest.mark.parametrize("stop", [{"stop": " blue"}, {"stop_regex": r"^\sb"}])
def test_a_stop_may_begin_with_the_first_space(server, stop):
    reply = server.generate(PROMPT, **stop)
    assert (reply["output_ids"], reply["text"]) == ([BLUE], "")


def test_an_echo_s_tokens_and_offsets_spell_its_text(server):
    body = {"prompt": PROMPT, "max_tokens": 2, "echo": True, "logprobs": 1}
    (choice,) = server.ok("/v1/completions", **body)["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == "The sky is blue today"
    assert logprobs["tokens"] == ["<s>", "The", " sky", " is", " blue", " today"]
    assert logprobs["text_offset"] == [0, 0, 3, 7, 10, 15]
    assert list(logprobs["top_logprobs"][4]) == [" blue"]


def test_chat(server):
    body = {"messages": [{"role": "user", "content": "The sky is"}], "logprobs": True}
    (choice,) = server.ok("/v1/chat/completions", **body)["choices"]
    first = choice["logprobs"]["content"][0]
    assert choice["message"]["content"] == " blue today."
    assert (first["token"], bytes(first["bytes"])) == (" blue", b" blue")
