"""Build an engine: choose the device, load the weights, size the KV pool, warm up."""

import logging
import math
from typing import TYPE_CHECKING

import torch
from tokenizers import Tokenizer

from rollout.checkpoint.quantised import read_widened
from rollout.checkpoint.tensors import dummy_tensors
from rollout.checkpoint.ties import stored_apart
from rollout.engine.execution.processors import Processors
from rollout.engine.execution.runner import Runner
from rollout.engine.process.rendezvous import Rendezvous
from rollout.engine.scheduling.core import EngineCore, StepRunner
from rollout.engine.scheduling.grammars import Grammars
from rollout.engine.scheduling.kv.balance import PoolBalance
from rollout.engine.scheduling.kv.side_cache import SideCache
from rollout.engine.scheduling.kv.snapshots import Snapshots
from rollout.engine.scheduling.kv.window_pages import WindowPages
from rollout.engine.scheduling.plan import Chunk, SamplingTask, ScoringTask
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.engine.scheduling.speculation import COSTS, Speculation
from rollout.engine.weights.staging import Staging
from rollout.errors import InvalidInput, RolloutError
from rollout.kernels import choose_kernels
from rollout.kernels.interface import Kernels
from rollout.models.decoder import Decoder
from rollout.models.footprint import fitting_plan, footprint_of
from rollout.models.interface import Model
from rollout.models.numerics import numerics_of
from rollout.models.shards import TensorParallel
from rollout.protocol.commands import Start, Started
from rollout.protocol.constants import PAGE_SIZE, SCORING_ROWS
from rollout.protocol.messages import Placement
from rollout.protocol.sampling import SamplingParams
from rollout.protocol.settings import Settings
from rollout.runtime import cuda
from rollout.runtime.gpu_memory.plan import MemoryPlan, PoolRules, Pools, StagingPlace
from rollout.runtime.process_groups import allow_gpu_sharing, gpu_identity
from rollout.runtime.system import free_memory
from rollout.text.detokenizer import Vocabulary

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from rollout.models.vision import Encoder, Vision

START_FAILURES = (RolloutError, MemoryError, OSError, torch.OutOfMemoryError)
CPU_POOL_FRACTION = 0.25  # of free memory, since a trainer usually runs on the same machine


def _device(settings: Settings, placement: Placement) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) <= (last := placement.node_gpus[-1]):
        raise InvalidInput(f"there is no GPU {last}: torch finds {count} GPUs")
    torch.cuda.set_device(placement.gpu)
    torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions would keep only 10 bits
    if placement.may_share_gpu:
        allow_gpu_sharing()
    return torch.device("cuda", placement.gpu)


def _cache_dtype(settings: Settings) -> torch.dtype | None:
    name = settings.kv_cache_dtype.replace("bf16", "bfloat16")
    return None if name == "auto" else getattr(torch, name)


def _require_host_memory(needed: int, purpose: str, advice: str) -> None:
    """Linux overcommits: without this check, the allocation succeeds and we are killed later."""
    if needed > (free := free_memory()):
        raise InvalidInput(
            f"not enough memory for {purpose}: {needed / 1e9:.1f} GB are needed and "
            f"{free / 1e9:.1f} GB are free; see {advice}"
        )


