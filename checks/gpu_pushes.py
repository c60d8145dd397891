"""Pushes into an engine from another process's memory and as deltas, also while it is released.

It yields (whether it passed, what was checked).
"""

import math
import multiprocessing
import time

import torch

from checks.driver import random_prompts, start_engine
from checks.gpu_engine import ALL_MEMORY
from rollout.checkpoint.checksum import tensor_digest
from rollout.checkpoint.delta import SUFFIX, bits_of, encode_delta
from rollout.checkpoint.shared_memory import SharedBuffer, read_shared
from rollout.protocol.weight_commands import SharedBucket


def _digest(weights):
    return sum(tensor_digest(*item) for item in weights.items()) % 2**64


def _other_weights(shapes, dtype, device):
    generator = torch.Generator(device).manual_seed(1)
    return {
        name: torch.empty(shape, device=device).normal_(0, 0.05, generator=generator).to(dtype)
        for name, shape in shapes.items()
    }


def _trainer(pipe, shapes, dtype, device):
    """Offers one bucket of all weights, and keeps it until it is told to end."""
    buffer = SharedBuffer(sum(map(math.prod, shapes.values())) * dtype.itemsize, device)
    parts = [each.flatten() for each in _other_weights(shapes, dtype, device).values()]
    torch.cat(parts, out=buffer.memory.view(dtype))
    buffer.memory[0].item()  # waits for the copy
    pipe.send(SharedBucket([buffer.handle], str(dtype), shapes))
    pipe.recv()


def check_pushes(config, device, **settings):
    settings |= {"cuda_graph_max_bs": 4}
    driver = start_engine(config, max_total_tokens=1024, **settings)
    live, staging = driver.model.weights, driver.runner.staging
    prompts = random_prompts([5, 20], config["vocab_size"])
    old, before = dict(driver.weights()), driver.generate(prompts, 4)
    new = _other_weights(live.full_shapes, live.dtype, live.device)
    driver.update(new.items())
    expected = driver.generate(prompts, 4)

    processes = multiprocessing.get_context("spawn")
    pipe, far_end = processes.Pipe()
    arguments = far_end, live.full_shapes, live.dtype, live.device
    trainer = processes.Process(target=_trainer, args=arguments, daemon=True)
    trainer.start()
    far_end.close()
    bucket = pipe.recv()
    for state in ("serving", "released"):
        driver.update(old.items())
        began = time.perf_counter()
        if state == "released":
            driver.core.release(ALL_MEMORY)
        checked = driver.stage(read_shared(bucket, live.device))
        driver.switch()
        if state == "released":
            driver.core.restore(ALL_MEMORY)
        seconds = time.perf_counter() - began
        is_whole = checked.digest == staging.digest({}) == _digest(new)
        yield (
            is_whole and driver.generate(prompts, 4) == expected != before,
            f"a shared push while {state}: {live.own_bytes / 1e6:.0f} MB in {seconds:.2f} s",
        )
    pipe.send(None)
    trainer.join()

    stepped = {
        name: (bits_of(each) + (torch.rand(each.shape, device=device) < 0.01)).view(each.dtype)
        for name, each in new.items()
    }
    deltas = {
        name + SUFFIX: encode_delta(new[name].cpu(), x.cpu())[0] for name, x in stepped.items()
    }
    sent = {name: each.to(device) for name, each in deltas.items() if each is not None}
    sent |= {name: each for name, each in stepped.items() if name + SUFFIX not in sent}
    checked = driver.stage(sent.items(), takes_deltas=True)
    driver.switch()
    is_whole = checked.digest == staging.digest({}) == _digest(stepped) != _digest(new)
    yield is_whole, "deltas give the trainer's bits"
