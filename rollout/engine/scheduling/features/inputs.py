"""What a sequence's KV can depend on besides its tokens: an adapter, images, or embeddings."""

import hashlib

from rollout.engine.scheduling.plan import Chunk
from rollout.engine.scheduling.sequence import Feature
from rollout.protocol.messages import Image


class LoraChoice(Feature):
    def __init__(self, key: int) -> None:
        self._key = key
        self.salt = (("adapter", key),)

    def add_to(self, chunk: Chunk) -> None:
        chunk.adapter = self._key


class CacheSalt(Feature):
    """The KV is the same with any salt. It keeps callers from learning of each other's prompts."""

    def __init__(self, parts: tuple[str, ...]) -> None:
        self.salt = (("caller", *parts),)


class ImageInputs(Feature):
    can_draft = False

    def __init__(self, images: list[Image]) -> None:
        self._images = images
        self.salt = tuple(hashlib.sha256(image.data).digest() for image in images)
        self._shift = sum(image.positions_saved for image in images)

    def add_to(self, chunk: Chunk) -> None:
        if chunk.start <= self._images[-1].positions[-1]:
            chunk.images = self._images
        else:
            chunk.rope_shift = self._shift


class PromptEmbeddings(Feature):
    can_cache = False  # the prompt's tokens are only placeholders
    can_draft = False

    def __init__(self, rows: bytes, count: int) -> None:
        self._rows = rows
        self._row_bytes = len(rows) // count

    def add_to(self, chunk: Chunk) -> None:
        end = chunk.start + len(chunk.tokens)
        chunk.embeddings = self._rows[chunk.start * self._row_bytes : end * self._row_bytes]
