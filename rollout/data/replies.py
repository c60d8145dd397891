"""Where a model's reasoning ends and its reply begins, from the text alone.

Rewards read only the reply. Reasoning that was never closed runs to the end of the text.
"""

import re

# The tags that open and close reasoning: most families', Magistral's, Kimi-VL's, Seed's, Gemma 4's.
TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<seed:think>": "</seed:think>",
    "<|channel>": "<channel|>",
    "<|channel|>": "<|channel|>final<|message|>",  # gpt-oss: only its final channel is a reply
}
_CLOSING = "|".join(
    [*map(re.escape, TAGS.values()), r"<\|channel\|>final ?<\|constrain\|>\w*<\|message\|>"]
)
_TAG = re.compile(f"(?P<closing>{_CLOSING})|{'|'.join(map(re.escape, TAGS))}")
_OPENINGS = (*TAGS, "<|channel|>analysis<|message|>", "<|channel>thought")


def leaves_reasoning_open(prompt: str) -> bool:
    """Whether the output begins as reasoning. A tag that a prompt only mentions opens nothing."""
    return prompt.rstrip().endswith(_OPENINGS)


def reply_start(text: str, is_open: bool = False) -> int:
    """The offset of the reply, which is the text's length if there is none."""
    if not (tags := list(_TAG.finditer(text))):
        return len(text) if is_open else 0
    return tags[-1].end() if tags[-1]["closing"] else len(text)


def reply_of(text: str, reasoning_length: int) -> str:
    """The text after its known reasoning, and after any more that its own tags show."""
    rest = text[reasoning_length:]
    return rest[reply_start(rest) :]
