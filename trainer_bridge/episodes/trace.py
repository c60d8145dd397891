"""All that an episode has sampled, as a tree of token ids from which training rows are cut.

A turn is one reply, with the tokens that were put between its parent's reply and itself. A retry or
a second branch is a sibling, and an unrelated prompt is another root. Sampled ids never change.

    prompt | reply 1 -+- tool result | reply 2      row 1: all of this path
                      +- user message | reply 3     row 2: reply 3, with its path as the prompt
"""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from rollout.data.sample import Sample
from rollout.errors import InvalidInput
from rollout.protocol.generation import LastReply
from rollout.protocol.replay import Draw, Numerics


@dataclass(eq=False)
class Turn:
    parent: "Turn | None"
    given: list[int]  # the tokens between the parent's reply and this one
    reply: Sample  # without its `prompt_ids`, which the path holds
    opening: int  # in a root, how many of `given` are the prompt; the rest count as output
    reward: float | None = None  # of this call alone, which then ends its row

    def path(self) -> list["Turn"]:
        """The turns from the root down to this one."""
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def ids(self) -> list[int]:
        """All tokens up to the end of this reply."""
        ids: list[int] = []
        for turn in self.path():
            ids += turn.given + turn.reply.output_ids
        return ids

    def as_last_reply(self, call_names: list[str] | None = None) -> LastReply:
        return LastReply(
            self.reply.output_ids, self.reply.finish_reason != "stop", call_names or []
        )


class Trace:
    def __init__(self) -> None:
        self.turns: list[Turn] = []  # in the order in which their replies ended
        self.spent_tokens = 0  # of `max_episode_tokens`: all but the roots' prompts
        self.tool_calls = 0  # those parsed at the episode's URL, plus appended tool results

    def note_tool_calls(self, count: int) -> None:
        self.tool_calls += count

    def add(self, parent: Turn | None, sample: Sample, opening: int | None = None) -> Turn:
        """Record a sample whose prompt goes on from `parent`."""
        start = len(parent.ids()) if parent else 0
        if len(sample.prompt_ids) < start:
            raise InvalidInput("a server has cut sampled tokens off (--allow-auto-truncate)")
        given = sample.prompt_ids[start:]
        opening = 0 if parent else len(given[:opening])
        self.turns.append(Turn(parent, given, replace(sample, prompt_ids=[]), opening))
        self.spent_tokens += len(given) - opening + len(sample.output_ids)
        return self.turns[-1]

    def settle(self, turns: list[Turn], reward: float | None) -> None:
        """Give one agent's rows a reward of their own. With None, they are not trained on."""
        parents, own = {turn.parent for turn in turns}, set(turns)
        for turn in own - parents:
            turn.reward = reward
        if reward is None:
            self.turns = [turn for turn in self.turns if turn not in own]

    def rows(self) -> Iterator[tuple[Sample, float | None]]:
        """Yield each row with its own reward, if it has one. The last reply's row comes last.

        A turn joins the row that its parent ends, unless the parent has a reward. Any other turn
        begins a row. So each sampled token is in exactly one loss mask.
        """
        by_last_turn: dict[Turn | None, list[Turn]] = {}
        for turn in self.turns:
            may_join = turn.parent and turn.parent.reward is None
            by_last_turn[turn] = [*(by_last_turn.pop(turn.parent, []) if may_join else ()), turn]
        for turns in by_last_turn.values():
            if (row := as_row(turns)).output_ids:
                yield row, turns[-1].reward


def as_row(turns: list[Turn]) -> Sample:
    """Join consecutive turns. The text and the finish reason are the last reply's."""
    first = turns[0]
    opening = len(first.given) if first.parent else first.opening
    ids, logprobs, versions = list[int](), list[float](), list[str | None]()
    draws, numerics = list[Draw](), list[Numerics | None]()
    for turn in turns:
        between = turn.given[opening:] if turn is first else turn.given
        start = len(ids) + len(between)
        draws += (replace(x, start=start, end=start + x.end) for x in turn.reply.draws)
        numerics += [None] * len(between) + turn.reply.numerics if turn.reply.draws else []
        ids += between + turn.reply.output_ids
        logprobs += [0.0] * len(between) + turn.reply.logprobs
        versions += [None] * len(between) + turn.reply.versions
    return replace(
        turns[-1].reply,
        prompt_ids=(first.parent.ids() if first.parent else []) + first.given[:opening],
        output_ids=ids,
        logprobs=logprobs,
        versions=versions,
        sampling_seed=first.reply.sampling_seed,
        cached_tokens=sum(turn.reply.cached_tokens for turn in turns),
        loss_mask=[int(each is not None) for each in versions] if None in versions else None,
        draws=draws,
        numerics=numerics,
    )
