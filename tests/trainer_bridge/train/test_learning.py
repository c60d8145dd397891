"""Whole runs: what they learn, and what they leave."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from checks.releases.folders import write_release
from tests.support.launch import ROOT, finished, torchrun
from tests.support.models import TOOL_TEMPLATE, make_model, save_model
from tests.support.server import Server
from trainer_bridge.train.algorithms import ALGORITHMS

pytestmark = pytest.mark.slow

USER = "tests.support.user_code"
PROMPTS = torch.tensor([[first, 3] for first in range(8)])


def accuracy(model):
    return (model(PROMPTS).logits[:, -1].argmax(1) == (PROMPTS[:, 0] + 1) % 8).float().mean()


def assert_learned(run):
    curve = run.curve("eval/reward")
    assert curve[0] < 0.3 and curve[-1] > 0.7, curve


@pytest.mark.parametrize("algorithm", [*ALGORITHMS, f"{USER}:reinforce"])
def test_each_algorithm_learns(train, algorithm):
    run = train("--algorithm", algorithm, "--steps", 40, "--eval-n", 4)
    assert_learned(run)
    assert set(run.curve("logprob_gap")) == {0} and run.curve("eval/pass@4")[-1] > 0.7
    assert [line["step"] for line in run.lines("eval/reward")] == [0, 20, 40]
    assert run.curve("learning_rate")[:3] == [0.0015, 0.003, 0.003]
    assert accuracy(AutoModelForCausalLM.from_pretrained(run.output / "model")) > 0.7
    assert (max(run.curve("equal_reward_groups")) > 0) and (
        sum(run.curve("groups_filtered")) > 0
    ) == (algorithm == "dapo")


def test_lora_learns_near_its_start_and_leaves_an_adapter(train, toy, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(toy.model)
    base.lm_head.weight.data *= 3  # LoRA leaves the head alone, whose scale caps the probabilities
    base.save_pretrained(tmp_path / "base")
    run = train(
        "--model-path", tmp_path / "base", "--lora-rank", 8, "--kl-coef", 0.001, "--steps", 50
    )
    assert_learned(run)
    assert run.curve("kl")[0] == 0 < run.curve("kl")[-1]
    merged = AutoModelForCausalLM.from_pretrained(run.output / "model")
    adapted = peft.PeftModel.from_pretrained(base, run.output / "model/adapter")
    torch.testing.assert_close(adapted(PROMPTS).logits, merged(PROMPTS).logits, atol=1e-3, rtol=0)


def test_a_strong_kl_term_holds_the_policy_back(train):
    run = train("--kl-coef", 10, "--steps", 40)
    assert run.curve("kl")[0] == 0 and run.curve("eval/reward")[-1] < 0.4


def test_a_student_learns_from_a_teacher_without_a_reward(train, start, toy, toy_server):
    teacher = train("--steps", 40, name="teacher").output / "model"
    flags = [*toy.bare, *toy.inputs, "--servers", toy_server.url, "--teacher", teacher]
    run = start(*flags, "--steps", 40).ended()
    assert run.curve("teacher_kl")[-1] < run.curve("teacher_kl")[0] / 5
    assert accuracy(AutoModelForCausalLM.from_pretrained(run.output / "model")) > 0.7


def test_without_a_signal_the_terminal_says_so(start, toy, toy_server):
    flags = [*toy.bare, *toy.inputs, "--servers", toy_server.url, "--reward", f"{USER}:constant"]
    text = start(*flags, "--steps", 5).ended().text
    assert "No group has had a signal for 5 steps" in text
    assert "step 5/5  reward 1" in text and " waits " in text and "0:00:00 left" in text


@pytest.mark.parametrize("stage", [2, 3])
def test_an_update_depends_on_neither_ranks_nor_micro_batches(train, toy, stage):
    """Adam hides a gradient's scale from the weights, so the norms are compared too."""
    flags = [
        "--steps",
        1,
        "--updates-per-batch",
        2,
        "--max-grad-norm",
        0,
        "--zero-stage",
        stage,
        "--kl-coef",
        0.1,
    ]
    one, two = train(*flags, name="one"), train(*flags, "--nproc", 2, "--micro-batch-tokens", 12)
    assert two.curve("grad_norm") == pytest.approx(one.curve("grad_norm"), rel=1e-3)
    first = safetensors.torch.load_file(toy.model / "model.safetensors")
    moved = [
        torch.cat(
            [
                (x - first[k]).flatten()
                for k, x in sorted(safetensors.torch.load(run.weights()).items())
            ]
        )
        for run in (one, two)
    ]
    assert (moved[0] - moved[1]).norm() < 0.01 * moved[0].norm()


@pytest.mark.parametrize("flags", [[], ["--nproc", 2, "--zero-stage", 3], ["--dtype", "bfloat16"]])
def test_a_gradient_that_is_not_finite_changes_no_weight(train, toy_server, flags):
    run = train("--algorithm", f"{USER}:breaks_once", "--steps", 3, *flags)
    assert run.curve("skipped_updates") == [0, 1, 0] and "was not finite" in run.text
    assert all(each.isfinite().all() for each in safetensors.torch.load(run.weights()).values())


