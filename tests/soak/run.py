"""A soak in rounds. After each, the server must be idle and hold no more than it did early on."""

import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from tests.soak.clients import Client
from tests.soak.ledger import Ledger
from tests.soak.trainer import SoakTrainer
from tests.support.server import Server, wait_until

CLIENTS = 24
POOL_TOKENS = 1024  # too few for all clients, so that there are preemptions
# What may be added after the first third. Pools start their threads as they need them.
ALLOWED_GROWTH = {"MB": 16, "threads": 6, "files": 6}


def usage(server):
    processes = {"HTTP": psutil.Process(server.process.pid), "engine": server.worker}
    return {
        (name, measure): amount
        for name, process in processes.items()
        for measure, amount in {
            "MB": process.memory_info().rss // 10**6,
            "threads": process.num_threads(),
            "files": process.num_fds()
            - sum(c.laddr[1:] == (server.port,) for c in process.net_connections()),
        }.items()
    }


def check_at_rest(server, ledger, client):
    def is_idle():
        return (
            not (info := server.info())["num_reqs"]
            + info["num_held_reqs"]
            + info["kv_pages"]["in_use"]
        )

    # In a round, interrupts would also end a dropped request. In a pause, only the drop can.
    server.ok("/pause_generation", mode="in_place")
    for _ in range(5):
        client.drop()
    wait_until(is_idle)
    server.ok("/continue_generation")
    server.ok("/flush_cache")
    pages = server.info()["kv_pages"]
    assert pages["free"] == pages["total"]
    logged = Counter(re.findall(r" request '([^']+)'", server.log()))
    assert set(logged.values()) == set(ledger.answered.values()) == {1}
    assert logged.keys() - ledger.dropped == ledger.answered.keys()


def play_round(ledger, clients, trainer, requests, updates):
    per_update = requests / updates
    with ThreadPoolExecutor(CLIENTS) as pool:
        running = [pool.submit(client.run, requests) for client in clients]
        try:
            while (done := ledger.counts["updates"]) < updates:
                due = done * per_update
                wait_until(lambda due=due: ledger.counts["requests"] >= due or running[0].done())
                trainer.act()
        except BaseException:
            ledger.count("requests", requests)  # which stops the clients
            trainer.server.kill()
            raise
    for client in running:
        client.result()


def soak(folder, requests, updates, rounds, seed):
    torch.set_num_threads(1)
    ledger, history, began = Ledger(folder), [], time.monotonic()
    with Server(
        ledger.paths[0], "--max-total-tokens", str(POOL_TOKENS), "--log-requests"
    ) as server:
        clients = [Client(server, ledger, f"{seed}/{index}") for index in range(CLIENTS)]
        trainer = SoakTrainer(server, ledger, seed)
        for number in range(1, rounds + 1):
            share = [total * number // rounds for total in (requests, updates)]
            play_round(ledger, clients, trainer, *share)
            check_at_rest(server, ledger, clients[0])
            history.append(usage(server))
            held = ", ".join(f"{name} {n} {unit}" for (name, unit), n in history[-1].items())
            print(f"{time.monotonic() - began:4.0f} s, {share[0]} requests: {held}", flush=True)
        totals = server.info()["totals"]
        assert totals["switches"] == updates and "Traceback" not in server.log(), server.log()[
            -4000:
        ]
    for key, last in history[-1].items():
        assert last - max(each[key] for each in history[: rounds // 3]) <= ALLOWED_GROWTH[key[1]], (
            key
        )
    return dict(sorted(ledger.counts.items())) | totals | {"largest gap": ledger.largest_gap}
