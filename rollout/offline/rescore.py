"""A file of samples as the source of a run, so that it can be scored again without a model."""

import hashlib
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from msgspec.structs import replace

from rollout.data.sample import StoredSample
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput, name_some
from rollout.offline.groups import PlannedGroup
from rollout.offline.options import with_flags
from rollout.offline.output import CODE_KEY, sample_at, scan
from rollout.offline.reasoning import ReasoningFinder

log = logging.getLogger(__name__)

_REWARD_KEYS = ("reward", "reward_weights", "answer_key", CODE_KEY)
_MAY_DIFFER = {"n": 0, CODE_KEY: ""}  # between the lines of an unfinished run
_DIGEST_KEYS = ("weights", "model", "input", "samples")


class _Key(NamedTuple):
    """Which sample a line is. Only the viewer's exports hold several steps, and name groups."""

    row: int
    sample: int
    seed: int
    step: int | None
    group: int | None


def _key(stored: StoredSample) -> _Key:
    return _Key(stored.index, stored.sample, stored.sampling_seed, stored.step, stored.group)


def _unscored(stored: StoredSample) -> StoredSample:
    return replace(stored.unscored(), run={})


class SampleFile:
    def __init__(
        self, file: IO[bytes], scorer: Scorer, skips_invalid: bool, finder: ReasoningFinder
    ) -> None:
        self._file = file
        self._finder = finder
        self._run: dict[str, Any] = {}
        self._digest = hashlib.sha256()
        problems: dict[int, str] = {}  # by line
        lines: dict[_Key, int] = {}  # their starts; the last of a sample counts
        self._episodes: dict[int, int] = {}  # by the start of a line that names one
        for number, start, text, stored in scan(file):
            self._digest.update(text)
            try:
                if stored is None:
                    raise InvalidInput("it is not a sample")
                if self._run and stored.run | _MAY_DIFFER != self._run | _MAY_DIFFER:
                    raise InvalidInput("it is from another run than the lines before it")
                scorer.check_row(stored.data)
            except InvalidInput as error:
                problems[number] = with_flags(error)
                continue
            self._run = stored.run
            lines[_key(stored)] = start
            if stored.episode is not None:
                self._episodes[start] = stored.episode
        if not lines or (problems and not skips_invalid):
            named = name_some([f"line {number}: {why}" for number, why in problems.items()])
            hint = ": fix them, or pass --skip-invalid" if lines else ""
            raise InvalidInput(
                f"{file.name} has {len(lines)} samples, {len(problems)} bad lines ({named}){hint}"
            )
        self.skipped = len(problems)

        # A training step may have taken a row twice. Each time is a group.
        times = Counter[tuple[int, int]]()
        groups = defaultdict[tuple[int, ...], list[_Key]](list)
        for key in lines:
            if key.group is None:
                groups[key.row, times[key[:2]]].append(key)
                times[key[:2]] += 1
            else:
                groups[key.row, key.step or 0, key.group].append(key)
        in_order = [sorted(groups[key]) for key in (sorted(groups) if self._run else groups)]
        self._sizes = list(map(len, in_order))
        self._places = {key: place for place, key in enumerate(itertools.chain(*in_order))}
        self._starts = [lines[key] for key in self._places]
        self.group_of = [group for group, size in enumerate(self._sizes) for _ in range(size)]
        if short := sum(size < self._run.get("n", 0) for size in self._sizes):
            if scorer.needs_whole_groups:
                raise InvalidInput(
                    f"a group reward needs whole groups: finish the run of {file.name}"
                )
            log.warning("%d groups of %s lack samples: its run is unfinished", short, file.name)

    def __len__(self) -> int:
        return len(self._starts)

    def identity(self, rewards: dict[str, Any]) -> dict[str, Any]:
        """Return the `run` that these samples would have if made under the new rewards."""
        kept = {key: value for key, value in self._run.items() if key not in _REWARD_KEYS}
        digests = {key: kept.pop(key) for key in _DIGEST_KEYS if key in kept}  # they stand last
        return kept | rewards | (digests or {"samples": self._digest.hexdigest()[:16]})

    def place_of(self, stored: StoredSample) -> int | None:
        return self._places.get(_key(stored))

    def is_scored_by(self, place: int, scored: StoredSample) -> bool:
        """Not if the input has been edited since, to mend an answer for instance."""
        return _unscored(scored) == _unscored(self._sample(place))

    def _sample(self, place: int) -> StoredSample:
        return self._finder.marked(sample_at(self._file, self._starts[place]))

    async def _read(self, place: int) -> StoredSample:
        return self._sample(place)

    def groups(self) -> Iterator[PlannedGroup]:
        for start, end in itertools.pairwise(itertools.accumulate(self._sizes, initial=0)):
            named = [
                (place, self._episodes.get(self._starts[place])) for place in range(start, end)
            ]
            lasts = {episode: place for place, episode in named if episode is not None}
            followers = {p: lasts[e] for p, e in named if e is not None and p != lasts[e]}
            yield PlannedGroup(range(start, end), self._read, followers)
