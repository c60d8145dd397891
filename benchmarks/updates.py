"""How long a weight update takes from each source, and the stall that clients see meanwhile.

    python benchmarks/updates.py [--repeats 5]

The load is 32 sequences. One of them streams, and its longest wait for a token during an update,
less one decode step, is the stall. Each figure is the median of the repeats.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import httpx
import psutil
import safetensors.torch
import torch
import torch.distributed as dist
import workloads
from serving import MODEL, serving
from transformers import AutoTokenizer

from rollout.checkpoint import Checkpoint
from rollout.runtime.process_groups import build_backend, host_store

LOAD = 32
BUCKET_BYTES = 64 * 2**20
LIMIT = timedelta(seconds=300)
pool = ThreadPoolExecutor(4)


def bare_receiver(port, shapes, repeats):
    store = dist.TCPStore("127.0.0.1", port, 2, False, LIMIT)
    backend = build_backend("gloo", store, "bare", 1, 2, LIMIT)
    tensors = [torch.zeros(shape, dtype=dtype) for shape, dtype in shapes]
    for _ in range(repeats):
        backend.barrier().wait()
        for tensor in tensors:
            backend.broadcast(tensor, 0).wait()
        backend.barrier().wait()


def bare_broadcast(weights, repeats):
    """The same tensors to a process that only receives them, into memory that it has ready."""
    store = host_store("127.0.0.1", 0, LIMIT)
    shapes = [(tensor.shape, tensor.dtype) for tensor in weights.values()]
    context = multiprocessing.get_context("spawn")
    (peer := context.Process(target=bare_receiver, args=(store.port, shapes, repeats))).start()
    backend, times = build_backend("gloo", store, "bare", 0, 2, LIMIT), []
    for _ in range(repeats):
        backend.barrier().wait()
        began = time.perf_counter()
        for tensor in weights.values():
            backend.broadcast(tensor, 0).wait()
        backend.barrier().wait()
        times.append(time.perf_counter() - began)
    peer.join()
    return statistics.median(times)


class Sender:
    """Sends a whole model. `delay` seconds of sleep are spread over the transfer."""

    def __init__(self, http, model, weights):
        self.http, self.model, self.buckets = http, model, [{}]
        for name, tensor in weights.items():
            if (
                sum(each.nbytes for each in self.buckets[-1].values()) + tensor.nbytes
                > BUCKET_BYTES
            ):
                self.buckets.append({})
            self.buckets[-1][name] = tensor
        self.bodies, self.count = [safetensors.torch.save(b) for b in self.buckets], len(weights)
        store = host_store("127.0.0.1", 0, LIMIT)
        place = {"master_address": "127.0.0.1", "master_port": store.port, "rank_offset": 1}
        joined = pool.submit(
            self.post, "/init_weights_update_group", **place, world_size=2, backend="gloo"
        )
        self.backend = build_backend("gloo", store, "weight_update_group", 0, 2, LIMIT)
        joined.result()

    def post(self, route, **body):
        return self.http.post(route, json=body).raise_for_status()

    def disk(self, delay):
        self.post("/update_weights", model_path=self.model)

    def tensor(self, delay):
        def pieces(body):
            for start in range(0, len(body), 2**20):
                time.sleep(delay * 2**20 / sum(map(len, self.bodies)))
                yield body[start : start + 2**20]

        for body in self.bodies:
            headers = {"content-type": "application/octet-stream", "content-length": str(len(body))}
            self.http.post(
                "/update_weights", content=pieces(body), headers=headers
            ).raise_for_status()

    def broadcast(self, delay):
        for bucket in self.buckets:
            dtypes, shapes = zip(*((str(t.dtype), t.shape) for t in bucket.values()), strict=True)
            staged = pool.submit(
                self.post, "/update_weights", names=list(bucket), dtypes=dtypes, shapes=shapes
            )
            for tensor in bucket.values():
                if delay:
                    time.sleep(delay / self.count)
                self.backend.broadcast(tensor, 0).wait()
            staged.result()

    def update(self, source, in_flight="keep", delay=0.0):
        began = time.perf_counter()
        self.post("/begin_weight_update")
        getattr(self, source)(delay)
        switch = self.post("/end_weight_update", in_flight=in_flight).json()["stall_seconds"]
        return time.perf_counter() - began, switch


@contextlib.contextmanager
def load(http, prompts):
    """Keeps the sequences running, and yields the times at which the streamed one's tokens came."""
    times, params = [], {"max_new_tokens": 4000, "ignore_eos": True}

    def watch():
        body = {"input_ids": prompts[0], "sampling_params": params, "stream": True}
        with http.stream("POST", "/generate", json=body) as response:
            times.extend(time.perf_counter() for line in response.iter_lines() if line)

    body = {"input_ids": prompts[1:], "sampling_params": params}
    clients = [pool.submit(watch), pool.submit(http.post, "/generate", json=body)]
    while http.get("/server_info").json()["num_running_reqs"] < LOAD:
        time.sleep(0.05)
    yield times
    http.post("/interrupt")
    for client in clients:
        client.result()


