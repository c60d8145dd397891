"""How cost grows with context, queue and stream, and what a server needs in time and memory.

python benchmarks/growth.py
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait

import httpx
import psutil
import torch
from serving import MODEL, generate_body, generate_together, serving
from transformers import AutoConfig, AutoModelForCausalLM

from rollout.protocol.constants import PAGE_SIZE

MB = 1e6


def random_prompt(length):
    return random.choices(range(100, 20_000), k=length)


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


def context(url):
    for length in (512, 5000):
        prompt, seconds = random_prompt(length), []
        for new_tokens in (1, 100):  # the second finds the prompt in the cache
            began = time.perf_counter()
            generate_together(url, [generate_body(prompt, new_tokens)])
            seconds.append(time.perf_counter() - began)
        prefill, decode = seconds[0] / length * 1e3, seconds[1] / 100 * 1e3
        print(f"context {length}: prefill {prefill:.2f} ms/token, decode {decode:.1f} ms/token")


def queue(url, pid):
    for count in (64, 640):
        began, used = time.perf_counter(), cpu_seconds(pid)
        generate_together(url, [generate_body(random_prompt(16), 16) for _ in range(count)])
        whole, front = time.perf_counter() - began, cpu_seconds(pid) - used
        print(
            f"{count} queued: {whole / count * 1e3:.1f} ms each, {front / count * 1e3:.2f} in HTTP"
        )


def stream(url, pid, form):
    for length in (100, 1000):
        used, size, streams = cpu_seconds(pid), 0, 1000 // length
        for _ in range(streams):
            body = generate_body(random_prompt(16), length) | {"stream": True}
            with httpx.stream("POST", f"{url}/generate", json=body, trust_env=False) as reply:
                size += sum(map(len, reply.raise_for_status().iter_raw()))
        cost = (cpu_seconds(pid) - used) / 1000 * 1e6
        print(f"{form} stream of {length}: {cost:.0f} µs and {size / 1000:.0f} bytes per token")


class Memory:
    """A page takes memory from its first write on, so the KV in use counts at its highest."""

    def __init__(self, url, pid, model_path):
        config = AutoConfig.from_pretrained(model_path)
        with torch.device("meta"):
            self._weights = 2 * AutoModelForCausalLM.from_config(config).num_parameters()
        per_token = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 4
        self._page, self._pages, self._url = per_token * PAGE_SIZE, 0, url
        self._processes = [psutil.Process(pid), *psutil.Process(pid).children()]
        self._http = httpx.Client(trust_env=False)

    def _look(self):
        held = sum(process.memory_info().rss for process in self._processes)
        pages = self._http.get(f"{self._url}/server_info").json()["kv_pages"]
        self._pages = max(self._pages, pages["total"] - pages["free"])
        return held

    def during(self, name, work):
        held = self._look()
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            while wait([working], timeout=0.5).not_done:
                held = max(held, self._look())
        working.result()
        rest = held - self._weights - self._pages * self._page
        print(f"{name}: {held / MB:.0f} MB at most, {rest / MB:.0f} beyond weights and KV")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=MODEL)
    model, began = parser.parse_args().model_path, time.perf_counter()
    with serving(model) as (url, pid):
        httpx.get(f"{url}/health", trust_env=False).raise_for_status()
        print(f"healthy after {time.perf_counter() - began:.1f} s")
        memory = Memory(url, pid, model)
        memory.during("idle", lambda: None)
        memory.during("long prompts", lambda: context(url))
        memory.during("full batches", lambda: queue(url, pid))
        stream(url, pid, "cumulative")
    with serving(model, "--incremental-streaming-output") as (url, pid):
        stream(url, pid, "incremental")


if __name__ == "__main__":
    main()
