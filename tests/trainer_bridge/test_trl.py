"""TRL's own trainers and configs, on real servers. TRL's forward pass is the oracle."""

import copy
import json
import re

import psutil
import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import set_seed
from trl.chat_template_utils import qwen3_chat_template

from rollout import RolloutError
from tests.support.launch import finished, reward, torchrun
from tests.support.models import encode, make_model, scripted, tokenizer
from tests.support.server import Server
from tests.support.viewer import viewing
from trainer_bridge.trl import GRPOTrainer, RLOOTrainer

GAP = "sampling/sampling_logp_difference/max"
ROWS = [{"prompt": f"{number} + 1 ="} for number in range(8)]


def config(folder, kind=trl.GRPOConfig, **changes):
    fields = {"max_steps": 3, "per_device_train_batch_size": 8, "num_generations": 4}
    fields |= {"max_completion_length": 6, "learning_rate": 0.01, "use_cpu": True}
    fields |= {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return kind(str(folder), **fields | changes)


def make(model, settings, url, rows=ROWS, kind=GRPOTrainer, **options):
    """A trainer, whose `seen` gathers what its reward function gets."""
    seen = []

    def parity(completion_ids, **_):
        seen.append(copy.deepcopy(completion_ids))
        return [float(ids[0] % 2) for ids in completion_ids]

    options = {"processing_class": copy.deepcopy(tokenizer()), "servers": url} | options
    data = Dataset.from_list(rows)
    trainer = kind(copy.deepcopy(model), parity, settings, data, data.take(2), **options)
    trainer.seen = seen
    return trainer


def figures(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({"temperature": 0.6}, {}),
        ({"temperature": 1.4, "top_k": 20, "top_p": 0.8, "use_vllm": True}, {}),
        ({"top_p": 0.5}, {}),
        ({"vllm_structured_outputs_regex": "[a-f]{4}"}, {}),
        ({"beta": 0.1}, {"peft_config": LoraConfig(target_modules="all-linear")}),
    ],
)
def test_trl_s_own_forward_pass_agrees_in_float32(server, b, tmp_path, changes, options):
    settings = config(tmp_path, bf16=False, **changes)
    trainer = make(b.model, settings, server.url, exact_logprobs=False, **options)
    before = server.checksum()
    trainer.train()
    assert len(figures(trainer, GAP)) == 3 and max(figures(trainer, GAP)) < 1e-3
    assert figures(trainer, "grad_norm")[0] > 0 and server.checksum() != before
    assert all(len(set(map(tuple, step[:4]))) > 1 for step in trainer.seen)


@pytest.mark.parametrize(
    "changes",
    [
        {"top_k": 20, "top_p": 0.8, "min_p": 0.01},
        {"vllm_structured_outputs_regex": "[a-f]{4}", "mask_truncated_completions": True},
        {"repetition_penalty": 1.3, "generation_kwargs": {"min_tokens": 4, "logit_bias": {1: 6}}},
        {"num_iterations": 2, "steps_per_generation": 2, "max_steps": 5, "top_p": 0.9},
    ],
    ids=str,
)
def test_by_default_the_gap_is_zero_however_it_samples(server, b, tmp_path, changes):
    trainer = make(b.model, config(tmp_path, **changes), server.url)
    assert trainer.args.bf16 and trainer.args.gradient_checkpointing
    trainer.train()
    assert set(figures(trainer, GAP)) == {0} and min(figures(trainer, "grad_norm")[:1]) > 0


@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-3), (True, 0.03)])
@pytest.mark.parametrize("options", [{}, {"peft_config": LoraConfig(target_modules="all-linear")}])
def test_exact_logprobs_have_no_gap_and_trls_own_gradients(
    server, b, tmp_path, options, bf16, tolerance
):
    rows = [{"prompt": "1 + " * number + "1 ="} for number in range(8)]  # so that TRL pads them
    trainers, dtypes = [], set()
    for is_exact in (False, True):
        set_seed(0)
        changes = {"temperature": 0.7, "top_k": 50, "beta": 0.1, "max_steps": 2, "bf16": bf16}
        # Its correction would scale the gradient by the rounding of bfloat16.
        changes["vllm_importance_sampling_mode"] = "token_truncate"
        own = options | {"exact_logprobs": is_exact}
        trainers.append(
            trainer := make(b.path, config(tmp_path, **changes), server.url, rows, **own)
        )
        if is_exact:
            layer = trainer.model.get_decoder().layers[0].mlp.up_proj
            layer.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
        trainer.train()
    plain, exact = trainers
    assert figures(exact, GAP) == [0, 0] and max(figures(plain, GAP)) > 0
    assert dtypes == {torch.bfloat16 if bf16 else torch.float32}
    for name in ("grad_norm", "entropy"):
        assert figures(exact, name)[0] == pytest.approx(figures(plain, name)[0], rel=tolerance)
    if not bf16:
        assert figures(exact, "kl") == pytest.approx(figures(plain, "kl"), rel=0.05, abs=1e-6)


