"""What the soak's clients and its trainer know of each other, and the oracle for the replies."""

import itertools
import threading
from collections import Counter
from dataclasses import dataclass

from rollout.checkpoint.checksum import format_checksum, tensor_digest
from tests.support.models import gap, logprobs_of, make_model, save_model, weights_of
from tests.support.server import pairs

TOLERANCE = 1e-4


@dataclass
class Version:
    checkpoint: int
    keeps_old_kv: bool
    live_by: float = float("inf")  # a tick by which it was serving


class Ledger:
    def __init__(self, folder):
        self.models = [make_model("llama", seed) for seed in range(4)]
        self.paths = [save_model(model, folder / str(i)) for i, model in enumerate(self.models)]
        self.weights = list(map(weights_of, self.models))
        self.versions = {"0": Version(0, False, 0)}  # a refused update's label never enters
        self.counts, self.largest_gap = Counter(), 0.0
        self.checksums = [
            format_checksum(itertools.starmap(tensor_digest, w.items())) for w in self.weights
        ]
        self.answered, self.dropped = Counter(), set()  # ids
        self.tick = itertools.count(1).__next__
        self._lock = threading.Lock()

    def count(self, name, amount=1):
        with self._lock:
            self.counts[name] += amount

    def check(self, prompt, reply, sent_at, rescore):
        meta, (ids, values) = reply["meta_info"], pairs(reply)
        spans = meta["weight_versions"]
        assert ids == reply["output_ids"] and len(ids) == meta["completion_tokens"]
        edges = [0, *(span["end"] for span in spans)]
        assert [span["start"] for span in spans] == edges[:-1] and edges[-1] == len(ids)
        numbers = [int(span["version"]) for span in spans]
        assert numbers == sorted(set(numbers))
        for span in spans:
            version = self.versions[span["version"]]
            if span is spans[0]:  # no newer version was serving before this request was sent
                newer = self.versions.get(str(numbers[0] + 1))
                assert newer is None or newer.live_by > sent_at
            # Tokens over kept KV are the stated exception: no single checkpoint explains them.
            if rescore and not (version.keeps_old_kv and version.live_by > sent_at):
                own = slice(span["start"], span["end"])
                with self._lock:
                    expected = logprobs_of(self.models[version.checkpoint], prompt, ids)
                    self.largest_gap = max(self.largest_gap, gap(values[own], expected[own]))
                assert self.largest_gap < TOLERANCE, (prompt, reply)
                self.count("tokens rescored", span["end"] - span["start"])
        self.count("replies rescored", rescore)
        self.count("replies over several versions", len(spans) > 1)
        self.count(f"replies ended by {meta['finish_reason']['type']}")
        self.count("replies")
        self.answered[meta["id"]] += 1
