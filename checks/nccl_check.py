"""Push from a ZeRO-3 trainer to a server under load, and kill the trainer in mid-broadcast.

The trainer takes GPU 0 and the server GPU 1. With one GPU they share it, and NCCL goes through
sockets. `--gloo` runs the same on the CPU with a toy model.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from checks.shapes import QWEN3_06B, TOY
from trainer_bridge import RolloutClient, WeightSync
from trainer_bridge.weights.update_group import UpdateGroup

PUSHES = 3
RECOVERY_SECONDS = 30


def train(folder, url, version, dies):
    """A trainer's life. It leaves its last checksum in the folder."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a C++ compiler
    deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    bucket_bytes = 2 * model.num_parameters() // 8
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10**7}
    config = {
        "train_batch_size": 1,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    engine = deepspeed.initialize(
        model=model, optimizer=optimizer, config=config | {"bf16": {"enabled": True}}
    )[0]
    Path(folder, "attached").touch()
    with RolloutClient(url) as client:
        sync = WeightSync(client, engine, version=version, bucket_bytes=bucket_bytes)
        backend = sync._sender.transport.group._backend[0].name()
        check(
            backend == ("nccl" if torch.cuda.is_available() else "gloo"), f"joined over {backend}"
        )
        for _ in range(PUSHES):
            ids = torch.randint(50, (1, 16), device=engine.device)
            engine.backward(engine(ids, labels=ids).loss)
            engine.step()
            push = sync.push()
            print(f"pushed in {push.seconds:.2f} s, stalled {push.stall_seconds * 1e3:.0f} ms")
        Path(folder, "checksum").write_text(push.checksum)
        if dies:
            die_in_second_broadcast()
            sync.push()
        sync.close()


def die_in_second_broadcast():
    """The server has staged one bucket and been told of the next, but gets none of its bytes."""
    broadcast = UpdateGroup.broadcast

    def die(*_):
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)

    def first(*args):
        UpdateGroup.broadcast = die
        broadcast(*args)

    UpdateGroup.broadcast = first


def run_trainer(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    place = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    command = [sys.executable, "-u", "-m", "checks.nccl_check", "--trainer", json.dumps(arguments)]
    return subprocess.run(command, env=os.environ | place, timeout=300).returncode


def check(passed, what):
    print(("ok      " if passed else "FAILED  ") + what, flush=True)
    if not passed:
        raise SystemExit(1)


def keep_busy(folder, url, done):
    """It rests while a trainer starts up, which sampling would only slow."""
    versions = set()
    with RolloutClient(url, timeout=20) as client:
        while not done.is_set():
            if not Path(folder, "attached").exists():
                done.wait(0.02)
                continue
            samples = client.generate_many([[1, 2, 3]], n=32, max_new_tokens=32, ignore_eos=True)
            if any(len(sample.output_ids) != 32 for sample in samples):
                raise SystemExit("a sample was cut short")
            versions |= {version for sample in samples for version in sample.versions}
    return versions


def exercise(folder, url, http):
    def holds_the_last_push(version):
        live = http.get("/weights_checksum").json()
        pushed = Path(folder, "checksum").read_text()
        return (live["weight_version"], live["checksum"]) == (str(version), pushed)

    check(run_trainer(folder, url, 1, True) == -signal.SIGKILL, "a trainer pushed and was killed")
    deadline = time.monotonic() + RECOVERY_SECONDS
    while not (update := http.get("/server_info").json()["weight_update"])["failure"]:
        if time.monotonic() > deadline:
            break
        time.sleep(0.1)
    check(update["failure"], f"the server gave the update up: {str(update['failure'])[:70]}")
    check(holds_the_last_push(1 + PUSHES), "it serves the last whole push, bit for bit")
    Path(folder, "attached").unlink()
    check(run_trainer(folder, url, 100, False) == 0, "a new trainer joined under the same name")
    check(holds_the_last_push(100 + PUSHES), "the server has its weights")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gloo", action="store_true")
    parser.add_argument("--trainer", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.trainer:
        return train(*args.trainer)
    if args.gloo:
        os.environ |= {
            "CUDA_VISIBLE_DEVICES": "",
            "DS_ACCELERATOR": "cpu",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        place = ["--threads", "1"]
    elif torch.cuda.device_count() > 1:
        place = ["--base-gpu-id", "1"]
    elif torch.cuda.is_available():
        place = ["--gpu-id-step", "0", "--max-total-tokens", "32768"]
    else:
        raise SystemExit("NCCL needs a GPU; --gloo runs on the CPU")

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as pool:
        AutoConfig.for_model(
            **(TOY if args.gloo else QWEN3_06B) | {"dtype": "bfloat16"}
        ).save_pretrained(folder)
        command = [sys.executable, "-m", "rollout", "serve", "--model-path", folder, "--port", "0"]
        command += ["--load-format", "dummy", "--skip-tokenizer-init", "--log-level", "warning"]
        with subprocess.Popen(command + place, stdout=subprocess.PIPE, text=True) as server:
            done = threading.Event()
            try:
                if not (announcement := server.stdout.readline()):
                    raise SystemExit("the server did not start")
                url = announcement.split()[-1]
                load = pool.submit(keep_busy, folder, url, done)
                exercise(folder, url, httpx.Client(base_url=url, timeout=60, trust_env=False))
                done.set()
                versions = load.result()
                check(
                    len(versions) > 2, f"sampling went on throughout, on {len(versions)} versions"
                )
            finally:
                done.set()
                server.terminate()


if __name__ == "__main__":
    main()