def largest_step(budget: int, sequences: int, context: int) -> list[Chunk]:
    """The plan that needs the most memory: all the tokens, and logits for all the sequences.

    It uses page 0 throughout, so it runs on a pool of one page.
    """
    sequences = min(sequences, budget)
    plan = list[Chunk]()
    task = SamplingTask(SamplingParams())
    for still_to_come in reversed(range(sequences)):
        length = min(budget - still_to_come, context)
        scoring = None if plan else ScoringTask(0, [0] * min(length, 2 * SCORING_ROWS))
        pages = [0] * -(-context // PAGE_SIZE)  # split attention has buffers for all of a context
        plan.append(
            Chunk([0] * length, 0, 0, [] if plan else pages, scoring=scoring, sampling=task)
        )
        budget -= length
    return plan[::-1]  # decodes come first, as in the scheduler's plans


def _warm_up(model: Model, staging: Staging, plan: list[Chunk]) -> None:
    """A step compiles its kernels or loads them from disk, so that no request waits for that."""
    runner = Runner(model, staging, pages=1)
    runner.collect(runner.launch(plan))


def _plan(start: Start, device: torch.device, parallel: TensorParallel | None) -> MemoryPlan | None:
    """A GPU's plan, which all ranks make alike. It raises before any weight is read."""
    if device.type != "cuda":
        return None
    fraction, total = start.settings.mem_fraction_static, torch.cuda.mem_get_info(device)[1]
    capacity = (parallel or TensorParallel()).minimum(cuda.capacity(device, fraction), device)
    return fitting_plan(
        start.settings, start.spec, lambda other: capacity + int((other - fraction) * total)
    )


def _pools(
    settings: Settings, model: Model, staging: Staging, plan: MemoryPlan | None
) -> tuple[PoolRules, Pools]:
    """Every rank comes to the same sizes. A GPU gets the plan's, or less if its steps need more."""
    context, device = model.spec.context_length, model.kernels.device
    budget = settings.token_budget(context, device.type == "cuda")
    step = plan.rules.footprint.step if plan else 0
    rules, room = PoolRules(settings, model.spec, footprint_of(model, step), budget), 0
    if not rules.is_given:
        room = int(free_memory() * CPU_POOL_FRACTION / (settings.tp_size * settings.dp_size))
        if plan:
            at_worst = largest_step(budget, settings.max_running_requests, context)
            peak = cuda.peak_bytes(lambda: _warm_up(model, staging, at_worst), device)
            room = min(plan.room, cuda.capacity(device, settings.mem_fraction_static) - peak)
        room = model.parallel.minimum(room, device)
    if (pools := rules.divide(room)).pages < 1:
        raise InvalidInput(
            "no memory is left for the KV pool after the weights, their staging copy and a step: "
            "see --weight-staging, --mem-fraction-static and --chunked-prefill-size"
        )
    if device.type == "cpu":
        advice = (
            "--max-total-tokens" + " and --max-mamba-cache-size" * model.spec.has_recurrent_state
        )
        _require_host_memory(rules.footprint.of_pools(pools), "the KV pool", advice)
    return rules, pools


def _load(start: Start, model: Model, plan: MemoryPlan | None) -> Staging:
    device, settings = model.kernels.device, start.settings
    quantisation = start.spec.quantisation
    for name in stored_apart(start.files, quantisation, model.weights):
        model.untie(name)  # as transformers does
    if quantisation and start.files:
        log.warning(
            "the %s checkpoint is widened to %s: this rank's weights take %.3g GB",
            *(
                quantisation.method,
                start.spec.dtype,
                sum(x.nbytes for x in model.weights.tensors) / 1e9,
            ),
        )
    on_cpu: StagingPlace = "none" if settings.weight_staging == "none" else "host"
    place = plan.staging if plan else on_cpu
    copies = (device.type == "cpu") + (place == "host")
    purpose = "the weights and their staging copy"
    _require_host_memory(copies * model.weights.own_bytes, purpose, "--dtype and --weight-staging")
    staging, is_dummy = Staging(model.weights, place), settings.load_format == "dummy"
    staging.load(
        dummy_tensors(model.weights.full_shapes, device)
        if is_dummy
        else read_widened(start.files, quantisation)
    )
    return staging


def _build_model(
    start: Start,
    kernels: Kernels,
    parallel: TensorParallel | None,
    threads: int | None,
    plan: MemoryPlan | None,
) -> tuple[Model, Staging, "Vision | None"]:
    """transformers' modules are imported only where they are needed, since that takes seconds."""
    spec = start.spec
    if spec.uses_transformers or spec.has_vision:
        torch.set_num_threads(threads or torch.get_num_threads())
    elif kernels.name == "cpu":
        torch.set_num_threads(1)  # torch only does small jobs, and the kernels need the cores
    model: Model
    if spec.uses_transformers:
        from rollout.models.transformers_backend import TransformersModel

        staging = _load(start, model := TransformersModel(spec, kernels), plan)
        model.verify()
        encode: Encoder = model.image_features
    else:
        model = Decoder(spec, kernels, parallel)
        if spec.has_vision:
            from rollout.models.vision import add_tower

            encode = add_tower(spec, kernels, model.weights)
        staging = _load(start, model, plan)
    if not spec.has_vision:
        return model, staging, None
    from rollout.models.vision import ImageProcessor, Vision

    return model, staging, Vision(ImageProcessor(spec, kernels.device, start.settings), encode)


def build_runner(
    start: Start, placement: Placement, rendezvous: Rendezvous | None = None
) -> tuple[Runner, Started]:
    """Every rank of a replica does this at once."""
    settings = start.settings
    device = _device(start.settings, placement)
    is_exact = not (settings.disable_deterministic_inference or start.spec.uses_transformers)
    dtype = getattr(torch, start.spec.dtype)
    kernels = choose_kernels(
        settings.kernels,
        device,
        dtype,
        is_exact,
        placement.threads,
        _cache_dtype(settings),
        prefers_bfloat16=settings.dtype == "bfloat16",
    )
    parallel = rendezvous.tensor_parallel(device, kernels.is_exact) if rendezvous else None
    plan = _plan(start, device, parallel)
    model, staging, vision = _build_model(start, kernels, parallel, placement.threads, plan)
    for tokens in (1, 2):  # a decode and a prefill
        _warm_up(model, staging, largest_step(tokens, 1, start.spec.context_length))

    rules, (pages, side_rows) = _pools(settings, model, staging, plan)
    graph_rows = 0
    if (
        kernels.is_asynchronous
        and not settings.disable_cuda_graph
        and not start.spec.uses_transformers
    ):
        graph_rows = min(settings.cuda_graph_max_bs, settings.max_running_requests)
    # Enough for float32 with a tied head sent twice.
    parameters = sum(map(math.prod, model.weights.full_shapes.values()))
    update_bytes = settings.max_update_bytes or max(8 * parameters, 2**30)
    gpus = list(map(gpu_identity, placement.node_gpus)) if device.type == "cuda" else []
    ties_head = bool(model.weights.tied) and start.spec.network.tie_word_embeddings
    started = Started(
        device.type,
        kernels.name,
        kernels.is_asynchronous,
        rules.token_budget,
        pages,
        update_bytes,
        gpus,
        numerics_of(start.spec, kernels, settings.tp_size),
        ties_head,
        side_rows,
        staging.place,
    )
    runner = Runner(model, staging, pages, graph_rows, Processors(settings), side_rows, rules)
    runner.vision = vision
    return runner, started


def _speculates(start: Start, started: Started) -> bool:
    """`auto` drafts only where that changes no bit and has been measured to be faster."""
    if start.settings.speculative_algorithm == "auto":
        is_exact = started.kernels == "cpu" and not start.spec.uses_transformers
        # A rejected draft whose KV overflows would fail the tokens before it.
        may_overflow = start.settings.kv_cache_dtype == "float16"
        return is_exact and not (started.is_asynchronous or may_overflow)
    return start.settings.speculative_algorithm == "NGRAM"


def build_core(
    start: Start, runner: StepRunner, started: Started, rules: PoolRules | None = None
) -> EngineCore:
    settings = start.settings
    vocabulary = None
    grammars = None
    if start.tokenizer_json is not None:
        vocabulary = Vocabulary(Tokenizer.from_str(start.tokenizer_json))
        grammars = Grammars(start.tokenizer_json, start.spec.vocab_size, start.spec.eos_token_id)
    side: SideCache | None = None
    if start.spec.has_recurrent_state:
        side = Snapshots(started.side_rows)
    elif start.spec.window:
        side = WindowPages(started.side_rows, start.spec.window)
    scheduler = Scheduler(
        started.pages,
        started.token_budget,
        settings.max_running_requests,
        caches_prefixes=not settings.disable_radix_cache,
        copies_pages=not started.is_asynchronous,  # a few more tokens hardly slow a GPU's step
        side=side,
    )
    overlaps = started.is_asynchronous and not settings.disable_overlap_schedule
    speculation = None
    if _speculates(start, started):
        most = settings.speculative_num_draft_tokens
        speculation = Speculation(scheduler, most, COSTS[started.device])
    pools = Pools(started.pages, started.side_rows)
    balance = PoolBalance(rules, pools) if rules and rules.shares_budget else None
    return EngineCore(runner, scheduler, vocabulary, overlaps, grammars, speculation, balance)
