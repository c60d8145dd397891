"""TRL's GRPO, sampling from rollout: only the trainer's import differs from a plain TRL script.

python examples/trl_grpo.py --output DIR                            # a random model, a toy task
torchrun --nproc-per-node 2 examples/trl_grpo.py --output DIR --zero-stage 3 [--lora]
torchrun --nproc-per-node 2 examples/trl_grpo.py --output DIR --fsdp [--lora]
python examples/trl_grpo.py --output DIR --task arithmetic --steps 6 [--plain-trl]
"""

import argparse
import itertools
import json
import os
import random
import re
import statistics
from pathlib import Path

import torch
import trl
from accelerate import DistributedType, PartialState
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    set_seed,
)

from trainer_bridge.trl import GRPOTrainer

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LETTERS = "abcdefgh"


def successor():
    """Repeat the letter that follows the prompt's first one in the alphabet."""
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate([*LETTERS, "<end>"])}))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    sizes |= {"vocab_size": 9, "eos_token_id": 8, "num_hidden_layers": 1, "initializer_range": 0.05}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **sizes))
    rows = [
        {"prompt": " ".join(letters), "answer": LETTERS[LETTERS.index(letters[0]) - 7]}
        for letters in itertools.product(LETTERS, repeat=3)
    ]

    def repeats(completions, answer, **_):
        return [text.count(own) / 3 for text, own in zip(completions, answer, strict=True)]

    settings = {"per_device_train_batch_size": 128, "max_completion_length": 3}
    return model, tokenizer, rows, repeats, settings | {"learning_rate": 2e-3}


def arithmetic():
    """Work out a small sum. The last number must be the result."""
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    rows = [
        {"prompt": [{"role": "user", "content": f"What is {a} + {b}? Explain."}], "answer": a + b}
        for a, b in itertools.product(range(1, 41), range(1, 13))
    ]

    def is_right(completions, answer, **_):
        last = (re.findall(r"\d+", reply[0]["content"])[-1:] for reply in completions)
        return [float(found == [str(own)]) for found, own in zip(last, answer, strict=True)]

    settings = {"per_device_train_batch_size": 16, "max_completion_length": 128}
    return model, AutoTokenizer.from_pretrained(SMOLLM2), rows, is_right, settings


def zero_settings(stage):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000}
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
    settings = {"deepspeed": {"zero_optimization": zero, **dict.fromkeys(automatic, "auto")}}
    if not torch.cuda.is_available():
        # Left to itself, accelerate takes each CPU rank of DeepSpeed for a run of its own.
        PartialState(cpu=True).distributed_type = DistributedType.DEEPSPEED
        settings["accelerator_config"] = {"use_configured_state": True}
    return settings


def fsdp_settings():
    settings = {"fsdp": True, "fsdp_config": {"version": 2}}
    if not torch.cuda.is_available():
        # accelerate turns FSDP on only for ranks that it takes for an accelerator's.
        PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
        settings["accelerator_config"] = {"use_configured_state": True}
    return settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--task", choices=["successor", "arithmetic"], default="successor")
    parser.add_argument("--steps", type=int, default=100)
    sharding = parser.add_mutually_exclusive_group()
    sharding.add_argument("--zero-stage", type=int, choices=[1, 2, 3])
    sharding.add_argument("--fsdp", action="store_true", help="shard with FSDP2")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--inexact", action="store_true", help="keep TRL's own forward pass")
    parser.add_argument("--sleep", action="store_true", help="free the servers' memory to train")
    parser.add_argument("--servers", nargs="+", metavar="URL", help="instead of starting one")
    parser.add_argument("--plain-trl", action="store_true", help="sample with TRL's own generate")
    args = parser.parse_args()

    set_seed(0)
    model, tokenizer, rows, reward, settings = {"successor": successor, "arithmetic": arithmetic}[
        args.task
    ]()
    random.Random(0).shuffle(rows)
    settings["per_device_train_batch_size"] //= int(os.environ.get("WORLD_SIZE", 1))
    settings |= zero_settings(args.zero_stage) if args.zero_stage else {}
    settings |= fsdp_settings() if args.fsdp else {}
    if args.inexact or args.task == "arithmetic":  # whose figures compare float32 with float32
        settings |= {"bf16": False, "gradient_checkpointing": False}
    config = trl.GRPOConfig(
        output_dir=str(args.output),
        max_steps=args.steps,
        temperature=0.9,
        lr_scheduler_type="constant",
        use_cpu=not torch.cuda.is_available(),
        vllm_enable_sleep_mode=args.sleep,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **settings,
    )
    options = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer}
    if args.lora:
        from peft import LoraConfig

        options["peft_config"] = LoraConfig(target_modules="all-linear", lora_alpha=32)
    if args.plain_trl:
        trainer = trl.GRPOTrainer(model, reward, config, **options)
    else:
        options |= {"servers": args.servers, "exact_logprobs": not args.inexact}
        trainer = GRPOTrainer(model, reward, config, **options)
    trainer.train()

    if trainer.is_world_process_zero():
        lines = [line for line in trainer.state.log_history if "reward" in line]
        (args.output / "log.json").write_text(json.dumps(lines))
        seconds = statistics.median(line["step_time"] for line in lines)
        rewards = f"reward {lines[0]['reward']:.2f} to {lines[-1]['reward']:.2f}"
        print(f"{type(trainer.model).__name__}: {rewards}, {seconds:.2f} s a step")


if __name__ == "__main__":
    main()
