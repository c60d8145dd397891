"""Start a server for a benchmark, and send it a workload."""

import asyncio
import contextlib
import subprocess
import sys
from collections.abc import Iterator

import httpx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[str, int]]:
    """Yields the server's URL and its process id."""
    command = [sys.executable, "-m", "rollout", "serve", "--model-path", model, "--port", "0"]
    command += ["--log-level", "warning", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (announcement := process.stdout.readline()):
                raise SystemExit("the server did not start")
            yield announcement.split()[-1], process.pid
        finally:
            process.terminate()


def post_together(url: str, bodies: list[dict]) -> list[httpx.Response]:
    """A connection for each body, all at once, as trainers do it."""

    async def gather():
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(timeout=900, limits=limits, trust_env=False) as client:
            return await asyncio.gather(*(client.post(url, json=body) for body in bodies))

    return asyncio.run(gather())


def generate_body(prompt: list[int], new_tokens: int, **params) -> dict:
    params = {"max_new_tokens": new_tokens, "ignore_eos": True} | params
    return {"input_ids": prompt, "return_logprob": True, "sampling_params": params}


def generate_together(url: str, bodies: list[dict]) -> list[dict]:
    return [reply.raise_for_status().json() for reply in post_together(f"{url}/generate", bodies)]
