"""Each limit admits what is at it, and refuses what is past it before doing the work."""

import asyncio
import json
import socket
from pathlib import Path

import psutil
import pytest
import torch

from rollout.runtime.system import allow_many_connections
from tests.support.group import Trainer
from tests.support.server import Server, background, finish, wait_until
from trainer_bridge import RolloutClient

FLAGS = """
    --max-body-bytes 20000 --max-batch-size 3 --max-n 4 --max-queued-requests 4
    --max-running-requests 2 --max-prompt-characters 100 --max-stop-strings 2 --max-stop-length 5
    --max-grammar-bytes 10 --max-top-logprobs 6 --max-update-bytes 50000
"""


@pytest.fixture(scope="module")
def small(a):
    with Server(a.path, *FLAGS.split()) as running:
        yield running
        assert "Traceback" not in running.log()


def params(**fields):
    return {"text": "a", "sampling_params": {"max_new_tokens": 1} | fields}


@pytest.mark.parametrize(
    ("flag", "most", "body"),
    [
        ("--max-batch-size", 3, lambda count: params() | {"text": ["a"] * count}),
        (
            "--max-batch-size",
            3,
            lambda count: params() | {"text": None, "input_ids": [[5]] * count},
        ),
        ("--max-n", 4, lambda n: params(n=n)),
        ("--max-queued-requests", 3, lambda n: params(n=n) | {"text": ["a", "b"]}),
        ("--max-prompt-characters", 100, lambda length: params() | {"text": "a" * length}),
        ("--max-stop-strings", 2, lambda count: params(stop=["a"] * count)),
        ("--max-stop-strings", 2, lambda count: params(stop_regex=["a"] * count)),
        ("--max-stop-length", 5, lambda length: params(stop="a" * length)),
        ("--max-grammar-bytes", 10, lambda length: params(regex="a" * length)),
        ("--max-top-logprobs", 6, lambda k: params() | {"top_logprobs_num": [k]}),
    ],
)
def test_the_limits_of_a_call(small, flag, most, body):
    assert small.post("/generate", **body(most)).status_code == 200
    refusal = small.post("/generate", **body(most + 1))
    assert refusal.status_code == 400 and flag in refusal.text


def test_what_prompts_share_counts_for_each(small):
    body = params(stop_token_ids=[100] * 2000)
    assert small.post("/generate", **body).status_code == 200
    assert "--max-body-bytes" in small.post("/generate", **body | {"text": ["a"] * 3}).text


def test_the_samples_of_a_prompt_share_its_parameters(server):
    processes = (psutil.Process(server.process.pid), server.worker)
    before = sum(process.memory_info().rss for process in processes)
    server.ok("/pause_generation")
    held = server.start_held([5], n=1000, max_new_tokens=0, stop_token_ids=[100] * 100_000)
    assert sum(process.memory_info().rss for process in processes) - before < 50 * 2**20
    server.ok("/continue_generation")
    assert len(held.result()) == 1000


def test_deep_nesting_is_never_a_500(server):
    for depth in range(100, 1000, 7):
        schema = '{"a":' * depth + "{}" + "}" * depth
        tools = f'[{{"function": {{"name": "f", "parameters": {schema}}}}}]'
        body = '{"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, '
        body += f'"tool_choice": "required", "tools": {tools}}}'
        assert server.http.post("/v1/chat/completions", content=body).status_code in (200, 400)


def test_other_routes_have_the_same_limits(small):
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    assert "--max-n" in small.post("/v1/chat/completions", n=5, **chat).text
    assert "--max-top-logprobs" in small.post("/v1/completions", prompt="a", logprobs=7).text
    assert "--max-prompt-characters" in small.post("/tokenize", prompt="a" * 101).text


@pytest.mark.parametrize(
    ("route", "kind", "flag"),
    [
        ("/generate", "json", "--max-body-bytes"),
        ("/update_weights", "octet-stream", "--max-update-bytes"),
        ("/load_lora_adapter_from_tensors", "octet-stream", "--max-update-bytes"),
    ],
)
def test_a_large_body(small, route, kind, flag):
    with socket.create_connection(("127.0.0.1", small.port), timeout=60) as connection:
        head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/{kind}\r\n"
        connection.sendall(f"{head}content-length: {2**40}\r\n\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")  # with none of it sent

    before = psutil.Process(small.process.pid).memory_info().rss
    undeclared = (b" " * 2**20 for _ in range(200))
    headers = {"content-type": f"application/{kind}"}
    reply = small.http.post(route, content=undeclared, headers=headers)
    assert reply.status_code == 413 and flag in reply.text
    assert psutil.Process(small.process.pid).memory_info().rss - before < 50 * 2**20
    assert small.info()["weight_update"] is None


@pytest.mark.parametrize("shape", [[300, 64], [0, 2**40, 2**40]])
def test_a_broadcast_that_declares_too_much(small, shape):
    trainer, before = Trainer(small.post), small.checksum()
    reply = trainer.announce({"lm_head.weight": torch.ones(1)}, shapes=[shape]).result()
    assert reply.status_code == 400 and "--max-update-bytes" in reply.text
    assert small.checksum() == before


def test_a_full_queue_says_when_to_come_back_and_the_bridge_does(small):
    small.ok("/pause_generation")
    held = [small.start_held([5], max_new_tokens=1) for _ in range(4)]
    for stream in (False, True):
        refusal = small.post("/generate", stream=stream, **params())
        assert refusal.status_code == 503 and refusal.headers["retry-after"] == "1"
    assert small.http.get("/health").status_code == 200
    with RolloutClient(small.url, max_retries=0) as client:
        many = background.submit(client.generate_many, [[5]], n=10, max_new_tokens=2)
        with pytest.raises(TimeoutError):
            many.result(timeout=1)
        small.ok("/continue_generation")
        assert len(many.result()) == 10 and all(each.result() for each in held)


@pytest.mark.slow
def test_4096_connections_at_once(server):
    count = 4096
    body = json.dumps(server.body([5], max_new_tokens=2, ignore_eos=True))
    call = "POST /generate HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
    call += f"content-length: {len(body)}\r\n\r\n{body}"

    async def one():
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(call.encode())
        reply = await reader.read()
        writer.close()
        return json.loads(reply.partition(b"\r\n\r\n")[2])

    async def all_of_them():
        return await asyncio.gather(*(one() for _ in range(count)))

    allow_many_connections()
    server.ok("/pause_generation")
    replies = background.submit(asyncio.run, all_of_them())
    wait_until(lambda: replies.done() or server.info()["num_held_reqs"] == count)
    server.ok("/continue_generation")
    assert [finish(reply) for reply in replies.result()] == ["length"] * count


def test_a_huge_prompt_is_refused_before_it_is_tokenised(server):
    def peak():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    before = peak()
    response = server.post("/generate", text="\N{GRINNING FACE}" * 4_000_000)
    assert response.status_code == 400 and "context length" in response.text
    assert peak() - before < 400 * 2**20  # tokenising all of it takes over 3 GB
