"""verl's own `main_ppo` trains a tiny model with GRPO, on FSDP2 and rollout's servers.

    python verl_trainer.py <the server's python> [a run's name ...]

Run it in a network of its own, since Ray listens on every interface.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas
import torch
from common import TEMPERATURE, check
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

HERE = Path(__file__).resolve().parent
STEPS = 4
GAP = "training/rollout_probs_diff_max"
ACTOR, MODEL, ROLLOUT = (f"actor_rollout_ref.{name}" for name in ("actor", "model", "rollout"))
VARIABLES = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
    "VERL_USE_EXTERNAL_MODULES": "verl_cpu",
    "VERL_ENGINE_DEVICE": "cuda",  # the key under which verl has registered its FSDP engine
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which keeps Ray's own address on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}
RUNS = {
    "two_servers": [],
    "lora_on_two_shards": [
        f"{ROLLOUT}.tensor_model_parallel_size=2",
        f"{MODEL}.lora_rank=8",
        f"{MODEL}.lora.merge=True",
    ],
    "stale": [
        "trainer.v1.trainer_mode=colocate_async",
        "trainer.n_gpus_per_node=1",
        "data.max_response_length=128",  # so that a step may find samples in flight
    ],
}


def compute_score(solution_str, **_):
    return sum(map(str.isalpha, solution_str)) / max(len(solution_str), 1)


def write_inputs(folder):
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", pad_token="</s>", chat_template=template
    ).save_pretrained(folder / "model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 258}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = Qwen2Config(
        **sizes,
        **heads,
        max_position_embeddings=256,
        initializer_range=0.2,
        tie_word_embeddings=True,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    rows = [
        {
            "prompt": [{"role": "user", "content": f"Spell {k}."}],
            "data_source": "letters",
            "reward_model": {"ground_truth": ""},
        }
        for k in range(32)
    ]
    pandas.DataFrame(rows).to_parquet(folder / "train.parquet")
    pandas.DataFrame(rows[:4]).to_parquet(folder / "held_out.parquet")


def settings(folder, python):
    chooses_rollout = [
        f"{ROLLOUT}.name=rollout",
        f"+{ROLLOUT}.engine_kwargs.rollout.python={python}",
        f"{ACTOR}.strategy=fsdp2",
    ]
    grpo = [
        "algorithm.adv_estimator=grpo",
        f"data.train_files={folder}/train.parquet",
        f"data.val_files={folder}/held_out.parquet",
        "data.train_batch_size=4",
        "data.max_prompt_length=48",
        "data.max_response_length=16",
        f"reward.custom_reward_function.path={HERE}/verl_trainer.py",
        f"{MODEL}.path={folder}/model",
        f"{ACTOR}.optim.lr=3e-3",
        f"{ACTOR}.ppo_mini_batch_size=4",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=8",
        f"{ACTOR}.ppo_epochs=2",  # the second one shows how far an update moves the model
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=8",
        f"{ROLLOUT}.n=4",
        f"{ROLLOUT}.temperature={TEMPERATURE}",
        f"{ROLLOUT}.tensor_model_parallel_size=1",
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=1",
        f"trainer.total_training_steps={STEPS}",
        "trainer.logger=[file]",
        "trainer.n_gpus_per_node=2",
    ]
    in_float32 = [
        f"{ROLLOUT}.dtype=float32",
        f"+{ACTOR}.fsdp_config.mixed_precision={{param_dtype:fp32}}",
    ]
    on_a_cpu = [
        "trainer.device=cpu",
        f"+{MODEL}.override_config.attn_implementation=sdpa",
        f"{MODEL}.use_remove_padding=False",
        f"+{ROLLOUT}.engine_kwargs.rollout.threads=1",
        f"+{ROLLOUT}.engine_kwargs.rollout.max_total_tokens=4096",
        f"{ROLLOUT}.agent.num_workers=1",
        "reward.num_workers=1",
        "data.dataloader_num_workers=0",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
        "ray_kwargs.ray_init.num_cpus=12",
        "+ray_kwargs.ray_init.num_gpus=2",
        "+ray_kwargs.ray_init.address=local",
        "+ray_kwargs.ray_init.include_dashboard=False",
        "+ray_kwargs.ray_init.object_store_memory=200000000",
    ]
    return chooses_rollout + grpo + in_float32 + on_a_cpu


def train(folder, name, overrides):
    """Returns the figures that verl logged, by step."""
    log, metrics = folder / f"{name}.log", folder / f"{name}.jsonl"
    command = [sys.executable, "-m", "verl.trainer.main_ppo", *overrides]
    variables = os.environ | VARIABLES | {"VERL_FILE_LOGGER_PATH": str(metrics)}
    with log.open("w") as output:
        result = subprocess.run(
            command, cwd=folder, env=variables, stdout=output, stderr=output, timeout=1200
        )
    if result.returncode:
        print(log.read_text()[-8000:])
    check(result.returncode == 0, f"{name}: verl's trainer ends well")
    return {x["step"]: x["data"] for x in map(json.loads, metrics.read_text().splitlines())}


def check_steps(name, logged):
    def each_step(key):
        return [logged[step][key] for step in range(1, STEPS + 1)]

    def shown(values):
        return ", ".join(f"{value:.2g}" for value in values)

    clipped, gaps = each_step("actor/pg_clipfrac"), each_step(GAP)
    lags = each_step("training/off_policy/trajectory_staleness_worst/max")
    check(min(clipped) > 0, f"{name}: every update moves tokens past the clip: {shown(clipped)}")
    # Only tokens from older weights may differ, and they must, or a lost push would not show.
    agree = (gap > 1e-2 if lag else gap < 1e-4 for gap, lag in zip(gaps, lags, strict=True))
    check(all(agree), f"{name}: {GAP} is {shown(gaps)}, at a staleness of {shown(lags)}")
    check(any(lags) == (name == "stale"), f"{name}: only an asynchronous run has stale samples")
    check(any(key.startswith("val-") for key in logged[0]), f"{name}: validation runs")


def main():
    python = os.path.abspath(sys.argv[1])
    with tempfile.TemporaryDirectory(prefix="rollout-verl-") as name:
        write_inputs(folder := Path(name))
        base = settings(folder, python)
        for run in sys.argv[2:] or RUNS:
            check_steps(run, train(folder, run, base + RUNS[run]))
        # These come late, since verl's workers import this file for its reward.
        import verl_server
        import verl_settings

        verl_settings.check_all(base)
        asyncio.run(verl_server.check_server(python, folder / "model"))


if __name__ == "__main__":
    main()
