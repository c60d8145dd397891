"""One batch from several streams, each with its own rows, reward and limits."""

from collections.abc import Mapping
from dataclasses import replace

from trainer_bridge import ranks
from trainer_bridge.stream.batch import (
    Batch,
    build_batch,
    describe_groups,
    groups_for_rank,
    with_numerics_of,
)
from trainer_bridge.stream.group import Group
from trainer_bridge.stream.stream import RolloutStream


def next_mixed_batch(streams: Mapping[str, tuple[RolloutStream, int]]) -> Batch:
    """Collective. Each named stream gives so many groups, and gets figures under its name."""
    if len(streams) == 1:
        ((stream, count),) = streams.values()
        return stream.next_batch(count)
    groups, figures, rescored = list[Group](), dict[str, float](), None
    for place, (name, (stream, count)) in enumerate(streams.items()):
        taken, own_rescored, origin = stream.take_groups(count)
        # Each stream counts its groups from 0, so the streams take turns at the batch's ids.
        groups += [replace(x, id=x.id * len(streams) + place, input=name) for x in taken.groups]
        if own_rescored:
            rescored = replace(own_rescored, group=own_rescored.group * len(streams) + place)
        own = describe_groups(taken.groups, taken.version) | taken.counts
        figures |= {f"{name}/{key}": value for key, value in own.items()}
        for key in taken.counts.keys() - {"equal_reward_groups"}:
            figures[key] = figures.get(key, 0) + taken.counts[key]
    origin = with_numerics_of(origin, [sample for group in groups for sample in group.samples])
    own_groups = groups_for_rank(groups, ranks.rank(), ranks.count())
    return build_batch(own_groups, groups, taken.version, figures, rescored, origin)
