"""Speculative decoding without a draft model: guess that a sample repeats text it has seen.

A guess continues the longest match of the sample's last tokens, in its own context or in another
sample of its prompt. The step draws a token after each drafted one, with that position's own random
number, and a draft counts only while it equals what was drawn. So guesses change no output.

With overlap, a step is planned while the last token of each sample is still being drawn. The guess
then covers that token too, and the draft is the rest of it. After a step with drafts, nobody knows
the next positions, so that one step is collected before the next is planned.

`Costs` predicts which tokens are worth drafting in a step. `DraftSwitch` measures whether drafting
pays at all. While it is off, nothing is guessed either.
"""

import math
import sys
from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakValueDictionary

from rollout.engine.scheduling.draft_switch import DraftSwitch
from rollout.engine.scheduling.features.drafts import Drafts
from rollout.engine.scheduling.plan import Chunk
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.engine.scheduling.sequence import Sequence
from rollout.engine.scheduling.tokens import Tokens

MATCH_LENGTHS = (2, 3, 5, 8, 16)  # acceptance is tracked for each, since longer matches hold longer
FIRST_RATES = (0.15, 0.3, 0.5, 0.6, 0.8)
LEARNING_RATE = 0.1
PATIENCE = 8  # after so many misses in a row, a sample guesses only once in so many tokens
SIBLINGS = 16  # the latest samples of a prompt are searched


@dataclass(frozen=True)
class Costs:
    """What drafts cost on a kind of device."""

    # The rows whose arithmetic takes as long as a read of the weights. The two overlap, and a
    # step's time is close to the hypotenuse of both.
    free_rows: int
    largest_batch: int  # beyond it, even a sure draft gains less than the guessing costs
    surcharge: float = 0.0  # of a step with any draft, as a fraction of a step without

    def step_time(self, rows: int) -> float:
        return math.hypot(self.free_rows, rows)


COSTS = {"cpu": Costs(7, 14), "cuda": Costs(64, 32, surcharge=0.3)}  # a GPU loses its overlap


class SearchableTokens:
    """Tokens as characters, so that `str.rfind` does the search and nothing needs an index."""

    def __init__(self, tokens: Tokens, start: int = 0) -> None:
        self._tokens = tokens
        self._start = start
        self._text = ""

    def read(self) -> str:
        if new := self._tokens.between(self._start + len(self._text), self._tokens.count):
            self._text += "".join([chr(min(token, sys.maxunicode)) for token in new])
        return self._text


@dataclass
class Siblings:
    """The samples of one prompt. Finished ones stay, so that the last can draft from them."""

    outputs: deque[SearchableTokens] = field(default_factory=lambda: deque(maxlen=SIBLINGS))
    rates: list[float] = field(default_factory=lambda: list(FIRST_RATES))  # by MATCH_LENGTHS


def _length_class(matched: int) -> int:
    return sum(matched >= length for length in MATCH_LENGTHS) - 1


class Guesser:
    """Guesses one sequence's next tokens."""

    def __init__(self, tokens: Tokens, prompt_length: int, group: Siblings) -> None:
        self._tokens = tokens
        self._context = SearchableTokens(tokens)
        self._group = group
        self._output = SearchableTokens(tokens, max(prompt_length - MATCH_LENGTHS[-1], 0))
        group.outputs.append(self._output)
        self.drafts = Drafts()
        self._guess: list[int] = []
        self._position = self._matched = 0
        self._misses = 0  # guesses in a row whose first token was wrong

    def learn(self) -> None:
        """Update the acceptance rates from the last guess, even if it was never drafted."""
        rates = self._group.rates
        drawn = self._tokens.between(self._position, self._position + len(self._guess))
        if drawn:
            self._misses = 0 if drawn[0] == self._guess[0] else self._misses + 1
        for index, (guessed, token) in enumerate(zip(self._guess, drawn, strict=False)):
            length_class = _length_class(self._matched + index)
            rates[length_class] += LEARNING_RATE * ((guessed == token) - rates[length_class])
            if guessed != token:
                break
        self._guess = []

    def guess(self, most: int) -> list[tuple[int, float]]:
        """Return up to `most` tokens, each with the chance that it and all before it hold."""
        if self._misses >= PATIENCE and self._tokens.count < self._position + PATIENCE:
            return []
        own = self._context.read()
        following = ""
        untried = deque(MATCH_LENGTHS)
        others = [each.read() for each in self._group.outputs if each is not self._output]
        for text in (own, *others):  # each must beat the longest match so far
            while untried and (length := untried[0]) <= len(own):
                if (found := text.rfind(own[-length:], 0, len(text) - 1)) < 0:
                    break
                following = text[found + length : found + length + most]
                if text is own:  # a match near the end is a loop, which goes round again
                    following = (following * most)[:most]
                self._matched = untried.popleft()
        self._guess = list(map(ord, following))
        self._position = self._tokens.count
        chance = 1.0
        chances = []
        for index, token in enumerate(self._guess):
            chance *= self._group.rates[_length_class(self._matched + index)]
            chances.append((token, chance))
        return chances


