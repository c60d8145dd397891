"""Text from single tokens, where a server would merge them as timing has it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from rollout import SamplingParams
from rollout.text.detokenizer import Detokenizer, Vocabulary
from rollout.text.output import GrowingText
from rollout.text.stops import StopMatcher
from tests.support.models import encode, tokenizer


def sentencepiece_like():
    pieces = ["<s>", "▁", "▁a", "b", "▁世", *(f"<0x{byte:02X}>" for byte in "世界\n".encode())]
    backend = Tokenizer(models.BPE(dict(map(reversed, enumerate(pieces))), [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["<s>"])
    return Vocabulary(backend)


BYTES = Vocabulary(tokenizer().backend_tokenizer)
ALPHABETS = [(BYTES, [0, 299, *encode("世界🙂 a")]), (sentencepiece_like(), list(range(13)))]


def test_characters_that_arrive_byte_by_byte_appear_once_and_whole():
    growing = GrowingText(BYTES, SamplingParams())
    shown = [growing.push([token]) for token in encode("世界🙂")]
    assert shown == ["", "", "世", "世", "世", "世界", "世界", "世界", "世界", "世界🙂"]


@pytest.mark.parametrize(("vocabulary", "alphabet"), ALPHABETS)
@given(data=st.data(), skip=st.booleans())
def test_text_only_grows_towards_the_whole_decoding(vocabulary, alphabet, data, skip):
    ids = data.draw(st.lists(st.sampled_from(alphabet), max_size=20))
    detokenizer, whole = Detokenizer(vocabulary, skip), vocabulary.decode_output(ids, skip)
    for token in ids:
        detokenizer.push([token])
        assert whole.startswith(detokenizer.text)
    assert detokenizer.text + detokenizer.pending == whole


@given(
    st.text("an世<s", max_size=25), st.lists(st.text("an世<s", min_size=1, max_size=3), min_size=1)
)
def test_a_stop_is_found_at_the_first_token_that_completes_it(text, stops):
    ids, matcher = encode(text), StopMatcher(BYTES, SamplingParams(stop=stops), [])
    ends = range(1, len(ids) + 1)
    expected = next((end for end in ends if any(s in BYTES.decode(ids[:end]) for s in stops)), None)
    assert next((end for end in ends if matcher.push(ids[end - 1])), None) == expected
