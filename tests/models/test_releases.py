"""Folders as their makers publish them. `make families-check` also chats with every one."""

import base64
import json
import random
import re

import pytest
import tiktoken
import torch

from checks.releases.__main__ import check_full_size, check_weights
from checks.releases.facts import RELEASES
from checks.releases.folders import write_release
from checks.releases.round_trip import check_round_trip
from rollout import Settings
from rollout.checkpoint.checksum import format_checksum, tensor_digest
from rollout.frontend.model import resolve_model
from rollout.text.loading import KIMI_PATTERN, load_tokenizer
from rollout.text.source import TokenizerSource
from tests.support.device import DEVICE, cpu_only
from tests.support.launch import ROOT
from tests.support.local import Local, ids, values
from tests.support.parity import update
from tests.support.policy import PROMPTS, batch_of
from trainer_bridge import Policy

# Each of the others has the layout and the format of one of these.
DISTINCT = re.compile("Mistral-Small|Devstral|2.5-VL|VL.*FP8|35B-A3B$|Air|R1|Thinking|oss|gemma")


@pytest.mark.parametrize("name", RELEASES)
def test_the_real_config_runs_on_our_decoder_and_is_in_the_docs(name):
    check_full_size(name)
    assert name in (ROOT / "docs/reference/models.md").read_text()


@cpu_only
@pytest.mark.parametrize("name", list(filter(DISTINCT.search, RELEASES)))
def test_the_server_and_the_trainer_load_what_transformers_loads(name, tmp_path):
    assert check_weights(tmp_path, write_release(name, tmp_path)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Mistral-Small-3.1-24B-Instruct", "Qwen3-VL-8B-Instruct", "Kimi-K2-Thinking"]
)
def test_a_tool_call_s_round_trip(name, tmp_path):
    write_release(name, tmp_path)
    check_round_trip(RELEASES[name].chat, tmp_path)


@pytest.mark.parametrize("name", ["gemma-3-4b-it", "Devstral-Small-2-24B-Instruct"])
def test_a_model_whose_tower_we_drop_is_exact_and_takes_its_trainer_s_weights(name, tmp_path):
    write_release(name, tmp_path / "old")
    model = write_release(name, tmp_path / "new", seed=1).to(DEVICE)
    local = Local(tmp_path / "old", dtype="float32", chunked_prefill_size=29)
    update(local, model.state_dict())
    keys = [[local.submit(p, max_new_tokens=n, sampling_seed=n) for n in (1, 20)] for p in PROMPTS]
    local.run()
    batch = batch_of([[(ids(local.tokens[k]), values(local.tokens[k])) for k in x] for x in keys])
    found = Policy(model)(batch).logprobs
    assert torch.equal(found, batch.logprobs)
    found.sum().backward()
    ours = model.get_decoder().layers[0].self_attn.q_proj.weight.grad.clone()
    model.zero_grad()
    logits = model(batch.input_ids).logits.roll(1, 1)
    logits[..., local.numerics.placeholder_ids] = -1e9
    logits.log_softmax(-1).gather(2, batch.input_ids[..., None])[batch.loss_mask].sum().backward()
    theirs = model.get_decoder().layers[0].self_attn.q_proj.weight.grad
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def test_a_run_begun_while_transformers_served_gemma_3_finds_its_checksum(tmp_path):
    """That one covered every parameter under its live name, the tower's too."""
    model = write_release("gemma-3-4b-it", tmp_path)
    earlier = format_checksum(tensor_digest(n, x.bfloat16()) for n, x in model.named_parameters())
    today = format_checksum([Local(tmp_path).staging.digest({})])
    served = resolve_model(Settings(model_path=str(tmp_path)))
    assert served.earlier_checksum(today) == earlier != today


def test_kimi_s_tokenizer_gives_tiktoken_s_ids(tmp_path):
    generator = random.Random(0)
    words = ["中文", "字", "Hello", "WORLD", "it's", "I'LL", "é", "12345", " ", "  ", "\n", "\r\n"]
    words += ["!?", "aB中c", "😀", "<|im_end|>"]
    texts = ["".join(generator.choices(words, k=12)) for _ in range(200)]
    ranks = {bytes([k]): k for k in range(256)}
    for data in (text.encode() for text in texts[:40]):  # pieces that also span the cuts
        for start in range(0, len(data), 3):
            for end in range(start + 2, start + 5):
                ranks.setdefault(data[start:end], len(ranks))
    lines = (base64.b64encode(piece) + b" %d\r\n" % rank for piece, rank in ranks.items())
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {len(ranks) + 2: {"content": "<|im_end|>", "special": True}}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    special = {"<|im_end|>": len(ranks) + 2}
    theirs = tiktoken.Encoding(
        "k", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    ours = load_tokenizer(str(tmp_path))
    for text in texts:
        assert ours.encode(text) == theirs.encode(text, allowed_special="all"), text
    assert TokenizerSource(str(tmp_path)).load().decode(ours.encode(texts[0]), False) == texts[0]
