"""A run from start to end: check the rows, sample what the output lacks, sum up."""

import asyncio
import contextlib
import importlib.util
import itertools
import logging
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace
from tqdm import tqdm

from rollout.data.failures import Failures
from rollout.data.files.reader import read_entries
from rollout.data.sample import StoredSample, note_tokenizer
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput, RolloutError, missing_extra, printable
from rollout.offline.groups import GroupWriter, PlannedGroup
from rollout.offline.jobs import Job, Jobs
from rollout.offline.options import RunOptions, with_flags
from rollout.offline.output import OutputFile
from rollout.offline.rescore import SampleFile
from rollout.offline.samplers import Sampler, local_sampler, remote_sampler
from rollout.offline.summary import summarise
from rollout.protocol.keys import Keys
from rollout.protocol.sampling import SamplingParams, derive_seed
from rollout.protocol.settings import Settings

log = logging.getLogger(__name__)

RESCORED_AT_ONCE = 512


def run(options: RunOptions, settings: Settings | None, keys: Keys) -> None:
    """Without `settings`, the samples come from `options.server`, or from the input."""
    try:
        _run(options, settings, keys)
    except RolloutError as error:
        error.args = (with_flags(error),)
        raise


def _run(options: RunOptions, settings: Settings | None, keys: Keys) -> None:
    _check_early(options)
    failures = Failures(options.on_error, options.error_retries, options.max_error_share)
    try:
        with contextlib.ExitStack() as stack:
            if scorer := _scorer(options, failures):
                stack.callback(scorer.close)
            output = stack.enter_context(contextlib.closing(OutputFile(options.output)))
            writer = GroupWriter(output, scorer, failures)
            if scorer and options.rescore:
                summary = _rescore(options, scorer, output, writer)
            else:
                summary = asyncio.run(_sample(options, settings, keys, scorer, output, writer))
    except OSError as error:
        raise RolloutError(f"{error}; what is written stays, and running again continues") from None
    summary |= {"dropped_groups": writer.dropped} if failures.drops else {}
    for name, value in summary.items():
        print(
            f"{printable(name, keep=''):22} {value if isinstance(value, int) else round(value, 4)}"
        )
    if options.wandb:
        import wandb

        config = asdict(options) | (asdict(settings) if settings else {})
        with wandb.init(project=os.environ.get("WANDB_PROJECT", "rollout"), config=config) as board:
            board.log(summary)


def _check_early(options: RunOptions) -> None:
    """What can be refused before a model is loaded."""
    if not options.input or not options.output:
        raise InvalidInput("--input and --output are required")
    if options.sampling().min_new_tokens > options.max_new_tokens:
        raise InvalidInput("--min-new-tokens is above --max-new-tokens")
    options.template_variables()
    if options.wandb and not importlib.util.find_spec("wandb"):
        raise missing_extra("--wandb", "wandb", "train")
    if options.rescore:
        if not options.reward or not os.path.isfile(options.input):
            raise InvalidInput("--rescore needs --reward, and a file of samples as --input")
        if os.path.exists(options.output) and os.path.samefile(options.input, options.output):
            raise InvalidInput("--rescore leaves its input as it is: choose another --output")
    elif os.path.isfile(options.input) or not os.path.exists(options.input):  # not a pipe
        next(read_entries(options.input, options.prompt_key, options.encoding), None)


def _scorer(options: RunOptions, failures: Failures) -> Scorer | None:
    if (rewards := options.rewards()) is None:
        if options.reward_weights:
            raise InvalidInput("--reward-weights needs --reward NAME=REWARD")
        return None
    if isinstance(rewards, str) and len(set(options.reward or ())) > 1:
        log.warning("only the last --reward counts; to add several up, write each as NAME=REWARD")
    limits = options.reward_timeout, options.reward_processes
    return Scorer(rewards, *limits, options.weights(), failures, options.answer_key)


def _summary(output: OutputFile, group_of: Callable[[int], int], n: int = 1) -> dict[str, float]:
    """Of the groups that have `n` samples. One that was dropped from a larger run has fewer."""
    groups = itertools.groupby(output.finish(), lambda placed: group_of(placed[0]))
    samples = ([stored for _, stored in group] for _, group in groups)
    return summarise(group for group in samples if len(group) >= n)


