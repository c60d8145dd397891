"""A run from start to end: check the rows, sample what the output lacks, sum up."""

import asyncio
import contextlib
import importlib.util
import itertools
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
from rollout.data.pipeline import RowReader, RowRules
from rollout.data.sample import StoredSample
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput, RolloutError, missing_extra, printable
from rollout.offline.earlier_prompts import earlier_readings
from rollout.offline.groups import GroupWriter, PlannedGroup
from rollout.offline.jobs import Job, Jobs
from rollout.offline.options import RunOptions, with_flags
from rollout.offline.output import CODE_KEY, OutputFile
from rollout.offline.reasoning import ReasoningFinder
from rollout.offline.rescore import SampleFile
from rollout.offline.reward_code import code_digest
from rollout.offline.samplers import Sampler, local_sampler, remote_sampler
from rollout.offline.summary import summarise
from rollout.protocol.keys import Keys
from rollout.protocol.sampling import SamplingParams, derive_seed
from rollout.protocol.settings import Settings
from rollout.text.source import note_tokenizer, noted_tokenizer

RESCORED_AT_ONCE = 512
EARLIER_MAX_NEW_TOKENS = 256  # the default of the releases that had one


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
            rewards = _reward_identity(options)  # now, while the files are as they were imported
            options = _with_length_as_begun(options, output)
            if scorer and options.rescore:
                summary = _rescore(options, scorer, rewards, output, writer)
            else:
                sampling = _sample(options, settings, keys, scorer, rewards, output, writer)
                summary = asyncio.run(sampling)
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
    most = options.sampling().max_new_tokens
    if most is not None and options.min_new_tokens > most:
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
    limits = options.reward_timeout, options.reward_processes
    return Scorer(rewards, *limits, options.weights(), failures, options.answer_key)


def _summary(output: OutputFile, group_of: Callable[[int], int], n: int = 1) -> dict[str, float]:
    """Summarise the groups that have all `n` samples. A dropped one may have fewer."""
    groups = itertools.groupby(output.finish(), lambda placed: group_of(placed[0]))
    samples = ([stored for _, stored in group] for _, group in groups)
    return summarise(group for group in samples if len(group) >= n)


def _rescore(
    options: RunOptions,
    scorer: Scorer,
    rewards: dict[str, Any],
    output: OutputFile,
    writer: GroupWriter,
) -> dict[str, float]:
    finder = ReasoningFinder(tokenizer := noted_tokenizer(Path(options.input)))
    with open(options.input, "rb") as file:
        samples = SampleFile(file, scorer, options.skip_invalid, finder)
        identity = samples.identity(rewards)
        done = output.resume(identity, len(samples), samples.place_of, samples.is_scored_by)
        with contextlib.suppress(OSError):  # the samples matter more
            note_tokenizer(Path(options.output), tokenizer)
        with tqdm(total=len(samples), initial=done, unit="sample", smoothing=0) as bar:
            asyncio.run(writer.write(samples.groups(), RESCORED_AT_ONCE, bar, finder))
    extras = {"skipped_lines": samples.skipped, "resumed_samples": done}
    return _summary(output, samples.group_of.__getitem__) | extras


async def _sample(
    options: RunOptions,
    settings: Settings | None,
    keys: Keys,
    scorer: Scorer | None,
    rewards: dict[str, Any],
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
            jobs = Jobs(spool, options, sampler.served.limits)
            await _read_as_begun(jobs, options, output, scorer, sampler)
            identity = _identity(options, rewards, sampler, jobs)
            if (digest := output.begun_with.get("model")) in sampler.served.earlier_digests:
                identity["model"] = digest
                identity["weights"] = sampler.served.earlier_checksum(identity["weights"])
            done = output.resume(identity, jobs.rows * n, place_of)
            with contextlib.suppress(OSError):  # the samples matter more
                note_tokenizer(Path(options.output), sampler.served.tokenizer)
            total = (jobs.rows - jobs.invalid) * n
            began = time.monotonic()
            with tqdm(total=total, initial=done, unit="sample", smoothing=0) as bar:
                finder = ReasoningFinder(sampler.served.tokenizer)
                await writer.write(map(plan, jobs), sampler.served.capacity, bar, finder)
            speed = writer.tokens / (time.monotonic() - began)
    extras = {"skipped_rows": jobs.invalid, "resumed_samples": done, "tokens_per_second": speed}
    return _summary(output, lambda place: place // n, n) | extras


def _with_length_as_begun(options: RunOptions, output: OutputFile) -> RunOptions:
    """A run that began under an earlier default goes on with the same command."""
    begun = output.begun_with.get("max_new_tokens")
    if options.max_new_tokens is None and begun == EARLIER_MAX_NEW_TOKENS:
        return replace(options, max_new_tokens=begun)
    return options


async def _read_as_begun(
    jobs: Jobs, options: RunOptions, output: OutputFile, scorer: Scorer | None, sampler: Sampler
) -> None:
    """A run that an earlier release began goes on with the prompts that it had there."""
    rules = RowRules(
        options.prompt_key, options.template_variables(), max_new_tokens=options.max_new_tokens
    )
    is_file = await asyncio.to_thread(os.path.isfile, options.input)  # a pipe cannot be read twice
    if (digest := output.begun_with.get("input")) and is_file:
        for reader, encoder in earlier_readings(rules, scorer, sampler):
            await jobs.read(reader, encoder, is_quiet=True)
            if jobs.digest == digest and (options.goes_on_without_bad_rows or not jobs.invalid):
                return
    await jobs.read(RowReader(rules, scorer), sampler)
    jobs.require_valid()


def _identity(
    options: RunOptions, rewards: dict[str, Any], sampler: Sampler, jobs: Jobs
) -> dict[str, Any]:
    """All that decides the lines. Defaults are left out, so a new option changes no old file."""
    defaults = asdict(SamplingParams())
    chosen = {k: v for k, v in asdict(options.sampling()).items() if v != defaults[k]}
    given = {"seed": options.seed} | rewards
    served = {"weights": sampler.served.checksum, "model": sampler.served.config_digest}
    always = {"n": options.n, "max_new_tokens": options.max_new_tokens}
    if options.max_new_tokens is None:
        always["context_length"] = sampler.served.context_length
    return always | chosen | given | served | {"input": jobs.digest}


def _reward_identity(options: RunOptions) -> dict[str, Any]:
    weights = {name: weight for name, weight in options.weights().items() if weight != 1}
    rewards = options.rewards() or {}
    named = {
        "reward": rewards,
        CODE_KEY: code_digest([rewards] if isinstance(rewards, str) else rewards.values()),
        "reward_weights": weights,
        "answer_key": options.answer_key,
    }
    return {key: value for key, value in named.items() if value}
