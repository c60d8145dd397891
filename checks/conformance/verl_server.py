"""The plug-in's server actor without Ray: what a training run does not show."""

import asyncio

import psutil
from common import PROMPT, check
from verl.workers.config import RolloutConfig

from rollout.errors import InvalidInput
from trainer_bridge import AsyncRolloutClient
from trainer_bridge.verl.server import ServerLaunch, VerlServer

FLAGS = ["--load-format=dummy", "--threads=1", "--max-total-tokens=512", "--context-length=64"]


async def check_server(python, model):
    config = RolloutConfig(prompt_length=44, response_length=8, ignore_eos=True)
    launch = ServerLaunch(python, [f"--model-path={model}", *FLAGS], [], "127.0.0.1")
    server = VerlServer(config, 0, launch)

    def generate(prompt=PROMPT, others=None, **params):
        return server.generate("id", prompt, {"logprobs": True} | params, **others or {})

    async with AsyncRolloutClient(await server.started(), timeout=300) as trainer:
        await trainer.update_weights(model, weight_version="7")
        await server.expect(trainer.fleet.monitor.expected)
        before = await generate(top_k=1)
        check(before.log_probs == [0.0] * 8, "log-probabilities are normalised over the top k")
        later, long = await generate(PROMPT + [5] * 9), await generate(max_tokens=500)
        check(len(later.token_ids) == 3, "a later turn gets what is left of verl's row")
        check(8 < len(long.token_ids) <= 64 - len(PROMPT), "max_tokens is cut to the context")
        for name, call in {
            "image_data": generate(others={"image_data": ["a"]}),
            "best_of": generate(best_of=2),
        }.items():
            (error,) = await asyncio.gather(call, return_exceptions=True)
            check(isinstance(error, InvalidInput) and name in str(error), f"a refusal names {name}")

        (process,) = (x for x in psutil.Process().children() if "serve" in x.cmdline())
        process.kill()
        await asyncio.sleep(0.5)
        await trainer.fleet.survey()  # which waits for the restart
        waiting = asyncio.create_task(generate(top_k=1))
        await asyncio.sleep(3)
        check(not waiting.done(), "a restarted server's random weights sample nothing")
        await trainer.update_weights(model, weight_version="7")
        check((await waiting).token_ids == before.token_ids, "it serves again after a push")
