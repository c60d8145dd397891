"""A grammar that applies only after the reasoning which the prompt has opened.

    <think> | free text </think> | a token of line breaks, or none | the grammar's text
     prompt | output

A model with channels is made to write the headers around its reasoning, whose tag is `<|end|>`.

The reasoning is sampled as without a grammar, but it cannot end the sample. The tag is found in the
tokens' bytes, since a model may spell it in any way. As with a plain grammar, the mask depends only
on the output so far, so a sample resumes exactly.
"""

from collections.abc import Iterable
from typing import Protocol

LINE_BREAKS = (b"\n", b"\n\n")


class Constraint(Protocol):
    """One sample's place in its grammar."""

    mask: bytes  # the tokens that may follow: a bit per token, the lowest first

    def push(self, tokens: list[int]) -> str | None:
        """Advance past `tokens` and update the mask. Returns an error message, or None."""


def _bits(ids: Iterable[int]) -> int:
    return sum(1 << index for index in set(ids))


def _begun_tag(text: bytes, tag: bytes) -> bytes:
    """The longest start of the tag with which `text` ends."""
    end = text[text.rfind(tag[:1]) :]
    return end if tag.startswith(end) else b""


class ReasoningTokens:
    """What a vocabulary's tokens mean for the end of reasoning."""

    def __init__(
        self,
        pieces: list[bytes],
        size: int,
        eos_ids: list[int],
        tag: bytes,
        breaks: tuple[bytes, ...],
    ) -> None:
        """One token of `breaks` may stand between the tag and the answer."""
        self.tag = tag
        self.pieces = pieces + [b""] * (size - len(pieces))
        self.line_breaks = _bits(i for i, piece in enumerate(pieces) if piece in breaks)
        # A token that ends the tag and goes on with text would begin the answer unchecked.
        closers = [(index, piece) for index, piece in enumerate(pieces) if tag[-1:] in piece]
        self.banned = dict[bytes, frozenset[int]]()  # by the part of the tag that has been written
        self.masks = dict[bytes, bytes]()
        for begun in (tag[:length] for length in range(len(tag))):
            overrunning = (i for i, end in closers if (begun + end).partition(tag)[2].strip(b"\n"))
            self.banned[begun] = banned = frozenset([*eos_ids, *overrunning])
            allowed = ((1 << size) - 1) & ~_bits(banned)
            self.masks[begun] = allowed.to_bytes(-(-size // 32) * 4, "little")


class AfterTokens:
    """A `Constraint` that demands some tokens, and then is another."""

    def __init__(self, demanded: list[int], then: Constraint) -> None:
        self._left = demanded
        self._then = then
        self.mask = self._mask()

    def _mask(self) -> bytes:
        later = self._then.mask
        return (1 << self._left[0]).to_bytes(len(later), "little") if self._left else later

    def push(self, tokens: list[int]) -> str | None:
        count = min(len(self._left), len(tokens))
        if tokens[:count] != self._left[:count]:
            return "a message lacks its header"
        self._left = self._left[count:]
        problem = None if self._left else self._then.push(tokens[count:])
        self.mask = self._mask()
        return problem


class AfterReasoning:
    """A `Constraint` that holds another back until the reasoning has closed."""

    def __init__(self, answer: Constraint, tokens: ReasoningTokens) -> None:
        self._answer = answer
        self._tokens = tokens
        self._begun: bytes | None = b""  # the part of the tag written so far; None after all of it
        self._skippable = 0  # a bit for each line break that may now stand before the answer
        self.mask = tokens.masks[b""]

    def push(self, tokens: list[int]) -> str | None:
        taken = 0
        while self._begun is not None and taken < len(tokens):
            if tokens[taken] in self._tokens.banned[self._begun]:
                return "the reasoning has not been closed"
            self._reason(self._begun + self._tokens.pieces[tokens[taken]])
            taken += 1
        if self._begun is not None:
            self.mask = self._tokens.masks[self._begun]
            return None
        if rest := tokens[taken:]:
            rest = rest[1:] if self._skippable >> rest[0] & 1 else rest
            self._skippable = 0
        problem = self._answer.push(rest)
        self.mask = mask = self._answer.mask
        if self._skippable:
            allowed = int.from_bytes(mask, "little") | self._skippable
            self.mask = allowed.to_bytes(len(mask), "little")
        return problem

    def _reason(self, text: bytes) -> None:
        tag = self._tokens.tag
        self._begun = None if tag in text else _begun_tag(text, tag)
        if text.endswith(tag):  # a line break that the grammar allows is the answer's own
            self._skippable = self._tokens.line_breaks & ~int.from_bytes(
                self._answer.mask, "little"
            )