def await_tokens(times, count):
    target = len(times) + count
    while len(times) < target:
        time.sleep(0.02)


def under_load(http, prompts, update):
    """The update's seconds, its `stall_seconds`, a decode step's, and the stall's."""
    with load(http, prompts) as times:
        await_tokens(times, 25)
        first = len(times) - 1
        seconds, switch = update()
        await_tokens(times, 2)
        last = len(times)
        await_tokens(times, 10)
    gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
    step = statistics.median(gaps[first - 10 : first] + gaps[last : last + 9])
    return seconds, switch, step, max(gaps[first:last]) - step


def extra_memory(pid, update):
    """How far the server's processes grow during an update, without mapped files."""
    processes, done = [psutil.Process(pid), *psutil.Process(pid).children()], threading.Event()
    sizes = []

    def sample():
        while not sizes or not done.wait(0.002):
            sizes.append(sum(x.rss - x.shared for x in map(psutil.Process.memory_info, processes)))

    sampling = pool.submit(sample)
    time.sleep(0.05)
    update()
    done.set()
    sampling.result()
    return max(sizes) - sizes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    (file,) = Checkpoint(MODEL).weight_files(allow_pickle=False)
    weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(file).items()}
    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    prompts = [workloads.story(rng, tokenizer, 32) for _ in range(LOAD)]
    bare = bare_broadcast(weights, 2 * repeats)
    print(f"{sum(t.nbytes for t in weights.values()) / 1e6:.0f} MB; bare broadcast {bare:.3f} s")

    with (
        serving(MODEL, "--incremental-streaming-output") as (url, pid),
        httpx.Client(base_url=url, timeout=300, trust_env=False) as http,
    ):
        sender = Sender(http, MODEL, weights)
        for source in ("disk", "tensor", "broadcast"):
            update = functools.partial(sender.update, source)
            extra = extra_memory(pid, update) / BUCKET_BYTES
            idle = statistics.median(update()[0] for _ in range(2 * repeats))
            print(f"{source}: idle {idle:.3f} s ({idle / bare:.1f} x bare), +{extra:.2f} buckets")
            normal = 0.0
            for in_flight, is_slow in [("keep", False), ("keep", True), ("recompute", False)]:
                if is_slow and source == "disk":
                    continue
                action = functools.partial(update, in_flight, 10 * normal * is_slow)
                runs = [under_load(http, prompts, action) for _ in range(repeats)]
                seconds, switch, step, stall = map(statistics.median, zip(*runs, strict=True))
                normal = normal or seconds
                print(
                    f"  {in_flight + ', slowed' * is_slow:13} update {seconds:5.2f} s, "
                    f"stall_seconds {switch:.3f}, step {step * 1e3:3.0f} ms, "
                    f"stall {stall * 1e3:4.0f} ms = {stall / step:.1f} steps",
                    flush=True,
                )


if __name__ == "__main__":
    main()
