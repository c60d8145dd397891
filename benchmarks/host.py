"""The host's ceiling: the scheduler and one front end, with a runner that computes nothing.

python benchmarks/host.py
"""

import asyncio
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from serving import MODEL

from rollout.engine.scheduling.core import EngineCore
from rollout.engine.scheduling.plan import ChunkResult
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.protocol.commands import Started
from rollout.protocol.messages import Request, Token
from rollout.protocol.replay import Numerics
from rollout.protocol.sampling import SamplingParams
from rollout.runtime.system import freeze_startup_objects

PROMPT, REPLY, CLIENTS, REQUESTS = 256, 512, 512, 2048


class FakeRunner:
    staging, load_adapter = SimpleNamespace(live=None), None

    def launch(self, plan):
        return plan

    def collect(self, plan):
        hashes = (
            (chunk.sampling.seed + chunk.start * 7919) % 40000 if chunk.sampling else None
            for chunk in plan
        )
        return [
            ChunkResult([] if token is None else [Token(token, -token / 7e3)]) for token in hashes
        ]


def prompt(seed, length=PROMPT):
    return random.Random(seed).choices(range(40000), k=length)


class BuildingRunner(FakeRunner):
    """It also turns each plan into the kernels' index tensors."""

    def __init__(self):
        import torch  # not in the front end's process, which runs this file too

        from rollout.engine.execution.batch import BatchBuilder

        self._batches = BatchBuilder(torch.device("cpu"), scratch_page=0)

    def launch(self, plan):
        self._batches.build(plan)
        return plan


def step_seconds(running, context):
    """Of one decode step, with the prefix cache on: planning and building it, and all of it."""
    scheduler = Scheduler(running * (context + REPLY) // 8, running * context, running)
    core, spent = EngineCore(BuildingRunner(), scheduler, overlaps=True), []
    prompts = (prompt(key, context) for key in range(running))
    core.submit(
        [Request(key, ids, SamplingParams(), key, REPLY) for key, ids in enumerate(prompts)]
    )
    while scheduler.waiting:
        core.step()

    def timed(function):
        def call(*args):
            began = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - began)
            return result

        return call

    scheduler.plan, core.runner.launch = timed(scheduler.plan), timed(core.runner.launch)
    planning, whole = [], []
    for _ in range(8):  # 16 steps at a time, since a sequence fills a page in so many
        spent.clear()
        began = time.perf_counter()
        for _ in range(16):
            core.step()
        whole.append((time.perf_counter() - began) / 16)
        planning.append(sum(spent) / 16)
    return statistics.median(planning), statistics.median(whole)


async def front_end_tokens_per_second(url):
    from trainer_bridge import AsyncRolloutClient

    async with AsyncRolloutClient(url, max_in_flight=CLIENTS) as client:
        prompts, began = [prompt(seed) for seed in range(REQUESTS)], time.perf_counter()
        samples = await client.generate_many(prompts, max_new_tokens=REPLY, ignore_eos=True)
        seconds = time.perf_counter() - began
    assert all(len(sample.logprobs) == REPLY and sample.text for sample in samples)
    return REQUESTS * REPLY / seconds


def as_worker():
    from rollout.engine.process import startup, worker

    startup.build_runner = lambda *_: (
        FakeRunner(),
        Started("cpu", "fake", False, 8192, 2**15, 0, [], Numerics("fake", "", "", "", "")),
    )
    worker.main()


def as_server():
    from rollout import cli
    from rollout.frontend.replicas import process

    process.WORKER = "host"
    cli.main(
        [
            "serve",
            "--model-path",
            MODEL,
            "--load-format",
            "dummy",
            "--port",
            "0",
            "--log-level",
            "error",
        ]
    )


def main():
    freeze_startup_objects()  # as an engine does
    for running, context in ((256, 256), (256, 4000), (256, 32000), (1024, 256), (4096, 256)):
        planning, whole = step_seconds(running, context)
        print(
            f"{running:5} sequences at a context of {context:5}: {whole * 1e3:5.2f} ms per step, "
            f"{planning * 1e3:5.2f} of them to plan and build it",
            flush=True,
        )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    command = [sys.executable, __file__, "serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            speed = asyncio.run(front_end_tokens_per_second(server.stdout.readline().split()[-1]))
            print(f"one front end: {speed:,.0f} output tokens/s")
        finally:
            server.terminate()


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            main()
        case ["serve"]:
            as_server()
        case [placement] if placement.startswith("{"):
            as_worker()
        case _:
            raise SystemExit(__doc__)
