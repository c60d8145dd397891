"""What the plug-in makes of verl's settings, as verl's own config files and classes give them."""

import asyncio
import functools

import verl
from common import check
from hydra import compose, initialize_config_dir
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import get_rollout_replica_class

from rollout.errors import InvalidInput
from trainer_bridge.verl.settings import check_settings, server_flags

ROLLOUT = "actor_rollout_ref.rollout"
REFUSED = [
    *("quantization=fp8", "logprobs_mode=raw_logprobs", "pipeline_model_parallel_size=2"),
    *("full_determinism=True", "enable_rollout_routing_replay=True", "scheduling_policy=priority"),
    *("checkpoint_engine.backend=nccl", "prometheus.enable=True", "profiler.enable=True"),
    *("cudagraph_capture_sizes=[1]", "do_sample=False", "nnodes=1"),
]
REFUSED_ADDITIONS = ["engine_kwargs.vllm.swap_space=1", "engine_kwargs.rollout.port=1"]
FLAGS = {
    f"{ROLLOUT}.enforce_eager=True": "--disable-cuda-graph",
    f"{ROLLOUT}.enable_prefix_caching=False": "--disable-radix-cache",
    f"{ROLLOUT}.enable_chunked_prefill=False": "--chunked-prefill-size=-1",
    f"{ROLLOUT}.max_model_len=100": "--context-length=100",
    "+actor_rollout_ref.model.override_config.rms_norm_eps=0.5": (
        '--json-model-override-args={"rms_norm_eps": 0.5}'
    ),
}


def _configs(overrides):
    with initialize_config_dir(f"{verl.__path__[0]}/trainer/config", version_base=None):
        config = compose("ppo_trainer", overrides).actor_rollout_ref
    return omega_conf_to_dataclass(config.rollout), omega_conf_to_dataclass(config.model)


def _check_refusal(action, name):
    try:
        action()
        message = ""
    except InvalidInput as error:
        message = str(error)
    check(name in message, f"a refusal names {name}")


def check_all(base):
    """`base` holds the overrides of a run that works."""
    flags = server_flags(*_configs([*base, *FLAGS]), 0)
    check(set(FLAGS.values()) <= set(flags), "verl's settings become the server's flags")
    names = {f"{ROLLOUT}.{each}": f"{ROLLOUT}.{each}" for each in REFUSED}
    names |= {f"+{ROLLOUT}.{each}": each.partition("=")[0] for each in REFUSED_ADDITIONS}
    names["actor_rollout_ref.model.lora_rank=4"] = "lora.merge"
    names[f"~{ROLLOUT}.engine_kwargs.rollout.python"] = "engine_kwargs.rollout.python"
    for override, name in names.items():
        _check_refusal(functools.partial(check_settings, *_configs([*base, override])), name)
    replica = get_rollout_replica_class("rollout")(0, *_configs(base))
    _check_refusal(lambda: asyncio.run(replica.init_standalone()), "separate_async")
    _check_refusal(lambda: asyncio.run(replica.init_colocated(None)), "reward model")
