"""JSON whose long parts are made only while it is written.

As Python objects, a reply takes many times the memory of its text, and one call of the encoder
holds the GIL until it has written all of it. A reply may therefore hold iterators in place of
lists, and the two classes below. `encode` writes a small one at once, and `pieces` a large one.
"""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

PIECE_BYTES = 2**18


class Base64:
    """Bytes in parts, written as one string."""

    def __init__(self, parts: list[bytes]) -> None:
        self._parts = parts

    def fragments(self) -> Iterator[bytes]:
        yield b'"'
        rest = b""  # base64 takes three bytes at a time
        for part in self._parts:
            for start in range(0, len(part), PIECE_BYTES):
                data = rest + part[start : start + PIECE_BYTES]
                whole = len(data) - len(data) % 3
                yield base64.b64encode(data[:whole])
                rest = data[whole:]
        yield base64.b64encode(rest) + b'"'


class GrowingArray:
    """A list that each event of a stream repeats. Each item is encoded once, and kept as text."""

    def __init__(self) -> None:
        self._blocks = [bytearray()]  # each of whole items
        self._unwritten: list[Iterable[Any]] = []

    def extend(self, items: Iterable[Any]) -> None:
        self._unwritten.append(items)

    def fragments(self) -> Iterator[bytes | bytearray]:
        blocks = self._blocks
        while self._unwritten:
            for item in self._unwritten.pop(0):
                if len(blocks[-1]) > PIECE_BYTES:
                    blocks.append(bytearray())
                blocks[-1] += b"," + encode(item) if blocks[0] else encode(item)
        yield b"["
        yield from blocks
        yield b"]"


def _at_once(value: Any) -> Any:
    if isinstance(value, Base64 | GrowingArray):
        return msgspec.Raw(b"".join(value.fragments()))
    return list(value)


encode = msgspec.json.Encoder(enc_hook=_at_once).encode


def _fragments(value: Any) -> Iterator[bytes | bytearray]:
    """Only objects and iterators are entered, so a list is always written at once."""
    if isinstance(value, dict):
        yield b"{"
        for index, (key, item) in enumerate(value.items()):
            yield b"," * bool(index) + encode(key) + b":"
            yield from _fragments(item)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            if index:
                yield b","
            yield from (encode(item),) if isinstance(item, tuple | list) else _fragments(item)
        yield b"]"
    elif isinstance(value, Base64 | GrowingArray):
        yield from value.fragments()
    else:
        yield encode(value)


def pieces(value: Any) -> Iterator[bytes]:
    """Yield the JSON in pieces, none of which ends inside a character."""
    piece = bytearray()
    for fragment in _fragments(value):
        piece += fragment
        if len(piece) >= PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece)
