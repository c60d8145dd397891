"""A run from start to end: check the rows, sample what the output lacks, sum up."""

import asyncio
import contextlib
import importlib.util
import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict, replace
from tqdm import tqdm

from rollout.data.files.reader import read_entries
from rollout.data.rewards import Reward, find_reward
from rollout.data.sample import as_record
from rollout.data.scoring import Scorer
from rollout.errors import InvalidInput, RolloutError, missing_extra
from rollout.offline.jobs import Job, Jobs
from rollout.offline.options import RunOptions
from rollout.offline.output import OutputFile
from rollout.offline.samplers import Sampler, local_sampler, remote_sampler
from rollout.offline.summary import summarise
from rollout.protocol.keys import Keys
from rollout.protocol.sampling import SamplingParams, derive_seed
from rollout.protocol.settings import Settings


def run(options: RunOptions, settings: Settings | None, keys: Keys) -> None:
    """Without `settings`, the samples come from `options.server`."""
    _check_early(options)
    reward = find_reward(options.reward, options.answer_key) if options.reward else None
    try:
        with contextlib.closing(OutputFile(options.output)) as output:
            summary = asyncio.run(_run(options, settings, keys, reward, output))
    except OSError as error:
        raise RolloutError(f"{error}; what is written stays, and running again continues") from None
    for name, value in summary.items():
        print(f"{name:22} {value if isinstance(value, int) else round(value, 4)}")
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
    if os.path.isfile(options.input) or not os.path.exists(options.input):  # not a pipe
        next(read_entries(options.input, options.prompt_key, options.encoding), None)


async def _run(
    options: RunOptions,
    settings: Settings | None,
    keys: Keys,
    reward: Reward | None,
    output: OutputFile,
) -> dict[str, float]:
    params = replace(options.sampling(), n=1)
    source = (
        local_sampler(settings, params)
        if settings
        else remote_sampler(options.server or [], keys, params)
    )
    with tempfile.TemporaryFile() as spool:
        async with source as sampler:
            jobs = Jobs(spool, options, sampler, reward)
            await _read_as_begun(jobs, options, output)
            done = output.resume(_identity(options, sampler, jobs), jobs.rows, options.n)
            missing = ((j, k) for j in jobs for k in range(options.n) if not output.has(j.index, k))
            total = (jobs.rows - jobs.invalid) * options.n
            began = time.monotonic()
            with tqdm(total=total, initial=done, unit="sample", smoothing=0) as bar:
                tokens = await _generate(missing, options, sampler, reward, output, bar)
            speed = tokens / (time.monotonic() - began)
    extras = {"skipped_rows": jobs.invalid, "resumed_samples": done, "tokens_per_second": speed}
    return summarise(output.finish(), options.n) | extras


async def _read_as_begun(jobs: Jobs, options: RunOptions, output: OutputFile) -> None:
    """A run that the first release began goes on with the prompts that it had there."""
    is_file = await asyncio.to_thread(os.path.isfile, options.input)  # a pipe cannot be read twice
    if output.input_digest and is_file and not options.template_variables():
        await jobs.read(is_verbatim=True)
        if jobs.digest == output.input_digest and (options.skip_invalid or not jobs.invalid):
            return
    await jobs.read()
    jobs.require_valid()


def _identity(options: RunOptions, sampler: Sampler, jobs: Jobs) -> dict[str, Any]:
    """All that decides the lines. Defaults are left out, so a new option changes no old file."""
    defaults = asdict(SamplingParams())
    chosen = {k: v for k, v in asdict(options.sampling()).items() if v != defaults[k]}
    named = {"seed": options.seed, "reward": options.reward, "answer_key": options.answer_key}
    served = {"weights": sampler.served.checksum, "model": sampler.served.config_digest}
    given = {key: value for key, value in named.items() if value is not None}
    always = {"n": options.n, "max_new_tokens": options.max_new_tokens}
    return always | chosen | given | served | {"input": jobs.digest}


async def _generate(
    missing: Iterator[tuple[Job, int]],
    options: RunOptions,
    sampler: Sampler,
    reward: Reward | None,
    output: OutputFile,
    bar: "tqdm[Any]",
) -> int:
    scorer = Scorer(reward, options.reward_timeout, options.reward_processes) if reward else None
    tokens = 0
    began = time.monotonic()

    async def work() -> None:
        nonlocal tokens
        for job, number in missing:
            sample = await sampler.sample(job.prompt, derive_seed(options.seed, job.index, number))
            where = f"row {job.index}, sample {number}"
            score = await scorer.score(sample, job.data, where) if scorer else None
            output.write(as_record(sample, job.index, number, score, job.data))
            tokens += len(sample.output_ids)
            bar.set_postfix_str(
                f"{tokens / (time.monotonic() - began):.0f} tokens/s", refresh=False
            )
            bar.update()

    try:
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(sampler.served.capacity, int(bar.total or 0))):
                workers.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    finally:
        if scorer:
            scorer.close()
    return tokens
