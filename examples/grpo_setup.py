"""What surrounds the training loop of grpo.py: its config, its policy, its server and its plot."""

import argparse
import contextlib
import json
import os
import warnings
from pathlib import Path
from typing import Any, Literal

import deepspeed
import msgspec
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from trainer_bridge import LocalFleet

# DeepSpeed would repeat these at every collective.
warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
# On a CPU, it would also begin by compiling an all-reduce of its own. gloo's will do.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class Config(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format_version: Literal[1] = 1
    output: Path
    resume: bool = False
    model: str | dict[str, Any]  # a name or a folder, or the config of a random model
    dtype: Literal["float32", "bfloat16"] = "float32"
    task: Literal["successor", "arithmetic", "agent", "files"]
    train_file: str | None = None
    held_out_file: str | None = None
    held_out: int = 256  # the most prompts to evaluate on, at the start and at the end
    seed: int = 0

    steps: int
    groups: int
    n: int = 8
    max_new_tokens: int
    temperature: float = 1.0
    max_staleness: int = 2

    learning_rate: float
    micro_batch: int
    updates_per_batch: int = 1
    clip: float = 0.2
    max_weight: float = 2.0
    zero_stage: int = 3
    zero_options: dict[str, Any] = {}
    save_every: int = 0

    servers: list[str] = []  # none: start one
    server_flags: list[str] = []
    transport: Literal["distributed", "tensor", "disk", "shared"] = "distributed"
    delta: bool = False
    colocated: bool = False  # the servers give up their memory while it trains
    push: bool = True  # false is the control: the sampler never sees what is learned
    wandb: dict[str, Any] | None = None


def read_config():
    parser = argparse.ArgumentParser(description="Train a policy with GRPO.")
    parser.add_argument("--config", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    parser.add_argument("--servers", nargs="+", metavar="URL", help="instead of starting one")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY=VALUE", help="change the config"
    )
    args = parser.parse_args()
    try:
        values = yaml.safe_load(args.config.read_bytes())
        values |= {key: yaml.safe_load(text) for key, text in (s.split("=", 1) for s in args.set)}
        values |= {"output": args.output.absolute(), "resume": args.resume}
        values |= {"servers": args.servers} if args.servers else {}
        return msgspec.convert(values, Config, strict=False)
    except (OSError, ValueError, TypeError, yaml.YAMLError, msgspec.ValidationError) as error:
        parser.error(f"{args.config}: {error}")


def load_policy(config):
    """Also writes the model's config and tokenizer to `output/policy`, for the server."""
    torch.manual_seed(config.seed)
    dtype, is_random = getattr(torch, config.dtype), isinstance(config.model, dict)
    if is_random:
        policy = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config.model), dtype=dtype)
    else:
        policy = AutoModelForCausalLM.from_pretrained(config.model, dtype=dtype)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        tokenizer = [] if is_random else [AutoTokenizer.from_pretrained(config.model)]
        for part in (policy.config, policy.generation_config, *tokenizer):
            part.save_pretrained(config.output / "policy")
    return policy.train()


@contextlib.contextmanager
def servers(config):
    """The servers' URLs. Our own starts on dummy weights, which the first push replaces."""
    if config.servers:
        yield config.servers
        return
    flags = ["--dtype", config.dtype, "--load-format", "dummy", "--log-level", "warning"]
    flags += ["--enable-deterministic-inference"]  # so that `Policy` has the sampler's bits
    flags += ["--skip-tokenizer-init"] if isinstance(config.model, dict) else []
    with LocalFleet(1, config.output / "policy", flags + config.server_flags) as fleet:
        yield fleet.urls


def plot_rewards(folder):
    from matplotlib.figure import Figure

    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "mean reward"})
    axes.plot(
        [line["step"] for line in lines], [line["reward"] for line in lines], label="training"
    )
    moments = (("held_out_before", 0), ("held_out_after", 1))
    if points := [(x["step"] + late, x[key]) for x in lines for key, late in moments if key in x]:
        axes.plot(*zip(*points, strict=True), "o", label="held out")
    axes.legend()
    figure.savefig(folder / "reward.png", dpi=110)
