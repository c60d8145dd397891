"""Drive a server with the unmodified clients of slime and miles, and through the stock router.

Runs in their environment: `python checks/conformance/slime_and_miles.py PATH/TO/rollout`.

Their engine clients, `generate`, `abort` and process groups run as they are. Their update loops
need Megatron or NCCL, so `update` makes the same calls in the same order, over gloo.
"""

import asyncio
import contextlib
import copy
import importlib
import subprocess
import sys
import tempfile
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import httpx
import peft
import torch
import torch.distributed as dist
from common import PROMPT, TEMPERATURE, agreement, check, free_port, serving, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

HOST = "127.0.0.1"
LONG = 6000
LORA = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]}
LORA_FLAGS = ["--enable-lora", "--max-lora-rank", "4", "--max-loras-per-batch", "1"]
LORA_FLAGS += ["--lora-target-modules", *LORA["target_modules"]]
background = ThreadPoolExecutor()


class Arguments(Namespace):
    """A trainer's command line. Its many switches are off, and SGLang's own are not given."""

    def __getattr__(self, name):
        if name.startswith(("sglang_", "__")):
            raise AttributeError(name)
        return None


def arguments(folder):
    return Arguments(
        hf_checkpoint=folder,
        seed=1,
        rollout_external=True,
        offload_rollout=True,
        lora_rank=0,
        target_modules=LORA["target_modules"],
        eval_num_gpus=0,
        rollout_temperature=TEMPERATURE,
        rollout_top_p=1.0,
        rollout_top_k=-1,
        rollout_skip_special_tokens=False,
        sglang_router_ip=HOST,
        sglang_router_policy=None,
        sglang_speculative_algorithm=None,
        sglang_server_concurrency=8,
        **dict.fromkeys(("sglang_dp_size", "sglang_pp_size", "sglang_ep_size"), 1),
        **dict.fromkeys(
            ("num_gpus_per_node", "rollout_num_gpus", "rollout_num_gpus_per_engine"), 1
        ),
    )


def save(model, folder):
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(200)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


async def until(condition):
    async with asyncio.timeout(30):
        while True:
            with contextlib.suppress(httpx.TransportError):
                if condition():
                    return
            await asyncio.sleep(0.02)


def get(port, route):
    return httpx.get(f"http://{HOST}:{port}{route}", trust_env=False)


@contextlib.contextmanager
def stock_router():
    port = free_port()
    command = [sys.executable, "-m", "sglang_router.launch_router", "--log-level", "warn"]
    command += ["--host", HOST, "--port", str(port)]
    command += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
    with subprocess.Popen(command) as process:
        try:
            yield port
        finally:
            process.kill()