def test_where_policy_does_not_apply_trl_s_pass_does_unless_it_was_asked_for(tmp_path, caplog):
    model, url = make_model("olmo2", pad_token_id=None), "http://127.0.0.1:1"
    make(model, config(tmp_path), url)
    assert re.search("TRL's own forward pass .* olmo2", caplog.text)
    with pytest.raises(ValueError, match="olmo2"):
        make(model, config(tmp_path), url, exact_logprobs=True)
    with pytest.raises(ValueError, match=r"repetition_penalty .* olmo2"):
        make(model, config(tmp_path, repetition_penalty=1.1), url)


def test_sleep_mode_releases_the_servers_while_trl_trains(server, b, tmp_path):
    trainer = make(b.model, config(tmp_path, vllm_enable_sleep_mode=True), server.url)
    states = []
    trainer.model.register_forward_hook(lambda *_: states.append(server.info()["state"]))
    trainer.train()
    assert set(states) == {"released"} and server.info()["state"] == "serving"
    assert max(figures(trainer, GAP)) == 0


def test_a_push_that_is_left_out_stops_the_run(server, b, tmp_path):
    trainer = make(b.model, config(tmp_path), server.url)
    trainer.vllm_generation.sync_weights()
    trainer.vllm_generation.sync_weights = lambda: None
    with pytest.raises(RolloutError, match="changed since version 0 was pushed"):
        trainer.train()
    assert figures(trainer, GAP) == [0]


def test_seeds_evaluation_and_resuming(server, b, tmp_path):
    def train(folder, resume=None, **changes):
        trainer = make(b.model, config(tmp_path / folder, **changes), [server.url])
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    unbroken = train("a", save_strategy="steps", save_steps=2)
    assert train("b", str(tmp_path / "a" / "checkpoint-2")).seen == unbroken.seen[2:]
    assert train("c", seed=1, max_steps=1, data_seed=42).seen[0] != unbroken.seen[0]
    evaluated = train("d", eval_strategy="steps", eval_steps=1)
    assert evaluated.seen[::2] == unbroken.seen and max(figures(evaluated, f"eval_{GAP}")) == 0
    evaluated.evaluate()
    assert evaluated.seen[-1] == evaluated.seen[-2]


def train_with_a_tool(b, folder, url, result, **changes):
    """The text of a completion that keeps calling a tool, and the trainer."""
    calls = []

    def double(number: int) -> int:
        """Doubles.

        Args:
            number: What to double.
        """
        calls.append(number)
        return result

    own = copy.deepcopy(tokenizer())
    call = '<tool_call>\n{"name": "double", "arguments": {"number": 4}}\n</tool_call>'
    own.add_tokens([call])
    own.add_special_tokens({"eos_token": "<|im_end|>"})
    own.chat_template = qwen3_chat_template
    model = copy.deepcopy(b.model)
    script = [*encode("\n"), *own.convert_tokens_to_ids([call, "<|im_end|>"])]
    model.load_state_dict(scripted(model, script))
    changes = {"max_completion_length": 200} | changes
    changes |= {"max_steps": 1, "max_tool_calling_iterations": 1}
    changes |= {"chat_template_kwargs": {"enable_thinking": False}, "top_k": 5}
    rows = [{"prompt": [{"role": "user", "content": "Go."}]}] * 2
    options = {"processing_class": own, "tools": [double]}
    trainer = make(model, config(folder, **changes), url, rows, **options)
    trainer.train()
    assert calls == [4] * 8 and figures(trainer, GAP)[0] == 0
    return own.decode(trainer.seen[0][0]), trainer


def test_tools_and_template_variables(server, b, tmp_path):
    text, _ = train_with_a_tool(b, tmp_path, server.url, 8)
    assert text.count("<tool_call>") == 2 and "<tool_response>\n8" in text and "</think>" in text


def test_a_tool_result_past_the_context_is_dropped(b, tmp_path):
    changes = {"vllm_max_model_length": 1024, "max_completion_length": 2000}
    text, trainer = train_with_a_tool(b, tmp_path, None, "8" * 900, **changes)
    assert text.count("<tool_call>") == 1 and "<tool_response>" not in text
    assert trainer.model.config.max_position_embeddings == b.model.config.max_position_embeddings


