"""A real `rollout view`, and samples for it."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import httpx

from tests.support.models import encode
from tests.support.server import wait_until


@dataclass
class Viewer:
    url: str
    http: httpx.Client
    process: subprocess.Popen

    def get(self, route, **values):
        response = self.http.get(f"/api/{route}", params=values)
        assert response.is_success, response.text
        return response.json()

    def total(self, **values):
        """None while a file is being read again."""
        response = self.http.get("/api/samples", params=values)
        return None if response.status_code == 503 else response.raise_for_status().json()["total"]

    def run(self, place=0):
        return self.get("runs")[place]["id"]


@contextlib.contextmanager
def viewing(*arguments, cache=None, **environment):
    command = [sys.executable, "-m", "rollout", "view", "--port=0", *map(str, arguments)]
    with tempfile.TemporaryDirectory() as own:
        environment = os.environ | {"XDG_CACHE_HOME": str(cache or own)} | environment
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, env=environment
        ) as process:
            try:
                url = process.stdout.readline().split()[-1]
                with httpx.Client(base_url=url, trust_env=False) as http:
                    viewer = Viewer(url, http, process)
                    wait_until(lambda: all(x["progress"] is None for x in viewer.get("runs")))
                    yield viewer
            finally:
                process.terminate()
    assert process.returncode == 0


def line_of(text="four", prompt="2 + 2 =", index=0, sample=0, **more):
    ids = more.get("output_ids") or encode(text)
    fields = {"format_version": 1, "index": index, "sample": sample, "prompt_ids": encode(prompt)}
    fields |= {"output_ids": ids, "logprobs": [-1.0] * len(ids), "text": text, "data": {}}
    return fields | {"finish_reason": "stop", "sampling_seed": 0, "weight_version": "0"} | more


def write_lines(path, lines, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode) as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return path
