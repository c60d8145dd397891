"""The soak's trainer: updates in every way, with all else that trainers do to a server between."""

import multiprocessing
import os
import random
import signal

import httpx
import msgspec
import safetensors.torch
import torch

from rollout.checkpoint.delta import SUFFIX, bits_of, encode_flips
from rollout.checkpoint.shared_memory import SharedBuffer
from tests.soak.ledger import Version
from tests.support.group import Trainer
from tests.support.server import wait_until


def die_in_a_broadcast(url, path, sent):
    weights = safetensors.torch.load_file(f"{path}/model.safetensors")
    http = httpx.Client(base_url=url, timeout=None, trust_env=False)
    group = Trainer(lambda route, **body: http.post(route, json=body))
    group.announce(weights, weight_version="never")
    for tensor in list(weights.values())[:sent]:
        group.broadcast(tensor)
    os.kill(os.getpid(), signal.SIGKILL)


class SoakTrainer:
    def __init__(self, server, ledger, seed):
        self.server, self.ledger, self.rng = server, ledger, random.Random(seed)
        self.group, self.checkpoint = Trainer(server.post), 0
        self.processes = multiprocessing.get_context("forkserver")  # so that torch loads once
        self.processes.set_forkserver_preload(["tests.support.group", __name__])

    def act(self):
        """An update, and then something else. Turns are taken, so that a short run has all."""
        done = self.ledger.counts["updates"]
        ways = (self.from_disk, self.upload, self.broadcast, self.in_buckets, self.while_paused)
        ways += self.in_shared_memory, self.as_deltas, self.without_a_pause
        self.update(ways[done % len(ways)])
        others = (self.interrupt, self.pause, self.release, self.refused, self.refused, self.pause)
        (self.die if done % 25 == 7 else others[done % len(others)])()
        assert self.server.checksum() == self.ledger.checksums[self.checkpoint]

    def update(self, way):
        label = str(self.ledger.counts["updates"] + 1)
        mode = self.rng.choice(["abort", "recompute", "keep", "wait"])
        self.before = self.checkpoint
        self.checkpoint = (self.checkpoint + self.rng.randint(1, 3)) % 4
        version = self.ledger.versions[label] = Version(self.checkpoint, mode == "keep")
        response = way(self.ledger.weights[self.checkpoint], weight_version=label, in_flight=mode)
        assert response.status_code == 200, response.text
        version.live_by = self.ledger.tick()
        self.ledger.count("updates")

    def from_disk(self, _, **options):
        path = self.ledger.paths[self.checkpoint]
        return self.server.post("/update_weights", model_path=path, **options)

    def upload(self, weights, **options):
        return self.server.upload(weights, **options)

    def broadcast(self, weights, **options):
        return self.group.send(weights, **options)

    def buckets(self, weights):
        shuffled = self.rng.sample(list(weights.items()), len(weights))
        return [dict(shuffled[start::3]) for start in range(3)]

    def in_buckets(self, weights, **options):
        self.server.ok("/begin_weight_update")
        for bucket in self.buckets(weights):
            self.rng.choice([self.upload, self.broadcast])(bucket).raise_for_status()
        return self.server.post("/end_weight_update", **options)

    def in_shared_memory(self, weights, **options):
        flat = torch.cat([each.float().flatten() for each in weights.values()])
        buffer = SharedBuffer(flat.nbytes, flat.device)
        buffer.memory.view(flat.dtype).copy_(flat)
        shapes = {name: list(each.shape) for name, each in weights.items()}
        bucket = {"buffers": [msgspec.to_builtins(buffer.handle)], "shapes": shapes}
        return self.server.post("/update_weights", dtype=str(flat.dtype), **bucket, **options)

    def as_deltas(self, weights, **options):
        """Dense ones, since the checkpoints have nothing in common."""
        base = self.ledger.weights[self.before]
        self.server.ok("/begin_weight_update", base_checksum=self.ledger.checksums[self.before])
        for bucket in self.buckets(weights):
            sent = {
                name + SUFFIX: encode_flips(bits_of(base[name]) ^ bits_of(x))
                for name, x in bucket.items()
            }
            self.rng.choice([self.upload, self.broadcast])(sent).raise_for_status()
        return self.server.post("/end_weight_update", **options)

    def while_paused(self, weights, weight_version, in_flight):
        mode = {"abort": "abort", "recompute": "retract"}.get(in_flight, "in_place")
        self.server.ok("/pause_generation", mode=mode)
        options = {"weight_version": weight_version, "flush_cache": in_flight != "keep"}
        for bucket in self.buckets(weights):
            self.group.send(
                bucket, "/update_weights_from_distributed", **options
            ).raise_for_status()
        return self.server.post("/continue_generation")

    def without_a_pause(self, weights, weight_version, in_flight):
        options = {"weight_version": weight_version, "abort_all_requests": in_flight == "abort"}
        for bucket in self.buckets(weights):
            response = self.group.send(bucket, "/update_weights_from_distributed", **options)
        return response.raise_for_status()

    def refused(self):
        weights = dict(self.ledger.weights[(self.checkpoint + 1) % 4])
        name, options = self.rng.choice(list(weights)), {"weight_version": "never"}
        match self.rng.choice(["shape", "value", "missing", "checksum"]):
            case "shape":
                weights[name] = weights[name][1:].clone()
            case "value":
                weights[name] = weights[name] * torch.nan
            case "missing":
                del weights[name]
            case "checksum":
                options["checksum"] = "0" * 16
        assert self.rng.choice([self.upload, self.broadcast])(weights, **options).status_code == 400
        self.ledger.count("refused updates")

    def die(self):
        path = self.ledger.paths[(self.checkpoint + 1) % 4]
        arguments = (self.server.url, path, self.rng.randint(1, 15))
        (process := self.processes.Process(target=die_in_a_broadcast, args=arguments)).start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        process.close()
        self.group = Trainer(self.server.post)
        wait_until(lambda: self.server.info()["weight_update"] is None)
        self.ledger.count("killed trainers")

    def interrupt(self):
        self.server.ok("/interrupt")
        self.ledger.count("interrupts")

    def pause(self):
        self.server.ok("/pause_generation", mode=self.rng.choice(["abort", "retract", "in_place"]))
        self.server.ok("/continue_generation")
        self.ledger.count("pauses")

    def release(self):
        self.server.ok("/pause_generation", mode=self.rng.choice(["abort", "retract"]))
        tags = self.rng.sample(["weights", "kv_cache", "cuda_graph"], self.rng.randint(1, 3))
        self.server.ok("/release_memory_occupation", tags=tags)
        self.server.ok("/continue_generation")
        self.server.ok("/resume_memory_occupation")
        self.ledger.count("releases")
