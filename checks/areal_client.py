"""Drive a server with AReaL's own, unmodified client: generate, pause, update over gloo, continue.

Runs in AReaL's environment: `python checks/areal_client.py PATH/TO/rollout`.
"""

import asyncio
import contextlib
import socket
import subprocess
import sys
import tempfile
from datetime import timedelta

import httpx
import torch
import torch.distributed as dist
from areal.api.alloc_mode import ModelAllocation
from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, SGLangConfig
from areal.api.io_struct import ModelRequest, ParamSpec, WeightUpdateMeta
from areal.engine.core.distributed import init_custom_process_group
from areal.engine.sglang_remote import RemoteSGLangEngine
from transformers import AutoModelForCausalLM, LlamaConfig

PROMPT = list(range(5, 45))
GROUP = "update_weight_group"


def tiny_model(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200}
    config = LlamaConfig(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.1
    )
    return AutoModelForCausalLM.from_config(config).eval()


@contextlib.contextmanager
def serving(rollout, folder):
    """Start a server with the flags that AReaL would give to SGLang."""
    config = SGLangConfig(model_path=folder, dtype="float32", skip_tokenizer_init=True)
    flags = []
    for key, value in vars(config).items():
        if value not in (None, "", []) and value is not False and "multithread" not in key:
            flags += ["--" + key.replace("_", "-"), *([] if value is True else [str(value)])]
    command = [rollout, "serve", *flags, "--port", "0", "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def join_group(engine):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    meta = WeightUpdateMeta(
        type="xccl",
        gen_allocation=ModelAllocation.from_str("sglang:d1"),
        nccl_master_address="127.0.0.1",
        nccl_master_port=port,
        nccl_group_name=GROUP,
    )
    joined = engine.init_weights_update_group(meta)
    place = {"world_size": 2, "rank": 0, "init_method": f"tcp://127.0.0.1:{port}"}
    group = init_custom_process_group(
        "gloo", group_name=GROUP, timeout=timedelta(seconds=60), **place
    )
    joined.result()
    return meta, group


def push(engine, meta, group, model):
    engine.pause_generation()
    tensors = list(model.state_dict().items())
    for bucket in (tensors[:7], tensors[7:]):
        specs = [ParamSpec(name=name, shape=tuple(t.shape), dtype="float32") for name, t in bucket]
        loaded = engine.update_weights_from_distributed(meta, specs)
        for _, tensor in bucket:
            dist.broadcast(tensor, src=0, group=group)
        loaded.result()
    engine.continue_generation()


def generate(engine, tokens):
    config = GenerationHyperparameters(max_new_tokens=tokens, ignore_eos=True, temperature=0.8)
    return engine.agenerate(ModelRequest(input_ids=PROMPT, gconfig=config))


@torch.no_grad()
def agreement(model, response):
    """For each token, whether transformers gives it the same log-probability."""
    ids = response.output_tokens
    logits = model(torch.tensor([PROMPT + ids])).logits[0, len(PROMPT) - 1 : -1]
    expected = (logits / 0.8).log_softmax(-1)[range(len(ids)), ids]
    return (expected - torch.tensor(response.output_logprobs)).abs() < 1e-3


def check(passed, what):
    print(("ok      " if passed else "FAILED  ") + what, flush=True)
    if not passed:
        raise SystemExit(1)


async def exercise(engine, url, old, new):
    check(agreement(old, await generate(engine, 32)).all(), "generate")
    meta, group = join_group(engine)
    long = asyncio.create_task(generate(engine, 6000))
    async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
        while (await http.get("/server_info")).json()["totals"]["output_tokens"] < 64:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await asyncio.to_thread(push, engine, meta, group, new)
    response = await long
    cut = int((~agreement(new, response)).nonzero().max()) + 1
    check(
        len(response.output_tokens) == 6000 > cut,
        "a request goes on across pause, update, continue",
    )
    check(
        agreement(old, response)[:cut].all(),
        f"its first {cut} tokens are the old model's, the rest the new's",
    )
    await asyncio.to_thread(engine.offload)
    await asyncio.to_thread(engine.onload)
    check(agreement(new, await generate(engine, 32)).all(), "generate after offload and onload")


def main():
    old, new = tiny_model(1), tiny_model(2)
    with tempfile.TemporaryDirectory() as folder:
        old.save_pretrained(folder)
        with serving(sys.argv[1], folder) as url:
            config = InferenceEngineConfig(backend="sglang:d1", consumer_batch_size=1)
            engine = RemoteSGLangEngine(config)
            engine.initialize(addr=url.removeprefix("http://"))
            try:
                asyncio.run(exercise(engine, url, old, new))
            finally:
                engine.destroy()


if __name__ == "__main__":
    main()
