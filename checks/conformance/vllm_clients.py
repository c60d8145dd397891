"""Drive a server with the unmodified clients of verifiers, OpenEnv, prime-rl, SkyRL and TRL.

Runs in their environment: `python checks/conformance/vllm_clients.py PATH/TO/rollout`.
"""

import asyncio
import copy
import importlib.util
import sys
import tempfile
from pathlib import Path

import httpx
import peft
import torch
from common import PROMPT, TEMPERATURE, agreement, check, serving, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

MODEL, LONG = "policy", 3000
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
TAGS = [f"<{end}{tag}>" for tag in ("tool_call", "tool_response", "think") for end in ("", "/")]
CALL = '<tool_call>\n{"name": "scratchpad_roundtrip", "arguments": {"word": "alpha"}}\n</tool_call>'
AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}


def checkpoint(seed, folder):
    """A tiny model with Qwen3's marks and template, and a token for each byte."""
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens(TAGS)
    template = (
        Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / "qwen3.jinja"
    )
    PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=template.read_text()
    ).save_pretrained(folder)
    model = tiny_model(seed)
    model.resize_token_embeddings(backend.get_vocab_size(), mean_resizing=False)
    model.save_pretrained(folder)
    return model


def adapter(base, folder):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(copy.deepcopy(base), config)).save_pretrained(folder)
    return model.eval()


def openenv(url):
    from openenv.core.harness.capture.validate_llm import validate_llm

    report = validate_llm(url, MODEL)
    findings = [
        x for x in report.findings if "no_tool_call_emitted" not in x
    ]  # the model is random
    check(report.trainable and not findings, f"OpenEnv: {report.summary()} {findings}")
    check(report.logprobs_mode != "raw" and report.tool_support != "rejected", "OpenEnv's probes")


