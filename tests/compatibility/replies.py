"""Calls of every route that samples, good and bad, and their replies without what varies."""

import json
import re

import torch
from safetensors.torch import save_file

from tests.compatibility.surface import write_model
from tests.support.server import Server

FLAGS = ["--load-format", "dummy", "--served-model-name", "tiny", "--speculative-algorithm", "NONE"]
FLAGS += ["--tool-call-parser", "hermes", "--reasoning-parser", "qwen3", "--max-batch-size", "4"]
SEEDED = {"sampling_seed": 7, "max_new_tokens": 3}
WHOLE = {"stream_interval": 100}  # one event, since a slow reader would get several merged
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "seed": 7, "max_tokens": 3}
TEXT = {"prompt": "Hi", "seed": 7, "max_tokens": 3}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"maxProperties": 0}}}]
TOOL_TURNS = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": None},
    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
    {"role": "tool", "content": "4"},
]


def _generate(params=None, **fields):
    prompt = {} if fields.keys() & {"input_ids", "input_embeds"} else {"text": "Hi"}
    return "/generate", prompt | {"sampling_params": SEEDED | (params or {})} | fields


GENERATION = [
    _generate(),
    _generate({"n": 2}, rid="r", return_logprob=True, return_prompt_token_ids=True),
    _generate(text=["a", "b"], rid="r", return_logprob=[True, False]),
    _generate({"n": 2}, input_ids=[[5], [6, 7]], rid=["p", "q"], top_logprobs_num=[1, 0]),
    _generate(input_ids=[[5, 6]]),
    _generate(
        return_logprob=True,
        logprob_start_len=0,
        top_logprobs_num=2,
        token_ids_logprob=[4],
        return_text_in_logprobs=True,
    ),
    _generate({"logit_bias": {"9": 50}}, return_logprob=True, return_unmasked_logprob=True),
    _generate({"top_k": 2, "custom_params": {"return_top_p_token_ids": True}}, return_logprob=True),
    _generate({"logit_bias": {"70": 50}, "stop": "dd"}),
    _generate({"logit_bias": {"70": 50}, "stop_token_ids": [70], "min_new_tokens": 1}),
    _generate({"regex": "ab[cd]", "max_new_tokens": 9}, return_logprob=True),
    _generate(input_ids=[5, 70, 71], resumed_tokens=2, return_resumed_text=True),
    _generate({"max_new_tokens": 0}, return_logprob=True, logprob_start_len=1),
    _generate({"max_new_tokens": 1}, input_ids=[5], return_hidden_states=True),
    _generate(input_ids=[5, 6], return_routed_experts=True),
    _generate(input_embeds=[[0.5] * 64], return_logprob=True),
    _generate(text=["a", "a"], lora_path=["x", None], return_logprob=True),
    _generate(WHOLE, stream=True, return_logprob=True),
    _generate(WHOLE, text=["a"], stream=True),
    ("/open_session", {"session_id": "s"}),
    _generate(rid="first", session_params={"id": "s"}),
    _generate(session_params={"id": "s", "rid": "first"}, return_prompt_token_ids=True),
    ("/vertex_generate", {"instances": [{"text": "a"}], "parameters": {"sampling_params": SEEDED}}),
    ("/vertex_generate", {"instances": []}),
    ("/v1/completions", TEXT),
    ("/v1/completions", TEXT | {"echo": True, "logprobs": 1, "return_token_ids": True}),
    ("/v1/completions", TEXT | {"prompt": [[5], [6]], "n": 2, "top_k": 3, "model": "mine"}),
    ("/v1/completions", TEXT | WHOLE | {"stream": True, "logprobs": 0, "rid": "r"}),
    ("/v1/chat/completions", CHAT | {"lora_path": "x", "return_token_ids": True}),
    ("/v1/chat/completions", CHAT | {"logprobs": True, "top_logprobs": 1, "n": 2}),
    ("/v1/chat/completions", CHAT | {"messages": TOOL_TURNS, "tools": TOOLS}),
    ("/v1/chat/completions", CHAT | {"tools": TOOLS, "tool_choice": TOOLS[0], "max_tokens": 50}),
    ("/v1/chat/completions", CHAT | {"response_format": {"type": "json_object"}}),
    (
        "/v1/chat/completions",
        CHAT | WHOLE | {"stream": True, "stream_options": {"include_usage": True}},
    ),
    ("/tokenize", {"prompt": "Hi"}),
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": False}),
    ("/tokenize", {"messages": CHAT["messages"]}),
    ("/tokenize", {"messages": CHAT["messages"], "after_reply": True}),
    # Refusals
    ("/generate", {}),
    _generate(text=""),
    _generate(text=["a", ""]),
    _generate(text=["a"] * 5),
    _generate(input_ids=[[5], [300]]),
    _generate(text=["a", "b"], rid=["r"]),
    _generate(text=["a", "b"], rid=["r", "r"]),
    _generate({"n": 100000}),
    _generate({"top_k": 0}),
    _generate({"top_k": 0}, stream=True),
    _generate({"tempreture": 1}),
    _generate({"stop": ["a"] * 33}),
    _generate({"beam_width": 2}),
    _generate({"regex": "("}),
    _generate({"max_new_tokens": 600}),
    _generate(top_logprobs_num=2000),
    _generate(logprob_start_len=-2),
    _generate(lora_path="y"),
    _generate(custom_logit_processor="code"),
    _generate(image_data="aGk="),
    _generate(audio_data="aGk="),
    _generate(input_embeds=[[0.5]]),
    _generate(server_id="other"),
    _generate(session_params={"id": "none"}),
    ("/vertex_generate", {"instances": [{"text": "a"}, {"input_ids": [5]}]}),
    ("/v1/completions", TEXT | {"prompt": ["a", 5]}),
    ("/v1/completions", TEXT | {"prompt": []}),
    ("/v1/completions", TEXT | {"n": 2000}),
    ("/v1/completions", TEXT | {"suffix": "a"}),
    ("/v1/chat/completions", CHAT | {"messages": []}),
    ("/v1/chat/completions", CHAT | {"messages": [{"content": "a"}]}),
    ("/v1/chat/completions", CHAT | {"top_p": 2}),
    ("/v1/chat/completions", CHAT | {"top_logprobs": 2000}),
    ("/v1/chat/completions", CHAT | {"chat_template_kwargs": {"chat_template": "a"}}),
    ("/v1/chat/completions", CHAT | {"tool_choice": "required"}),
    ("/tokenize", {}),
    ("/encode", {"text": "a"}),
]
# One dimension, since the last bit of a longer norm depends on the processor.
EMBEDDING = [
    ("/encode", {"text": "Hi", "dimensions": 1, "rid": "r"}),
    ("/encode", {"input_ids": [[5], [6]], "dimensions": 1, "rid": "r"}),
    ("/v1/embeddings", {"input": ["a", "b"], "dimensions": 1, "model": "mine"}),
    ("/v1/embeddings", {"input": [5, 6], "dimensions": 1, "encoding_format": "base64"}),
    ("/encode", {}),
    ("/encode", {"text": "a", "dimensions": 65}),
    ("/v1/embeddings", {"input": ["a"] * 5}),
    _generate(),
]


