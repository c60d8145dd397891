"""Settings: frozen, validated, and the one source of the command line's flags and help."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from rollout.errors import InvalidInput
from rollout.protocol.constants import PAGE_SIZE
from rollout.protocol.sampling import Seed

# Without the HTTP routes, these have no effect.
HTTP_ONLY = (
    *("host", "port", "served_model_name", "incremental_streaming_output", "sampling_defaults"),
    *("tool_call_parser", "reasoning_parser", "logit_processors", "is_embedding", "enable_lora"),
    *("return_tokens_as_token_ids", "logprobs_mode", "return_sampling_mask"),
    *("max_loaded_loras", "enable_return_routed_experts", "max_sessions", "log_interval"),
    *("allowed_media_domains", "allowed_local_media_path", "profile_dir", "drain_timeout"),
    *("max_body_bytes", "max_batch_size", "max_n", "max_queued_requests", "max_stop_strings"),
    *("max_stop_length", "max_top_logprobs", "max_reply_bytes", "max_pending_bytes"),
    *("max_lora_rank", "max_loras_per_batch", "lora_target_modules", "engine_info_bootstrap_port"),
    *("allow_unauthenticated", "allowed_hosts", "max_update_bytes"),
)
# `rollout run` has no flag for these.
SERVER_ONLY = (
    *HTTP_ONLY,
    *("node_rank", "allow_auto_truncate", "max_image_bytes", "max_image_pixels", "random_seed"),
    *("log_requests", "log_requests_level", "max_grammar_bytes"),
)
LARGEST = 2**31 - 1
# SGLang's names. All run as fcfs: the order of admission changes no sample.
_SCHEDULE_POLICIES = ("lof", "fcfs", "lpm", "dfs-weight", "random")

Count = Annotated[int, Meta(ge=1, le=LARGEST)]
Ranks = Annotated[int, Meta(ge=1, le=1024)]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
RequestsLevel = Annotated[int, Meta(ge=0, le=3)]
ToolParser = Literal[
    "hermes", "qwen", "qwen25", "qwen3_coder", "llama3", "mistral", "glm", "glm45", "glm47",
    "deepseekv3", "deepseekv31", "kimi_k2", "gpt-oss",
]  # fmt: skip
ReasoningParser = Literal[
    "qwen3",
    "qwen3-thinking",
    "deepseek-r1",
    "deepseek-v3",
    "glm45",
    "kimi_k2",
    "gpt-oss",
    "mistral",
]
Seconds = Annotated[float, Meta(gt=0, le=1e6)]


def described(text: str) -> Meta:
    return Meta(description=text)


_ONLY_REPORTED = described("only reported, for trainers that check it")


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How to load and serve a model. Each field is also a flag and a key of a config file."""

    model_path: Annotated[str, Meta(min_length=1), described("a model's folder or hub name")]
    tokenizer_path: Annotated[str | None, described("default: the model's own")] = None
    chat_template: Annotated[str | None, described("a Jinja file; default: the tokenizer's")] = None
    revision: Annotated[str | None, described("of the hub's model and tokenizer")] = None
    skip_tokenizer_init: Annotated[bool, described("take and return token ids only")] = False
    load_format: Annotated[
        Literal["auto", "safetensors", "pt", "dummy"],
        described("pt also admits .bin checkpoints; dummy makes random weights"),
    ] = "auto"
    json_model_override_args: Annotated[
        str, described("a JSON object whose keys replace those of the model's config.json")
    ] = "{}"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "half", "float32", "float"],
        described("the weights' dtype; auto is the checkpoint's, with float32 arithmetic on a CPU"),
    ] = "auto"
    kv_cache_dtype: Annotated[
        Literal["auto", "bfloat16", "bf16", "float16", "float32"],
        described("auto is the arithmetic's: the weights' dtype on a GPU, mostly float32 on a CPU"),
    ] = "auto"
    device: Annotated[
        Literal["auto", "cpu", "cuda"], described("auto is cuda where there is a GPU")
    ] = "auto"
    base_gpu_id: Annotated[int, Meta(ge=0, le=LARGEST), described("the first GPU to use")] = 0
    gpu_id_step: Annotated[
        int, Meta(ge=0, le=1024), described("between the ranks' GPUs; 0 tries a layout on one GPU")
    ] = 1
    kernels: Annotated[
        Literal["auto", "cpu", "triton", "reference"], described("auto is cpu or triton, by device")
    ] = "auto"
    threads: Annotated[
        Count | None, described("CPU threads of each rank; default: cores divided by ranks")
    ] = None
    enable_deterministic_inference: Annotated[
        bool, described("refuse to start if results would not be exact, as they are by default")
    ] = False
    disable_deterministic_inference: Annotated[
        bool, described("on a GPU, give up exact results for a little speed")
    ] = False
    random_seed: Annotated[
        Seed | None, described("decides the seeds of requests that bring none; default: fresh ones")
    ] = None

    tp_size: Annotated[Ranks, described("ranks that share each copy of the model")] = 1
    dp_size: Annotated[Ranks, described("copies of the model behind one front end")] = 1
    nnodes: Annotated[Ranks, described("machines that the ranks are spread over")] = 1
    node_rank: Annotated[int, Meta(ge=0), described("this machine's number; 0 serves")] = 0
    dist_init_addr: Annotated[
        Annotated[str, Meta(pattern=r"^.+:[0-9]{1,5}$")] | None,
        described("HOST:PORT of node 0, where the nodes meet"),
    ] = None

    context_length: Annotated[
        Count | None, described("the most tokens in prompt and output; default: the model's")
    ] = None
    max_total_tokens: Annotated[
        Annotated[int, Meta(ge=PAGE_SIZE, le=LARGEST)] | None,
        described("the KV pool's size in tokens; default: from free memory"),
    ] = None
    max_mamba_cache_size: Annotated[
        Annotated[int, Meta(ge=2, le=LARGEST)] | None,
        described("recurrent states, half of them for snapshots; default: from free memory"),
    ] = None
    swa_full_tokens_ratio: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        described(
            "the windowed layers' KV pool over the others'; default: 0.5, or 1 if that is set"
        ),
    ] = None
    mem_fraction_static: Annotated[
        float, Meta(gt=0, le=1), described("the fraction of a GPU's memory to fill")
    ] = 0.9
    max_running_requests: Annotated[Count, described("the most sequences in a batch")] = 256
    schedule_policy: Annotated[str, described("each of SGLang's policies runs as fcfs")] = "fcfs"
    chunked_prefill_size: Annotated[
        Annotated[int, Meta(ge=-1, le=LARGEST)] | None,
        described("tokens per step; -1 is the context length; default: 512 on a CPU, else 8192"),
    ] = None
    disable_radix_cache: Annotated[bool, described("do not share or keep prefixes")] = False
    disable_cuda_graph: Annotated[bool, described("launch every kernel from Python")] = False
    cuda_graph_max_bs: Annotated[Count, described("the largest batch to run as a graph")] = 256
    disable_overlap_schedule: Annotated[
        bool, described("do not plan a step while a GPU runs the one before")
    ] = False
    speculative_algorithm: Annotated[
        Literal["auto", "NGRAM", "NONE"],
        described("NGRAM drafts from the context and its siblings; auto is NGRAM on a CPU"),
    ] = "auto"
    speculative_num_draft_tokens: Annotated[
        int, Meta(ge=1, le=64), described("the longest draft")
    ] = 8
    watchdog_timeout: Annotated[
        Seconds, described("stop if one step takes more seconds than this")
    ] = 300.0

    weight_staging: Annotated[
        Literal["auto", "device", "host", "none"],
        described("where new weights wait; auto follows the memory plan, none refuses updates"),
    ] = "auto"
    weight_update_timeout: Annotated[
        Seconds, described("seconds of silence after which a weight update fails")
    ] = 600.0
    enable_memory_saver: Annotated[
        bool, described("only reported, for clients that check it: memory can always be released")
    ] = False

    host: Annotated[str, described("the address to listen on")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535), described("0 picks a free port")] = 30000
    allow_unauthenticated: Annotated[
        bool, described("listen beyond loopback without --api-key")
    ] = False
    allowed_hosts: Annotated[
        list[str] | None, described("further names under which a server without a key answers")
    ] = None
    served_model_name: Annotated[str | None, described("default: the model's path")] = None
    incremental_streaming_output: Annotated[
        bool, described("stream only what is new in each event")
    ] = False
    allow_auto_truncate: Annotated[
        bool, described("cut a prompt's end, or max_new_tokens, instead of refusing")
    ] = False
    sampling_defaults: Annotated[
        Literal["openai", "model"], described("chat's: neutral, or those of generation_config.json")
    ] = "openai"
    tool_call_parser: Annotated[ToolParser | None, described("how the model writes calls")] = None
    reasoning_parser: Annotated[ReasoningParser | None, described("how it marks reasoning")] = None
    logit_processors: Annotated[
        list[Annotated[str, Meta(pattern=r"^[\w-]+=.+:\w+$")]] | None,
        described("NAME=module:function, for requests to choose from"),
    ] = None
    is_embedding: Annotated[bool, described("serve embeddings instead of generating")] = False
    return_tokens_as_token_ids: Annotated[
        bool, described("vLLM's: the default of that field on OpenAI's routes")
    ] = False
    logprobs_mode: Annotated[
        Literal["processed_logprobs"] | None,
        described("vLLM's: OpenAI's routes give log-probabilities after top-k, top-p and min-p"),
    ] = None
    return_sampling_mask: Annotated[
        bool, described("vLLM's: /inference/v1/generate lists the ids that the filters kept")
    ] = False
    enable_lora: Annotated[bool, described("refuse to start if LoRA would not work")] = False
    max_loaded_loras: Annotated[Count, described("beyond this, idle adapters are evicted")] = 8
    max_lora_rank: Annotated[Count | None, _ONLY_REPORTED] = None
    max_loras_per_batch: Annotated[Count | None, _ONLY_REPORTED] = None
    lora_target_modules: Annotated[list[str] | None, _ONLY_REPORTED] = None
    engine_info_bootstrap_port: Annotated[Count | None, _ONLY_REPORTED] = None
    enable_return_routed_experts: Annotated[bool, described("refuse a model without experts")] = (
        False
    )
    max_image_bytes: Annotated[Count, described("the largest image's file")] = 20 * 2**20
    max_image_pixels: Annotated[Count, described("the largest image")] = 25_000_000
    allowed_media_domains: Annotated[
        list[str] | None, described("hosts that images may be fetched from")
    ] = None
    allowed_local_media_path: Annotated[
        str | None, described("a folder that images may be read from")
    ] = None
    max_sessions: Annotated[Count, described("the most sessions open at once")] = 1024

    max_body_bytes: Annotated[Count, described("the largest JSON body")] = 64 * 2**20
    max_batch_size: Annotated[Count, described("the most prompts in one call")] = 8192
    max_n: Annotated[Count, described("the most samples of a prompt in one call")] = 1024
    max_queued_requests: Annotated[
        Count, described("samples that may wait; beyond this, calls get a 503")
    ] = 65536
    max_prompt_characters: Annotated[Count, described("the longest text to tokenise")] = 2**22
    max_stop_strings: Annotated[Count, described("the most stop strings, or patterns")] = 32
    max_stop_length: Annotated[Count, described("the longest of them, in characters")] = 4096
    max_grammar_bytes: Annotated[Count, described("the largest schema or grammar")] = 2**20
    max_top_logprobs: Annotated[Count, described("the largest top_logprobs_num")] = 1024
    max_reply_bytes: Annotated[
        int, Meta(ge=1, le=2**60), described("the largest reply to one call, as estimated")
    ] = 256 * 2**20
    max_pending_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=2**60)] | None,
        described("the memory of all calls together; default: a quarter of what is free"),
    ] = None
    max_update_bytes: Annotated[
        Annotated[int, Meta(ge=1, le=2**60)] | None,
        described("the largest upload or broadcast; default: 8 per parameter, at least 1 GiB"),
    ] = None
    drain_timeout: Annotated[
        float, Meta(ge=0, le=1e6), described("seconds that requests may run on after SIGTERM")
    ] = 25.0

    log_level: Annotated[LogLevel, described("what to log")] = "info"
    log_interval: Annotated[Seconds, described("seconds between lines of throughput")] = 10.0
    log_requests: Annotated[bool, described("log each finished request")] = False
    log_requests_level: Annotated[
        RequestsLevel, described("0: counts; 1: and parameters; 2: and some text; 3: all text")
    ] = 0
    profile_dir: Annotated[str | None, described("where traces go; default: no profiling")] = None

    def __post_init__(self) -> None:
        if self.chunked_prefill_size == 0:
            raise InvalidInput("chunked_prefill_size must be -1 or at least 1")
        if self.schedule_policy.lower() not in _SCHEDULE_POLICIES:
            known = ", ".join(_SCHEDULE_POLICIES)
            raise InvalidInput(f"schedule_policy must be one of {known}: {self.schedule_policy!r}")
        if self.node_rank >= self.nnodes or self.tp_size % self.nnodes:
            raise InvalidInput("nnodes must divide tp_size, and node_rank must be below nnodes")
        if self.nnodes > 1 and (self.dist_init_addr is None or self.dp_size > 1):
            raise InvalidInput(
                "several nodes need dist_init_addr, and hold one replica (dp_size 1)"
            )
        if self.enable_deterministic_inference and self.disable_deterministic_inference:
            raise InvalidInput(
                "give enable_deterministic_inference or disable_deterministic_inference, not both"
            )
        if self.enable_deterministic_inference and self.kernels == "reference":
            raise InvalidInput("--enable-deterministic-inference: reference kernels are not exact")
        if self.chat_template and self.skip_tokenizer_init:
            raise InvalidInput("chat_template needs a tokenizer: drop skip_tokenizer_init")
        self.model_overrides()

    def token_budget(self, context_length: int, is_gpu: bool) -> int:
        """The most tokens in one step."""
        if self.chunked_prefill_size == -1:
            return context_length
        return self.chunked_prefill_size or (8192 if is_gpu else 512)

    def processors(self) -> dict[str, str]:
        return dict(each.split("=", 1) for each in self.logit_processors or ())

    def model_overrides(self) -> dict[str, Any]:
        try:
            return msgspec.json.decode(self.json_model_override_args, type=dict[str, Any])
        except msgspec.DecodeError as error:
            raise InvalidInput(f"json_model_override_args is no JSON object: {error}") from None