def test_several_inputs_with_an_agent_and_an_episode(start, tmp_path):
    model = save_model(make_model(), tmp_path / "model")
    (template := tmp_path / "tools.jinja").write_text(TOOL_TEMPLATE)
    (tmp_path / "a.jsonl").write_text('{"question": "Hi"}')
    (tmp_path / "b.csv").write_text("prompt,answer\nOne?,1\n" + "x" * 99 + ",2\n")
    inputs = {
        "calls": {
            "input": str(tmp_path / "a.jsonl"),
            "agent": f"{USER}:agent",
            "max_new_tokens": 60,
        },
        "turns": {"input": str(tmp_path / "b.csv"), "episode": f"{USER}:episode"},
        "sums": {
            "input": str(tmp_path / "b.csv"),
            "reward": "numeric",
            "share": 2,
            "max_new_tokens": 5,
        },
    }
    inputs["sums"] |= {"eval_input": inputs["sums"]["input"], "max_prompt_tokens": 20}
    flags = ["--model-path", model, "--chat-template", template, "--inputs", json.dumps(inputs)]
    flags += ["--groups", 4, "--n", 2, "--steps", 2, "--max-new-tokens", 3, "--wandb"]
    run = start(*flags, "--server-flags=--threads 1 --max-total-tokens 65536").ended()
    line, samples = run.lines()[-1], run.samples(1)
    assert [each["input"] for each in samples] == ["calls"] * 2 + ["turns"] * 2 + ["sums"] * 4
    assert (
        line["calls/turns_mean"],
        line["calls/tool_calls_mean"],
        line["turns/tool_calls_mean"],
    ) == (2, 1, 1)
    assert (
        line["sums/length_max"] <= 5
        and line["sums/prompts_too_long"] > 0
        and line["logprob_gap"] == 0
    )
    assert len(run.curve("eval_sums/reward")) == 2 and list(run.output.glob("wandb/offline-run-*"))
    trained = run.output / "model"
    assert AutoTokenizer.from_pretrained(trained).chat_template == TOOL_TEMPLATE
    assert (trained / "generation_config.json").read_bytes() == (
        tmp_path / "model/generation_config.json"
    ).read_bytes()
    with Server(trained) as server:
        assert server.generate("Hi", max_new_tokens=1)["output_ids"]


def test_a_model_that_our_decoder_does_not_run_trains_through_transformers(start, toy, tmp_path):
    sizes = {
        "vocab_size": 8,
        "n_embd": 32,
        "n_layer": 1,
        "n_head": 2,
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    (folder := tmp_path / "gpt2").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"} | sizes))
    run = start(*toy.flags, "--model-path", folder, "--random-weights", "--steps", 2).ended()
    assert max(run.curve("logprob_gap")) < 1e-4


def test_a_run_of_the_last_release_s_example_goes_on(start, tmp_path):
    release = ROOT / "tests/compatibility/releases/c86b7c2"
    shutil.copytree(release / "grpo", tmp_path / "out")
    run = start("--config", release / "grpo.yaml").ended()
    expected = map(json.loads, (release / "grpo_step_3.jsonl").read_text().splitlines())
    keys = ("index", "sample", "sampling_seed", "prompt_ids", "output_ids", "reward")
    assert [[x[k] for k in keys] for x in run.samples(3)] == [
        [x[k] for k in keys] for x in expected
    ]
    assert run.curve("step")[:2] == [0, 1] and [line["step"] for line in run.lines()] == [
        0,
        1,
        2,
        3,
    ]


def test_the_example_is_a_whole_loop(tmp_path):
    model = save_model(make_model(), tmp_path / "model")
    (tmp_path / "a.jsonl").write_text('{"prompt": "1 + 1 =", "answer": 2}')
    arguments = [ROOT / "examples/grpo.py", model, tmp_path / "a.jsonl", tmp_path / "out", 2]
    assert "step 1" in finished(torchrun(*arguments))
    assert len((ROOT / "examples/grpo.py").read_text().splitlines()) < 80


@pytest.mark.parametrize(
    ("release", "more"),
    [("Kimi-K2-Instruct", []), ("Mistral-Small-3.1-24B-Instruct", ["--lora-rank=4"])],
)
def test_a_published_folder_trains_into_one_that_transformers_loads(start, release, more, tmp_path):
    """The first is quantised and has its own code. The second has a tower and a head of its own."""
    before = write_release(release, folder := tmp_path / "published")
    (folder / "preprocessor_config.json").write_text("{}")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    flags = ["--model-path", folder, "--input", tmp_path / "rows.jsonl", "--groups=2", "--steps=2"]
    flags += ["--reward=tests.support.training:parity", "--max-new-tokens=4", *more]
    run = start(*flags, "--learning-rate=1e-5").ended()
    assert run.curve("logprob_gap") == [0, 0]
    after = type(before).from_pretrained(run.output / "model", dtype=torch.float32).state_dict()
    moved = max((after[name] - x).abs().max() for name, x in before.state_dict().items())
    assert 0 < moved < 1e-3
    assert AutoTokenizer.from_pretrained(run.output / "model").chat_template
    assert (run.output / "model/preprocessor_config.json").exists()