def test_a_pool_that_would_cut_a_completion_is_refused_at_the_start(a, b, tmp_path):
    with Server(a.path, "--max-total-tokens", "128") as small:
        rows = [*ROWS * 20, {"prompt": "1" * 125}]
        trainer = make(b.model, config(tmp_path, max_steps=1), small.url, rows)
        with pytest.raises(ValueError, match=r"KV pool of 128 .* max_completion_length 6"):
            trainer.train()
        assert not trainer.seen
        make(b.model, config(tmp_path, max_steps=1), small.url).train()


def test_rloo_with_a_server_of_its_own_which_it_ends(b, tmp_path):
    before = set(psutil.Process().children(True))
    trainer = make(b.path, config(tmp_path, trl.RLOOConfig, max_steps=2), None, kind=RLOOTrainer)
    trainer.model.generate = None
    trainer.train()
    assert len(trainer.seen) == 2 and set(psutil.Process().children(True)) <= before


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, "num_beams"),
        ({"generation_kwargs": {"seed": 2}}, "seed"),
        ({"generation_kwargs": {"temperature": 0.5}}, "temperature"),
        ({"vllm_server_port": 1234}, "vllm_server_port"),
        ({"vllm_tensor_parallel_size": 2}, "vllm_tensor_parallel_size"),
        ({"use_transformers_continuous_batching": True}, "use_transformers_continuous_batching"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(b, tmp_path, changes, named):
    with pytest.raises(ValueError, match=named):
        make(b.model, config(tmp_path, **changes), "http://127.0.0.1:1")


def example(folder, *flags):
    output = finished(torchrun("examples/trl_grpo.py", "--output", folder, *flags))
    assert ("--fsdp" in flags) == bool(re.search(r"FSDP\w+: reward", output))
    lines = json.loads((folder / "log.json").read_text())
    assert max(line[GAP] for line in lines) <= (1e-3 if "--inexact" in flags else 0)
    return lines


@pytest.mark.slow
def test_the_example_learns_under_zero_3(tmp_path):
    lines = example(tmp_path, "--zero-stage", 3)
    assert reward(lines[:3]) < 0.3 and reward(lines[-5:]) > 0.8


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [[2], [2, "--lora", "--inexact"], [3, "--lora"], [3, "--inexact", "--sleep"]], ids=str
)
def test_other_stages_and_lora_on_two_ranks(tmp_path, flags):
    lines = example(tmp_path, "--steps", 4, "--zero-stage", *flags)
    assert len(lines) == 4 and all(line["grad_norm"] > 0 for line in lines)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--lora", "--inexact"], ["--sleep"]], ids=str)
def test_fsdp2_on_two_ranks(tmp_path, flags):
    lines = example(tmp_path, "--steps", 4, "--fsdp", *flags)
    assert len(lines) == 4 and all(line["grad_norm"] > 0 for line in lines)


@pytest.mark.parametrize(
    ("kind", "settings"), [(GRPOTrainer, trl.GRPOConfig), (RLOOTrainer, trl.RLOOConfig)]
)
def test_the_viewer_shows_what_it_sampled_and_logged(server, b, tmp_path, kind, settings):
    changes = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    trainer = make(b.path, config(tmp_path, settings, **changes), server.url, kind=kind)
    trainer.evaluate()
    assert not list(tmp_path.iterdir())  # an earlier run's log would still be there
    trainer.train()
    with viewing(tmp_path) as viewer:
        (log,) = viewer.get("curves").values()
        curves = {(x["series"], x["figure"]): x for x in log["curves"]}
        assert curves["", "reward"]["values"] == figures(trainer, "reward")
        assert curves["", "loss"]["values"] == figures(trainer, "loss")
        assert curves["", "loss"]["steps"] == curves["", "wait_seconds"]["steps"] == [0, 1, 2]
        assert curves["eval", "reward"]["steps"][:2] == [0, 2]
        assert curves["eval", "reward"]["values"][1:] == figures(trainer, "eval_reward")
        assert curves["eval", "loss"]["values"] == figures(trainer, "eval_loss")
        rows = viewer.get("samples", max_step=0)["rows"]
        shown = [viewer.get("sample", id=row["id"]) for row in rows]
        assert [x["stored"]["output_ids"] for x in shown] == trainer.seen[2]
        assert all(x["pieces"] and max(x["stored"]["logprobs"]) < 0 for x in shown)
        assert viewer.get("group", id=rows[0]["id"])["total"] == 4


def test_it_writes_no_log_if_told_so(server, b, tmp_path):
    make(b.model, config(tmp_path, max_steps=1), server.url, run_log=False).train()
    assert not list(tmp_path.glob("_*"))