def trl(url, model, lora, lora_folder):
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_client import VLLMClient

    client = VLLMClient(url)

    def agrees(reply, oracle):
        pairs = zip(reply["completion_ids"], reply["logprobs"], strict=True)
        return all(agreement(oracle, ids, [x[0] for x in own]).all() for ids, own in pairs)

    reply = client.generate([PROMPT], n=2, temperature=TEMPERATURE)
    check(reply["prompt_ids"] == [PROMPT] and agrees(reply, model), "TRL: generate")
    reply = client.generate([PROMPT], top_k=3, return_sampling_mask=True)
    steps = zip(reply["completion_ids"][0], reply["sampling_mask"][0], strict=True)
    check(all(token in kept and len(kept) == 3 for token, kept in steps), "TRL: sampling masks")
    ask, tool = (
        [[{"role": "user", "content": "Hi"}]],
        {"type": "function", "function": {"name": "f"}},
    )
    plain, with_tool = (
        client.chat(ask),
        client.chat(ask, tools=[tool], structured_outputs_regex="ab"),
    )
    check(
        len(with_tool["prompt_ids"][0]) > len(plain["prompt_ids"][0]), "TRL: chat shows the tools"
    )
    scored = client.get_sequence_logprobs([PROMPT], [1], top_logprobs=2)
    table = model(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(-1)
    check(
        scored["logprob_token_ids"][0] == table.topk(2).indices.tolist(), "TRL: a teacher's scores"
    )
    check(client.get_world_size() == 1, "TRL: the world's size")
    client.reset_prefix_cache()
    try:
        client.init_communicator()
    except RuntimeError as error:
        check("no weight-transfer engine" in str(error), "TRL: vLLM's communicator is refused")
    else:
        check(False, "TRL: vLLM's communicator is refused")
    control = AsyncVLLMClient(url)
    control.pause(), control.load_lora_adapter("trl", lora_folder), control.resume()
    client.model = "trl"
    check(agrees(client.generate([PROMPT], temperature=TEMPERATURE), lora), "TRL: an adapter")


async def across(url, sampling, update):
    """The result of a long sample, during which `update` runs."""
    running = asyncio.ensure_future(sampling)
    async with httpx.AsyncClient(trust_env=False) as http:
        while (await http.get(f"{url}/server_info")).json()["num_used_tokens"] < 100:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    await update()
    return await running


def check_switch(who, ids, logprobs, old, new):
    before, after = agreement(old, ids, logprobs), agreement(new, ids, logprobs)
    cut = int(before.long().argmin())
    check(0 < cut < len(ids) and after[cut:].all(), f"{who}: {cut} old tokens, then exact new ones")


async def prime_rl(url, old, new, new_folder, lora, lora_folder):
    import openai
    from prime_rl.configs.shared import ClientConfig
    from prime_rl.utils.client import InferencePool

    pool = InferencePool(ClientConfig(base_url=f"{url}/v1"), MODEL)
    await pool.wait_for_ready(MODEL)
    await pool.update_weights(Path(lora_folder), lora_name="prime")
    pool.update_model_name("prime")
    expected = lora(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(-1)[range(39), PROMPT[1:]]
    scores = torch.tensor(await pool.score(PROMPT))[1:]
    check((scores - expected).abs().max() < 1e-3, "prime-rl: an adapter, and a prompt's scores")
    sampling = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none").completions.create(
        model=MODEL,
        prompt=PROMPT,
        max_tokens=LONG,
        temperature=TEMPERATURE,
        logprobs=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    (choice,) = (await across(url, sampling, lambda: pool.update_weights(Path(new_folder)))).choices
    check_switch("prime-rl", choice.token_ids, choice.logprobs.token_logprobs, old, new)
    await pool.stop()


async def skyrl(url, old, new, new_folder, lora, lora_folder):
    # This package's `__init__` imports SkyRL's Tinker service, which needs Python 3.12.
    spec = importlib.util.find_spec("skyrl.backends")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (
        RemoteInferenceClient,
    )

    client = RemoteInferenceClient(url, [url], 1, MODEL)

    async def generate(model=None, **params):
        params |= {"temperature": TEMPERATURE, "logprobs": 0, "top_k": -1, "stop": None}
        params |= {"include_stop_str_in_output": True, "skip_special_tokens": True}
        reply = await client.generate(
            {"prompt_token_ids": [PROMPT], "sampling_params": params}, model
        )
        return reply["response_ids"][0], reply["response_logprobs"][0], reply["responses"][0]

    async def update():
        await client.pause_generation()
        await client.reset_prefix_cache(reset_running_requests=True)
        await client.start_weight_update()
        await client.update_named_weights({"weight_dir": new_folder})
        await client.finish_weight_update()
        await client.resume_generation()

    ids, logprobs, text = await across(url, generate(max_tokens=LONG, ignore_eos=True), update)
    check_switch("SkyRL", ids, logprobs, old, new)
    check(text and await client.get_world_size() == (1, 1), "SkyRL: text, and the world's size")
    await client.sleep()
    await client.wake_up(["weights"]), await client.wake_up(["kv_cache"])
    await client.load_lora_adapter("sky", lora_folder)
    ids, logprobs, _ = await generate("sky", max_tokens=8)
    check(agreement(lora, ids, logprobs).all(), "SkyRL: sleep, wake up and an adapter")
    await client.teardown()


async def verifiers(url, folder):
    """The model is random, so a grammar makes it call the tool until the task ends the episode."""
    from renderers import Qwen3RendererConfig
    from verifiers.v1 import ModelContext, SamplingConfig
    from verifiers.v1.configs.client import TrainClientConfig
    from verifiers.v1.utils.loaders import load_environment, resolve_env_config

    environment = load_environment(
        resolve_env_config({"taskset": {"id": "scratchpad"}, "agent": AGENT})
    )
    client = TrainClientConfig(
        base_url=f"{url}/v1", renderer=Qwen3RendererConfig(), renderer_model_name=folder
    )
    sampling = SamplingConfig(max_tokens=200, structured_outputs={"choice": [CALL]})
    async with environment.serving():
        task = next(iter(environment.taskset))
        episode = await environment.run_episode(task, ModelContext(MODEL, client, sampling))
    (trace,) = episode.traces
    check(
        episode.ok and trace.num_turns == 4,
        f"verifiers: four turns {episode.errors + trace.errors}",
    )
    (branch,) = trace.branches
    results = [each.content for each in branch.messages if each.role == "tool"]
    check(
        len(results) >= 3 and "alpha" in str(results[0]), "verifiers: the tool ran, in one sequence"
    )
    check(
        sum(branch.sampled_mask) == trace.num_output_tokens, "verifiers: each sampled token is kept"
    )


def smolagents(url):
    from smolagents import OpenAIModel, tool

    @tool
    def lamp(is_on: bool) -> str:
        """Switch the lamp.

        Args:
            is_on: Its new state.
        """
        return "done"

    (brace,) = httpx.post(f"{url}/tokenize", json={"prompt": "}"}).json()["tokens"]
    closes = {brace: 30}  # or a random model would add arguments for ever
    model = OpenAIModel(MODEL, f"{url}/v1", "none", parallel_tool_calls=False, logit_bias=closes)
    reply = model.generate([{"role": "user", "content": "Hi"}], tools_to_call_from=[lamp])
    check(reply.tool_calls[0].function.name == "lamp", "smolagents: a demanded call")


@torch.no_grad()
def main(rollout, root):
    a, b, lora_folder = (f"{root}/{name}" for name in ("a", "b", "lora"))
    first, second = checkpoint(1, a), checkpoint(2, b)
    lora = adapter(first, lora_folder)
    flags = ["--model-path", a, "--served-model-name", MODEL, "--tool-call-parser", "qwen"]
    flags += ["--return-tokens-as-token-ids", "--logprobs-mode", "processed_logprobs"]
    with serving(rollout, [*flags, "--return-sampling-mask", "--log-level", "warning"]) as url:
        openenv(url)
        smolagents(url)
        trl(url, first, lora, lora_folder)
        asyncio.run(prime_rl(url, first, second, b, lora, lora_folder))
        asyncio.run(skyrl(url, second, first, a, lora, lora_folder))
        asyncio.run(verifiers(url, a))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(sys.argv[1], name)
