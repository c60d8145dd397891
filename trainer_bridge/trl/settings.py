"""A TRL config as our sampling parameters and server flags, and what of it we must refuse."""

from typing import Any

import torch

from rollout.errors import InvalidInput, refuse_unknown
from rollout.protocol.sampling import SamplingParams, checked_params

# `generation_kwargs` are vLLM's or transformers' names for our parameters, or our own.
_SPELLINGS = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
_SEEDING = ("seed", "sampling_seed", "n")
_NOT_IN_THE_TRAINER = (
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "min_new_tokens"),
)
# Each may only have its default.
_REFUSED = {
    "use_transformers_continuous_batching": "rollout does the sampling",
    "use_transformers_paged": "rollout does the sampling",
    "cache_implementation": "rollout does the sampling",
    "vllm_model_impl": "rollout chooses the model's implementation",
    **dict.fromkeys(
        ("vllm_server_base_url", "vllm_server_host", "vllm_server_port"),
        "give the trainer `servers=[URL]`",
    ),
    "vllm_group_port": "the bridge chooses a free port",
}
_OF_AN_OWN_SERVER = (
    *("vllm_tensor_parallel_size", "vllm_max_model_length", "vllm_gpu_memory_utilization"),
)


def corrects(config: Any) -> bool:
    """Whether the trainer compares its log-probabilities with the sampler's. RLOO does not."""
    return getattr(config, "vllm_importance_sampling_correction", False)


def sampling_params(config: Any) -> SamplingParams:
    given = {_SPELLINGS.get(key, key): x for key, x in (config.generation_kwargs or {}).items()}
    if seeding := [key for key in _SEEDING if key in given]:
        raise InvalidInput(f"generation_kwargs: {seeding[0]} follows from seed and num_generations")
    if given.get("temperature", config.temperature) != config.temperature:
        raise InvalidInput(
            "generation_kwargs: set temperature in the config, where TRL sees it too"
        )
    fields = {
        "max_new_tokens": config.max_completion_length,
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "min_p": config.min_p or 0.0,
        "repetition_penalty": config.repetition_penalty,
        "regex": config.vllm_structured_outputs_regex,
    } | given
    try:
        refuse_unknown(given, SamplingParams.__struct_fields__)
        return checked_params(None, fields | {"top_k": fields["top_k"] or -1})
    except InvalidInput as error:
        raise InvalidInput(f"the config or its generation_kwargs: {error}") from None


def needs_kept_sets(params: SamplingParams) -> bool:
    """Whether a token is drawn from a part of the vocabulary, over which TRL must normalise."""
    is_constrained = params.regex or params.json_schema or params.ebnf
    return bool(params.top_k > 0 or params.top_p < 1 or params.min_p or is_constrained)


def check_config(config: Any, has_servers: bool) -> None:
    refused = dict(_REFUSED)
    if has_servers:
        refused |= dict.fromkeys(_OF_AN_OWN_SERVER, "with `servers`, their own flags apply")
    for name, reason in refused.items():
        field = config.__dataclass_fields__.get(name)
        if field and getattr(config, name) != field.default:
            raise InvalidInput(f"{name} is not supported: {reason}")
    if config.vllm_mode == "server" and not has_servers:
        raise InvalidInput('vllm_mode="server" needs `servers=[URL]`')
    sampling_params(config)
    is_vespo = corrects(config) and config.loss_type == "vespo"
    if is_vespo and "token" not in config.vllm_importance_sampling_mode:
        raise InvalidInput("vespo needs vllm_importance_sampling_mode token_truncate or token_mask")


def check_inexact(config: Any, why: str) -> None:
    """Refuse what TRL's own forward pass does not compute. `why` is the reason for using it."""
    params, plain = sampling_params(config), SamplingParams()
    for name in _NOT_IN_THE_TRAINER if corrects(config) else ():
        if getattr(params, name) != getattr(plain, name):
            raise InvalidInput(
                f"{name} changes the sampler's log-probabilities, and not those of TRL's forward "
                f"pass, which is used because {why}. Set vllm_importance_sampling_correction=False"
            )


def check_exact(trainer: Any) -> None:
    """Refuse what `Policy` does not compute."""
    if trainer.aux_loss_enabled:
        raise InvalidInput("exact_logprobs needs router_aux_loss_coef=0")
    if getattr(trainer.args, "cast_lm_head_to_fp32", False):
        raise InvalidInput("exact_logprobs has float32 logits already: unset cast_lm_head_to_fp32")
    layout = trainer.accelerator.parallelism_config
    if layout and layout.non_data_parallel_size > 1:
        raise InvalidInput("exact_logprobs needs a trainer without tensor or context parallelism")
    if trainer.args.device.type not in ("cpu", "cuda"):
        raise InvalidInput(f"exact_logprobs has no kernels for {trainer.args.device.type}")


def server_flags(config: Any, weights: torch.dtype) -> list[str]:
    """Our own server starts on dummy weights, which the first push replaces."""
    dtype = "bfloat16" if config.bf16 else "float16" if config.fp16 else str(weights)
    flags = [
        "--load-format=dummy",
        "--log-level=warning",
        f"--dtype={dtype.removeprefix('torch.')}",
    ]
    flags.append(f"--tp-size={config.vllm_tensor_parallel_size}")
    if config.vllm_max_model_length:
        flags.append(f"--context-length={config.vllm_max_model_length}")
    if config.device.type != "cuda":
        return [*flags, "--device=cpu"]
    # TRL's fraction is the sampler's own. Ours counts all that is on the GPU.
    free, total = torch.cuda.mem_get_info(config.device)
    fraction = min(1 - free / total + config.vllm_gpu_memory_utilization, 0.95)
    return [*flags, f"--mem-fraction-static={fraction:.3f}"]
