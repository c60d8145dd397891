"""Check the options, and settle every default that depends on the model or on the machine.

Nothing here loads weights, so a mistake shows within seconds.
"""

import dataclasses
import importlib.util
import shlex
from dataclasses import dataclass
from typing import Any

import torch

from rollout.checkpoint import Checkpoint
from rollout.checkpoint.network import NetworkLoader
from rollout.cli.flags import DryRun
from rollout.errors import InvalidInput, flag_of, missing_extra, name_some, nearest_hint
from rollout.protocol.model_spec import ModelSpec
from rollout.runtime.gpu_memory.dry_run import Gpu
from rollout.runtime.plugins import load_function
from trainer_bridge.train.algorithms import ALGORITHMS, Algorithm, Objective
from trainer_bridge.train.options import JSON_OPTIONS, TrainOptions

_OF_OUR_SERVERS = (
    *("tp_size", "context_length", "chat_template", "tool_call_parser", "reasoning_parser"),
)
_NEEDS = {  # an option, and the one without which it would have no effect
    "lora_alpha": "lora_rank",
    "teacher_coef": "teacher",
    "wandb_options": "wandb",
}
WEIGHTS_SHARE = 0.1  # of a GPU; larger weights are sharded with ZeRO-3


@dataclass(frozen=True)
class Plan:
    options: TrainOptions
    inputs: dict[str, TrainOptions]
    objective: Objective
    spec: ModelSpec
    ranks: int
    local_ranks: int
    dtype: str
    zero_stage: int
    learning_rate: float
    parameters: int
    gpu: Gpu | None  # the kind that each rank has

    @property
    def is_colocated(self) -> bool:
        given = self.options.colocated
        return bool(self.gpu) and not self.options.servers if given is None else given

    @property
    def server_count(self) -> int:
        """The servers on each node. There is one if `--server-flags` has `--base-gpu-id`."""
        is_placed = "--base-gpu-id" in self.options.server_flags
        if is_placed or not self.gpu:
            return 1
        gpus = (
            self.local_ranks if self.is_colocated else torch.cuda.device_count() - self.local_ranks
        )
        return max(gpus // self.options.tp_size, 1)

    def server_flags(self) -> list[str]:
        """Our servers start on dummy weights, which the first push replaces.

        But a push may lack the tower, and only the files say whether a tied head is stored apart.
        """
        options, spec = self.options, self.spec
        may_be_untied = spec.network.tie_word_embeddings and not options.random_weights
        flags = [f"--dtype={self.dtype}", "--log-level=warning"]
        flags += [] if spec.has_vision or may_be_untied else ["--load-format=dummy"]
        flags += ["--skip-tokenizer-init"] if options.skip_tokenizer_init else []
        flags += [
            f"{flag_of(name)}={x}" for name in _OF_OUR_SERVERS if (x := getattr(options, name))
        ]
        return flags + shlex.split(options.server_flags)


def zero_stage_for(
    options: TrainOptions, dtype: str, parameters: int, ranks: int, gpu: Gpu | None
) -> int:
    if options.zero_stage is not None:
        return options.zero_stage
    if gpu:
        return 3 if 2 * parameters > WEIGHTS_SHARE * gpu.total and ranks > 1 else 2
    return 0 if dtype == "float32" else 1  # which keeps float32 weights for the optimiser


def _algorithm(options: TrainOptions) -> Algorithm:
    name = options.algorithm
    if ":" not in name and name not in ALGORITHMS:
        hint = nearest_hint(name, ALGORITHMS) or f": use {', '.join(ALGORITHMS)} or module:function"
        raise InvalidInput(f"--algorithm {name!r} is not known{hint}")
    found = ALGORITHMS.get(name) or load_function(name, "--algorithm")
    found = found if isinstance(found, Algorithm) else Algorithm(found)
    own = ("clip_low", "clip_high", "dynamic_sampling", "overlong_share")
    return dataclasses.replace(
        found, **{k: x for k in own if (x := getattr(options, k)) is not None}
    )


def _check_input(name: str, options: TrainOptions, algorithm: Algorithm) -> None:
    where, params = f"inputs.{name}: " if name else "", options.sampling()
    has_reward = options.has_reward
    problems = {
        "--input is required": not (options.input or options.env),
        "--env brings its own rows, episodes and rewards": options.env
        and any(map(options.is_given, ("input", "eval_input", "reward", "agent", "episode"))),
        "--env-options and --env-held-out need --env": not options.env
        and any(map(options.is_given, ("env_options", "env_held_out"))),
        "give --reward, --teacher, or an --agent or --episode that returns a reward": (
            not has_reward and not options.teacher
        ),
        "give --agent or --episode, and not both": options.agent and options.episode,
        "--reward-weights needs --reward NAME=REWARD": options.reward_weights
        and not options.reward,
        "dynamic sampling needs a reward": algorithm.dynamic_sampling and not has_reward,
        "--overlong-share needs --max-new-tokens, or --max-episode-tokens for episodes": (
            options.overlong_share and not options.length_limit
        ),
        "--n 1 gives no group to compare a sample with": (
            options.n == 1 and not options.teacher and options.algorithm in ALGORITHMS
        ),
        "--temperature 0 gives equal samples": not params.temperature and not options.teacher,
        "--min-new-tokens is above --max-new-tokens": (
            params.max_new_tokens is not None and params.min_new_tokens > params.max_new_tokens
        ),
    }
    for problem in (text for text, applies in problems.items() if applies):
        raise InvalidInput(where + problem)
    options.template_variables(), options.rewards(), options.weights()


def _check_zero_options(values: dict[str, Any]) -> None:
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    if "stage" in values:
        raise InvalidInput("--zero-options: give the stage as --zero-stage")
    try:
        DeepSpeedZeroConfig(**values)
    except ValueError as error:
        raise InvalidInput(f"--zero-options: {' '.join(str(error).split())}"[:400]) from None


def _check(options: TrainOptions, ranks: int) -> None:
    for package in ("deepspeed", *["peft"] * bool(options.lora_rank), *["wandb"] * options.wandb):
        if not importlib.util.find_spec(package):
            raise missing_extra("rollout train", package, "train")
    for name in JSON_OPTIONS:
        options.json_object(name)
    for name, needed in _NEEDS.items():
        if options.is_given(name) and not getattr(options, needed):
            raise InvalidInput(f"{flag_of(name)} needs {flag_of(needed)}")
    if options.is_given("share") and not options.is_given("inputs"):
        raise InvalidInput("--share needs --inputs")
    evaluates = any(own.evaluates for own in options.each_input().values())
    for name in () if evaluates else ("eval_n", "eval_every"):
        if options.is_given(name) and getattr(options, name):
            raise InvalidInput(f"{flag_of(name)} needs --eval-input")
    if zero_options := options.json_object("zero_options"):
        _check_zero_options(zero_options)
    unused = [flag_of(x) for x in (*_OF_OUR_SERVERS, "server_flags") if options.is_given(x)]
    if options.servers and unused:
        raise InvalidInput(f"with --servers, their own settings apply: drop {name_some(unused)}")
    if options.groups % (each := ranks * options.updates_per_batch):
        raise InvalidInput(
            f"--groups must be a multiple of {each}, the ranks times --updates-per-batch"
        )
    if options.delta and options.chosen_transport == "shared":
        raise InvalidInput("--delta saves nothing with the shared transport: give --transport")


def _count_parameters(checkpoint: Checkpoint) -> int:
    try:
        return NetworkLoader(checkpoint).on_meta().num_parameters()
    except (OSError, ValueError) as error:
        message = f"transformers cannot train {checkpoint.location!r}: {error}"
        raise InvalidInput(message[:400]) from None


def make_plan(options: TrainOptions, ranks: int, local_ranks: int, planning: DryRun) -> Plan:
    """A dry run needs only the model's config, so it checks neither inputs nor weights."""
    if not options.model_path or not (options.output or planning.dry_run):
        raise InvalidInput("--model-path and --output are required")
    _check(options, ranks)
    algorithm, inputs = _algorithm(options), options.each_input()
    for name, own in () if planning.dry_run else inputs.items():
        _check_input(name, own, algorithm)
    checkpoint = Checkpoint(options.model_path)
    spec, parameters = checkpoint.spec({}), _count_parameters(checkpoint)
    if not (options.random_weights or planning.dry_run):
        checkpoint.weight_files(allow_pickle=False)
    gpu = Gpu.named(planning.gpu_memory) if planning.dry_run or torch.cuda.is_available() else None
    dtype = ("bfloat16" if gpu else "float32") if options.dtype == "auto" else options.dtype
    stage = zero_stage_for(options, dtype, parameters, ranks, gpu)
    limit = max(own.length_limit or spec.context_length for own in inputs.values())
    objective = Objective(
        algorithm, options.max_weight, options.kl_coef, options.teacher_coef, limit
    )
    rate = options.learning_rate or (1e-5 if options.lora_rank else 1e-6)
    return Plan(
        options, inputs, objective, spec, ranks, local_ranks, dtype, stage, rate, parameters, gpu
    )
