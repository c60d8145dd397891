"""A stored sample as turns of tokens, for the page."""

import contextlib
import functools
import itertools
import json
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollout.data.sample import StoredSample
from rollout.text.loading import local_tokenizer
from rollout.text.parsers import split_tool_calls
from rollout.text.parsers.calls import FORMATS, ToolCall, as_calls

load_tokenizer = functools.cache(local_tokenizer)


def pieces_of(tokenizer: Tokenizer, ids: list[int]) -> list[str]:
    """Return each token's text. A character that spans tokens belongs to the last of them."""
    stream, pieces = DecodeStream(skip_special_tokens=False), []
    for token in ids:
        try:
            pieces.append(stream.step(tokenizer, token) or "")
        except Exception:  # an id that it lacks, or bytes that are no text
            stream = DecodeStream(skip_special_tokens=False)
            pieces.append("\ufffd")
    return pieces


def _calls_in(text: str) -> list[ToolCall]:
    """Files do not say which format the model writes, so each is tried."""
    with contextlib.suppress(ValueError, RecursionError):  # as a demanded call is written
        value = json.JSONDecoder().raw_decode(text.lstrip())[0]
        return (isinstance(value, list) and as_calls(value, None)) or []
    parsers: Any = [name for name, form in FORMATS.items() if form.opening in text]
    return next(filter(None, (split_tool_calls(text, each, None)[1] for each in parsers)), [])


def turns_of(stored: StoredSample, pieces: list[str] | None) -> list[dict[str, Any]]:
    """Ranges of the prompt's and the output's tokens, end to end."""
    end = len(stored.prompt_ids)
    turns: list[dict[str, Any]] = [{"kind": "prompt", "start": 0, "end": end, "calls": []}]
    for is_sampled, run in itertools.groupby(stored.loss_mask or [1] * len(stored.output_ids)):
        start, end = end, end + len(list(run))
        calls = _calls_in("".join(pieces[start:end])) if pieces and is_sampled else []
        kind = "model" if is_sampled else "environment"
        turns.append({"kind": kind, "start": start, "end": end, "calls": calls})
    return turns
