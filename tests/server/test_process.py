"""Servers started with other flags, and starts that fail."""

import signal
import socket
import subprocess
import sys

import pytest

from tests.support.launch import rollout
from tests.support.models import BOS, EOS, encode, scripted
from tests.support.server import ENDLESS, Server, background, finish, has_ended, pairs, wait_until

AREAL_FLAGS = """
    --tokenizer-mode auto --load-format auto --kv-cache-dtype auto --trust-remote-code
    --disable-radix-cache --enable-metrics --nnodes 1 --dp-size 1 --ep-size 1 --tp-size 1
    --random-seed 1 --num-continuous-decode-steps 1 --decode-log-interval 1 --node-rank 0
    --cpu-offload-gb 0 --log-requests-level 0 --dtype bfloat16 --attention-backend fa3
    --lora-backend triton --schedule-policy lpm --context-length 32768 --max-prefill-tokens 32768
    --mem-fraction-static 0.9 --chunked-prefill-size -1 --schedule-conservativeness 1.0
    --torch-compile-max-bs 32 --triton-attention-num-kv-splits 8 --max-loaded-loras 8
    --log-level warning --log-level-http warning --dist-init-addr localhost:1 --base-gpu-id 0
    --cuda-graph-bs 1 2 4 --skip-tokenizer-init --enable-memory-saver
"""
HUGE = '{"intermediate_size": 2000000, "num_hidden_layers": 1000}'


def test_areals_flags_no_tokenizer_and_a_small_pool(a):
    with Server(a.path, *AREAL_FLAGS.split(), "--max-total-tokens", "64") as server:
        assert server.log().count("WARNING") == 1 and "--attention-backend" in server.log()
        info = server.info()
        assert (info["dtype"], info["enable_memory_saver"]) == ("bfloat16", True)
        assert (info["weight_version"], server.get("/get_memory_pool_size")) == ("0", 64)
        reply = server.generate([5] * 10, max_new_tokens=None, ignore_eos=True)
        assert "text" not in reply and reply["token_ids"] == reply["output_ids"]
        assert (len(reply["output_ids"]), finish(reply)) == (54, "length")
        for body, cause in [
            (server.body([5] * 10, max_new_tokens=55), "--max-total-tokens"),
            (server.body("text"), "--skip-tokenizer-init"),
            (server.body([5], stop="x"), "--skip-tokenizer-init"),
        ]:
            response = server.post("/generate", **body)
            assert response.status_code == 400 and cause in response.text
        server.kill()
        wait_until(lambda: has_ended(server.worker))


def test_incremental_streams_and_ctrl_c(a, tmp_path):
    (config := tmp_path / "serve.yaml").write_text("incremental-streaming-output: true\nport: 1\n")
    with Server(a.path, "--config", config) as server:
        script = encode("世界🙂!")
        server.upload(scripted(a.model, [BOS, *script, EOS]))
        events = server.stream([BOS])
        assert "".join(event["text"] for event in events) == "世界🙂!"
        assert [token for event in events for token in pairs(event)[0]] == [*script, EOS]

        waiter = background.submit(server.post, "/generate", **server.body([5], **ENDLESS))
        server.await_tokens()
        server.process.send_signal(signal.SIGINT)
        assert waiter.result().status_code == 503
        assert server.process.wait() == 0 and has_ended(server.worker)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-cache-dtype", "fp8_e5m2"], "--kv-cache-dtype: invalid choice: 'fp8_e5m2'"),
        (["--quantization", "awq"], "--quantization"),
        (["--max-running-requests", "0"], "max_running_requests"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--model-path", "/no/such/model", "--port", "0"], "/no/such/model"),
        (["--api-key", ""], "not empty"),
        (["--port", "0", "--max-total-tokens", "2000000000"], "not enough memory for the KV pool"),
        (["--port", "0", "--load-format", "dummy", "--json-model-override-args", HUGE], "memory"),
    ],
)
def test_a_bad_start_is_one_line(a, flags, cause):
    result = rollout("serve", "--model-path", a.path, "--device", "cpu", *flags)
    assert result.returncode == 2
    assert cause in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_taken_port_is_named(a):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = rollout("serve", "--model-path", a.path, "--port", port)
    assert result.returncode == 2 and f"port {port}" in result.stderr


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "rollout", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "--max-new-tokens" in result.stdout and "msgspec" in loaded
    assert not loaded & {"torch", "transformers", "fastapi", "numba", "numpy"}
