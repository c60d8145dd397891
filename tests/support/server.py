"""A real server in a process of its own, and a plain HTTP client for it."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import safetensors.torch

from tests.support.device import DEVICE_FLAGS

DEADLINE = 120
ENDLESS = {"max_new_tokens": 60000, "ignore_eos": True}
background = ThreadPoolExecutor(64)


def wait_until(condition):
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < DEADLINE, "the condition never held"
        time.sleep(min(0.005 + waited / 10, 0.05))
    return result


def pairs(reply):
    """The ids and the log-probabilities of a reply's tokens."""
    entries = reply["meta_info"]["output_token_logprobs"]
    return [entry[1] for entry in entries], [entry[0] for entry in entries]


def finish(reply):
    return reply["meta_info"]["finish_reason"]["type"]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, model_path, *flags, port=0, env=None):
        command = [sys.executable, "-m", "rollout", "serve", "--model-path", str(model_path)]
        command += ["--port", str(port), "--threads", "1", "--max-total-tokens", "262144"]
        command += [*DEVICE_FLAGS, *flags]
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self._log, text=True, env=env
        )
        announcement = self.process.stdout.readline()
        assert announcement, self.log()
        self.url = announcement.split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=self.url, timeout=DEADLINE, limits=limits, trust_env=False
        )
        self.workers = psutil.Process(self.process.pid).children()
        self.worker = self.workers[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=DEADLINE)
        self.http.close()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def ok(self, route, **body):
        response = self.post(route, **body)
        assert response.status_code == 200, response.text
        return response.json() if "json" in response.headers.get("content-type", "") else None

    def get(self, route):
        return self.http.get(route).raise_for_status().json()

    def info(self):
        return self.get("/server_info")

    def checksum(self):
        return self.get("/weights_checksum")["checksum"]

    def upload(self, tensors, route="/update_weights", **options):
        headers = {"content-type": "application/octet-stream"}
        content = safetensors.torch.save({name: t.clone() for name, t in tensors.items()})
        return self.http.post(route, content=content, params=options, headers=headers)

    @staticmethod
    def body(prompt, fields=None, **params):
        given = {"text" if isinstance(prompt, str) else "input_ids": prompt}
        return given | {"return_logprob": True, "sampling_params": params} | (fields or {})

    def generate(self, prompt, fields=None, **params):
        return self.ok("/generate", **self.body(prompt, fields, **params))

    def stream(self, prompt, fields=None, **params):
        body = self.body(prompt, fields, **params) | {"stream": True}
        with self.http.stream("POST", "/generate", json=body) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            *events, done = [line for line in response.read().decode().split("\n\n") if line]
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def start_endless(self, prompt, fields=None, **params):
        """A request that has made some tokens, and runs until something ends it."""
        running = self.info()["num_running_reqs"]
        future = background.submit(self.generate, prompt, fields, **ENDLESS | params)
        wait_until(lambda: self.info()["num_running_reqs"] > running or future.done())
        self.await_tokens()
        return future

    def start_held(self, prompt, fields=None, **params):
        held = self.info()["num_held_reqs"]
        future = background.submit(self.generate, prompt, fields, **params)
        wait_until(lambda: self.info()["num_held_reqs"] > held)
        return future

    def await_tokens(self, count=20):
        target = self.info()["totals"]["output_tokens"] + count
        wait_until(lambda: self.info()["totals"]["output_tokens"] >= target)

    def reset(self, model_path):
        self.ok("/abort_request", abort_all=True)
        wait_until(lambda: self.post("/abort_weight_update").status_code == 200)
        self.ok("/resume_memory_occupation")
        self.ok("/continue_generation")
        self.ok("/update_weights", model_path=model_path, weight_version="a")