def _steady(text):
    text = re.sub(r'"(e2e_latency|created)":[\d.e-]+', r'"\1":0', text)
    return re.sub(r'"id":"(call_)?[0-9a-f]{24,32}"', '"id":"random"', text)


def _ask(server, route, body):
    server.ok("/flush_cache")
    response = server.post(route, **body)
    text = _steady(response.text)
    if text.startswith("data: "):
        text = "[" + ",".join(re.findall(r"data: (\{.*)", text)) + "]"
    return [response.status_code, json.loads(text)]


def _load_adapter(server, folder):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for module, rows in (("q_proj", 64), ("v_proj", 32), ("o_proj", 64)):
        for half, shape in (("A", (3, 64)), ("B", (rows, 3))):
            name = f"model.layers.1.self_attn.{module}.lora_{half}.weight"
            tensors[name] = torch.rand(shape, generator=generator) - 0.5
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"lora_alpha": 6}')
    server.ok("/load_lora_adapter", lora_name="x", lora_path=str(folder))


def start_server(folder, *flags):
    return Server(write_model(folder, "qwen3_moe"), *FLAGS, *flags)


def generation_replies(server, folder):
    _load_adapter(server, folder)
    return [_ask(server, *call) for call in GENERATION]


def embedding_replies(folder):
    with start_server(folder, "--is-embedding") as server:
        return [_ask(server, *call) for call in EMBEDDING]