class Trainer:
    def __init__(self, name, folder, port):
        self.name, self.port, self.args, self.version = name, port, arguments(folder), 0
        self.rollouts = self._module("rollout.sglang_rollout")
        self._module("utils.http_utils").init_http_client(self.args)
        engines = self._module("backends.sglang_utils.sglang_engine")
        if name == "slime":  # it knows no CPU, and would ask a GPU's driver for the device's number
            engines.accelerator = Namespace(resolve_visible_device_id=int)
        self.engine = engines.SGLangEngine(self.args, rank=0, base_gpu_id=0)

    def _module(self, name):
        return importlib.import_module(f"{self.name}.{name}")

    def check(self, passed, what):
        check(passed, f"{self.name}: {what}")

    async def attach(self, router_port):
        self.args.sglang_router_port = router_port
        await asyncio.to_thread(self.engine.init, f"{HOST}:1", self.port, 1, HOST)
        await until(lambda: get(router_port, "/workers").json()["workers"])

    def join_group(self):
        port = free_port()
        place = HOST, port, 1, 2, self.name, "gloo"
        joined = background.submit(self.engine.init_weights_update_group, *place)
        self.group = self._module("utils.distributed_utils").init_process_group(
            "gloo", f"tcp://{HOST}:{port}", world_size=2, rank=0, group_name=self.name
        )
        joined.result()

    async def generate(self, tokens=32, sample=None):
        text = " ".join(f"w{index}" for index in PROMPT)
        sample = sample or self._module("utils.types").Sample(prompt=text)
        params = self.rollouts.GenerateState(self.args).sampling_params
        params = params | {"max_new_tokens": tokens, "ignore_eos": True}
        return await self.rollouts.generate(self.args, sample, params)

    async def start_long(self):
        def made():
            return get(self.port, "/server_info").json()["totals"]["output_tokens"]

        target = made() + 32
        running = asyncio.create_task(self.generate(LONG))
        await until(lambda: made() > target)
        return running

    def _broadcast(self, call, tensors, **options):
        names, values = zip(*tensors, strict=True)
        described = {"dtypes": [t.dtype for t in values], "shapes": [list(t.shape) for t in values]}
        reply = background.submit(call, names=names, group_name=self.name, **described, **options)
        for tensor in values:
            dist.broadcast(tensor, src=0, group=self.group)
        assert reply.result()["success"]

    def update(self, model, mode=None):
        """miles gives a pause `mode`, and slime has none."""
        engine = self.engine
        self.version += 1
        engine.pause_generation(*filter(None, [mode]))
        if mode != "in_place":
            engine.flush_cache()
        if mode:
            engine.begin_weight_update()
        if isinstance(model, peft.PeftModel):
            name = self._module("utils.lora").LORA_ADAPTER_NAME
            if get(self.port, f"/v1/models/{name}").is_success:
                engine.unload_lora_adapter(name)
            tensors = peft.get_peft_model_state_dict(model).items()
            call = engine.load_lora_adapter_from_distributed
            self._broadcast(call, tensors, lora_name=name, config_dict=LORA)
        else:
            tensors = list(model.state_dict().items())
            for bucket in (tensors[:7], tensors[7:]):
                call = engine.update_weights_from_distributed
                self._broadcast(call, bucket, weight_version=str(self.version))
        if mode:
            engine.update_weight_version(str(self.version))
            engine.end_weight_update()
        engine.continue_generation()
        assert engine.get_weight_version() == str(self.version)

    async def check_update(self, old, new, mode, what):
        running = await self.start_long()
        await asyncio.to_thread(self.update, new, mode)
        sample = await running
        was_aborted = sample.status.name == "ABORTED"
        sample = await self.generate(LONG, sample) if was_aborted else sample
        cut = int(agrees(old, sample).cumprod(0).sum())
        is_whole = sample.response_length == LONG > cut >= 32 and was_aborted == (mode is None)
        # In place, the sample goes on over its old KV, and so matches neither model.
        is_new = mode == "in_place" or agrees(new, sample)[cut:].all()
        is_new = is_new and agrees(new, await self.generate()).all()
        self.check(is_whole and is_new, f"a sample goes on across {what}, after {cut} tokens")

    async def check_abort(self, what):
        running = await self.start_long()
        await self.rollouts.abort(self.args, 0)
        self.rollouts.GenerateState(self.args).reset()
        self.check((await running).status.name == "ABORTED", f"abort {what}")


def agrees(model, sample):
    return agreement(model, sample.tokens[len(PROMPT) :], sample.rollout_log_probs)


def adapted(model):
    options = {key: value for key, value in LORA.items() if key != "peft_type"}
    config = peft.LoraConfig(**options, init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


async def exercise(trainer, router_port, old, new):
    mode = "retract" if trainer.name == "miles" else None
    await trainer.attach(trainer.port)
    trainer.check(agrees(old, await trainer.generate()).all(), "start-up checks, and generate")
    await trainer.check_abort("with the server as its own router")
    trainer.join_group()
    trainer.engine.check_weights("snapshot")
    trainer.engine.check_weights("reset_tensors")
    trainer.check(not agrees(old, await trainer.generate()).any(), "the weights are scrambled")
    trainer.update(old, mode)
    trainer.check(trainer.engine.check_weights("compare")["success"], "an update restores them")

    await trainer.attach(router_port)
    await trainer.check_abort("through the stock router")
    await trainer.check_update(old, new, mode, "an update, through the stock router")
    trainer.engine.release_memory_occupation()
    trainer.engine.resume_memory_occupation()
    trainer.check(agrees(new, await trainer.generate()).all(), "generate after offload and onload")
    if trainer.name == "miles":
        await trainer.check_update(new, old, "in_place", "an update in place")
        checksums = trainer._module("utils.audit_utils.checksum_utils")
        reply = trainer.engine.check_weights("checksum")
        (found,) = checksums.flatten_inference_engine_checksums([[reply]])
        trainer.check(len(found) == len(old.state_dict()), "each tensor has a checksum")
        trainer.args.lora_rank = LORA["r"]
        await trainer.attach(router_port)
        trainer.update(first := adapted(old), mode)
        await trainer.check_update(first, adapted(old), mode, "an update of its adapter")


def main():
    old, new = tiny_model(1), tiny_model(2)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, stock_router() as router_port:
        save(old, folder)
        port = free_port()
        flags = ["--model", folder, "--tp", "1", "--enable-memory-saver", *LORA_FLAGS]
        # slime registers its server with the router, and miles expects that to have been done.
        for name in ("slime", "miles"):
            with serving(sys.argv[1], flags, port):
                asyncio.run(until(lambda: get(router_port, "/workers").is_success))
                asyncio.run(exercise(Trainer(name, folder, port), router_port, old, new))


if __name__ == "__main__":
    main()
