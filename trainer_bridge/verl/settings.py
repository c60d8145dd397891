"""verl's rollout settings: each becomes a server's flag, is used elsewhere, or is refused.

A setting that no table lists must keep its default, so one that verl adds is refused too.
"""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf
from verl.workers.config import HFModelConfig, RolloutConfig

from rollout.errors import InvalidInput

_PREFIX = "actor_rollout_ref.rollout"
_FLAGS = {
    "dtype": "dtype",
    "load_format": "load_format",
    "tensor_model_parallel_size": "tp_size",
    "data_parallel_size": "dp_size",
    "gpu_memory_utilization": "mem_fraction_static",
    "max_model_len": "context_length",
    "max_num_seqs": "max_running_requests",
    "enforce_eager": "disable_cuda_graph",
    "skip_tokenizer_init": "skip_tokenizer_init",
}
_READ_HERE = {
    *("seed", "max_num_batched_tokens", "enable_chunked_prefill", "enable_prefix_caching"),
    *("disable_log_stats", "prompt_length", "response_length", "ignore_eos", "free_cache_engine"),
    *("engine_kwargs.rollout", "checkpoint_engine.update_weights_bucket_megabytes"),
}
_READ_BY_VERL = {
    *("_target_", "name", "n_gpus_per_node", "n", "temperature", "top_k", "top_p", "val_kwargs"),
    *("calculate_log_probs", "multi_turn", "trace", "custom", "router_config_path"),
    *("agent.num_workers", "agent.default_agent_loop", "agent.agent_loop_config_path"),
    *("agent.agent_loop_manager_class", "log_prob_use_dynamic_bsz", "log_prob_micro_batch_size"),
    *("log_prob_micro_batch_size_per_gpu", "log_prob_max_token_len_per_gpu"),
}
# The other keys of these sections mean nothing while the switch is off.
_SWITCHES = {"profiler": "enable", "prometheus": "enable", "qat": "enable", "mtp": "enable"}
_FIXED_FLAGS = ("host", "port", "config", "nnodes", "base_gpu_id", "gpu_id_step")


def _unsupported(value: Any, default: Any, path: str = "") -> Iterator[str]:
    """The settings under `path` that differ from their defaults, and that nothing would read."""
    if path in _FLAGS or path in _READ_HERE | _READ_BY_VERL or path.endswith("._target_"):
        return
    if switch := _SWITCHES.get(path):
        if value and value.get(switch):
            yield f"{path}.{switch}=True"
    elif isinstance(value, Mapping):
        for key in value:
            own_default = default.get(key) if default else None
            yield from _unsupported(value[key], own_default, f"{path}.{key}".lstrip("."))
    elif value != default:
        yield f"{path}={value}"


def check_settings(config: RolloutConfig, model: HFModelConfig) -> None:
    found = _unsupported(dataclasses.asdict(config), dataclasses.asdict(RolloutConfig()))
    if names := [f"{_PREFIX}.{each}" for each in found]:
        raise InvalidInput(f"rollout does not support {', '.join(names)}")
    if (model.lora_rank or model.lora_adapter_path) and not model.lora.get("merge"):
        raise InvalidInput("LoRA is pushed merged, so set actor_rollout_ref.model.lora.merge=True")
    server_python(config)
    server_flags(config, model, 0)


def _plain(section: Any) -> dict[str, Any]:
    return dict(OmegaConf.to_container(OmegaConf.create(section or {}), resolve=True))


def server_python(config: RolloutConfig) -> str:
    if python := _plain(config.engine_kwargs.get("rollout")).get("python"):
        return python
    raise InvalidInput(
        "the server needs a later transformers than verl allows. Install rollout into another "
        f"environment too, and set +{_PREFIX}.engine_kwargs.rollout.python=<its bin/python>"
    )


def server_flags(config: RolloutConfig, model: HFModelConfig, replica: int) -> list[str]:
    overrides = _plain(model.override_config.get("model_config", model.override_config))
    overrides.pop("attn_implementation", None)  # that is the trainer's kernel
    derived = {flag: config[name] for name, flag in _FLAGS.items()} | {
        "model_path": model.local_path,
        "tokenizer_path": model.local_tokenizer_path,
        "json_model_override_args": json.dumps(overrides),
        "random_seed": config.seed + replica,
        "chunked_prefill_size": (
            config.max_num_batched_tokens if config.enable_chunked_prefill else -1
        ),
        "disable_radix_cache": not config.enable_prefix_caching,
    }
    own = {
        name.replace("-", "_"): value
        for name, value in _plain(config.engine_kwargs.get("rollout")).items()
        if name != "python"
    }
    if taken := sorted(own.keys() & {*derived, *_FIXED_FLAGS}):
        raise InvalidInput(
            f"{_PREFIX}.engine_kwargs.rollout.{taken[0]} follows from verl's settings and placement"
        )
    # The GPUs are the trainer's too, and have no room for a staging copy.
    defaults = {
        "weight_staging": "host",
        "log_level": "warning" if config.disable_log_stats else None,
    }
    return [word for item in (defaults | derived | own).items() for word in _as_flag(*item)]


def _as_flag(name: str, value: Any) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if isinstance(value, list):
        return [f"--{flag}", *map(str, value)]
    return [] if value is None else [f"--{flag}={value}"]