class Speculation:
    def __init__(self, scheduler: Scheduler, most: int, costs: Costs) -> None:
        """`most` is the longest draft."""
        self._scheduler = scheduler
        self._most = most
        self._costs = costs
        self._groups: WeakValueDictionary[int, Siblings] = WeakValueDictionary()
        self._guessers: WeakKeyDictionary[Sequence, Guesser] = WeakKeyDictionary()
        self._switch = DraftSwitch()
        self._draftable_steps = 0  # in a row, up to the latest

    def join(self, sequence: Sequence) -> None:
        if self._scheduler.is_idle:  # a new workload, of which earlier timings say nothing
            self._switch = DraftSwitch()
        if all(feature.can_draft for feature in sequence.features):
            request = sequence.request
            length = len(request.prompt) - request.resumed_tokens
            group = self._groups.setdefault(sequence.group, Siblings())
            guesser = self._guessers[sequence] = Guesser(sequence.tokens, length, group)
            sequence.features.append(guesser.drafts)

    def extend(self, plan: dict[Sequence, Chunk]) -> None:
        is_large = len(plan) > self._costs.largest_batch
        if not plan or is_large or any(len(chunk.tokens) > 1 for chunk in plan.values()):
            self._draftable_steps = 0
            return
        self._draftable_steps += 1
        if not self._switch.is_on:
            return
        offers = []
        for sequence, chunk in plan.items():
            if (guesser := self._guessers.get(sequence)) and chunk.sampling:
                guesser.learn()
                most = min(self._most, sequence.max_length - sequence.length - 1)
                pending = sequence.length - sequence.tokens.count
                guess = guesser.guess(most + pending)[pending:]
                offers += [(chance, token, sequence) for token, chance in guess]
        for sequence, draft in self._choose(offers, len(plan)).items():
            chunk = plan[sequence]
            if draft := draft[: self._scheduler.make_room(sequence, chunk, len(draft))]:
                self._guessers[sequence].drafts.propose(sequence, chunk, draft)

    def record_step(self, sequences: int, tokens: int, seconds: float) -> None:
        """Time the step that `extend` last saw. It sampled `tokens` for so many sequences."""
        if self._draftable_steps > 1:  # with overlap, the first one may have waited for a prefill
            # Progress is the predicted time of these tokens without drafts, so that steps of
            # different batch sizes compare.
            self._switch.record(tokens / sequences * self._costs.step_time(sequences), seconds)

    def _choose(
        self, offers: list[tuple[float, int, Sequence]], rows: int
    ) -> dict[Sequence, list[int]]:
        """Take the likeliest tokens first, while each raises the expected tokens per second."""
        drafts = dict[Sequence, list[int]]()
        expected = float(rows)
        costs = self._costs
        plain_rate = rows / costs.step_time(rows)
        offers.sort(key=lambda offer: -offer[0])  # stable, and a draft's chances never rise
        for chance, token, sequence in offers[: self._scheduler.budget - rows]:
            slowdown = costs.step_time(rows + 1) / costs.step_time(rows)
            if expected + chance <= expected * slowdown:
                break
            drafts.setdefault(sequence, []).append(token)
            expected, rows = expected + chance, rows + 1
        rate = expected / costs.step_time(rows)
        return drafts if rate > plain_rate * (1 + costs.surcharge) else {}
