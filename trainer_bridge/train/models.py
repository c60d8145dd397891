"""Load the policy and its reference under DeepSpeed, and write the trained model."""

import json
import os
import re
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig

from rollout.checkpoint import Checkpoint
from rollout.checkpoint.network import NetworkLoader
from rollout.errors import InvalidInput
from rollout.kernels.logits import ban_placeholders
from rollout.models.names import DROPPED_TOWER, TOWER
from rollout.protocol.sampling import scoring_temperature
from rollout.text.loading import load_tokenizer
from trainer_bridge import ranks
from trainer_bridge.policy.policy import Policy
from trainer_bridge.stream.batch import Batch
from trainer_bridge.train.plan import Plan
from trainer_bridge.weights.source import WeightSource

# DeepSpeed would repeat these at every collective.
warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)
# On a CPU, it would also begin by compiling an all-reduce of its own. gloo's will do.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

_TOWERS = f"({DROPPED_TOWER}|{re.escape(TOWER)}).*"
_COPIED = [
    f"{kind}_config.json"
    for kind in ("generation", "preprocessor", "video_preprocessor", "processor")
]
_RECORD = "training.json"  # in a model's folder: its step, and the files that we wrote

Logprobs = Callable[[Batch], Tensor]  # shaped as `batch.logprobs`, and 0 outside the loss mask


def _is_in_tower(name: str) -> bool:
    return bool(re.match(_TOWERS, name))


def _load(plan: Plan) -> Any:
    options, dtype = plan.options, getattr(torch, plan.dtype)
    torch.manual_seed(options.seed)  # all ranks make the same random weights and adapters
    loader = NetworkLoader(Checkpoint(options.model_path))
    model = loader.random(dtype) if options.random_weights else loader.load(dtype)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not _is_in_tower(name))  # no row has images
    for dropout in (each for each in model.modules() if isinstance(each, torch.nn.Dropout)):
        dropout.p = 0.0  # as in the sampler
    return model


def _deepspeed_config(plan: Plan, stage: int) -> dict[str, Any]:
    """The loss is normalised by us, and we say where an update ends, so the batch sizes are 1."""
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": plan.options.max_grad_norm,
        "zero_optimization": plan.options.json_object("zero_options") | {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": plan.dtype == "bfloat16"},
    }


def load_policy(plan: Plan) -> tuple[Any, torch.optim.Optimizer]:
    """The DeepSpeed engine, and the optimiser inside it."""
    model, options = _load(plan).train(), plan.options
    if torch.cuda.is_available():
        model.gradient_checkpointing_enable()
    if options.lora_rank:
        import peft

        lora = peft.LoraConfig(
            r=options.lora_rank,
            lora_alpha=options.lora_alpha,
            target_modules="all-linear",
            exclude_modules=_TOWERS
            if any(map(_is_in_tower, dict(model.named_modules())))
            else None,
            task_type="CAUSAL_LM",
        )
        model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, plan.learning_rate, weight_decay=0, fused=True)
    config = _deepspeed_config(plan, plan.zero_stage)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0], optimizer


def logprobs_of(model: Any, plan: Plan) -> Logprobs:
    """Through `Policy`, or for a model that our decoder does not run, through transformers."""
    if not plan.spec.uses_transformers:
        policy = Policy(model, check_exact=plan.options.push)
        return lambda batch: policy(batch).logprobs
    temperature = scoring_temperature(plan.options.temperature)

    def plain(batch: Batch) -> Tensor:
        logits = model(input_ids=batch.input_ids, attention_mask=batch.attention_mask).logits
        mask = batch.loss_mask
        scaled = logits[:, :-1][mask[:, 1:]].float() / temperature
        ban_placeholders(scaled, plan.spec.placeholder_ids, batch.input_ids[mask])
        values = -F.cross_entropy(scaled, batch.input_ids[mask], reduction="none")
        return torch.zeros_like(batch.logprobs).masked_scatter(mask, values)

    return plain


def load_reference(engine: Any, plan: Plan) -> Logprobs:
    """The starting weights: a frozen copy, or with LoRA the policy without its adapter."""
    if plan.options.lora_rank:
        of_policy = logprobs_of(engine, plan)

        def without_adapter(batch: Batch) -> Tensor:
            with engine.module.disable_adapter():
                return of_policy(batch)

        return without_adapter
    model = _load(plan).eval().requires_grad_(False)
    if plan.zero_stage == 3:
        return logprobs_of(
            deepspeed.initialize(model=model, config=_deepspeed_config(plan, 3))[0], plan
        )
    return logprobs_of(model.to(engine.device), plan)


def saved_model_step(plan: Plan, folder: Path, has_checkpoint: bool) -> int | None:
    """The step of the model in this folder. Raises if the run may not write its own there."""
    for source in filter(None, (plan.options.model_path, plan.options.teacher)):
        if Path(source).resolve().is_relative_to(folder.resolve()):
            raise InvalidInput(f"the run would overwrite {source}: choose another --output")
    if has_checkpoint and (folder / _RECORD).exists():
        return json.loads((folder / _RECORD).read_text())["step"]
    if folder.is_file() or any(folder.glob("*")):
        raise InvalidInput(f"the run would overwrite {folder}: move it, or choose another --output")
    return None


@torch.no_grad()
def save_model(engine: Any, plan: Plan, folder: Path, step: int) -> None:
    """Collective: write a Hugging Face folder, with LoRA merged and also in `adapter/`."""
    options, model = plan.options, engine.module
    source = WeightSource(engine)
    tensors = {name: tensor for name, tensor in source.tensors() if ranks.rank() == 0}
    adapter = source.adapter_state_dict() if options.lora_rank else None

    def write() -> None:
        new, old = folder.with_name(f".{folder.name}.new"), folder.with_name(f".{folder.name}.old")
        for leftover in (new, old):
            shutil.rmtree(leftover, ignore_errors=True)
        network = source.network
        network.generation_config = GenerationConfig()  # some published ones refuse to be saved
        network.save_pretrained(new, state_dict=tensors)
        (new / "generation_config.json").unlink()
        for published in filter(None, map(Checkpoint(options.model_path).find, _COPIED)):
            shutil.copyfile(published, new / published.name)
        if options.lora_rank:
            model.save_pretrained(new / "adapter", state_dict=adapter, save_embedding_layers=False)
        if not options.skip_tokenizer_init:
            tokenizer = load_tokenizer(options.model_path)
            if options.chat_template:
                tokenizer.chat_template = (
                    Path(options.chat_template).read_text("utf-8-sig").strip("\n")
                )
            tokenizer.save_pretrained(new)
        (new / _RECORD).write_text(json.dumps({"step": step, "files": sorted(os.listdir(new))}))
        if (folder / _RECORD).exists():  # of an earlier step. What the user has added stays.
            ours = [*json.loads((folder / _RECORD).read_text())["files"], _RECORD]
            shutil.copytree(
                folder, new, True, lambda at, _: ours * (Path(at) == folder), dirs_exist_ok=True
            )
            folder.rename(old)
        new.rename(folder)
        shutil.rmtree(old, ignore_errors=True)

    ranks.on_rank_zero(write)
