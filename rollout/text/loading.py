"""A checkpoint's tokenizer with its chat template, however its maker publishes them."""

import base64
from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from rollout.protocol.validation import convert, parse_json

_WORD_START = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# How Kimi cuts text before merging. Its folders state this only in code, which we never run.
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_WORD_START}{_UPPER}*{_LOWER}+{_CONTRACTION}"
    rf"|{_WORD_START}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_KIMI_ADDED_TOKENS = 256


def from_tiktoken(path: Path, config: dict[str, Any]) -> Any:
    """Each line of the file has a token in base64 and its rank. Added tokens follow those."""
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    lines = map(bytes.split, filter(None, path.read_bytes().splitlines()))
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    converter: Any = TikTokenConverter(str(path), KIMI_PATTERN, extra_special_tokens=[])
    converter.load_tiktoken_bpe = lambda _: ranks  # tiktoken's own reader caches by the path
    backend, named = converter.converted(), config["added_tokens_decoder"]
    for token in range(len(ranks), len(ranks) + _KIMI_ADDED_TOKENS):
        own = named.get(str(token), {"content": f"<|reserved_token_{token}|>"})
        special = own.get("special", True)
        backend.add_tokens([AddedToken(own["content"], special=special, normalized=False)])
    keys = ("bos_token", "eos_token", "pad_token", "chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **{k: config.get(k) for k in keys})


def load_tokenizer(location: str, revision: str | None = None) -> Any:
    """Return one of transformers' tokenizers, from a folder or a hub name."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    def find(name: str) -> Path | None:
        path = cached_file(
            location,
            name,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return Path(path) if path else None

    def read_json(name: str) -> dict[str, Any]:
        return (
            convert(parse_json(path.read_bytes().removeprefix(BOM_UTF8), name), dict, name)
            if (path := find(name))
            else {}
        )

    config = read_json("tokenizer_config.json")
    if config.get("tokenizer_class") == "TikTokenTokenizer" and (ranks := find("tiktoken.model")):
        tokenizer = from_tiktoken(ranks, config)
    else:  # where mistral-common is installed, the default would be its tokenizer
        tokenizer = AutoTokenizer.from_pretrained(
            location, revision=revision, trust_remote_code=False, mistral_format=False
        )
    # A processor's template wins over its tokenizer's, and the newer file over the older.
    if template := find("chat_template.jinja"):
        tokenizer.chat_template = tokenizer.chat_template or template.read_text("utf-8-sig")
    elif source := read_json("chat_template.json").get("chat_template"):
        tokenizer.chat_template = source
    return tokenizer