def _rescore(
    options: RunOptions, scorer: Scorer, output: OutputFile, writer: GroupWriter
) -> dict[str, float]:
    with open(options.input, "rb") as file:
        samples = SampleFile(file, scorer, options.skip_invalid)
        identity = samples.identity(_reward_identity(options))
        done = output.resume(identity, len(samples), samples.place_of, samples.is_scored_by)
        with tqdm(total=len(samples), initial=done, unit="sample", smoothing=0) as bar:
            asyncio.run(writer.write(samples.groups(), RESCORED_AT_ONCE, bar))
    extras = {"skipped_lines": samples.skipped, "resumed_samples": done}
    return _summary(output, samples.group_of.__getitem__) | extras


async def _sample(
    options: RunOptions,
    settings: Settings | None,
    keys: Keys,
    scorer: Scorer | None,
    output: OutputFile,
    writer: GroupWriter,
) -> dict[str, float]:
    n = options.n
    params = replace(options.sampling(), n=1)
    source = (
        local_sampler(settings, params)
        if settings
        else remote_sampler(options.server or [], keys, params)
    )

    def place_of(stored: StoredSample) -> int | None:
        is_ours = stored.index < jobs.rows and stored.sample < n
        return stored.index * n + stored.sample if is_ours else None

    def plan(job: Job) -> PlannedGroup:
        async def make(place: int) -> StoredSample:
            seed = derive_seed(options.seed, job.index, place % n)
            sample = await sampler.sample(job.prompt, seed, job.images)
            return StoredSample.of(sample, job.index, place % n, job.data)

        return PlannedGroup(range(job.index * n, (job.index + 1) * n), make)

    with tempfile.TemporaryFile() as spool:
        async with source as sampler:
            jobs = Jobs(spool, options, sampler, scorer)
            await _read_as_begun(jobs, options, output)
            done = output.resume(_identity(options, sampler, jobs), jobs.rows * n, place_of)
            with contextlib.suppress(OSError):  # the samples matter more
                note_tokenizer(Path(options.output), sampler.served.tokenizer)
            total = (jobs.rows - jobs.invalid) * n
            began = time.monotonic()
            with tqdm(total=total, initial=done, unit="sample", smoothing=0) as bar:
                await writer.write(map(plan, jobs), sampler.served.capacity, bar)
            speed = writer.tokens / (time.monotonic() - began)
    extras = {"skipped_rows": jobs.invalid, "resumed_samples": done, "tokens_per_second": speed}
    return _summary(output, lambda place: place // n, n) | extras


async def _read_as_begun(jobs: Jobs, options: RunOptions, output: OutputFile) -> None:
    """A run that the first release began goes on with the prompts that it had there."""
    is_file = await asyncio.to_thread(os.path.isfile, options.input)  # a pipe cannot be read twice
    if output.input_digest and is_file and not options.template_variables():
        await jobs.read(is_verbatim=True)
        if jobs.digest == output.input_digest and (
            options.goes_on_without_bad_rows or not jobs.invalid
        ):
            return
    await jobs.read()
    jobs.require_valid()


def _identity(options: RunOptions, sampler: Sampler, jobs: Jobs) -> dict[str, Any]:
    """All that decides the lines. Defaults are left out, so a new option changes no old file."""
    defaults = asdict(SamplingParams())
    chosen = {k: v for k, v in asdict(options.sampling()).items() if v != defaults[k]}
    given = {"seed": options.seed} | _reward_identity(options)
    served = {"weights": sampler.served.checksum, "model": sampler.served.config_digest}
    always = {"n": options.n, "max_new_tokens": options.max_new_tokens}
    return always | chosen | given | served | {"input": jobs.digest}


def _reward_identity(options: RunOptions) -> dict[str, Any]:
    weights = {name: weight for name, weight in options.weights().items() if weight != 1}
    named = {
        "reward": options.rewards(),
        "reward_weights": weights,
        "answer_key": options.answer_key,
    }
    return {key: value for key, value in named.items() if value}
