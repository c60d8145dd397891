"""A stored sample as turns of tokens, with their text and their tool calls."""

from dataclasses import dataclass, field
from typing import Any, Literal

from tokenizers.decoders import DecodeStream

from rollout.data.replies import leaves_reasoning_open, reply_start
from rollout.data.sample import StoredSample
from rollout.text.detokenizer import Vocabulary
from rollout.text.parsers import split_reasoning, split_tool_calls, writes_channels
from rollout.text.parsers.calls import FORMATS, ToolCall
from rollout.view.vocabularies import turn_ranges


@dataclass
class ShownTurn:
    """A range of the prompt's and the output's tokens, end to end."""

    kind: Literal["prompt", "model", "environment"]
    start: int
    end: int
    calls: list[ToolCall] = field(default_factory=list)


def pieces_of(vocabulary: Vocabulary, ids: list[int]) -> list[str]:
    """Return each token's text. A character that spans tokens belongs to the last of them."""
    stream, pieces = DecodeStream(skip_special_tokens=False), []
    for token in ids:
        try:
            pieces.append(stream.step(vocabulary.tokenizer, token) or "")
        except Exception:  # an id that it lacks, or bytes that are no text
            stream = DecodeStream(skip_special_tokens=False)
            pieces.append("\ufffd")
    return pieces


def output_text(vocabulary: Vocabulary | None, stored: StoredSample) -> str:
    """All turns after the prompt. The stored text has only the last reply."""
    if vocabulary and (stored.text is None or 0 in (stored.loss_mask or ())):
        return vocabulary.decode_output(stored.output_ids)
    return stored.text or ""


def calls_in(vocabulary: Vocabulary, reply: str, before: str) -> list[ToolCall]:
    """Files do not name the model's format, so it follows from the reply's marks."""
    if writes_channels(vocabulary):
        return split_tool_calls(split_reasoning(reply, "gpt-oss")[1], "gpt-oss", None)[1]
    reply = reply[reply_start(reply, leaves_reasoning_open(before)) :]
    parsers: Any = [name for name, form in FORMATS.items() if form.opening in reply]
    # Llama leaves its mark out. Its calls differ from other JSON in having `parameters`.
    is_llama = vocabulary.tokenizer.token_to_id(FORMATS["llama3"].opening) is not None
    parsers += ["llama3"] if is_llama and '"parameters"' in reply else []
    return next(filter(None, (split_tool_calls(reply, each, None)[1] for each in parsers)), [])


def turns_of(
    vocabulary: Vocabulary | None, stored: StoredSample
) -> tuple[list[ShownTurn], list[str] | None]:
    """Return the turns, and each token's text if there is a tokenizer."""
    pieces = pieces_of(vocabulary, stored.prompt_ids + stored.output_ids) if vocabulary else None
    turns = [ShownTurn("prompt", 0, offset := len(stored.prompt_ids))]
    for is_sampled, start, end in turn_ranges(stored):
        turn = ShownTurn("model" if is_sampled else "environment", offset + start, offset + end)
        if vocabulary and pieces and is_sampled:
            before, reply = ("".join(pieces[x.start : x.end]) for x in (turns[-1], turn))
            turn.calls = calls_in(vocabulary, reply, before)
        turns.append(turn)
    return turns, pieces
