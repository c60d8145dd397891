"""The soak's traffic: whole replies, groups, streams, slow readers, dropped calls and bad ones."""

import itertools
import json
import random
import socket
import time

import httpx

from tests.support.models import random_ids
from tests.support.server import DEADLINE, Server

SHARED = [random_ids(48, seed) for seed in range(8)]
RESCORED_SHARE = 0.05


class Client:
    def __init__(self, server, ledger, seed):
        self.port, self.ledger, self.rng = server.port, ledger, random.Random(seed)
        self.http = httpx.Client(base_url=server.url, timeout=DEADLINE, trust_env=False)
        self.names = (f"{seed}/{number}" for number in itertools.count())

    def run(self, requests):
        kinds = {self.whole: 80, self.stream: 10, self.drop: 6, self.bad: 3, self.read_slowly: 1}
        while self.ledger.counts["requests"] < requests:
            (kind,) = self.rng.choices(list(kinds), list(kinds.values()))
            kind()
            self.ledger.count("requests")

    def body(self, **params):
        rng = self.rng
        prompt = rng.choice(SHARED)[: rng.randint(1, 48)] + random_ids(
            rng.randint(0, 30), rng.random()
        )
        usual = {"max_new_tokens": min(int(rng.lognormvariate(2, 1)), 200)}
        usual |= {"temperature": 1.0, "sampling_seed": rng.randrange(4)}  # repeats invite drafts
        usual |= rng.choice([{}, {}, {"top_p": 0.8}, {"top_k": 2}, {"stop": ["a", "th"]}])
        return Server.body(prompt, {"rid": next(self.names)}, **usual | params)

    def check(self, body, reply, sent_at):
        assert len(reply["output_ids"]) <= body["sampling_params"]["max_new_tokens"]
        self.ledger.check(body["input_ids"], reply, sent_at, self.rng.random() < RESCORED_SHARE)

    def whole(self):
        n = self.rng.choice([1] * 9 + [4])
        body, sent_at = self.body(n=n), self.ledger.tick()
        replies = self.http.post("/generate", json=body).raise_for_status().json()
        names = [f"{body['rid']}_{sample}" for sample in range(n)] if n > 1 else [body["rid"]]
        for name, reply in zip(names, replies if n > 1 else [replies], strict=True):
            assert reply["meta_info"]["id"] == name
            self.check(body, reply, sent_at)

    def stream(self, delay=0.0, top=0, **params):
        body = self.body(**params) | {"stream": True, "top_logprobs_num": top}
        sent_at, lines = self.ledger.tick(), []
        with self.http.stream("POST", "/generate", json=body) as response:
            time.sleep(delay)
            lines += filter(None, response.iter_lines())
        assert lines.pop() == "data: [DONE]"
        events = [json.loads(line.removeprefix("data: ")) for line in lines]
        assert [event for event in events if event["meta_info"]["finish_reason"]] == events[-1:]
        for event, following in itertools.pairwise(events):
            assert following["output_ids"][: len(event["output_ids"])] == event["output_ids"]
        self.check(body, events[-1], sent_at)
        self.ledger.count("streams")

    def read_slowly(self):
        """Its events add up to more than the sockets hold, so the server has to wait."""
        self.stream(delay=0.5, top=40, max_new_tokens=150, ignore_eos=True, stop=None)
        self.ledger.count("slow readers")

    def drop(self):
        body = self.body(max_new_tokens=None, ignore_eos=True, stop=None)
        self.ledger.dropped.add(body["rid"])
        text = json.dumps(body | {"stream": self.rng.random() < 0.5})
        call = "POST /generate HTTP/1.1\r\nhost: localhost\r\n"
        call += f"content-length: {len(text)}\r\n\r\n{text}"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(call[: self.rng.choice([None, None, None, -5])].encode())
            time.sleep(self.rng.random() * 0.05)
        self.ledger.count("disconnects")

    def bad(self):
        wrong = self.rng.choice([{"top_p": 2}, {"n": 10**6}, {"max_new_tokens": 10**9}])
        assert self.http.post("/generate", json=self.body(**wrong)).status_code == 400
        self.ledger.count("refused requests")
