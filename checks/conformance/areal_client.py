"""Drive a server with AReaL's own, unmodified client: generate, pause, update over gloo, continue.

Runs in AReaL's environment: `python checks/conformance/areal_client.py PATH/TO/rollout`.
"""

import asyncio
import sys
import tempfile
from datetime import timedelta

import httpx
import torch.distributed as dist
from areal.api.alloc_mode import ModelAllocation
from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, SGLangConfig
from areal.api.io_struct import ModelRequest, ParamSpec, WeightUpdateMeta
from areal.engine.core.distributed import init_custom_process_group
from areal.engine.sglang_remote import RemoteSGLangEngine
from common import PROMPT, TEMPERATURE, agreement, check, free_port, serving, tiny_model

GROUP = "update_weight_group"


def launch_flags(folder):
    """Those that AReaL would give to SGLang."""
    config = SGLangConfig(model_path=folder, dtype="float32", skip_tokenizer_init=True)
    flags = []
    for key, value in vars(config).items():
        if value not in (None, "", []) and value is not False and "multithread" not in key:
            flags += ["--" + key.replace("_", "-"), *([] if value is True else [str(value)])]
    return flags


def join_group(engine):
    port = free_port()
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
    config = GenerationHyperparameters(
        max_new_tokens=tokens, ignore_eos=True, temperature=TEMPERATURE
    )
    return engine.agenerate(ModelRequest(input_ids=PROMPT, gconfig=config))


def agrees(model, response):
    return agreement(model, response.output_tokens, response.output_logprobs)


async def exercise(engine, url, old, new):
    check(agrees(old, await generate(engine, 32)).all(), "generate")
    meta, group = join_group(engine)
    long = asyncio.create_task(generate(engine, 6000))
    async with httpx.AsyncClient(base_url=url, trust_env=False) as http:
        while (await http.get("/server_info")).json()["totals"]["output_tokens"] < 64:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await asyncio.to_thread(push, engine, meta, group, new)
    response = await long
    cut = int((~agrees(new, response)).nonzero().max()) + 1
    check(
        len(response.output_tokens) == 6000 > cut,
        "a request goes on across pause, update, continue",
    )
    check(
        agrees(old, response)[:cut].all(),
        f"its first {cut} tokens are the old model's, the rest the new's",
    )
    await asyncio.to_thread(engine.offload)
    await asyncio.to_thread(engine.onload)
    check(agrees(new, await generate(engine, 32)).all(), "generate after offload and onload")


def main():
    old, new = tiny_model(1), tiny_model(2)
    with tempfile.TemporaryDirectory() as folder:
        old.save_pretrained(folder)
        with serving(sys.argv[1], launch_flags(folder)) as url:
            config = InferenceEngineConfig(backend="sglang:d1", consumer_batch_size=1)
            engine = RemoteSGLangEngine(config)
            engine.initialize(addr=url.removeprefix("http://"))
            try:
                asyncio.run(exercise(engine, url, old, new))
            finally:
                engine.destroy()


if __name__ == "__main__":
    main()
