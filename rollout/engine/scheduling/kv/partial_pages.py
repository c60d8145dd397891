"""A prompt's last, partial page. The prefix cache cannot share it, as each sample goes on in it.

A later sample of that prompt gets a copy, and computes only the last token, for its logits. It
waits one step for that, since the page may be written in the very step that admits it.
"""

from rollout.engine.scheduling.kv.prefix_cache import Key
from rollout.engine.scheduling.sequence import Sequence
from rollout.protocol.constants import PAGE_SIZE

FEWEST_TOKENS = 3  # below that, computing them costs no more than the copy


def _key(sequence: Sequence) -> Key | None:
    """The page before it stands for all earlier tokens."""
    prompt = sequence.request.prompt
    index, tokens = divmod(len(prompt), PAGE_SIZE)
    if tokens < FEWEST_TOKENS or not sequence.can_cache or len(sequence.pages) < index:
        return None
    return sequence.salt, sequence.pages[index - 1] if index else None, *prompt[-tokens:]


class PartialPages:
    def __init__(self) -> None:
        self._owners: dict[Key, Sequence] = {}
        self._keys: dict[Sequence, Key] = {}

    def offer(self, sequence: Sequence) -> None:
        """Call it once the prompt is planned and its whole pages are published."""
        if (key := _key(sequence)) and key not in self._owners:
            self._owners[key] = sequence
            self._keys[sequence] = key

    def withdraw(self, sequence: Sequence) -> None:
        if key := self._keys.pop(sequence, None):
            del self._owners[key]

    def find(self, sequence: Sequence) -> int | None:
        """The page to copy, for a sequence that has just been given its cache hits."""
        prompt = len(sequence.request.prompt)
        is_new = sequence.tokens.count == prompt and sequence.first_needed == prompt - 1
        owner = self._owners.get(key) if is_new and (key := _key(sequence)) else None
        return owner.pages[prompt // PAGE_SIZE] if owner else None

    def clear(self) -> None:
        self._owners.clear()
        self._keys.clear()
