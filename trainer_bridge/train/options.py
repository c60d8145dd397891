"""What `rollout train` takes, besides the prompts, sampling and rewards of `rollout run`."""

from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from rollout.cli.config import as_flag_values
from rollout.errors import InvalidInput, flag_of, refuse_unknown
from rollout.offline.options import TaskOptions
from rollout.protocol.messages import InFlight, TransportName
from rollout.protocol.sampling import Natural
from rollout.protocol.settings import Count, ReasoningParser, Seconds, ToolParser, described
from rollout.protocol.validation import convert, parse_json

Amount = Annotated[float, Meta(ge=0, le=1e9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]


JSON_OPTIONS = ("inputs", "env_options", "zero_options", "wandb_options")
# What other trainers call some of our flags.
OTHER_NAMES = {
    **{"--lr": "--learning-rate", "--beta": "--kl-coef", "--num-generations": "--n"},
    **{"--batch-size": "--groups", "--max-completion-length": "--max-new-tokens"},
    **{"--resume": "the same command again", "--set": "--KEY VALUE"},
}
# What each of several inputs may set for itself.
INPUT_OPTIONS = (
    *("input", "eval_input", "share", "prompt_key", "encoding", "chat_template_kwargs"),
    *("reward", "reward_weights", "answer_key", "agent", "episode"),
    *("env", "env_options", "env_held_out"),
    *("max_new_tokens", "max_prompt_tokens", "max_episode_tokens"),
)


class TrainOptions(TaskOptions, frozen=True, kw_only=True):
    input: Annotated[str, described("a file of prompts, or module:function")] = ""
    model_path: Annotated[str, described("a model's folder or hub name")] = ""
    output: Annotated[str, described("the run's folder; an unfinished run is continued")] = ""
    steps: Annotated[Count, described("of sampling and training")] = 100
    groups: Annotated[Count, described("prompts in a step")] = 32
    max_prompt_tokens: Annotated[Count | None, described("leave longer rows out")] = None
    inputs: Annotated[str, described("several inputs, as a JSON object of their settings")] = "{}"
    share: Annotated[Positive, described("of a step's groups, for one of several inputs")] = 1.0
    agent: Annotated[str | None, described("module:function of a base URL and a row")] = None
    episode: Annotated[str | None, described("module:function of a conversation and a row")] = None
    env: Annotated[str | None, described("a verifiers environment, in place of --input")] = None
    env_options: Annotated[str, described("its settings, as a JSON object")] = "{}"
    env_held_out: Annotated[Natural, described("of its last tasks, to evaluate on")] = 0
    max_episode_tokens: Annotated[Count | None, described("over all turns")] = None
    episode_timeout: Annotated[Seconds | None, described("seconds of an episode's own work")] = None

    eval_input: Annotated[str | None, described("held-out prompts, likewise")] = None
    eval_every: Annotated[Natural, described("steps; 0 is only at the start and the end")] = 20
    eval_n: Annotated[Count, described("samples of each held-out prompt, for pass@k")] = 1

    algorithm: Annotated[
        str, described("grpo, dr_grpo, dapo, gspo, rloo, cispo or module:function")
    ] = "grpo"
    learning_rate: Annotated[Positive | None, described("default: 1e-6, or 1e-5 with LoRA")] = None
    warmup_steps: Annotated[Natural, described("over which the learning rate rises")] = 10
    max_grad_norm: Annotated[Amount, described("0 clips nothing")] = 1.0
    updates_per_batch: Annotated[Count, described("optimiser steps, each on some groups")] = 1
    clip_low: Annotated[Amount | None, described("default: the algorithm's")] = None
    clip_high: Annotated[Amount | None, described("default: the algorithm's")] = None
    dynamic_sampling: Annotated[
        bool | None, described("replace groups of equal rewards; default: only with dapo")
    ] = None
    overlong_share: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        described("of the length limit, in which a penalty grows; default: 0.2 with dapo"),
    ] = None
    max_staleness: Annotated[Natural, described("versions that sampling may run ahead")] = 0
    max_weight: Annotated[Positive, described("the cap on a stale token's importance weight")] = 2.0
    kl_coef: Annotated[Amount, described("of a KL term to the starting weights")] = 0.0
    teacher: Annotated[str | None, described("a folder, hub name or URL to distil from")] = None
    teacher_coef: Annotated[Amount, described("of the KL to the teacher")] = 1.0
    lora_rank: Annotated[Count | None, described("train LoRA on all linear layers")] = None
    lora_alpha: Count = 32

    save_every: Annotated[Natural, described("steps; 0 is only at the end and on a signal")] = 20
    keep_checkpoints: Count = 2
    wandb: Annotated[bool, described("also log to Weights & Biases")] = False
    wandb_options: Annotated[str, described("for wandb.init, as a JSON object")] = "{}"

    nproc: Annotated[Count | None, described("ranks; default: one for each GPU, or one")] = None
    dtype: Annotated[
        Literal["auto", "bfloat16", "float32"], described("auto is bfloat16 on a GPU, else float32")
    ] = "auto"
    zero_stage: Annotated[
        Annotated[int, Meta(ge=0, le=3)] | None, described("default: by the model's size")
    ] = None
    zero_options: Annotated[str, described("DeepSpeed's zero_optimization, as JSON")] = "{}"
    micro_batch_tokens: Annotated[Count, described("a shared prompt counts once")] = 4096
    random_weights: Annotated[bool, described("start from the config alone")] = False

    servers: Annotated[list[str] | None, described("URLs to use in place of our own")] = None
    tp_size: Annotated[Count, described("GPUs for each of our servers")] = 1
    context_length: Annotated[Count | None, described("default: the model's")] = None
    chat_template: Annotated[str | None, described("a Jinja file; default: the tokenizer's")] = None
    tool_call_parser: Annotated[ToolParser | None, described("how the model writes calls")] = None
    reasoning_parser: Annotated[ReasoningParser | None, described("how it marks reasoning")] = None
    skip_tokenizer_init: Annotated[bool, described("the rows hold token ids")] = False
    server_flags: Annotated[str, described("more flags of `rollout serve`, in one text")] = ""
    colocated: Annotated[
        bool | None, described("servers free their memory for training; default: ours on GPUs")
    ] = None
    transport: Annotated[
        TransportName | None,
        described("of the weights; default: shared for our servers, else distributed"),
    ] = None
    delta: Annotated[bool, described("push only what has changed")] = False
    in_flight: Annotated[InFlight, described("what a push does to running samples")] = "recompute"
    push: Annotated[bool, described("--no-push is a control: the sampler never learns")] = True

    def json_object(self, name: str) -> dict[str, Any]:
        flag = flag_of(name)
        return convert(parse_json(getattr(self, name), flag), dict[str, Any], flag)

    def is_given(self, name: str) -> bool:
        return getattr(self, name) != getattr(TrainOptions(), name)

    @property
    def chosen_transport(self) -> TransportName:
        return self.transport or ("distributed" if self.servers else "shared")

    @property
    def has_reward(self) -> bool:
        return bool(self.reward) or self.has_episodes

    @property
    def has_episodes(self) -> bool:
        return bool(self.agent or self.episode or self.env)

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_input or self.env_held_out)

    @property
    def length_limit(self) -> int | None:
        return self.max_episode_tokens if self.has_episodes else self.max_new_tokens

    def each_input(self) -> dict[str, "TrainOptions"]:
        """Each input's options, with its own number of groups. A single input's name is empty."""
        if not (given := convert(self.json_object("inputs"), dict[str, dict[str, Any]], "inputs")):
            return {"": self}
        if self.input or self.eval_input or self.env:
            raise InvalidInput("with --inputs, each input has its own `input` and `eval_input`")
        each = {}
        for name, own in given.items():
            if not name.isidentifier() or name in ("reward", "eval"):
                raise InvalidInput(f"--inputs: {name!r} must be a word other than reward and eval")
            refuse_unknown(own := as_flag_values(own), INPUT_OPTIONS)
            each[name] = convert(asdict(self) | own, TrainOptions, f"inputs.{name}")
        for key in set.intersection(*(set(as_flag_values(own)) for own in given.values())):
            if self.is_given(key):
                raise InvalidInput(f"every input sets its own {key}, so the run's has no effect")
        counts = _apportioned(self.groups, [own.share for own in each.values()])
        if 0 in counts:
            raise InvalidInput(f"--groups {self.groups} leaves no group for some input's share")
        return {
            name: replace(own, groups=n)
            for (name, own), n in zip(each.items(), counts, strict=True)
        }


def _apportioned(total: int, shares: list[float]) -> list[int]:
    """Whole numbers in proportion to the shares, by the largest remainders."""
    exact = [total * share / sum(shares) for share in shares]
    counts = list(map(int, exact))
    for place in sorted(range(len(exact)), key=lambda k: counts[k] - exact[k])[
        : total - sum(counts)
    ]:
        counts[place] += 1
    return counts
