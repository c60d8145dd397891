"""Build an engine: choose the device, load the weights, size the KV pool, warm up."""

import contextlib
from pathlib import Path

import psutil
import torch
from tokenizers import Tokenizer

from rollout.config import Settings
from rollout.constants import PAGE_SIZE
from rollout.detokenizer import Vocabulary
from rollout.engine.core import Core
from rollout.engine.models.decoder import Decoder
from rollout.engine.plan import Chunk, Draw
from rollout.engine.runner import Runner
from rollout.engine.scheduler import Scheduler
from rollout.engine.weights.files import dummy_tensors, read_files
from rollout.engine.weights.staging import Staging
from rollout.errors import InvalidInput
from rollout.kernels import choose_kernels
from rollout.messages import Logprobs, Start, Started
from rollout.sampling import SamplingParams

CPU_POOL_SHARE = 0.25  # of free memory: a trainer usually runs on the same machine


def _device(settings: Settings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) <= settings.base_gpu_id:
        raise InvalidInput(f"there is no GPU {settings.base_gpu_id}: torch finds {count} GPUs")
    torch.cuda.set_device(settings.base_gpu_id)
    return torch.device("cuda", settings.base_gpu_id)


def _free_host_bytes() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


def _pool_pages(settings: Settings, model: Decoder) -> int:
    if settings.max_total_tokens is not None:
        return settings.max_total_tokens // PAGE_SIZE
    if model.kernels.device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        room = free - total * (1 - settings.mem_fraction_static)
    else:
        room = _free_host_bytes() * CPU_POOL_SHARE
    affordable = int(room // (model.cache_bytes_per_token * PAGE_SIZE))
    if affordable < 1:
        raise InvalidInput("no memory is left for the KV pool after the weights and their staging")
    usable = settings.max_running_requests * (model.spec.context_length // PAGE_SIZE + 1)
    return min(affordable, usable)


def _token_budget(settings: Settings, model: Decoder) -> int:
    if settings.chunked_prefill_size == -1:
        return model.spec.context_length
    return settings.chunked_prefill_size or (512 if model.kernels.device.type == "cpu" else 8192)


def _load(start: Start, model: Decoder) -> Staging:
    on_host = start.settings.weight_staging == "host"
    staging = Staging(model.weights, torch.device("cpu") if on_host else model.kernels.device)
    is_dummy = start.settings.load_format == "dummy"
    staging.open(0)
    for name, tensor in (
        dummy_tensors(model.weights.shapes) if is_dummy else read_files(start.files)
    ):
        staging.put(0, name, tensor)
    staging.check(partial=False, checksum=None)
    staging.apply()
    return staging


def build_core(start: Start) -> tuple[Core, Staging, Started]:
    settings, device = start.settings, _device(start.settings)
    kernels = choose_kernels(settings.kernels, device, settings.threads)
    if settings.enable_deterministic_inference and not kernels.is_exact:
        raise InvalidInput(
            f"--enable-deterministic-inference: {kernels.name} kernels are not exact"
        )
    if kernels.name == "cpu":
        torch.set_num_threads(1)  # torch only does small jobs, and the kernels need the cores
    model = Decoder(start.spec, kernels)
    staging = _load(start, model)
    runner = Runner(model, staging, _pool_pages(settings, model))
    # One step compiles the kernels or loads them from disk, so that no request waits for that.
    draw = Draw(SamplingParams(), 0.5, None, frozenset())
    runner.collect(runner.launch([Chunk([0], 0, [runner.pages], 0, Logprobs(), None, draw)]))

    budget, share = _token_budget(settings, model), not settings.disable_radix_cache
    scheduler = Scheduler(runner.pages, budget, settings.max_running_requests, share)
    vocabulary = None
    if start.tokenizer_json is not None:
        vocabulary = Vocabulary(Tokenizer.from_str(start.tokenizer_json))
    return Core(runner, scheduler, vocabulary), staging, Started(device.type, kernels.name, budget)
